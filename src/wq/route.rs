//! Whose a CQE is, and where the poller takes it.

use std::sync::Arc;

use super::{SrqCompleter, WrIds};
use crate::ids::{Qpn, Srqn};
use crate::sync::Mutex;

pub(crate) type SharedCompleter = Arc<Mutex<SrqCompleter>>;

/// A queue that reports to a CQ. The kinds have separate number spaces, and no number means "none".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Queue {
    XrcSrq(Srqn),
    PlainSrq(Srqn),
    Sender(Qpn),
    /// A QP's receives, from its own queue or from a plain SRQ.
    Receiver(Qpn),
    /// No queue, but the receives that QPs which have gone took from [`Receiver::SrqOfManyCqs`].
    Discarded,
}

/// Where the poller takes a queue's CQEs.
pub(crate) enum Route {
    Srq(SrqCompleter),
    Sender(Arc<WrIds>),
    Receiver(Receiver),
}

impl Route {
    /// The CQ holds no more CQEs from before the queue was reset.
    pub(crate) fn clear_stale(&self) {
        if let Self::Sender(wr_ids) | Self::Receiver(Receiver::Own { wr_ids, .. }) = self {
            wr_ids.clear_stale();
        }
    }
}

/// Where a QP's receives come from.
pub(crate) enum Receiver {
    Srq(SrqUser),
    /// An SRQ whose QPs name their own CQs, as in verbs. So its pollers share a lock.
    SrqOfManyCqs(SrqUser, SharedCompleter),
    Own {
        wr_ids: Arc<WrIds>,
        takes_datagrams: bool,
    },
}

/// A QP that receives from a plain SRQ. Its CQEs do not name the SRQ.
#[derive(Clone, Copy)]
pub(crate) struct SrqUser {
    pub(crate) srqn: Srqn,
    pub(crate) takes_datagrams: bool,
}

/// What becomes of the receives that a QP took from an SRQ, if it goes before they are polled. Each holds a slot.
#[derive(Clone)]
pub(crate) enum Bequest {
    /// They are still delivered, as the SRQ's.
    ToSrq(SrqUser),
    /// As in verbs, they only free their slots.
    Discard(SharedCompleter),
}
