//! A QP of any kind, in three parts.
#![allow(unsafe_code)]

use super::{AttributeMask, Membership};
use crate::qp::{self, Control, Origin, Queues, Role, Service, Transport, follow_state};
use crate::xrc::{self, INITIATOR, require_xrc};
use crate::{
    CqHandle, DatagramAddress, Gid, PostError, ProtectionDomain, QpAttributes, QpReceiveBatch, QpState,
    QpStatus, Qpn, ReceiveQueueConfig, Receives, Result, SendQueueConfig, SendRequest, SrqHandle, Srqn,
    XrcTarget,
};

/// Where the receives of a [`Qp`] come from, and the CQ on which they complete.
#[derive(Clone, Copy, Debug)]
pub enum ReceiveSource<'a> {
    /// A queue of its own.
    Own(ReceiveQueueConfig, &'a CqHandle),
    /// A plain SRQ that [`SrqQueue::new`](super::SrqQueue::new) made.
    Srq(&'a SrqHandle, &'a CqHandle),
}

/// The kinds of QP that have a send queue.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names are those of the safe types")]
pub enum QpType<'a> {
    Rc(ReceiveSource<'a>),
    Uc(ReceiveSource<'a>),
    Ud(ReceiveSource<'a>),
    XrcInitiator,
}

/// What a [`Qp`] is made from.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "ibv_qp_init_attr")]
pub struct QpInit<'a> {
    /// Its kind.
    pub kind: QpType<'a>,
    /// The domain of the regions that it uses.
    pub pd: &'a ProtectionDomain,
    /// Where its sends complete.
    pub send_cq: &'a CqHandle,
    /// The least size of its send queue.
    pub sends: SendQueueConfig,
}

/// What the queues of a [`Qp`] hold: all that their rings have room for. Their CQs must allow
/// [overcommitment](crate::CqConfig::overcommit), since they have claimed only what was asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of verbs")]
#[doc(alias = "ibv_qp_cap")]
#[repr(C)]
pub struct Granted {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

/// A QP whose parts can be used by different threads at once. It lasts for as long as `control` does.
#[derive(Debug)]
pub struct Qp {
    /// Its states and its end.
    pub control: QpControl,
    /// An XRC target has none.
    pub sends: Option<SendQueue>,
    /// Unless it has an SRQ, or is an XRC QP.
    pub receives: Option<RecvQueue>,
    /// The sizes of those.
    pub granted: Granted,
}

impl Qp {
    /// Creates a QP in the reset state. As under rdma-core, it takes receives even there.
    ///
    /// # Errors
    /// Those of [`RcQp::new`](crate::RcQp::new).
    #[doc(alias = "ibv_create_qp")]
    pub fn new(QpInit { kind, pd, send_cq: cq, sends }: QpInit<'_>) -> Result<Self> {
        let (role, source) = match kind {
            QpType::Rc(source) => (Role::two_way(Service::Rc), Some(source)),
            QpType::Uc(source) => (Role::two_way(Service::Uc), Some(source)),
            QpType::Ud(source) => (Role::two_way(Service::Ud), Some(source)),
            QpType::XrcInitiator => (require_xrc(pd.context().caps().features).map(|()| INITIATOR)?, None),
        };
        let receives = source.map(|source| match source {
            ReceiveSource::Own(config, cq) => Receives::own(cq, config),
            ReceiveSource::Srq(srq, cq) => Receives(Origin::Shared(srq, Some(cq))),
        });
        let Queues { mut sends, mut receives, control, .. } =
            Queues::new(qp::QpInit { pd, cq, role, sends, receives, mlx: None })?;
        let [max_send_wr, max_send_sge, max_inline_data] = sends.use_all_slots();
        let mut granted = Granted { max_send_wr, max_send_sge, max_inline_data, ..Granted::default() };
        if let Some(queue) = &mut receives {
            queue.use_all_slots();
            (queue.is_open, granted.max_recv_wr, granted.max_recv_sge) =
                (true, queue.depth, queue.max_buffers());
        }
        Ok(Self {
            control: QpControl(control),
            sends: Some(SendQueue(sends)),
            receives: receives.map(RecvQueue),
            granted,
        })
    }
}

impl From<XrcTarget> for Qp {
    fn from(target: XrcTarget) -> Self {
        Self { control: QpControl(target.0), sends: None, receives: None, granted: Granted::default() }
    }
}

/// The part of a [`Qp`] that talks to the firmware.
pub struct QpControl(Control);

impl QpControl {
    /// The QP's number.
    pub fn number(&self) -> Qpn {
        self.0.qpn()
    }

    /// The state that it was last moved to. The card may have gone on to an error state.
    ///
    /// # Errors
    /// If the card's owner has gone.
    pub fn state(&self) -> Result<QpState> {
        self.0.state()
    }

    /// Makes one change of state, with exactly the attributes that `mask` names. The queues must then be told: see
    /// [`QpControl::follow`].
    ///
    /// # Errors
    /// Those of [`QueuePair::modify`](crate::QueuePair::modify), and [`Invalid`](crate::Error::Invalid) for a mask that
    /// the InfiniBand specification does not allow.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&mut self, to: QpState, attributes: &QpAttributes, mask: AttributeMask) -> Result<()> {
        self.0.modify_some(to, attributes, Some(mask))
    }

    /// Opens the queues, or after a change to the reset state empties them.
    ///
    /// # Safety
    /// They must be this QP's, and it must have just gone to the state `to`. The card would otherwise run stale WQEs.
    pub unsafe fn follow(&self, to: QpState, sends: &mut SendQueue, mut receives: Option<&mut RecvQueue>) {
        follow_state(to, &self.0, &mut sends.0, receives.as_mut().map(|queue| &mut queue.0));
        receives.into_iter().for_each(|queue| queue.0.is_open = true);
    }

    /// Like [`QueuePair::query`](crate::QueuePair::query).
    ///
    /// # Errors
    /// As there.
    pub fn query(&self) -> Result<QpStatus> {
        self.0.query()
    }

    /// Like [`UdQp::attach`](crate::UdQp::attach), or [`detach`](crate::UdQp::detach).
    ///
    /// # Errors
    /// As there.
    pub fn set_membership(&mut self, group: Gid, membership: Membership) -> Result<()> {
        self.0.set_membership(group, membership)
    }
}

debug_by!(QpControl: number);

/// Where a request goes. Each kind of QP has its own.
#[derive(Clone, Copy, Debug)]
pub enum Recipient<'a> {
    /// The peer of an RC QP.
    Rc,
    /// The peer of a UC QP.
    Uc,
    /// For a UD QP.
    Ud(DatagramAddress<'a>),
    /// For an XRC initiator.
    Xrc(Srqn),
}

impl<'a> Recipient<'a> {
    #[inline(always)]
    fn transport(self) -> Transport<'a> {
        match self {
            Self::Rc => Transport::Reliable { flags: 0 },
            Self::Uc => Transport::Unreliable,
            Self::Ud(address) => Transport::Datagram(address),
            Self::Xrc(srqn) => xrc::address(srqn),
        }
    }
}

/// The send queue of a [`Qp`].
pub struct SendQueue(qp::SendQueue);

impl SendQueue {
    /// Posts one request. [`SendQueue::announce`] must follow, or after a chain [`SendQueue::ring_doorbell`].
    ///
    /// # Safety
    /// `to` must be of the QP's kind. The card would otherwise take the WQE's other words for keys and addresses.
    ///
    /// # Errors
    /// As for [`RcQp::post`](crate::RcQp::post).
    #[inline(always)]
    pub unsafe fn append(&mut self, to: Recipient<'_>, request: &SendRequest<'_>) -> Result<(), PostError> {
        self.0.append(request, &to.transport())
    }

    /// Tells the card of the one request that has just been appended: by BlueFlame if it suits that.
    #[inline(always)]
    pub fn announce(&mut self, request: &SendRequest<'_>) {
        self.0.announce(request);
    }

    /// Tells the card of all that has been appended.
    #[inline(always)]
    pub fn ring_doorbell(&self) {
        self.0.ring_doorbell();
    }
}

debug_by!(SendQueue:);

/// The receive queue of a [`Qp`].
pub struct RecvQueue(qp::ReceiveQueue);

impl RecvQueue {
    /// Starts a chain of receives.
    #[inline(always)]
    pub fn batch(&mut self) -> QpReceiveBatch<'_> {
        self.0.batch()
    }
}

debug_by!(RecvQueue:);
