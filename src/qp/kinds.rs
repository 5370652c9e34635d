//! The QPs that both send and receive: RC, UC and UD. They differ only in their service and their transport.

use super::{
    Batch, Control, Controlled, DatagramAddress, Plan, QpAttributes, QpState, QueuePair, Queues, Receives,
    Role, SendQueueConfig, SendRequest, Service, Transport,
};
use crate::addresses::Gid;
use crate::error::{PostError, Result};
use crate::ledger::CqHandle;
use crate::mr::{Destination, FastRegion, Piece, ProtectionDomain, RemoteAddress};

macro_rules! queue_pair {
    ($(#[doc = $doc:literal])+ $qp:ident, $batch:ident, $service:ident, |$($to:ident: $address:ty)?| $transport:expr) => {
        $(#[doc = $doc])+
        ///
        /// See [`QueuePair`] for its states.
        pub struct $qp(pub(crate) Queues);

        impl $qp {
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
                let (role, receives) = (Role::two_way(Service::$service), Some(receives.into()));
                Queues::new(Plan { pd, cq: cq.as_ref(), role, sends, receives, number: None }).map(Self)
            }

            /// Posts one request and rings the doorbell.
            ///
            /// # Errors
            /// If the QP is not ready to send, its queue is full, or it cannot carry the request.
            #[inline(always)]
            pub fn post(&mut self, $($to: $address,)? request: SendRequest<'_>) -> Result<(), PostError> {
                self.0.post(&request, &$transport)
            }

            /// Starts a run of requests that share one doorbell.
            #[inline(always)]
            pub fn batch(&mut self) -> $batch<'_> {
                $batch(self.0.batch())
            }

            /// Posts one receive to the QP's own queue. Its message fills `buffers` in order.
            ///
            /// # Errors
            /// If the QP has an SRQ instead, is in the reset state or is full, or if the list is too long.
            #[inline(always)]
            pub fn post_receive(&mut self, token: u64, buffers: &[Destination]) -> Result<(), PostError> {
                self.0.post_receive(token, buffers)
            }
        }

        impl Controlled for $qp {
            fn control(&self) -> &Control {
                &self.0.control
            }

            fn change(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
                self.0.modify(to, attributes)
            }
        }

        impl QueuePair for $qp {}

        debug_by!($qp: number);

        /// Requests whose doorbell rings when this is dropped. The card may start on them earlier.
        #[derive(Debug)]
        pub struct $batch<'a>(Batch<'a>);

        impl $batch<'_> {
            #[doc = concat!("Like [`", stringify!($qp), "::post`].")]
            ///
            /// # Errors
            /// As there. The batch's earlier requests stand.
            #[inline(always)]
            pub fn post(&mut self, $($to: $address,)? request: SendRequest<'_>) -> Result<(), PostError> {
                self.0.post(&request, &$transport)
            }
        }
    };
}

queue_pair! {
    /// One end of a reliable connection (RC). It carries every kind of request.
    RcQp, RcBatch, Rc, | | Transport::Reliable { flags: 0 }
}

queue_pair! {
    /// One end of an unreliable connection (UC). It carries sends and writes, and a message that is lost, or
    /// finds no receive, is dropped without a word.
    UcQp, UcBatch, Uc, | | Transport::Unreliable
}

queue_pair! {
    /// An unreliable datagram (UD) QP. It sends single packets to any other, and needs no peer to connect.
    /// Every receive starts with [`Grh::BYTES`](crate::Grh::BYTES) that are not payload.
    UdQp, UdBatch, Ud, |to: DatagramAddress<'_>| Transport::Datagram(to)
}

impl RcQp {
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

impl UdQp {
    /// Makes the QP receive what is sent to a multicast group, until it detaches or is dropped. A switch sends
    /// the group's packets only to ports that have also joined it at the subnet administrator.
    ///
    /// # Errors
    /// [`Invalid`](crate::Error::Invalid) if `group` is no multicast GID or the QP is in the reset state,
    /// [`Exhausted`](crate::Error::Exhausted), or a failed command.
    pub fn attach(&mut self, group: Gid) -> Result<()> {
        self.0.control.attach(group)
    }

    /// Undoes [`UdQp::attach`].
    ///
    /// # Errors
    /// [`Invalid`](crate::Error::Invalid) if the QP is not attached to `group`, or a failed command.
    pub fn detach(&mut self, group: Gid) -> Result<()> {
        self.0.control.detach(group)
    }
}
