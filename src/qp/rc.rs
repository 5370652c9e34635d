//! Reliable connections (RC).

use std::ops::Range;

use super::{
    Batch, Control, Controlled, QpAttributes, QpReceiveBatch, QpState, QueuePair, Queues, Receives,
    SendQueueConfig, SendRequest, Service, Transport,
};
use crate::error::{PostError, Result};
use crate::mr::{
    Destination, FastRegion, MemoryWindow, Piece, ProtectionDomain, RemoteAccess, RemoteAddress,
};
use crate::wq::CqHandle;

/// One end of a reliable connection (RC). It carries every kind of request.
///
/// See [`QueuePair`] for its states.
#[doc(alias = "IBV_QPT_RC")]
pub struct RcQp(pub(crate) Queues);

impl RcQp {
    /// Creates a QP whose sends complete on `cq`. `receives` is a plain SRQ, or [`Receives::own`].
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange) for a size beyond the card's limits,
    /// [`NoRoomInCq`](crate::Error::NoRoomInCq), [`Exhausted`](crate::Error::Exhausted), or
    /// [`Invalid`](crate::Error::Invalid) for an XRC SRQ.
    pub fn new<'a>(
        pd: &'a ProtectionDomain,
        cq: &'a impl AsRef<CqHandle>,
        receives: impl Into<Receives<'a>>,
        sends: SendQueueConfig,
    ) -> Result<Self> {
        Queues::two_way(Service::Rc, pd, cq.as_ref(), receives.into(), sends).map(Self)
    }

    /// Posts one request and rings the doorbell.
    ///
    /// # Errors
    /// If the QP is not ready to send, its queue is full, or it cannot carry the request.
    #[doc(alias = "ibv_post_send")]
    #[inline(always)]
    pub fn post(&mut self, request: SendRequest<'_>) -> Result<(), PostError> {
        self.0.post(&request, &Transport::Reliable { flags: 0 })
    }

    /// Starts a run of requests that share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> RcBatch<'_> {
        RcBatch(self.0.batch())
    }

    /// Posts one receive to the QP's own queue. Its message fills `buffers` in order.
    ///
    /// # Errors
    /// If the QP has an SRQ instead, is in the reset state or is full, or if the list is too long.
    #[doc(alias = "ibv_post_recv")]
    #[inline(always)]
    pub fn post_receive(&mut self, token: u64, buffers: &[Destination]) -> Result<(), PostError> {
        self.0.post_receive(token, buffers)
    }

    /// Starts a chain of receives that the card is told of together.
    ///
    /// # Errors
    /// If the QP has an SRQ instead.
    #[inline(always)]
    pub fn receive_batch(&mut self) -> Result<QpReceiveBatch<'_>, PostError> {
        self.0.receive_batch()
    }

    /// Posts a signaled request that points `window` at the bytes `part` of its region, under a new key. Later requests
    /// of this QP wait for it, so the address can be sent to the peer at once.
    ///
    /// # Errors
    /// If the bytes are out of bounds, or the post fails. The key then stays as it was.
    #[doc(alias = "ibv_bind_mw")]
    pub fn bind(
        &mut self,
        token: u64,
        window: &mut MemoryWindow,
        part: Range<usize>,
        access: RemoteAccess,
    ) -> Result<RemoteAddress> {
        self.0.bind(token, window, part, access)
    }

    /// Posts a signaled request that points `fast` at `piece`, under a new key. Later requests of this QP wait
    /// for it, so the address can be sent to the peer at once.
    ///
    /// The piece's memory is kept, even if its region is dropped, until `fast` is dropped or a later request
    /// for it is seen to have succeeded.
    ///
    /// # Errors
    /// If the QP was created without [`fast_registration`](SendQueueConfig::fast_registration), the piece is
    /// out of bounds or too large for `fast`, or the post fails. The key then stays as it was.
    pub fn register(&mut self, token: u64, fast: &mut FastRegion, piece: Piece<'_>) -> Result<RemoteAddress> {
        self.0.register(token, fast, piece)
    }

    /// Posts a signaled request that ends the access which `fast` gives.
    ///
    /// # Errors
    /// As for [`RcQp::register`].
    pub fn invalidate(&mut self, token: u64, fast: &mut FastRegion) -> Result<()> {
        self.0.invalidate(token, fast)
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
        self.0.post(&request, &Transport::Reliable { flags: 0 })
    }
}
