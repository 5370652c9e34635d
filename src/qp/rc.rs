//! The reliable connection (RC): one QP at each end, and one receive queue behind each QP.

use super::{
    Batch, Control, Controlled, QpAttributes, QpState, QueuePair, Role, SendQueueConfig, SendRequest, Sender,
};
use crate::error::{PostError, Result};
use crate::ledger::CqHandle;
use crate::mr::ProtectionDomain;
use crate::srq::SrqHandle;

const RC: Role = Role { service_type: 0, number_tag: 0, requester: true, responder: true };

/// One end of a reliable connection. See [`QueuePair`] for connecting it.
pub struct RcQp(Sender);

impl RcQp {
    /// Creates a QP whose sends complete on `cq`, and whose receives come from the plain SRQ `srq` and
    /// complete on that SRQ's CQ.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange) for a size beyond the card's limits,
    /// [`NoRoomInCq`](crate::Error::NoRoomInCq), [`Exhausted`](crate::Error::Exhausted), or
    /// [`Invalid`](crate::Error::Invalid) for an XRC SRQ.
    pub fn new(
        pd: &ProtectionDomain,
        cq: &impl AsRef<CqHandle>,
        srq: &impl AsRef<SrqHandle>,
        config: SendQueueConfig,
    ) -> Result<Self> {
        let mut sender = Sender::new(pd, cq.as_ref(), RC, config)?;
        sender.control.receive_from(srq.as_ref())?;
        Ok(Self(sender))
    }

    /// Posts one request and rings the doorbell.
    ///
    /// # Errors
    /// If the QP is not connected, its queue is full, or the request is larger than it was created for.
    #[inline(always)]
    pub fn post(&mut self, request: SendRequest<'_>) -> Result<(), PostError> {
        self.0.post(&request, 0)
    }

    /// Starts a run of requests that share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> RcBatch<'_> {
        RcBatch(self.0.batch())
    }
}

impl Controlled for RcQp {
    fn control(&self) -> &Control {
        &self.0.control
    }

    fn change(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
        self.0.modify(to, attributes)
    }
}

impl QueuePair for RcQp {}

debug_by!(RcQp: number);

/// Requests whose doorbell rings when this is dropped. The card may start on them earlier.
#[derive(Debug)]
pub struct RcBatch<'a>(Batch<'a>);

impl RcBatch<'_> {
    /// Like [`RcQp::post`].
    ///
    /// # Errors
    /// As there. The batch's earlier requests stand.
    #[inline(always)]
    pub fn post(&mut self, request: SendRequest<'_>) -> Result<(), PostError> {
        self.0.post(&request, 0)
    }
}
