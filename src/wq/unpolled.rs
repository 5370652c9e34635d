//! Cleaning a CQ: taking out the CQEs of a queue that has been destroyed or reset, and no others.
//!
//! Linux's `__mlx4_ib_cq_clean` closes the gaps in the ring, which moves every other CQE each time. Here the CQEs that
//! wait are copied out once, and indexed by queue, so that cleaning costs only what it removes. The poller then skips
//! them in the ring, and takes the copies that are left before it reads in place again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Bequest, Queue, SharedCompleter};
use crate::context::HeldNumber;
use crate::dma::{DoorbellRecord, ENTRY_BYTES, EntryRing};
use crate::ids::MASK_24;

pub(crate) type CqeBytes = [u8; ENTRY_BYTES];

/// A CQE that has been copied out of the ring.
pub(crate) struct CqeCopy {
    pub(crate) bytes: CqeBytes,
    pub(crate) queue: Queue,
    /// For a plain SRQ's receive whose QP has gone: whether that took datagrams.
    pub(crate) is_datagram: bool,
    /// That QP's number, which stays out of use while a completion names it.
    _qpn: Option<Arc<HeldNumber>>,
    /// For [`Queue::Discarded`].
    srq: Option<SharedCompleter>,
}

pub(crate) struct Unpolled {
    ring: EntryRing,
    /// The rule by which the poller routes. Cleaning by any other would take another queue's CQEs.
    queue_of: fn(&CqeBytes) -> Queue,
    /// By serial number, which is the order of the ring.
    copies: BTreeMap<u64, CqeCopy>,
    by_queue: BTreeSet<(Queue, u64)>,
    next_serial: u64,
    /// The consumer index, as last seen.
    start: u32,
    /// How many CQEs from `start` on have been copied. They have the last serial numbers.
    in_ring: u32,
}

impl Unpolled {
    pub(crate) fn new(ring: EntryRing, queue_of: fn(&CqeBytes) -> Queue) -> Self {
        let (copies, by_queue) = Default::default();
        Self { ring, queue_of, copies, by_queue, next_serial: 0, start: 0, in_ring: 0 }
    }

    /// A full ring keeps one entry free.
    pub(super) fn capacity(&self) -> u64 {
        u64::from(self.ring.entries() - 1)
    }

    pub(crate) fn len(&self) -> usize {
        self.copies.len()
    }

    /// Whether the poller can read in place.
    pub(crate) fn is_idle(&self) -> bool {
        self.in_ring == 0 && self.copies.is_empty()
    }

    /// After a resize, when no copy has its original in the ring.
    pub(crate) fn replace_ring(&mut self, ring: EntryRing) {
        self.ring = ring;
    }

    /// The poller may have been finishing a CQE in place while it was copied.
    pub(super) fn forget_consumed(&mut self, consumer_index: u32) {
        let consumed = (consumer_index.wrapping_sub(self.start) & MASK_24).min(self.in_ring);
        let first = self.next_serial - u64::from(self.in_ring);
        (first..first + u64::from(consumed)).for_each(|serial| drop(self.remove(serial)));
        (self.start, self.in_ring) = (consumer_index, self.in_ring - consumed);
    }

    /// Copies what the card has written since the last time.
    pub(super) fn copy_from_ring(&mut self, consumer_index: &DoorbellRecord) {
        loop {
            while self.in_ring < self.ring.entries()
                && let Some(bytes) = self.ring.copy_out(self.start + self.in_ring)
            {
                self.push((self.queue_of)(&bytes), bytes);
                self.in_ring += 1;
            }
            // If the poller has moved on, the card may have overwritten a CQE, and so ended the loop early.
            match consumer_index.get() {
                index if index == self.start => return,
                index => self.forget_consumed(index),
            }
        }
    }

    /// Adds a CQE after all the others. Unless it is from the ring, the poller must have skipped those that are.
    pub(crate) fn push(&mut self, queue: Queue, bytes: CqeBytes) {
        self.insert(self.next_serial, CqeCopy { bytes, queue, is_datagram: false, _qpn: None, srq: None });
        self.next_serial += 1;
    }

    /// Removes a queue's CQEs, and says whether it had any.
    pub(super) fn clean(&mut self, queue: Queue) -> bool {
        std::iter::from_fn(|| self.remove_oldest_of(queue)).count() > 0
    }

    /// Makes a QP's receives those of its SRQ, so that they need no route through the QP.
    pub(super) fn bequeath(&mut self, receiver: Queue, bequest: &Bequest, qpn: Option<&Arc<HeldNumber>>) {
        let (queue, is_datagram, srq) = match bequest {
            Bequest::ToSrq(user) => (Queue::PlainSrq(user.srqn), user.takes_datagrams, None),
            Bequest::Discard(srq) => (Queue::Discarded, false, Some(srq)),
        };
        while let Some((serial, CqeCopy { bytes, .. })) = self.remove_oldest_of(receiver) {
            self.insert(serial, CqeCopy { bytes, queue, is_datagram, _qpn: qpn.cloned(), srq: srq.cloned() });
        }
    }

    /// Only for the poller, which alone knows that it has not finished the CQE in place.
    pub(crate) fn pop_discarded(&mut self) -> Option<(CqeBytes, SharedCompleter)> {
        self.remove_oldest_of(Queue::Discarded).and_then(|(_, copy)| Some((copy.bytes, copy.srq?)))
    }

    /// For the poller: how many CQEs it must skip in the ring, because their copies stand for them.
    pub(crate) fn take_over(&mut self) -> u32 {
        std::mem::take(&mut self.in_ring)
    }

    pub(crate) fn pop(&mut self) -> Option<CqeCopy> {
        self.remove(*self.copies.first_key_value()?.0)
    }

    fn insert(&mut self, serial: u64, copy: CqeCopy) {
        self.by_queue.insert((copy.queue, serial));
        self.copies.insert(serial, copy);
    }

    fn remove(&mut self, serial: u64) -> Option<CqeCopy> {
        self.copies.remove(&serial).inspect(|copy| _ = self.by_queue.remove(&(copy.queue, serial)))
    }

    fn remove_oldest_of(&mut self, queue: Queue) -> Option<(u64, CqeCopy)> {
        let &(_, serial) = self.by_queue.range((queue, 0)..=(queue, u64::MAX)).next()?;
        Some((serial, self.remove(serial)?))
    }
}
