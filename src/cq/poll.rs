//! Reading a CQ's entries.

use std::sync::Arc;

use super::Completion;
use super::cqe::Entry;
use super::routes::Routes;
use crate::dma::{EntryRing, Record, barrier};
use crate::error::BadCompletion;
use crate::ids::{MASK_24, Srqn};
use crate::ledger::{Attachments, Locked};

pub(crate) struct Consumer {
    pub(super) ring: EntryRing,
    /// The next entry to read.
    pub(super) index: u32,
    pub(super) record: Record,
    routes: Routes,
    pub(super) attachments: Arc<Attachments>,
}

impl Consumer {
    pub(crate) fn new(ring: EntryRing, record: Record, attachments: Arc<Attachments>) -> Self {
        Self { ring, index: 0, record, routes: Routes::new(attachments.cqn), attachments }
    }

    /// `has_failed` says whether the card will write no more CQEs. Outstanding requests are then flushed.
    #[inline(always)]
    pub(crate) fn poll(
        &mut self,
        has_failed: impl Fn() -> bool,
    ) -> Result<Option<Completion>, BadCompletion> {
        let index = self.index;
        let next = Entry::read(&self.ring, index);
        match (self.attachments.needs_poller(), next) {
            (false, Some(entry)) => {
                if self.routes.xrc_srqs.is_large() {
                    // There a jump is nothing beside a cache miss.
                    std::hint::cold_path();
                    self.look_ahead();
                }
                self.consume_up_to(index.wrapping_add(1));
                self.routes.complete(entry).map(Some)
            }
            (false, None) if !has_failed() => Ok(None),
            // Taken apart and rebuilt, so that the usual path's completion need not be in memory too.
            _ => match self.poll_with_lock(has_failed()) {
                Ok(Some(completion)) => Ok(Some(completion)),
                Ok(None) => Ok(None),
                Err(bad) => Err(bad),
            },
        }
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

    /// One poll, after a queue has come or gone, or the card has failed.
    #[cold]
    #[inline(never)]
    fn poll_with_lock(&mut self, has_failed: bool) -> Result<Option<Completion>, BadCompletion> {
        self.attachments.clone().with_lock(|locked| {
            self.catch_up(locked);
            if locked.unpolled.is_idle() {
                if let Some(entry) = Entry::read(&self.ring, self.index) {
                    self.consume_up_to(self.index.wrapping_add(1));
                    return self.routes.complete(entry).map(Some);
                } else if has_failed {
                    self.routes.flush(&mut locked.unpolled);
                }
            }
            locked.unpolled.pop().map(|copy| self.routes.complete_copy(&copy)).transpose()
        })
    }

    /// Skips the CQEs that cleaning has copied, and brings the tables up to date.
    pub(super) fn catch_up(&mut self, locked: &mut Locked) {
        self.consume_up_to(self.index.wrapping_add(locked.unpolled.take_over()));
        locked.apply_changes(|queue, route| self.routes.set(queue, route));
    }
}
