//! The outstanding requests of a send queue or of a QP's own receive queue, which complete in order.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::error::PostError;
use crate::sync::{AtomicBool, AtomicU32, AtomicU64};
use crate::wrapping::Wrapping;

/// Keeps what one thread writes off the cache line of what another does.
#[derive(Default)]
#[repr(align(64))]
struct Apart(AtomicU32);

pub(crate) struct WrIds {
    /// As many as the ring has slots.
    wr_ids: Wrapping<AtomicU64>,
    /// How many requests have been posted.
    head: Apart,
    /// How many have completed.
    tail: Apart,
    /// How many from before a reset may still have entries in the CQ.
    stale: AtomicU32,
    has_failed: AtomicBool,
}

impl WrIds {
    pub(crate) fn new(slots: u32, stale: u32) -> Self {
        let wr_ids = Wrapping::new(slots, || AtomicU64::new(0));
        Self {
            wr_ids,
            head: Apart::default(),
            tail: Apart::default(),
            stale: stale.into(),
            has_failed: false.into(),
        }
    }

    /// How many requests have been posted. Only for the poster.
    #[inline(always)]
    pub(crate) fn head(&self) -> u32 {
        self.head.0.load(Relaxed)
    }

    /// Records request number `index`. The card can complete it before any doorbell, so this comes first.
    #[inline(always)]
    pub(crate) fn post(&self, index: u32, wr_id: u64) {
        self.wr_ids.at(index).store(wr_id, Relaxed);
        self.head.0.store(index.wrapping_add(1), Release);
    }

    /// How many entries the queue's requests may yet take up in its CQ.
    pub(crate) fn outstanding(&self) -> u32 {
        self.head.0.load(Relaxed).wrapping_sub(self.tail.0.load(Acquire)) + self.stale.load(Acquire)
    }

    /// How far a poster that has reached its limit may count on, in a queue of `depth` requests.
    #[cold]
    pub(crate) fn find_room(&self, depth: u32, is_open: bool) -> Result<u32, PostError> {
        match depth.saturating_sub(self.outstanding()) {
            _ if !is_open => Err(PostError::NotConnected),
            0 => Err(PostError::QueueFull),
            room => Ok(self.head.0.load(Relaxed).wrapping_add(room)),
        }
    }

    pub(crate) fn clear_stale(&self) {
        self.stale.store(0, Release);
    }

    /// Must come before the failed request is completed.
    pub(crate) fn note_failure(&self) {
        self.has_failed.store(true, Relaxed);
    }

    /// `None` while request number `index` is outstanding, and then whether it is known to have succeeded.
    pub(crate) fn verdict(&self, index: u32) -> Option<bool> {
        let tail = self.tail.0.load(Acquire);
        let is_outstanding = index.wrapping_sub(tail) < self.head.0.load(Relaxed).wrapping_sub(tail);
        (!is_outstanding).then(|| !self.has_failed.load(Relaxed))
    }

    /// The `wqe_index` of each request that has not completed, oldest first.
    pub(crate) fn outstanding_indices(&self) -> impl Iterator<Item = u16> {
        let tail = self.tail.0.load(Relaxed);
        (0..self.head.0.load(Acquire).wrapping_sub(tail)).map(move |n| tail.wrapping_add(n) as u16)
    }

    #[inline(always)]
    pub(crate) fn oldest(&self) -> u16 {
        self.tail.0.load(Relaxed) as u16
    }

    /// Ends the request with these low 16 bits, and the unsignaled ones before it. Gives its wr_id.
    #[inline(always)]
    pub(crate) fn complete(&self, index: u16) -> Option<u64> {
        self.complete_after(index, || ())
    }

    /// If the request is outstanding, calls `first`, and then completes it.
    #[inline(always)]
    pub(crate) fn complete_after(&self, index: u16, first: impl FnOnce()) -> Option<u64> {
        let tail = self.tail.0.load(Relaxed);
        let skipped = u32::from(index.wrapping_sub(tail as u16));
        if skipped >= self.head.0.load(Acquire).wrapping_sub(tail) {
            return None;
        }
        first();
        let done = tail.wrapping_add(skipped);
        let wr_id = self.wr_ids.at(done).load(Relaxed);
        self.tail.0.store(done.wrapping_add(1), Release);
        Some(wr_id)
    }
}
