//! Unreliable connections (UC).

use super::{
    Batch, Control, Controlled, QpAttributes, QpReceiveBatch, QpState, QueuePair, Queues, Receives,
    SendQueueConfig, SendRequest, Service, Transport,
};
use crate::error::{PostError, Result};
use crate::mr::{Destination, ProtectionDomain};
use crate::wq::CqHandle;

/// One end of an unreliable connection (UC). It carries sends and writes, and a message that is lost, or
/// finds no receive, is dropped without a word.
///
/// See [`QueuePair`] for its states.
#[doc(alias = "IBV_QPT_UC")]
pub struct UcQp(pub(crate) Queues);

impl UcQp {
    /// Like [`RcQp::new`](crate::RcQp::new).
    ///
    /// # Errors
    /// As there.
    pub fn new<'a>(
        pd: &'a ProtectionDomain,
        cq: &'a impl AsRef<CqHandle>,
        receives: impl Into<Receives<'a>>,
        sends: SendQueueConfig,
    ) -> Result<Self> {
        Queues::two_way(Service::Uc, pd, cq.as_ref(), receives.into(), sends).map(Self)
    }

    /// Posts one request and rings the doorbell.
    ///
    /// # Errors
    /// If the QP is not ready to send, its queue is full, or it cannot carry the request.
    #[doc(alias = "ibv_post_send")]
    #[inline(always)]
    pub fn post(&mut self, request: SendRequest<'_>) -> Result<(), PostError> {
        self.0.post(&request, &Transport::Unreliable)
    }

    /// Starts a run of requests that share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> UcBatch<'_> {
        UcBatch(self.0.batch())
    }

    /// Like [`RcQp::post_receive`](crate::RcQp::post_receive).
    ///
    /// # Errors
    /// As there.
    #[doc(alias = "ibv_post_recv")]
    #[inline(always)]
    pub fn post_receive(&mut self, token: u64, buffers: &[Destination]) -> Result<(), PostError> {
        self.0.post_receive(token, buffers)
    }

    /// Like [`RcQp::receive_batch`](crate::RcQp::receive_batch).
    ///
    /// # Errors
    /// As there.
    #[inline(always)]
    pub fn receive_batch(&mut self) -> Result<QpReceiveBatch<'_>, PostError> {
        self.0.receive_batch()
    }
}

impl Controlled for UcQp {
    fn control(&self) -> &Control {
        &self.0.control
    }

    fn change(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
        self.0.modify(to, attributes)
    }
}

impl QueuePair for UcQp {}

debug_by!(UcQp: number);

/// Requests whose doorbell rings when this is dropped. The card may start on them earlier.
#[derive(Debug)]
pub struct UcBatch<'a>(Batch<'a>);

impl UcBatch<'_> {
    /// Like [`UcQp::post`].
    ///
    /// # Errors
    /// As there. The batch's earlier requests stand.
    #[inline(always)]
    pub fn post(&mut self, request: SendRequest<'_>) -> Result<(), PostError> {
        self.0.post(&request, &Transport::Unreliable)
    }
}
