//! A QP with its work queues, of whatever transport.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::context::Fixed;
use super::receive_queue::{self, Origin, ReceiveQueue, ReceiveQueueConfig};
use super::request::Payload;
use super::send_queue::{SendQueue, Shape};
use super::{
    Control, QpAttributes, QpState, Receives, Role, SendQueueConfig, SendRequest, Service, Transport, opcode,
};
use crate::context::{BlueFlame, Object, Parent, Uar, pages_of};
use crate::dma::{DoorbellRecord, PAGE};
use crate::error::{Error, PostError, Result};
use crate::ids::Srqn;
use crate::mr::{Destination, FastRegion, Pending, Piece, ProtectionDomain, RemoteAddress};
use crate::owner::{Kind, Spec};
use crate::srq::SrqHandle;
use crate::sync::lock;
use crate::wq::{CqHandle, Queue, Receiver, Route, SrqUser};

/// What a new QP is made from, like verbs' `ibv_qp_init_attr`.
pub(crate) struct QpInit<'a> {
    pub(crate) pd: &'a ProtectionDomain,
    pub(crate) cq: &'a CqHandle,
    pub(crate) role: Role,
    pub(crate) sends: SendQueueConfig,
    pub(crate) receives: Option<Receives<'a>>,
    /// For QP0 and QP1, whose numbers are fixed: the place among them.
    pub(crate) special_qp: Option<u8>,
}

/// Requests for fast regions, by their place in the send queue.
type Registrations = Mutex<VecDeque<(u32, Pending)>>;

pub(crate) struct Queues {
    sends: SendQueue,
    receives: Option<ReceiveQueue>,
    /// `None` unless the QP was created for fast registration. The QP's object holds it too.
    registrations: Option<Arc<Registrations>>,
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
        Self::new(QpInit {
            pd,
            cq,
            role: Role::two_way(service),
            sends,
            receives: Some(receives),
            special_qp: None,
        })
    }

    pub(crate) fn new(init: QpInit<'_>) -> Result<Self> {
        let QpInit { pd, cq, role, sends, receives, special_qp } = init;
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
        (fixed.fast_registration, fixed.is_qp0) =
            (sends.fast_registration, matches!(special_qp, Some(0 | 1)));
        // The send CQ comes first: the QP rings its doorbell in that CQ's page, unless it gets a BlueFlame register.
        let mut parents: Vec<Arc<dyn Parent>> = vec![cq.0.clone(), pd.0.clone()];
        match origin {
            Some(Origin::Own { cq, .. }) => {
                fixed.receive_cqn = cq.number();
                parents.push(cq.0.clone());
            }
            Some(Origin::Shared(srq)) => {
                (fixed.srqn, fixed.receive_cqn) =
                    (Some(plain_srqn(srq)?.get()), srq.0.attachment.cq.number());
                parents.push(srq.0.clone());
            }
            None => {}
        }
        let blueflame = device.bar2.blueflame.is_some();
        let spec = Spec { special_qp, blueflame, ..Spec::new(Kind::Qp, pages_of(&memory, PAGE)) };
        let mut object = Object::new(device, spec, parents)?;
        let registrations = sends.fast_registration.then(Arc::default);
        object.hold((memory.clone(), receive, registrations.clone()));

        let (doorbell, blueflame) = (Uar::of(&object).send_doorbell()?, BlueFlame::of(&object));
        let mut control = Control::new(object, fixed);
        let (qpn, takes_datagrams) = (control.qpn(), role.is_datagram());
        let sends = SendQueue::new(memory.clone(), send_offset, shape, doorbell, blueflame, qpn);
        control.sends =
            Some(cq.attach(Queue::Sender(qpn), Route::Sender(sends.wr_ids.clone()), shape.depth.into())?);
        let mut queues = Self { sends, receives: None, registrations, control };
        if let Some((cq, depth, shape, record)) = own {
            let queue = ReceiveQueue::new(memory, receive_offset, shape, depth, record);
            queues.control.receives =
                Some(cq.attach(Queue::Receiver(qpn), own_route(&queue, role), depth.into())?);
            queues.receives = Some(queue);
        } else if let Some(Origin::Shared(srq)) = origin {
            let route = Route::Receiver(Receiver::Srq(SrqUser { srqn: srq.number(), takes_datagrams }));
            // The SRQ has claimed the room already.
            queues.control.receives = Some(srq.0.attachment.cq.attach(Queue::Receiver(qpn), route, 0)?);
        }
        Ok(queues)
    }

    pub(crate) fn modify(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
        self.control.modify(to, attributes)?;
        self.sends.is_open |= matches!(to, QpState::ReadyToSend | QpState::Error);
        self.receives.iter_mut().for_each(|queue| queue.is_open = true);
        if to == QpState::Reset {
            self.release_registrations();
            self.registrations.iter().for_each(|pending| lock(pending).clear());
            self.sends.restart();
            self.control
                .sends
                .iter()
                .for_each(|attachment| attachment.restart(Route::Sender(self.sends.wr_ids.clone())));
            if let (Some(queue), Some(attachment)) = (&mut self.receives, &self.control.receives) {
                queue.restart();
                attachment.restart(own_route(queue, self.control.role()));
            }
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
        let request =
            SendRequest::new(wr_id, opcode::INVALIDATE, Payload::Invalidate { key: fast.key() }, None);
        let (registrations, index) = self.post_for_region(&request)?;
        lock(&registrations).push_back((index, pending));
        Ok(())
    }

    /// Gives the place for what the request holds, and its index.
    fn post_for_region(&mut self, request: &SendRequest<'_>) -> Result<(Arc<Registrations>, u32)> {
        let (qpn, index) = (self.control.qpn(), self.sends.head);
        let unable = || Error::Invalid(format!("QP {qpn} was created without fast registration"));
        let registrations = self.registrations.clone().ok_or_else(unable)?;
        self.post(request, &Transport::Reliable { flags: 0 })?;
        Ok((registrations, index))
    }

    /// Lets go of what completed requests for fast regions were holding.
    pub(crate) fn release_registrations(&self) {
        let Some(mut waiting) = self.registrations.as_deref().map(lock) else { return };
        while let Some(succeeded) = waiting.front().and_then(|&(index, _)| self.sends.wr_ids.verdict(index)) {
            waiting.pop_front().into_iter().filter(|_| succeeded).for_each(|(_, pending)| pending.succeed());
        }
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        self.release_registrations();
    }
}

fn plain_srqn(srq: &SrqHandle) -> Result<Srqn> {
    match srq.0.attachment.queue {
        Queue::PlainSrq(srqn) => Ok(srqn),
        _ => Err(Error::Invalid(format!(
            "SRQ {} is an XRC SRQ, which only XRC targets deliver to",
            srq.number()
        ))),
    }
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
