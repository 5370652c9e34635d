//! The consumer of a CQ.

use std::sync::Arc;

use super::clean::clean;
use super::context::{self, Created, Rings};
use super::cqe::Entry;
use super::routes::Routes;
use super::{Completion, CqConfig};
use crate::dma::{EntryRing, Record, barrier};
use crate::eq::Signal;
use crate::error::{BadCompletion, Result};
use crate::hca::{Hca, Parent};
use crate::ids::{MASK_24, Srqn};
use crate::ledger::{CqHandle, Inbox, Note, Queue, Route, distance};

/// Where requests report their end. [`Device::completion_queue`](crate::Device::completion_queue) makes one.
///
/// Its queues can be used, created and dropped on other threads while it is polled.
pub struct CompletionQueue {
    pub(super) ring: EntryRing,
    /// The next entry to read.
    pub(super) index: u32,
    pub(super) record: Record,
    routes: Routes,
    pub(super) handle: CqHandle,
    pub(super) rings: Rings,
    /// Made when it is first needed, so that a CQ which is only polled takes no descriptor.
    pub(super) signal: Option<Arc<Signal>>,
}

impl CompletionQueue {
    pub(crate) fn new(hca: &Arc<Hca>, config: CqConfig) -> Result<Self> {
        let Created { handle, ring, record, rings } = context::create(hca, config)?;
        Ok(Self { ring, index: 0, record, routes: Routes::new(handle.number()), handle, rings, signal: None })
    }

    pub(super) fn hca(&self) -> &Arc<Hca> {
        &self.handle.0.object().hca
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        self.handle.number()
    }

    /// How many completions it holds.
    pub fn capacity(&self) -> u32 {
        self.ring.entries() - 1
    }

    /// A handle with which another thread can create queues on this CQ.
    pub fn handle(&self) -> CqHandle {
        self.handle.clone()
    }

    /// Takes the next completion, if there is one. Its request's slot can be posted again at once.
    ///
    /// It takes no lock, allocates nothing and makes no system call, unless a queue has just come or gone.
    ///
    /// # Errors
    /// If the card's entry fits no request. Only that entry is skipped. A request that *failed* is not an
    /// error here: see [`Completion::status`].
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Completion>, BadCompletion> {
        let (mut index, mut next) = self.peek();
        if self.handle.0.needs_poller() {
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
        let shared = self.handle.0.clone();
        shared.with_inbox(|inbox| {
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

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.handle.0.abandon();
        if self.signal.is_some() {
            self.hca().events.unsubscribe(self.number());
        }
    }
}

impl AsRef<CqHandle> for CompletionQueue {
    fn as_ref(&self) -> &CqHandle {
        &self.handle
    }
}

debug_by!(CompletionQueue: number, capacity);
