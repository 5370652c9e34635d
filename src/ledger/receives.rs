//! The state of each slot of an SRQ.
//!
//! Slots complete in any order, so the free ones form a list: the poller appends at its tail, and the
//! poster takes from its head. The last slot is never taken, so the two never write the same word. The
//! card needs that spare as well, since every posted WQE must name a successor.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

// A state that fits in 16 bits means "free, and followed by that slot".
const LAST_FREE: u32 = 1 << 16;
const POSTED: u32 = 2 << 16;
/// The slot's buffer is the SRQ's own. Such slots never enter the free list; tickets bring them back.
const POSTED_OWNED: u32 = 3 << 16;
const LENT: u32 = 4 << 16;

struct Slot {
    /// The user's token, or for an owned buffer the SRQ's id.
    token: AtomicU64,
    state: AtomicU32,
}

#[derive(Clone, Default)]
pub(crate) struct ReceiveLedger(Arc<[Slot]>);

impl ReceiveLedger {
    fn new(depth: u16, token: u64, state: impl Fn(u32) -> u32) -> Self {
        Self(
            (0..=depth.into())
                .map(|index| Slot { token: token.into(), state: state(index).into() })
                .collect(),
        )
    }

    /// All slots are free and in order. The head is slot 0, and the spare is slot `depth`.
    pub(crate) fn for_tokens(depth: u16) -> Self {
        Self::new(depth, 0, |index| if index < depth.into() { index + 1 } else { LAST_FREE })
    }

    /// All slots but the spare, slot `depth`, are posted.
    pub(crate) fn for_owned(depth: u16, srq_id: u64) -> Self {
        Self::new(depth, srq_id, |index| if index < depth.into() { POSTED_OWNED } else { LENT })
    }

    /// Marks the head of the free list as posted, and gives the new head. `None` if `head` is the spare.
    #[inline(always)]
    pub(crate) fn post(&self, head: u16, token: u64) -> Option<u16> {
        let slot = self.0.get(usize::from(head))?;
        let next = u16::try_from(slot.state.load(Acquire)).ok()?;
        slot.token.store(token, Relaxed);
        slot.state.store(POSTED, Release);
        Some(next)
    }

    #[inline(always)]
    pub(crate) fn post_owned(&self, index: u16) {
        if let Some(slot) = self.0.get(usize::from(index)) {
            slot.state.store(POSTED_OWNED, Release);
        }
    }

    /// The poller's side. A ledger has only one.
    pub(crate) fn returner(&self) -> Returner {
        Returner { ledger: self.clone(), tail: (self.0.len() - 1) as u16 }
    }
}

/// What a completed slot held.
#[derive(Clone, Copy)]
pub(crate) enum Taken {
    Token(u64),
    /// The buffer of the SRQ with this id, which the caller may now lend.
    Buffer(u64),
    /// An owned buffer that may or may not be the one that completed.
    Doubtful,
}

/// The default has no slots, so it stands for an SRQ that does not exist.
#[derive(Default)]
pub(crate) struct Returner {
    ledger: ReceiveLedger,
    tail: u16,
}

impl Returner {
    pub(crate) fn exists(&self) -> bool {
        !self.ledger.0.is_empty()
    }

    /// Ends the receive in slot `index`, if there is one. An owned buffer is left alone unless the
    /// completion is `certain` to be its own: lent by mistake, it could change under its reader.
    #[inline(always)]
    pub(crate) fn complete(&mut self, index: u16, certain: bool) -> Option<Taken> {
        let slots = &*self.ledger.0;
        let slot = slots.get(usize::from(index))?;
        let state = slot.state.load(Acquire);
        let token = slot.token.load(Relaxed);
        if state == POSTED {
            let tail = slots.get(usize::from(std::mem::replace(&mut self.tail, index)))?;
            slot.state.store(LAST_FREE, Relaxed);
            tail.state.store(index.into(), Release);
            Some(Taken::Token(token))
        } else if state != POSTED_OWNED {
            None
        } else if certain {
            slot.state.store(LENT, Relaxed);
            Some(Taken::Buffer(token))
        } else {
            Some(Taken::Doubtful)
        }
    }
}
