//! One connection of a test: its QPs, and the requests that it posts.

use std::hash::BuildHasher;

use anyhow::{Context, Result};
use mlx4_fabric::cm::PortSpace;
use mlx4_fabric::sa::PathRecord;
use mlx4_vfio::{
    AddressConfig, AddressHandle, CompletionQueue, Destination, Gid, PostError, ProtectionDomain,
    QpAttributes, Qpn, QueuePair, RcQp, Receives, SendQueueConfig, SendRequest, Srq, UcQp, UdQp, XrcDomain,
    XrcInitiator, XrcTarget,
};

use super::buffers::{Layout, Memory, Rotor};
use super::exchange::Record;
use super::flags::{Atomic, Connection};
use super::plan::{Plan, Side, Verb};
use crate::peer::Switchboard;

/// perftest's key for datagrams.
pub(super) const QKEY: u32 = 0x1111_1111;
/// A token has the connection in its low bits.
const INDEX_BITS: u32 = 16;

/// `value` is a count of requests, or the offset of a receive's buffer.
#[inline(always)]
pub(super) fn token(index: usize, value: u64) -> u64 {
    value << INDEX_BITS | index as u64
}

#[inline(always)]
pub(super) fn split_token(token: u64) -> (usize, u64) {
    ((token & ((1 << INDEX_BITS) - 1)) as usize, token >> INDEX_BITS)
}

/// What a thread's connections are made on.
pub(super) struct Base<'a> {
    pub(super) pd: &'a ProtectionDomain,
    pub(super) domain: Option<&'a XrcDomain>,
    pub(super) cq: &'a CompletionQueue,
    pub(super) srq: Option<&'a Srq>,
}

enum Qp {
    Rc(RcQp),
    Uc(UcQp),
    /// With the way to its peer, and the key there.
    Ud(UdQp, Option<(AddressHandle, u32)>),
    Initiator(XrcInitiator),
    Target(XrcTarget),
}

impl Qp {
    fn common(&mut self) -> &mut dyn QueuePair {
        match self {
            Self::Rc(qp) => qp,
            Self::Uc(qp) => qp,
            Self::Ud(qp, _) => qp,
            Self::Initiator(qp) => qp,
            Self::Target(qp) => qp,
        }
    }
}

/// The state of a connection's requests, at one size.
#[derive(Default)]
pub(super) struct Flow {
    index: usize,
    pub(super) size: usize,
    pub(super) posted: u64,
    pub(super) completed: u64,
    /// How many to post in all.
    pub(super) limit: u64,
    until_signal: u32,
    sources: Rotor,
    landings: Rotor,
    /// Follows `landings`, as the results of reads and atomics are verified.
    pub(super) checked: Rotor,
}

pub(super) struct Channel {
    /// One, or an XRC initiator and then a target.
    qps: Vec<Qp>,
    pub(super) memory: Memory,
    /// Of the QP that takes this connection's requests.
    peer: Option<Record>,
    pub(super) flow: Flow,
}

impl Channel {
    pub(super) fn new(base: &Base<'_>, plan: &Plan, side: Side, memory: Memory) -> Result<Self> {
        let Base { pd, cq, .. } = *base;
        let sends = SendQueueConfig::new(plan.tx_depth).max_inline(plan.inline);
        let receives = base.srq.map_or_else(|| Receives::own(cq, receive_depth(plan, side)), Receives::from);
        let mut qps = Vec::new();
        match (plan.connection, base.domain) {
            (_, Some(domain)) => {
                if plan.has_qp_pairs() || side == Side::Client {
                    qps.push(Qp::Initiator(XrcInitiator::new(pd, cq, sends)?));
                }
                if plan.has_qp_pairs() || side == Side::Server {
                    qps.push(Qp::Target(XrcTarget::new(domain)?));
                }
            }
            (Connection::Uc, _) => qps.push(Qp::Uc(UcQp::new(pd, cq, receives, sends)?)),
            (Connection::Ud, _) => qps.push(Qp::Ud(UdQp::new(pd, cq, receives, sends)?, None)),
            _ => qps.push(Qp::Rc(RcQp::new(pd, cq, receives, sends)?)),
        }
        Ok(Self { qps, memory, peer: None, flow: Flow::default() })
    }

    /// The number of its `nth` QP, and a first PSN for it.
    pub(super) fn identify(&mut self, nth: usize) -> (Qpn, u32) {
        (self.qps[nth].common().number(), std::hash::RandomState::new().hash_one(nth) as u32 & 0xff_ffff)
    }

    /// `path` has all but what the two records give.
    pub(super) fn connect(
        &mut self,
        nth: usize,
        pd: &ProtectionDomain,
        path: QpAttributes,
        [ours, theirs]: [&Record; 2],
    ) -> Result<()> {
        let mut attributes = path.remote_lid(theirs.lid).remote_qpn(theirs.qpn).qkey(QKEY);
        attributes = attributes.send_psn(ours.psn).receive_psn(theirs.psn);
        attributes = attributes.reads_served(ours.reads).reads_outstanding(theirs.reads.clamp(1, 128));

        self.qps[nth].common().connect(&attributes)?;
        if let Qp::Ud(_, way) = &mut self.qps[nth] {
            *way = Some((
                AddressHandle::new(
                    pd,
                    AddressConfig::to(theirs.lid)
                        .port(path.port)
                        .service_level(path.service_level)
                        .global_route(attributes.global_route),
                )?,
                QKEY,
            ));
        }
        self.peer.get_or_insert(*theirs);
        Ok(())
    }

    /// Has the connection manager connect it, and gives the path. With datagrams, only the client learns its peer's QP.
    pub(super) fn connect_by_cm(
        &mut self,
        switchboard: &mut Switchboard,
        pd: &ProtectionDomain,
        wishes: &QpAttributes,
    ) -> Result<(PathRecord, Option<Qpn>)> {
        match &mut self.qps[0] {
            Qp::Rc(qp) => Ok((switchboard.connect(qp, wishes)?, None)),
            Qp::Ud(qp, way) => {
                let (path, server) = switchboard.introduce(qp.number())?;
                *way =
                    Some((path.address(pd, wishes.port)?, server.map_or(PortSpace::QKEY, |(_, qkey)| qkey)));
                Ok((path, server.map(|(qpn, _)| qpn)))
            }
            _ => Err(PostError::Unsupported.into()),
        }
    }

    /// For a datagram QP that the connection manager has introduced.
    pub(super) fn start_datagrams(&mut self, wishes: &QpAttributes) -> Result<()> {
        if let Qp::Ud(qp, _) = &mut self.qps[0] {
            qp.connect(&wishes.qkey(PortSpace::QKEY))?;
        }
        Ok(())
    }

    /// perftest's server learns the client's QP from one datagram.
    pub(super) fn greet(&mut self, server: Qpn) -> Result<()> {
        let Qp::Ud(qp, Some((way, qkey))) = &mut self.qps[0] else {
            return Err(PostError::Unsupported.into());
        };
        let request = SendRequest::inline(0, &[0; 4]).immediate(qp.number().get());
        Ok(qp.post(way.qp(server, *qkey), request)?)
    }

    pub(super) fn set_peer(&mut self, theirs: Record) {
        self.peer = Some(theirs);
    }

    pub(super) fn attach(&mut self, group: Gid) -> Result<()> {
        match &mut self.qps[0] {
            Qp::Ud(qp, _) => Ok(qp.attach(group)?),
            _ => Err(PostError::Unsupported.into()),
        }
    }

    /// Moves whenever a packet of the peer's arrives.
    pub(super) fn next_psn(&mut self) -> Result<u32> {
        let responder = self.qps.last_mut().context("a connection has no QP")?;
        Ok(responder.common().query()?.attributes.receive_psn)
    }

    pub(super) fn begin(&mut self, index: usize, plan: &Plan, layout: &Layout, size: u32) {
        let limit = plan.length.count().unwrap_or(u64::MAX);
        let (sources, landings) = (layout.sources(plan, size), layout.landings(plan, size));
        self.flow = Flow {
            index,
            size: size as usize,
            limit,
            until_signal: plan.cq_mod,
            sources,
            landings,
            checked: landings,
            ..Flow::default()
        };
    }

    /// Posts one list of requests, with one doorbell.
    #[inline(always)]
    pub(super) fn post(&mut self, plan: &Plan, layout: &Layout) -> Result<()> {
        let Self { qps, memory, peer: Some(peer), flow } = self else {
            return Err(PostError::NotConnected.into());
        };
        macro_rules! post_list {
            ($qp:ident $(, $to:expr)?) => {
                if plan.post_list == 1 {
                    flow.next(plan, layout, memory, peer, |request| $qp.post($($to,)? request))
                } else {
                    let mut batch = $qp.batch();
                    (0..plan.post_list)
                        .try_for_each(|_| flow.next(plan, layout, memory, peer, |request| batch.post($($to,)? request)))
                }
            };
        }
        match &mut qps[0] {
            Qp::Rc(qp) => post_list!(qp),
            Qp::Uc(qp) => post_list!(qp),
            Qp::Ud(qp, Some((way, qkey))) => post_list!(qp, way.qp(peer.qpn, *qkey)),
            Qp::Initiator(qp) => post_list!(qp, peer.srqn),
            Qp::Ud(_, None) | Qp::Target(_) => Err(PostError::NotConnected.into()),
        }
    }

    #[inline(always)]
    pub(super) fn post_receive(&mut self, token: u64, buffer: Destination) -> Result<(), PostError> {
        match &mut self.qps[0] {
            Qp::Rc(qp) => qp.post_receive(token, &[buffer]),
            Qp::Uc(qp) => qp.post_receive(token, &[buffer]),
            Qp::Ud(qp, _) => qp.post_receive(token, &[buffer]),
            Qp::Initiator(_) | Qp::Target(_) => Err(PostError::NoReceiveQueue),
        }
    }
}

/// A queue that takes no messages must exist all the same.
pub(super) fn receive_depth(plan: &Plan, side: Side) -> u32 {
    if plan.verb == Verb::Send && plan.responds(side) { plan.rx_depth } else { 1 }
}

impl Flow {
    #[inline(always)]
    pub(super) fn has_room(&self, plan: &Plan) -> bool {
        self.posted < self.limit
            && self.posted - self.completed + u64::from(plan.post_list) <= plan.tx_depth.into()
    }

    /// Whether a completion is due for the last request.
    #[inline(always)]
    pub(super) fn awaits_signal(&self, plan: &Plan) -> bool {
        self.completed < self.posted && self.until_signal == plan.cq_mod
    }

    #[inline(always)]
    fn next(
        &mut self,
        plan: &Plan,
        layout: &Layout,
        memory: &Memory,
        peer: &Record,
        mut post: impl FnMut(SendRequest<'_>) -> Result<(), PostError>,
    ) -> Result<()> {
        let number = self.posted;
        self.posted += 1;
        self.until_signal -= 1;
        let is_signaled = self.until_signal == 0 || self.posted == self.limit;
        if is_signaled {
            self.until_signal = plan.cq_mod;
        }
        let (token, size) = (token(self.index, self.posted), self.size);
        let (source, landing) = (self.sources.next(), self.landings.next());
        let at = |offset: usize| peer.buffer.offset(offset as u64);
        let result = || memory.destination(layout.landing() + landing, size);
        let is_inline = size <= plan.inline as usize;
        let inline = || SendRequest::inline(token, &layout.payload[..size]).signaled(is_signaled);
        // Each arm has its own post, so that the driver's code is specialised for it.
        Ok(match plan.verb {
            Verb::Send if is_inline => post(inline()),
            Verb::Write if is_inline => post(inline().write_to(at(landing))),
            Verb::Send => {
                post(SendRequest::gather(token, &[memory.source(source, size)?]).signaled(is_signaled))
            }
            Verb::Write => post(
                SendRequest::gather(token, &[memory.source(source, size)?])
                    .write_to(at(landing))
                    .signaled(is_signaled),
            ),
            Verb::Read => post(SendRequest::read(token, at(source), &[result()?]).signaled(is_signaled)),
            Verb::Atomic(Atomic::FetchAndAdd) => {
                post(SendRequest::fetch_add(token, at(source), 1, result()?).signaled(is_signaled))
            }
            Verb::Atomic(Atomic::CmpAndSwap) => {
                let (expected, new) = if plan.verify { (number, number + 1) } else { (0, 0) };
                post(
                    SendRequest::compare_swap(token, at(source), expected, new, result()?)
                        .signaled(is_signaled),
                )
            }
        }?)
    }
}
