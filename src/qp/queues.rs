//! A QP with its work queues, of whatever transport.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::context::Fixed;
use super::receive_queue::{self, Origin, QpReceiveBatch, ReceiveQueue, ReceiveQueueConfig};
use super::request::Payload;
use super::send_queue::{SendQueue, Shape};
use super::{
    Control, Mlx, QpAttributes, QpState, Receives, Role, SendQueueConfig, SendRequest, Service, Transport,
    opcode,
};
use crate::context::{BlueFlame, Object, Parent, Uar, pages_of};
use crate::dma::{DoorbellRecord, PAGE};
use crate::error::{Error, PostError, Result};
use crate::mr::{
    Destination, FastRegion, MemoryWindow, Pending, Piece, ProtectionDomain, RemoteAccess, RemoteAddress,
};
use crate::owner::{Kind, Spec};
use crate::srq::{Reports, SrqHandle};
use crate::sync::lock;
use crate::wq::{CqHandle, Queue, Receiver, Route, SrqUser, WrIds};

/// What a new QP is made from, like verbs' `ibv_qp_init_attr`.
pub(crate) struct QpInit<'a> {
    pub(crate) pd: &'a ProtectionDomain,
    pub(crate) cq: &'a CqHandle,
    pub(crate) role: Role,
    pub(crate) sends: SendQueueConfig,
    pub(crate) receives: Option<Receives<'a>>,
    /// With its port.
    pub(crate) mlx: Option<(Mlx, u8)>,
}

/// Requests for fast regions, by their place in the send queue. The QP's object holds them too.
type Waiting = Arc<Mutex<VecDeque<(u32, Pending)>>>;

struct Registrations {
    waiting: Waiting,
    wr_ids: Arc<WrIds>,
}

impl Registrations {
    /// Lets go of what completed requests were holding.
    fn release(&self) {
        let mut waiting = lock(&self.waiting);
        while let Some(succeeded) = waiting.front().and_then(|&(index, _)| self.wr_ids.verdict(index)) {
            waiting.pop_front().into_iter().filter(|_| succeeded).for_each(|(_, pending)| pending.succeed());
        }
    }
}

impl Drop for Registrations {
    fn drop(&mut self) {
        self.release();
    }
}

pub(crate) struct Queues {
    pub(crate) sends: SendQueue,
    pub(crate) receives: Option<ReceiveQueue>,
    /// `None` unless the QP was created for fast registration.
    registrations: Option<Registrations>,
    pub(crate) control: Control,
}

impl Queues {
    /// For the QPs that both send and receive.
    pub(super) fn two_way(
        service: Service,
        pd: &ProtectionDomain,
        cq: &CqHandle,
        receives: Receives<'_>,
        sends: SendQueueConfig,
    ) -> Result<Self> {
        Self::new(QpInit { pd, cq, role: Role::two_way(service), sends, receives: Some(receives), mlx: None })
    }

    pub(crate) fn new(init: QpInit<'_>) -> Result<Self> {
        let QpInit { pd, cq, role, sends, receives, mlx } = init;
        let (device, origin) = (pd.context(), receives.map(|receives| receives.0));
        let shape = Shape::new(sends, role, device.caps())?;
        let own = match origin {
            Some(Origin::Own { cq, config: ReceiveQueueConfig { depth, max_buffers } }) => Some((
                cq,
                depth,
                receive_queue::shape(depth, max_buffers, device.caps())?,
                DoorbellRecord::alone(&device.dma)?,
            )),
            _ => None,
        };

        // The rings share one buffer. The larger stride comes first, and on a tie the send ring.
        let receive = own.as_ref().map(|(_, _, shape, record)| (*shape, record.clone()));
        let (receive_bytes, receives_first) = receive
            .as_ref()
            .map_or((0, false), |(receive, _)| (receive.bytes(), receive.stride > shape.ring.stride));
        let (send_offset, receive_offset) =
            if receives_first { (receive_bytes, 0) } else { (0, shape.ring.bytes()) };
        let memory = device.dma.allocate_pages(shape.ring.bytes() + receive_bytes)?;

        let mut fixed = Fixed::new(role, pd.number(), cq.number(), shape.ring);
        fixed.receive_ring = receive.as_ref().map(|(shape, record)| (*shape, record.iova()));
        (fixed.fast_registration, fixed.mlx) = (sends.fast_registration, mlx.map(|(kind, _)| kind));
        // The send CQ comes first: the QP rings its doorbell in that CQ's page, unless it gets a BlueFlame register.
        let mut parents: Vec<Arc<dyn Parent>> = vec![cq.0.clone(), pd.0.clone()];
        match origin {
            Some(Origin::Own { cq, .. }) => {
                fixed.receive_cqn = cq.number();
                parents.push(cq.0.clone());
            }
            Some(Origin::Shared(srq, cq)) => {
                let (cq, _) = srq_route(srq, cq, role)?;
                (fixed.srqn, fixed.receive_cqn) = (Some(srq.number().get()), cq.number());
                parents.extend([srq.0.clone() as _, cq.0.clone() as _]);
            }
            None => {}
        }
        let blueflame = device.bar2.blueflame.is_some() && mlx.is_none();
        let special_qp = mlx.and_then(|(kind, port)| kind.special_qp(port));
        let spec = Spec { special_qp, blueflame, ..Spec::new(Kind::Qp, pages_of(&memory, PAGE)) };
        let mut object = Object::new(device, spec, parents)?;
        let waiting = sends.fast_registration.then(Waiting::default);
        object.hold((memory.clone(), receive, waiting.clone()));

        let (doorbell, blueflame) = (Uar::of(&object).send_doorbell()?, BlueFlame::of(&object));
        let mut control = Control::new(object, fixed);
        let qpn = control.qpn();
        let sends = SendQueue::new(memory.clone(), send_offset, shape, doorbell, blueflame, qpn);
        control.sends =
            Some(cq.attach(Queue::Sender(qpn), Route::Sender(sends.wr_ids.clone()), shape.depth.into())?);
        let registrations = waiting.map(|waiting| Registrations { waiting, wr_ids: sends.wr_ids.clone() });
        let mut queues = Self { sends, receives: None, registrations, control };
        if let Some((cq, depth, shape, record)) = own {
            let queue = ReceiveQueue::new(memory, receive_offset, shape, depth, record);
            queues.control.receives =
                Some(cq.attach(Queue::Receiver(qpn), own_route(&queue, role), depth.into())?);
            queues.receives = Some(queue);
        } else if let Some(Origin::Shared(srq, own_cq)) = origin {
            // An SRQ that has a CQ has claimed the room already.
            let ((cq, route), room) = (srq_route(srq, own_cq, role)?, own_cq.map_or(0, |_| srq.0.depth));
            queues.control.receives =
                Some(cq.attach(Queue::Receiver(qpn), Route::Receiver(route), room.into())?);
        }
        Ok(queues)
    }

    pub(crate) fn modify(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
        self.control.modify(to, attributes)?;
        follow_state(to, &self.control, &mut self.sends, self.receives.as_mut());
        if let (QpState::Reset, Some(registrations)) = (to, &mut self.registrations) {
            registrations.release();
            lock(&registrations.waiting).clear();
            registrations.wr_ids = self.sends.wr_ids.clone();
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        request: &SendRequest<'_>,
        transport: &Transport<'_>,
    ) -> Result<(), PostError> {
        self.sends.append(request, transport).map(|()| self.sends.announce(request))
    }

    #[inline(always)]
    pub(crate) fn batch(&mut self) -> Batch<'_> {
        Batch { queue: &mut self.sends, posted: false }
    }

    #[inline(always)]
    pub(crate) fn post_receive(&mut self, wr_id: u64, buffers: &[Destination]) -> Result<(), PostError> {
        self.receives.as_mut().ok_or(PostError::NoReceiveQueue)?.post(wr_id, buffers)
    }

    #[inline(always)]
    pub(super) fn receive_batch(&mut self) -> Result<QpReceiveBatch<'_>, PostError> {
        self.receives.as_mut().map(ReceiveQueue::batch).ok_or(PostError::NoReceiveQueue)
    }

    pub(super) fn bind(
        &mut self,
        wr_id: u64,
        window: &MemoryWindow,
        part: Range<usize>,
        access: RemoteAccess,
    ) -> Result<RemoteAddress> {
        let bind = window.prepare(&self.control.object, part.start, part.len(), access)?;
        self.post(
            &SendRequest::new(wr_id, opcode::BIND, Payload::Bind(&bind), None),
            &Transport::Reliable { flags: 0 },
        )?;
        window.mw.note_rkey(bind.rkey);
        Ok(RemoteAddress { address: bind.address, key: bind.rkey })
    }

    pub(super) fn register(
        &mut self,
        wr_id: u64,
        fast: &mut FastRegion,
        piece: Piece<'_>,
    ) -> Result<RemoteAddress> {
        self.release_registrations();
        let (binding, mut pending, registration) =
            fast.prepare(&self.control.object, self.control.qpn(), piece)?;
        let request = SendRequest::new(wr_id, opcode::REGISTER, Payload::Register(&binding), None);
        let (registrations, index) = self.post_for_region(&request)?;
        fast.commit(&binding);
        pending.hold(registration);
        lock(&registrations).push_back((index, pending));
        Ok(binding.remote)
    }

    pub(super) fn invalidate(&mut self, wr_id: u64, fast: &FastRegion) -> Result<()> {
        self.release_registrations();
        let pending = fast.prepare_invalidation(&self.control.object, self.control.qpn())?;
        let (registrations, index) =
            self.post_for_region(&SendRequest::local_invalidate(wr_id, fast.key()))?;
        lock(&registrations).push_back((index, pending));
        Ok(())
    }

    /// Gives the place for what the request holds, and its index.
    fn post_for_region(&mut self, request: &SendRequest<'_>) -> Result<(Waiting, u32)> {
        let (qpn, index) = (self.control.qpn(), self.sends.wr_ids.head());
        let unable = || Error::Invalid(format!("QP {qpn} was created without fast registration"));
        let registrations = self.registrations.as_ref().ok_or_else(unable)?.waiting.clone();
        self.post(request, &Transport::Reliable { flags: 0 })?;
        Ok((registrations, index))
    }

    /// Lets go of what completed requests for fast regions were holding.
    pub(crate) fn release_registrations(&self) {
        self.registrations.iter().for_each(Registrations::release);
    }
}

/// Opens or restarts a QP's queues, after it has gone to the state `to`.
pub(crate) fn follow_state(
    to: QpState,
    control: &Control,
    sends: &mut SendQueue,
    receives: Option<&mut ReceiveQueue>,
) {
    sends.is_open |= matches!(to, QpState::ReadyToSend | QpState::Error);
    if to != QpState::Reset {
        return receives.into_iter().for_each(|queue| queue.is_open = true);
    }
    sends.restart();
    control.sends.iter().for_each(|attachment| attachment.restart(Route::Sender(sends.wr_ids.clone())));
    match (receives, &control.receives) {
        (Some(queue), Some(attachment)) => {
            queue.restart();
            attachment.restart(own_route(queue, control.role()));
        }
        (_, attachment) => attachment.iter().for_each(|attachment| attachment.restart_on_srq()),
    }
}

/// The CQ on which a QP's receives from `srq` complete, and their route there. `cq` is the QP's own wish.
fn srq_route<'a>(
    srq: &'a SrqHandle,
    cq: Option<&'a CqHandle>,
    role: Role,
) -> Result<(&'a CqHandle, Receiver)> {
    let user = SrqUser { srqn: srq.number(), takes_datagrams: role.is_datagram() };
    let problem = match (&srq.0.reports, cq) {
        (Reports::OnItsCq(attachment), _) if !matches!(attachment.queue, Queue::PlainSrq(_)) => {
            "is an XRC SRQ, which only XRC targets deliver to"
        }
        (Reports::OnItsCq(attachment), None) => return Ok((&attachment.cq, Receiver::Srq(user))),
        (Reports::ByQp(completer), Some(cq)) => {
            return Ok((cq, Receiver::SrqOfManyCqs(user, completer.clone())));
        }
        (Reports::OnItsCq(_), Some(_)) => "has a CQ of its own",
        (Reports::ByQp(_), None) => "has no CQ, so each of its QPs must name one",
    };
    Err(Error::Invalid(format!("SRQ {} {problem}", srq.number())))
}

fn own_route(queue: &ReceiveQueue, role: Role) -> Route {
    Route::Receiver(Receiver::Own { wr_ids: queue.wr_ids.clone(), takes_datagrams: role.is_datagram() })
}

/// Requests that share one doorbell, which rings when this is dropped.
pub(crate) struct Batch<'a> {
    queue: &'a mut SendQueue,
    posted: bool,
}

impl Batch<'_> {
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        request: &SendRequest<'_>,
        transport: &Transport<'_>,
    ) -> Result<(), PostError> {
        self.queue.append(request, transport).map(|()| self.posted = true)
    }
}

impl Drop for Batch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.posted {
            self.queue.ring_doorbell();
        }
    }
}

impl std::fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Batch").field("posted", &self.posted).finish_non_exhaustive()
    }
}
