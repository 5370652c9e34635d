//! A QP that has a send queue, of whatever transport.

use super::send_queue::{SendQueue, Shape};
use super::{Control, QpAttributes, QpState, Role, SendQueueConfig, SendRequest};
use crate::error::{PostError, Result};
use crate::ledger::{CqHandle, Queue, Route};
use crate::mr::ProtectionDomain;

pub(crate) struct Sender {
    queue: SendQueue,
    pub(crate) control: Control,
}

impl Sender {
    pub(crate) fn new(
        pd: &ProtectionDomain,
        cq: &CqHandle,
        role: Role,
        config: SendQueueConfig,
    ) -> Result<Self> {
        let shape = Shape::new(config, &pd.hca().caps)?;
        let (memory, mtt) = pd.hca().ring_memory(shape.slots as usize * shape.stride)?;
        let mut control = Control::new(pd, cq, role, (mtt, shape.slots, shape.stride))?;
        let queue = SendQueue::new(memory, shape, cq.0.uar.send_doorbell()?, control.qpn());
        let route = Route::Sends(queue.ledger.clone());
        control.sends = Some(cq.join(Queue::Sender(control.qpn()), route, shape.depth.into())?);
        Ok(Self { queue, control })
    }

    pub(crate) fn modify(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
        self.control.modify(to, attributes)?;
        match to {
            QpState::ReadyToSend | QpState::Error => self.queue.open(),
            QpState::Reset => {
                self.queue.restart();
                self.control
                    .sends
                    .iter()
                    .for_each(|membership| membership.restart(self.queue.ledger.clone()));
            }
            _ => {}
        }
        Ok(())
    }

    /// `transport_flags` goes into the third dword of the control segment.
    #[inline(always)]
    pub(crate) fn post(&mut self, request: &SendRequest<'_>, transport_flags: u32) -> Result<(), PostError> {
        self.queue.append(request, transport_flags).map(|()| self.queue.ring_doorbell())
    }

    #[inline(always)]
    pub(crate) fn batch(&mut self) -> Batch<'_> {
        Batch { queue: &mut self.queue, posted: false }
    }
}

/// Requests that share one doorbell, which rings when this is dropped.
pub(crate) struct Batch<'a> {
    queue: &'a mut SendQueue,
    posted: bool,
}

impl Batch<'_> {
    #[inline(always)]
    pub(crate) fn post(&mut self, request: &SendRequest<'_>, transport_flags: u32) -> Result<(), PostError> {
        self.queue.append(request, transport_flags).map(|()| self.posted = true)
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
