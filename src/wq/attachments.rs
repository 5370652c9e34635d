//! Attaching a queue to a CQ and detaching it, from any thread, with no lock on the poller's usual path.
//!
//! The 2008 XRC patch stops an SRQ, then cleans the CQ and removes the SRQ from its table under the CQ's lock, and
//! then frees it. The order is the same here. But the tables are the poller's alone, so a change to them waits for
//! the next poll, and a flag tells the poller so.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use super::{Bequest, Queue, Route, Unpolled};
use crate::context::HeldNumber;
use crate::dma::DoorbellRecord;
use crate::error::{Error, Result};
use crate::sync::{AtomicU32, Mutex, fence, lock};

/// What a poll must do beyond the usual. It is one word, so that the usual poll makes one test.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Attention(u32);

impl Attention {
    pub(crate) const NONE: Self = Self(0);
    /// The CQ has so many SRQs that it pays to prefetch.
    pub(crate) const LOOK_AHEAD: Self = Self(1);
    pub(crate) const TAKE_LOCK: Self = Self(2);
}

/// The queues of one CQ.
pub(crate) struct Attachments {
    attention: AtomicU32,
    locked: Mutex<Locked>,
    consumer_index: DoorbellRecord,
    pub(crate) cqn: u32,
}

/// What the CQ's lock guards.
pub(crate) struct Locked {
    changes: BTreeMap<Queue, Change>,
    pub(crate) unpolled: Unpolled,
    /// How many CQEs the queues could cause.
    claimed: u64,
    overcommit: bool,
    /// Nobody will poll again.
    abandoned: bool,
    /// The poller wants [`Attention::LOOK_AHEAD`].
    pub(crate) looks_ahead: bool,
}

/// What the next poll must do about one queue.
#[derive(Default)]
struct Change {
    /// Where its CQEs go from now on, or `None` if it has been detached.
    route: Option<Route>,
    /// The poller has no route for it yet.
    is_new: bool,
    /// CQEs of its own were cleaned, and take up room in the ring until the poller skips them.
    was_cleaned: bool,
    /// The room and the number that a detached queue keeps until then.
    kept: Option<(u64, Option<Arc<HeldNumber>>)>,
}

impl Attachments {
    pub(crate) fn new(
        cqn: u32,
        unpolled: Unpolled,
        consumer_index: DoorbellRecord,
        overcommit: bool,
    ) -> Self {
        let locked = Locked {
            changes: BTreeMap::new(),
            unpolled,
            claimed: 0,
            overcommit,
            abandoned: false,
            looks_ahead: false,
        };
        Self { attention: AtomicU32::new(Attention::NONE.0), locked: Mutex::new(locked), consumer_index, cqn }
    }

    /// The poller must ask *after* it has read a CQE's owner bit. A queue is attached before the card can write a
    /// CQE for it, so this order never finds the CQE and misses the queue.
    #[inline(always)]
    pub(crate) fn attention(&self) -> Attention {
        Attention(self.attention.load(Acquire))
    }

    /// Takes the CQ's lock. Until `change` returns, the poller consumes nothing that the card writes from now on.
    pub(crate) fn with_lock<T>(&self, change: impl FnOnce(&mut Locked) -> T) -> T {
        let mut locked = lock(&self.locked);
        self.attention.store(Attention::TAKE_LOCK.0, SeqCst);
        fence(SeqCst);
        locked.unpolled.forget_consumed(self.consumer_index.get());
        let outcome = change(&mut locked);
        let attention = match locked.changes.is_empty() && locked.unpolled.is_idle() {
            false => Attention::TAKE_LOCK,
            true if locked.looks_ahead => Attention::LOOK_AHEAD,
            true => Attention::NONE,
        };
        self.attention.store(attention.0, Release);
        outcome
    }

    /// The poller is gone, so nothing waits for it any more.
    pub(crate) fn abandon(&self) {
        self.with_lock(|locked| {
            locked.abandoned = true;
            locked.changes.clear();
            while locked.unpolled.pop().is_some() {}
        });
    }

    /// Must come before the card can write a CQE for `queue`. `room` is how many it could write.
    pub(crate) fn attach(&self, queue: Queue, route: Route, room: u64) -> Result<()> {
        let cqn = self.cqn;
        self.with_lock(|locked| {
            let free = if locked.overcommit { u64::MAX } else { locked.unpolled.capacity() - locked.claimed };
            if locked.abandoned {
                return Err(Error::Invalid(format!(
                    "CQ {cqn:#x} has been dropped, so it takes no new queue"
                )));
            } else if room > free {
                return Err(Error::NoRoomInCq { cqn, free, needed: room });
            }
            locked.claimed += room;
            let new = || Change { is_new: true, ..Change::default() };
            locked.changes.entry(queue).or_insert_with(new).route = Some(route);
            Ok(())
        })
    }

    /// For a QP's queue that has been reset. Its count starts again, so its old CQEs must go.
    pub(crate) fn restart(&self, queue: Queue, route: Route) {
        self.with_all_cqes(|locked| {
            let change = locked.clean(queue);
            if !change.was_cleaned {
                route.clear_stale();
            }
            change.route = Some(route);
        });
    }

    /// For a QP on an SRQ that has been reset, and stays attached.
    pub(crate) fn bequeath(&self, queue: Queue, bequest: &Bequest) {
        self.with_all_cqes(|locked| locked.unpolled.bequeath(queue, bequest, None));
    }

    /// For a queue that the card has let go of. Its number is freed at once, or if it had CQEs at the next poll.
    /// Without a number the card has *not* let go, and the queue's room stays claimed.
    ///
    /// A receive from an SRQ holds one of the SRQ's buffers, so a QP that has one makes a `bequest`.
    pub(crate) fn detach(
        &self,
        queue: Queue,
        bequest: Option<&Bequest>,
        room: u64,
        number: Option<Arc<HeldNumber>>,
    ) {
        let room = if number.is_some() { room } else { 0 };
        self.with_all_cqes(|locked| {
            if let Some(bequest) = bequest {
                locked.unpolled.bequeath(queue, bequest, number.as_ref());
            }
            let change = locked.clean(queue);
            change.route = None;
            if change.was_cleaned {
                change.kept = Some((room, number));
                return;
            } else if change.is_new {
                locked.changes.remove(&queue);
            }
            locked.claimed -= room;
        });
    }

    fn with_all_cqes(&self, change: impl FnOnce(&mut Locked)) {
        self.with_lock(|locked| {
            if !locked.abandoned {
                locked.unpolled.copy_from_ring(&self.consumer_index);
                change(locked);
            }
        });
    }
}

impl Locked {
    fn clean(&mut self, queue: Queue) -> &mut Change {
        let change = self.changes.entry(queue).or_default();
        change.was_cleaned |= self.unpolled.clean(queue);
        change
    }

    pub(crate) fn least_capacity(&self) -> u64 {
        if self.overcommit { 0 } else { self.claimed }
    }

    /// For the poller, once it has skipped the CQEs that were copied. `set` enters a route, or removes one.
    pub(crate) fn apply_changes(&mut self, mut set: impl FnMut(Queue, Option<Route>)) {
        while let Some((queue, Change { route, kept, .. })) = self.changes.pop_first() {
            set(queue, route.inspect(Route::clear_stale));
            self.claimed -= kept.map_or(0, |(room, _number)| room);
        }
    }
}
