//! The outstanding requests of a send queue, which complete in order.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// Keeps what one thread writes off the cache line of what another does.
#[derive(Default)]
#[repr(align(64))]
struct Apart(AtomicU32);

pub(crate) struct SendLedger {
    /// As many as the ring has slots.
    tokens: Box<[AtomicU64]>,
    /// How many requests have been posted.
    head: Apart,
    /// How many have completed.
    tail: Apart,
    /// How many from before a reset may still have entries in the CQ.
    stale: AtomicU32,
}

impl SendLedger {
    pub(crate) fn new(slots: u32, stale: u32) -> Self {
        let tokens = (0..slots).map(|_| AtomicU64::new(0)).collect();
        Self { tokens, head: Apart::default(), tail: Apart::default(), stale: stale.into() }
    }

    #[inline(always)]
    fn token(&self, index: u32) -> Option<&AtomicU64> {
        self.tokens.get(index as usize & self.tokens.len().wrapping_sub(1))
    }

    /// Records request number `index`. The card can complete it before any doorbell, so this comes first.
    #[inline(always)]
    pub(crate) fn post(&self, index: u32, token: u64) {
        if let Some(slot) = self.token(index) {
            slot.store(token, Relaxed);
        }
        self.head.0.store(index.wrapping_add(1), Release);
    }

    /// How many entries the queue's requests may yet take up in its CQ.
    pub(crate) fn outstanding(&self) -> u32 {
        self.head.0.load(Relaxed).wrapping_sub(self.tail.0.load(Acquire)) + self.stale.load(Acquire)
    }

    pub(crate) fn clear_stale(&self) {
        self.stale.store(0, Release);
    }

    /// Ends the request with these low 16 bits, and the unsignaled ones before it. Gives its token.
    #[inline(always)]
    pub(crate) fn complete(&self, index: u16) -> Option<u64> {
        let tail = self.tail.0.load(Relaxed);
        let skipped = u32::from(index.wrapping_sub(tail as u16));
        if skipped >= self.head.0.load(Acquire).wrapping_sub(tail) {
            return None;
        }
        let done = tail.wrapping_add(skipped);
        let token = self.token(done)?.load(Relaxed);
        self.tail.0.store(done.wrapping_add(1), Release);
        Some(token)
    }
}
