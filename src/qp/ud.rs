//! Unreliable datagrams (UD), and multicast.

use super::{
    Batch, Control, Controlled, DatagramAddress, QpAttributes, QpReceiveBatch, QpState, QueuePair, Queues,
    Receives, SendQueueConfig, SendRequest, Service, Transport,
};
use crate::addresses::Gid;
use crate::error::{PostError, Result};
use crate::mr::{Destination, ProtectionDomain};
use crate::owner::Membership;
use crate::wq::CqHandle;

/// An unreliable datagram (UD) QP. It sends single packets to any other, and needs no peer to connect.
/// Every receive starts with [`Grh::BYTES`](crate::Grh::BYTES) that are not payload.
///
/// See [`QueuePair`] for its states.
#[doc(alias = "IBV_QPT_UD")]
pub struct UdQp(pub(crate) Queues);

impl UdQp {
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
        Queues::two_way(Service::Ud, pd, cq.as_ref(), receives.into(), sends).map(Self)
    }

    /// Posts one request and rings the doorbell.
    ///
    /// # Errors
    /// If the QP is not ready to send, its queue is full, or it cannot carry the request.
    #[doc(alias = "ibv_post_send")]
    #[inline(always)]
    pub fn post(&mut self, to: DatagramAddress<'_>, request: SendRequest<'_>) -> Result<(), PostError> {
        self.0.post(&request, &Transport::Datagram(to))
    }

    /// Starts a run of requests that share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> UdBatch<'_> {
        UdBatch(self.0.batch())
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

    /// Makes the QP receive what is sent to a multicast group, until it detaches or is dropped. A switch sends
    /// the group's packets only to ports that have also joined it at the subnet administrator.
    ///
    /// # Errors
    /// [`Invalid`](crate::Error::Invalid) if `group` is no multicast GID or the QP is in the reset state,
    /// [`Exhausted`](crate::Error::Exhausted), or a failed command.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach(&mut self, group: Gid) -> Result<()> {
        self.0.control.set_membership(group, Membership::Attached)
    }

    /// Undoes [`UdQp::attach`].
    ///
    /// # Errors
    /// [`Invalid`](crate::Error::Invalid) if the QP is not attached to `group`, or a failed command.
    pub fn detach(&mut self, group: Gid) -> Result<()> {
        self.0.control.set_membership(group, Membership::Detached)
    }
}

impl Controlled for UdQp {
    fn control(&self) -> &Control {
        &self.0.control
    }

    fn change(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
        self.0.modify(to, attributes)
    }
}

impl QueuePair for UdQp {}

debug_by!(UdQp: number);

/// Requests whose doorbell rings when this is dropped. The card may start on them earlier.
#[derive(Debug)]
pub struct UdBatch<'a>(Batch<'a>);

impl UdBatch<'_> {
    /// Like [`UdQp::post`].
    ///
    /// # Errors
    /// As there. The batch's earlier requests stand.
    #[inline(always)]
    pub fn post(&mut self, to: DatagramAddress<'_>, request: SendRequest<'_>) -> Result<(), PostError> {
        self.0.post(&request, &Transport::Datagram(to))
    }
}
