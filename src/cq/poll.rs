//! Reading a CQ's entries.

use std::sync::Arc;

use super::Completion;
use super::clean::clean;
use super::cqe::Entry;
use super::routes::Routes;
use crate::dma::{EntryRing, Record, barrier};
use crate::error::BadCompletion;
use crate::ids::{MASK_24, Srqn};
use crate::ledger::{Door, Inbox, Note, Queue, Route, distance};

pub(crate) struct Consumer {
    pub(super) ring: EntryRing,
    /// The next entry to read.
    pub(super) index: u32,
    pub(super) record: Record,
    pub(super) routes: Routes,
    pub(super) door: Arc<Door>,
}

impl Consumer {
    pub(crate) fn new(ring: EntryRing, record: Record, door: Arc<Door>) -> Self {
        Self { ring, index: 0, record, routes: Routes::new(door.cqn), door }
    }

    #[inline(always)]
    pub(crate) fn poll(&mut self) -> Result<Option<Completion>, BadCompletion> {
        let (mut index, mut next) = self.peek();
        if self.door.needs_poller() {
            if !self.attend() {
                return Ok(None);
            }
            (index, next) = self.peek();
        }
        let Some(entry) = next else { return Ok(None) };
        if self.routes.xrc_srqs.is_large() {
            // There a jump is nothing beside a cache miss.
            std::hint::cold_path();
            self.look_ahead();
        }
        self.consume_up_to(index.wrapping_add(1));
        self.routes.complete(entry).map(Some)
    }

    #[inline(always)]
    fn peek(&self) -> (u32, Option<Entry>) {
        (self.index, Entry::read(&self.ring, self.index))
    }

    /// With a backlog over many SRQs, overlaps the cache misses of later entries with the work on this one.
    #[inline(always)]
    fn look_ahead(&self) {
        const DISTANCE: u32 = 16;
        if let Some(entry) = Entry::read(&self.ring, self.index.wrapping_add(DISTANCE)) {
            // If it is no XRC receive, a prefetch is wasted.
            self.routes.xrc_srqs.prefetch(Srqn::from_word(entry.dword2), entry.slot);
        }
    }

    /// Gives entries back to the card. This comes before their slots are freed, and not once a batch: a
    /// slot that is posted and completes again must find the room that its queue has claimed.
    #[inline(always)]
    pub(super) fn consume_up_to(&mut self, index: u32) {
        self.index = index;
        // The card may overwrite an entry as soon as it sees the index pass it.
        barrier::after_reads();
        self.record.set(index & MASK_24);
        barrier::after_writes();
    }

    /// Acts on the inbox, and says whether there is a next entry while no further note can arrive.
    #[cold]
    #[inline(never)]
    fn attend(&mut self) -> bool {
        self.door.clone().with_inbox(|inbox| {
            self.settle(inbox);
            self.ring.is_written(self.index)
        })
    }

    pub(super) fn settle(&mut self, inbox: &mut Inbox) {
        while !inbox.notes.is_empty() {
            self.apply_notes(inbox);
            inbox.release_consumed(self.index);
        }
    }

    fn apply_notes(&mut self, inbox: &mut Inbox) {
        let mut notes = std::mem::take(&mut inbox.notes);
        // Cleaning finds an SRQ's entries through its QPs, which may have come or gone only just now. An
        // earlier owner of such a QP's number has no entries left, so its note no longer matters.
        let srq_users: Vec<_> = notes.extract_if(.., |queue, _| matches!(queue, Queue::SrqUser(_))).collect();
        for (queue, Note { route, .. }) in srq_users {
            if let (Queue::SrqUser(qpn), Some(_)) = (queue, &route) {
                notes.remove(&Queue::Receiver(qpn));
            }
            self.routes.set(queue, route);
        }

        let (start, entries) = (self.index, self.ring.entries());
        let reach =
            |end: Option<u32>| end.map(|end| distance(start, end)).filter(|&n| n <= entries).unwrap_or(0);
        let count = notes.values().map(|note| reach(note.discard_before)).max().unwrap_or(0);
        let removed = clean(&mut self.ring, start, count, |position, entry| {
            let note = notes.get(&self.routes.owner(entry));
            note.is_some_and(|note| position < reach(note.discard_before))
        });
        // The moved entries must have landed before the card may write where they were.
        barrier::after_writes();
        self.consume_up_to(start.wrapping_add(removed));

        for (queue, Note { route, .. }) in notes {
            self.routes.set(queue, route.inspect(Route::clear_stale));
        }
        inbox.release_cleaned(start, start.wrapping_add(count));
    }
}
