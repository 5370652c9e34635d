//! A QP with its work queues, of whatever transport.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::context::{RingShape, Rings};
use super::receive_queue::{self, ReceiveQueue, ReceiveQueueConfig, Source};
use super::request::Payload;
use super::send_queue::{SendQueue, Shape};
use super::{
    Control, QpAttributes, QpState, Receives, Role, SendQueueConfig, SendRequest, Transport, opcode, wqe,
};
use crate::dma::{PAGE, Record, WorkRing};
use crate::error::{Error, PostError, Result};
use crate::hca::Hca;
use crate::icm::Number;
use crate::ledger::{CqHandle, Queue, Receiver, Route};
use crate::mr::{Destination, FastRegion, Pending, Piece, ProtectionDomain, RemoteAddress};
use crate::sync::lock;

/// The rings of a QP that has no queues. Linux gives it a send ring all the same, and this is that ring.
pub(crate) fn idle_rings(hca: &Hca) -> Result<Rings> {
    const STRIDE: usize = 32;
    let send = RingShape { slots: (PAGE / STRIDE) as u32, stride: STRIDE };
    let (memory, mtt) = hca.ring_memory(PAGE)?;
    wqe::invalidate(&mut WorkRing::<STRIDE>::new(memory, 0, send.slots, STRIDE));
    Ok(Rings { mtt, send, receive: None })
}

/// What a new QP is made from.
pub(crate) struct Plan<'a> {
    pub(crate) pd: &'a ProtectionDomain,
    pub(crate) cq: &'a CqHandle,
    pub(crate) role: Role,
    pub(crate) sends: SendQueueConfig,
    pub(crate) receives: Option<Receives<'a>>,
    /// For QP0 and QP1, whose numbers are fixed.
    pub(crate) number: Option<Number>,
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
    pub(crate) fn new(plan: Plan<'_>) -> Result<Self> {
        let Plan { pd, cq, role, sends, receives, number } = plan;
        let (hca, source) = (pd.hca(), receives.map(|receives| receives.0));
        let shape = Shape::new(sends, role, &hca.caps)?;
        let own = match source {
            Some(Source::Own { cq, config: ReceiveQueueConfig { depth, max_buffers } }) => Some((
                cq,
                depth,
                receive_queue::shape(depth, max_buffers, &hca.caps)?,
                Record::alone(&hca.firmware.dma)?,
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
        let (memory, mtt) = hca.ring_memory(shape.ring.bytes() + receive_bytes)?;

        let mut control = Control::new(pd, cq, role, number, Rings { mtt, send: shape.ring, receive })?;
        let registrations = sends.fast_registration.then(|| control.allow_fast_registration());
        let (own_uar, blueflame) = hca.uars.blueflame().unzip();
        let uar = own_uar.as_ref().unwrap_or(&cq.0.uar);
        control.ring_at(uar);
        let sends = SendQueue::new(
            memory.clone(),
            send_offset,
            shape,
            uar.send_doorbell()?,
            blueflame,
            control.qpn(),
        );
        control.sends = Some(cq.attach(
            Queue::Sender(control.qpn()),
            Route::Sender(sends.ledger.clone()),
            shape.depth.into(),
        )?);
        let mut queues = Self { sends, receives: None, registrations, control };
        if let Some((cq, depth, shape, record)) = own {
            let queue = ReceiveQueue::new(memory, receive_offset, shape, depth, record);
            queues.control.receive_on(cq, own_route(&queue, role), depth)?;
            queues.receives = Some(queue);
        } else if let Some(Source::Shared(srq)) = source {
            queues.control.receive_from(srq)?;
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
                .for_each(|member| member.restart(Route::Sender(self.sends.ledger.clone())));
            if let (Some(queue), Some(member)) = (&mut self.receives, &self.control.receives) {
                queue.restart();
                member.restart(own_route(queue, self.control.role()));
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
    pub(crate) fn post_receive(&mut self, token: u64, buffers: &[Destination]) -> Result<(), PostError> {
        self.receives.as_mut().ok_or(PostError::NoReceiveQueue)?.post(token, buffers)
    }

    pub(super) fn register(
        &mut self,
        token: u64,
        fast: &mut FastRegion,
        piece: Piece<'_>,
    ) -> Result<RemoteAddress> {
        self.release_registrations();
        let (binding, mut pending, registration) =
            fast.prepare(self.control.object(), self.control.qpn(), piece)?;
        let request = SendRequest::new(token, opcode::REGISTER, Payload::Register(&binding), None);
        let (registrations, index) = self.post_for_region(&request)?;
        fast.commit(&binding);
        pending.hold(registration);
        lock(&registrations).push_back((index, pending));
        Ok(binding.remote)
    }

    pub(super) fn invalidate(&mut self, token: u64, fast: &FastRegion) -> Result<()> {
        self.release_registrations();
        let pending = fast.prepare_invalidation(self.control.object(), self.control.qpn())?;
        let request =
            SendRequest::new(token, opcode::INVALIDATE, Payload::Invalidate { key: fast.key() }, None);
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
        while let Some(succeeded) = waiting.front().and_then(|&(index, _)| self.sends.ledger.verdict(index)) {
            waiting.pop_front().into_iter().filter(|_| succeeded).for_each(|(_, pending)| pending.succeed());
        }
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        self.release_registrations();
    }
}

fn own_route(queue: &ReceiveQueue, role: Role) -> Route {
    Route::Receiver(Receiver::Own { ledger: queue.ledger.clone(), takes_datagrams: role.is_datagram() })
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
