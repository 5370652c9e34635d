//! Changes to a CQ's queues that its poller has yet to act on, and the room that those queues claim.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::{OrderedLedger, Returner};
use crate::dma::EntryRing;
use crate::icm::Number;
use crate::ids::{MASK_24, Qpn, Srqn};

/// How far ring index `to` is ahead of `from`. The card is told only 24 bits, and no ring is that large.
pub(crate) fn distance(from: u32, to: u32) -> u32 {
    to.wrapping_sub(from) & MASK_24
}

/// Whose a CQ entry is. The kinds have separate number spaces, and no number means "none".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Queue {
    XrcSrq(Srqn),
    PlainSrq(Srqn),
    Sender(Qpn),
    /// A QP that receives from a plain SRQ. The entries are the SRQ's.
    SrqUser(Qpn),
    /// A QP's own receive queue.
    Receiver(Qpn),
}

/// Where the poller takes a queue's entries.
pub(crate) enum Route {
    Srq(Returner),
    Sender(Arc<OrderedLedger>),
    Receiver(Receiver),
}

impl Route {
    /// The CQ holds no more entries from before the queue was reset.
    pub(crate) fn clear_stale(&self) {
        if let Self::Sender(ledger) | Self::Receiver(Receiver { supply: Supply::Own(ledger), .. }) = self {
            ledger.clear_stale();
        }
    }
}

pub(crate) struct Receiver {
    pub(crate) supply: Supply,
    pub(crate) takes_datagrams: bool,
}

/// Where a QP's receives come from.
pub(crate) enum Supply {
    Srq(Srqn),
    Own(Arc<OrderedLedger>),
}

/// "Discard this queue's entries before that index, then route the rest like so."
#[derive(Default)]
pub(crate) struct Note {
    pub(crate) discard_before: Option<u32>,
    pub(crate) route: Option<Route>,
}

/// What a queue that has left still holds, for as long as the ring may have entries of its own.
pub(super) struct Remains {
    pub(super) queue: Queue,
    /// All its entries lie before this index.
    pub(super) end: u32,
    pub(super) room: u64,
    /// A reused number would claim those entries.
    pub(super) _number: Option<Arc<Number>>,
}

pub(crate) struct Inbox {
    pub(crate) notes: BTreeMap<Queue, Note>,
    /// In the order of their ends.
    pub(super) remains: VecDeque<Remains>,
    /// Only its owner bits are read from here.
    pub(super) ring: EntryRing,
    /// How many entries the CQ's queues could fill.
    pub(super) claimed: u64,
    overcommit: bool,
    /// Nobody will poll again.
    pub(super) abandoned: bool,
}

impl Inbox {
    pub(super) fn new(ring: EntryRing, overcommit: bool) -> Self {
        Self {
            notes: BTreeMap::new(),
            remains: VecDeque::new(),
            ring,
            claimed: 0,
            overcommit,
            abandoned: false,
        }
    }

    /// How many entries a further queue may claim.
    pub(super) fn free(&self) -> u64 {
        if self.overcommit { u64::MAX } else { u64::from(self.ring.entries() - 1) - self.claimed }
    }

    pub(crate) fn least_capacity(&self) -> u64 {
        if self.overcommit { 0 } else { self.claimed }
    }

    /// After a resize, which moves each waiting entry one place up.
    pub(crate) fn replace_ring(&mut self, ring: EntryRing) {
        self.ring = ring;
        self.remains.iter_mut().for_each(|remains| remains.end = remains.end.wrapping_add(1));
    }

    /// Frees what the consumer, at `index`, has moved past.
    pub(crate) fn release_consumed(&mut self, index: u32) {
        let entries = self.ring.entries();
        let consumed = |remains: &mut Remains| !(1..=entries).contains(&distance(index, remains.end));
        while let Some(Remains { queue, room, .. }) = self.remains.pop_front_if(consumed) {
            self.claimed -= room;
            if let Queue::SrqUser(_) = queue {
                self.notes.insert(queue, Note::default());
            }
        }
    }

    /// Frees what cleaning has dealt with. The entries that it kept may have moved up, as far as `top`.
    pub(crate) fn release_cleaned(&mut self, index: u32, top: u32) {
        self.remains.retain_mut(|remains| {
            let keep = matches!(remains.queue, Queue::SrqUser(_));
            if !keep {
                self.claimed -= remains.room;
            } else if distance(index, remains.end) < distance(index, top) {
                remains.end = top;
            }
            keep
        });
    }

    pub(super) fn needs_poller(&self) -> bool {
        !self.notes.is_empty() || !self.remains.is_empty()
    }
}
