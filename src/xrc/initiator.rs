//! The sending end of an XRC connection.

use super::domain::require_xrc;
use crate::error::{PostError, Result};
use crate::ids::Srqn;
use crate::mr::ProtectionDomain;
use crate::qp::{
    Batch, Control, ControlSegment, Controlled, QpAttributes, QpInit, QpState, QueuePair, Queues, Role,
    SendQueueConfig, SendRequest, Service, Transport,
};
use crate::wq::CqHandle;

pub(crate) const INITIATOR: Role = Role { service: Service::Xrc, requester: true, responder: false };

/// The one difference from an RC WQE: the remote srqn, above the flags in the control segment's third dword.
/// Every kind of request needs it.
#[inline(always)]
pub(crate) fn address(srqn: Srqn) -> Transport<'static> {
    Transport::Reliable { flags: ControlSegment::REMOTE_SRQN.place(srqn.get()) }
}

/// Sends to any SRQ in the domain of the [`XrcTarget`](crate::XrcTarget) that it is connected to. See
/// [`QueuePair`] for connecting it. It receives nothing.
#[doc(alias("IBV_QPT_XRC_SEND", "xrc_ini"))]
pub struct XrcInitiator(Queues);

impl XrcInitiator {
    /// Creates an initiator that sends from the regions of `pd`, and whose sends complete on `cq`.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange) for a size beyond the card's limits,
    /// [`NoRoomInCq`](crate::Error::NoRoomInCq), or [`Exhausted`](crate::Error::Exhausted).
    pub fn new(pd: &ProtectionDomain, cq: &impl AsRef<CqHandle>, sends: SendQueueConfig) -> Result<Self> {
        require_xrc(pd.context().caps().features)?;
        Queues::new(QpInit { pd, cq: cq.as_ref(), role: INITIATOR, sends, receives: None, mlx: None })
            .map(Self)
    }

    /// Posts one request for the remote SRQ `srqn`, and rings the doorbell.
    ///
    /// ```
    /// # use mlx4_vfio::{SendRequest, Srqn, XrcInitiator};
    /// # fn send(initiator: &mut XrcInitiator, srqn: Srqn) {
    /// let posted = initiator.post(srqn, SendRequest::inline(7, b"hello"));
    /// # }
    /// ```
    ///
    /// There is no way to leave the SRQ out:
    ///
    /// ```compile_fail,E0061
    /// # use mlx4_vfio::{SendRequest, Srqn, XrcInitiator};
    /// # fn send(initiator: &mut XrcInitiator, srqn: Srqn) {
    /// let posted = initiator.post(SendRequest::inline(7, b"hello"));
    /// # }
    /// ```
    ///
    /// # Errors
    /// If the QP is not connected, its queue is full, or the request is larger than it was created for.
    #[inline(always)]
    pub fn post(&mut self, srqn: Srqn, request: SendRequest<'_>) -> Result<(), PostError> {
        self.0.post(&request, &address(srqn))
    }

    /// Starts a run of requests that share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> XrcBatch<'_> {
        XrcBatch(self.0.batch())
    }
}

impl Controlled for XrcInitiator {
    fn control(&self) -> &Control {
        &self.0.control
    }

    fn change(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
        self.0.modify(to, attributes)
    }
}

impl QueuePair for XrcInitiator {}

debug_by!(XrcInitiator: number);

/// Requests whose doorbell rings when this is dropped. The card may start on them earlier.
#[derive(Debug)]
pub struct XrcBatch<'a>(Batch<'a>);

impl XrcBatch<'_> {
    /// Like [`XrcInitiator::post`].
    ///
    /// # Errors
    /// As there. The batch's earlier requests stand.
    #[inline(always)]
    pub fn post(&mut self, srqn: Srqn, request: SendRequest<'_>) -> Result<(), PostError> {
        self.0.post(&request, &address(srqn))
    }
}
