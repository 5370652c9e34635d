//! QP0 or QP1 of one port, with its buffers. Software builds the headers of all that they send.

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32};

use super::answer::{PERMISSIVE_LID, Packet};
use crate::cq::{Completion, CompletionQueue, Operation};
use crate::error::{Error, PostError, Result, check_range};
use crate::event::Event;
use crate::fw::Features;
use crate::ids::{MASK_24, Qpn};
use crate::mad::{Mad, Special};
use crate::mr::{ProtectionDomain, Region};
use crate::owner::Hca;
use crate::port::Port;
use crate::qp::{
    Grh, MlxSegment, QpAttributes, QpInit, QpState, Queues, Receives, Role, SendQueueConfig, SendRequest,
    Service, Transport,
};

layout! {
    /// The local route header, the base transport header and the datagram header.
    struct Headers[28] {
        0x00 => u8 { virtual_lane[7:4] },
        0x01 => u8 { service_level[7:4], next_header[1:0] },
        0x02 => destination_lid: U16,
        /// Up to and with the invariant checksum.
        0x04 => dwords: U16,
        /// The card fills in all but the path bits, unless this is the permissive LID.
        0x06 => source_lid: U16,
        0x08 => opcode: u8,
        0x0a => pkey: U16,
        0x0c => destination_qpn: U32,
        0x10 => psn: U32,
        0x14 => qkey: U32,
        0x18 => source_qpn: U32,
    }
}

const DEPTH: u32 = 64;
pub(super) const CQ_ROOM: u32 = 2 * DEPTH;
const BUFFER: usize = Grh::BYTES + size_of::<Packet>();
const GENERAL_QKEY: u32 = 0x8001_0000;
const NEXT_IS_TRANSPORT: u8 = 2;
const DATAGRAM_SEND: u8 = 0x64;
const SUBNET_LANE: u8 = 15;

pub(super) struct SpecialQp {
    queues: Queues,
    kind: Special,
    port: Port,
    /// The receives' buffers, then the sends'.
    buffers: Region,
    sent: u32,
    completed: u32,
}

impl SpecialQp {
    pub(super) fn new(pd: &ProtectionDomain, cq: &CompletionQueue, port: u8, kind: Special) -> Result<Self> {
        // Commands, doorbells and CQEs use numbers in this order: both ports' QP0, then both ports' QP1.
        let place = 2 * kind as u8 + (port - 1);
        let queues = Queues::new(QpInit {
            pd,
            cq: cq.as_ref(),
            role: Role::two_way(Service::Management),
            sends: SendQueueConfig::new(DEPTH),
            receives: Some(Receives::own(cq, DEPTH)),
            special_qp: Some(place),
        })?;
        let buffers = Region::new(pd, 2 * DEPTH as usize * BUFFER)?;
        let mut qp =
            Self { queues, kind, port: Port::new(pd.context(), port)?, buffers, sent: 0, completed: 0 };
        for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            qp.queues.modify(state, &QpAttributes::default().port(port).qkey(qp.qkey()))?;
        }
        (0..DEPTH.into()).try_for_each(|slot| qp.post_receive(slot))?;
        Ok(qp)
    }

    pub(super) fn number(&self) -> Qpn {
        self.queues.control.qpn()
    }

    pub(super) fn port(&self) -> u8 {
        self.port.number()
    }

    pub(super) fn serves(&self, class: u8) -> bool {
        self.kind == Special::of_class(class)
    }

    fn qkey(&self) -> u32 {
        if self.kind == Special::Gsi { GENERAL_QKEY } else { 0 }
    }

    fn post_receive(&mut self, slot: u64) -> Result<()> {
        Ok(self.queues.post_receive(slot, &[self.buffers.destination(slot as usize * BUFFER, BUFFER)?])?)
    }

    /// Gives the datagram that has come, if one has.
    pub(super) fn complete(&mut self, completion: &Completion) -> Result<Option<Mad>> {
        if completion.operation() == Operation::Send {
            self.completed = self.completed.wrapping_add(1);
            return Ok(completion.status().map(|()| None)?);
        }
        completion.status()?;
        let mut bytes = [0; _];
        self.buffers.read(completion.token() as usize * BUFFER + Grh::BYTES, &mut bytes)?;
        self.post_receive(completion.token())?;
        Ok(completion.source().filter(|_| completion.byte_count() as usize == BUFFER).map(|source| Mad {
            bytes,
            lid: source.lid,
            qpn: source.qpn,
            service_level: source.service_level,
            pkey_index: source.pkey_index,
        }))
    }

    /// Does what a datagram asks of a port that has no owner for its class.
    pub(super) fn answer(&mut self, hca: &Hca, mad: &Mad) -> Result<()> {
        let packet: Packet = zerocopy::transmute!(mad.bytes);
        if packet.is_own_trap(mad) {
            let lid = self.port.query()?.manager_lid;
            return if lid == 0 { Ok(()) } else { self.send(&Mad::to(lid, mad.bytes)) };
        }
        let reply = packet.answer(&hca.firmware, self.port(), self.kind as u32, mad);
        if packet.is_change() && !hca.caps.features.contains(Features::PORT_MANAGEMENT_EVENTS) {
            hca.events.drained(|dispatch| dispatch.announce(Event::PortChanged(self.port())));
        }
        match reply {
            Ok(Some(reply)) => self.send(&mad.reply(zerocopy::transmute!(reply))),
            // The firmware refuses a packet with a wrong key, which must go unanswered.
            Ok(None) | Err(Error::Command { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub(super) fn send(&mut self, to: &Mad) -> Result<()> {
        check_range("a service level", to.service_level, 0..=15)?;
        if self.sent.wrapping_sub(self.completed) == DEPTH {
            return Err(PostError::QueueFull.into());
        }
        let (is_subnet, is_permissive) = (self.kind == Special::Smi, to.lid == PERMISSIVE_LID);
        let headers = Headers {
            destination_lid: to.lid.into(),
            dwords: (((size_of::<Headers>() + to.bytes.len()) / 4 + 1) as u16).into(),
            source_lid: if is_permissive { PERMISSIVE_LID } else { 0 }.into(),
            opcode: DATAGRAM_SEND,
            pkey: self.port.pkey(if is_subnet { 0 } else { to.pkey_index })?.into(),
            destination_qpn: to.qpn.get().into(),
            psn: (self.sent & MASK_24).into(),
            qkey: self.qkey().into(),
            source_qpn: (self.kind as u32).into(),
            ..Headers::new_zeroed().with_service_level(to.service_level).with_next_header(NEXT_IS_TRANSPORT)
        }
        // Lane 0 exists on every link.
        .with_virtual_lane(if is_subnet { SUBNET_LANE } else { 0 });
        let route = MlxSegment::new_zeroed()
            .with_on_vl15(is_subnet)
            .with_from_permissive_lid(is_permissive)
            .with_service_level(to.service_level)
            .with_remote_lid(to.lid);

        let offset = (DEPTH + self.sent % DEPTH) as usize * BUFFER;
        self.buffers.write(offset, &to.bytes)?;
        let payload = [self.buffers.source(offset, to.bytes.len())?];
        let transport = Transport::Management { route, headers: zerocopy::transmute_ref!(&headers) };
        self.queues.post(&SendRequest::gather(0, &payload), &transport)?;
        self.sent = self.sent.wrapping_add(1);
        Ok(())
    }
}
