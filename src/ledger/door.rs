//! Joining a CQ and leaving it, from any thread, without making its poller take a lock for each entry.
//!
//! The 2008 XRC patch stops an SRQ, then cleans the CQ and removes the SRQ under the CQ's lock, and then
//! frees it. Here the order is the same, but the middle step is left to the poller as a note.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use super::inbox::Remains;
use super::{Inbox, Note, Queue, Route, distance};
use crate::dma::{EntryRing, Record};
use crate::error::{Error, Result};
use crate::icm::Number;
use crate::sync::{AtomicBool, Mutex, fence, lock};

/// Where a CQ's queues and its poller meet.
pub(crate) struct Door {
    needs_poller: AtomicBool,
    inbox: Mutex<Inbox>,
    consumer_index: Record,
    pub(crate) cqn: u32,
}

impl Door {
    pub(crate) fn new(cqn: u32, ring: EntryRing, consumer_index: Record, overcommit: bool) -> Self {
        Self {
            needs_poller: AtomicBool::new(false),
            inbox: Mutex::new(Inbox::new(ring, overcommit)),
            consumer_index,
            cqn,
        }
    }

    /// The poller must ask *after* it has read an entry's owner bit. A queue's note is left before the card
    /// can write an entry for it, so this order never finds the entry and misses the note.
    #[inline(always)]
    pub(crate) fn needs_poller(&self) -> bool {
        self.needs_poller.load(Acquire)
    }

    /// Opens the inbox. Until `change` returns, the poller consumes nothing that the card writes from now on.
    pub(crate) fn with_inbox<T>(&self, change: impl FnOnce(&mut Inbox) -> T) -> T {
        let mut inbox = lock(&self.inbox);
        self.needs_poller.store(true, SeqCst);
        fence(SeqCst);
        inbox.release_consumed(self.consumer_index.get());
        let outcome = change(&mut inbox);
        if inbox.abandoned {
            inbox.notes.clear();
            inbox.remains.clear();
        }
        self.needs_poller.store(inbox.needs_poller(), Release);
        outcome
    }

    /// The poller is gone, so nothing waits for it any more.
    pub(crate) fn abandon(&self) {
        self.with_inbox(|inbox| inbox.abandoned = true);
    }

    /// The index after the last entry that the card has written, unless all have been consumed.
    fn end_of_entries(&self, inbox: &Inbox) -> Option<u32> {
        let entries = inbox.ring.entries();
        loop {
            let start = self.consumer_index.get();
            let known =
                inbox.remains.back().map(|remains| distance(start, remains.end)).filter(|&n| n <= entries);
            let count = (known.unwrap_or(0)..entries).find(|&n| !inbox.ring.is_written(start + n));
            // The poller may have been finishing one entry, which the card could then have overwritten.
            if self.consumer_index.get() == start {
                return (count != Some(0)).then(|| start + count.unwrap_or(entries));
            }
        }
    }

    /// Must come before the card can write an entry for `queue`. `room` is how many it could write.
    pub(crate) fn join(&self, queue: Queue, route: Route, room: u64) -> Result<()> {
        let cqn = self.cqn;
        self.with_inbox(|inbox| {
            let free = inbox.free();
            if inbox.abandoned {
                return Err(Error::Invalid(format!(
                    "CQ {cqn:#x} has been dropped, so it takes no new queue"
                )));
            } else if room > free {
                return Err(Error::NoRoomInCq { cqn, free, needed: room });
            }
            inbox.claimed += room;
            inbox.notes.insert(queue, Note { discard_before: None, route: Some(route) });
            Ok(())
        })
    }

    /// For a QP's queue that has been reset. Its count starts again, so its old entries must go.
    pub(crate) fn restart(&self, queue: Queue, route: Route) {
        self.with_inbox(|inbox| {
            let discard_before = self.end_of_entries(inbox);
            if discard_before.is_none() {
                route.clear_stale();
            }
            inbox.notes.insert(queue, Note { discard_before, route: Some(route) });
        });
    }

    /// For a queue that the card has let go of. Its number is freed once no entry can name it: at once if
    /// the CQ is empty. Without a number the card has *not* let go, and the queue's room stays claimed.
    pub(crate) fn leave(&self, queue: Queue, room: u64, number: Option<Arc<Number>>) {
        let room = if number.is_some() { room } else { 0 };
        self.with_inbox(|inbox| {
            let end = self.end_of_entries(inbox);
            // A receive from an SRQ holds one of the SRQ's buffers, so it is delivered even after its QP
            // has gone. The route to the SRQ stays until then.
            if end.is_none() || !matches!(queue, Queue::SrqUser(_)) {
                inbox.notes.insert(queue, Note { discard_before: end, route: None });
            }
            match end {
                Some(end) => inbox.remains.push_back(Remains { queue, end, room, _number: number }),
                None => inbox.claimed -= room,
            }
        });
    }
}
