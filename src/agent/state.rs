//! The agent's queues, and what it does with each completion.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::directed::{Packet, Way};
use super::ethernet::Ethernet;
use super::headers::PERMISSIVE_LID;
use super::mlx_qp::CQ_ROOM;
use super::readers::{Backlog, Readers};
use super::special_qp::SpecialQp;
use crate::context::Context;
use crate::cq::{Completion, CompletionQueue, CqConfig, Notify};
use crate::error::{Error, Result};
use crate::mad::{Mad, Special};
use crate::mr::ProtectionDomain;
use crate::owner::Hca;

pub(crate) fn unmanaged() -> Error {
    Error::Invalid("the firmware has QP0 and QP1; open the device with management".into())
}

pub(super) fn not_ethernet(port: u8) -> Error {
    Error::Port { port, problem: "is not Ethernet".into() }
}

pub(super) struct State {
    special_qps: Vec<SpecialQp>,
    ethernet: Vec<Ethernet>,
    cq: CompletionQueue,
    pub(super) readers: Readers,
    /// By port, for each `ManagementPort` and each `Frames`.
    pub(super) all_datagrams: BTreeMap<u8, Backlog<Mad>>,
    pub(super) frames: BTreeMap<u8, Backlog<Vec<u8>>>,
    pub(super) hca: Arc<Hca>,
}

impl State {
    pub(super) fn new(
        hca: &Arc<Hca>,
        context: &Arc<Context>,
        ports: &[u8],
        has_special_qps: bool,
    ) -> Result<Self> {
        let (pd, (mut special_qps, mut ethernet)) =
            (ProtectionDomain::new(context)?, (Vec::new(), Vec::new()));
        let has_ethernet = ports.iter().any(|&port| context.ethernet(port).is_some());
        let mut cq =
            CompletionQueue::new(context, CqConfig::new(if has_ethernet { 6 } else { 4 } * CQ_ROOM))?;
        for &port in ports {
            let own = context.ethernet(port);
            ethernet.extend(own.map(|own| Ethernet::new(&pd, &cq, port, own)).transpose()?);
            for kind in [own.is_none().then_some(Special::Smi), Some(Special::Gsi)].into_iter().flatten() {
                special_qps
                    .extend(has_special_qps.then(|| SpecialQp::new(&pd, &cq, port, kind)).transpose()?);
            }
        }
        cq.arm(Notify::Any)?;
        let (readers, all_datagrams, frames) = Default::default();
        Ok(Self { special_qps, ethernet, cq, readers, all_datagrams, frames, hca: hca.clone() })
    }

    pub(super) fn qp(&mut self, port: u8, class: u8) -> Result<&mut SpecialQp> {
        if self.special_qps.is_empty() {
            return Err(unmanaged());
        }
        let found = self.special_qps.iter_mut().find(|qp| qp.port() == port && qp.serves(class));
        found.ok_or_else(|| Error::Port {
            port,
            problem: "is Ethernet, where only the connection manager has management datagrams".into(),
        })
    }

    pub(super) fn ethernet(&mut self, port: u8) -> Result<&mut Ethernet> {
        self.ethernet.iter_mut().find(|ethernet| ethernet.port == port).ok_or_else(|| not_ethernet(port))
    }

    pub(super) fn send(&mut self, port: u8, mad: &Mad) -> Result<()> {
        self.qp(port, mad.class())?;
        let addressed =
            self.ethernet(port).map_or_else(|_| Ok(Some(mad.clone())), |ethernet| ethernet.address(mad))?;
        addressed.map_or(Ok(()), |mad| self.qp(port, mad.class())?.send(&mad))
    }

    /// Sends from a `ManagementPort`, which leaves directed routes to us.
    pub(super) fn send_routed(&mut self, port: u8, mad: &Mad) -> Result<()> {
        let mut packet = Packet::of(mad);
        let way = if packet.is_directed() { packet.depart(port) } else { Some(Way::Wire) };
        let (mad, hca) = (mad.reply(zerocopy::transmute!(packet)), self.hca.clone());
        match way
            .ok_or_else(|| Error::Port { port, problem: "is not where that directed route starts".into() })?
        {
            Way::Wire => self.send(port, &mad),
            Way::Here => {
                let mad = Mad::to(PERMISSIVE_LID, mad.bytes);
                let arrival = if packet.is_for_firmware() {
                    self.qp(port, mad.class())?.process(&hca, &mad)?
                } else {
                    Some(mad)
                };
                arrival.iter().for_each(|mad| self.pass_on(port, mad));
                Ok(())
            }
        }
    }

    fn pass_on(&mut self, port: u8, mad: &Mad) {
        let mut packet = Packet::of(mad);
        if let Some(backlog) =
            self.all_datagrams.get_mut(&port).filter(|_| !packet.is_directed() || packet.arrive(port))
        {
            backlog.push(mad.reply(zerocopy::transmute!(packet)));
        }
    }

    /// Answers what has come. Anything later raises another event.
    pub(super) fn serve(&mut self) -> Result<()> {
        if !self.cq.take_event()? {
            return Ok(());
        }
        self.cq.arm(Notify::Any)?;
        self.drain()
    }

    pub(super) fn drain(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for _ in 0..self.cq.capacity() {
            let Some(next) = self.cq.poll().transpose() else { break };
            outcome =
                outcome.and(next.map_err(Error::from).and_then(|completion| self.complete(&completion)));
        }
        outcome
    }

    fn complete(&mut self, completion: &Completion) -> Result<()> {
        if let Some(ethernet) =
            self.ethernet.iter_mut().find(|ethernet| ethernet.qp.number() == completion.qpn())
        {
            let (Some(frame), port) = (ethernet.qp.complete(completion)?, ethernet.port) else {
                return Ok(());
            };
            if let (false, Some(backlog)) = (ethernet.receive(&frame)?, self.frames.get_mut(&port)) {
                backlog.push(frame);
            }
            return ethernet.take_addressed().iter().try_for_each(|mad| self.send(port, mad));
        }
        let Some(qp) = self.special_qps.iter_mut().find(|qp| qp.has(completion.qpn())) else { return Ok(()) };
        let Some(mad) = qp.complete(completion)? else { return Ok(()) };
        let (packet, port, class) = (Packet::of(&mad), qp.port(), mad.class());
        let is_users = qp.serves(class) && !packet.is_for_firmware() && !packet.is_own_trap(&mad);
        if !is_users || !self.readers.has(port, class) && !self.all_datagrams.contains_key(&port) {
            return qp.answer(&self.hca, &mad);
        }
        self.readers.deliver(port, &mad);
        self.pass_on(port, &mad);
        Ok(())
    }
}
