//! The state of each slot of an SRQ.
//!
//! Slots complete in any order, so the free ones form a list: the poller appends at its tail, and the
//! poster takes from its head. The last slot is never taken, so the two never write the same word. The
//! card needs that spare as well, since every posted WQE must name a successor.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::prefetch::prefetch;
use crate::sync::{AtomicU32, AtomicU64};

// A state that fits in 16 bits means "free, and followed by that slot".
/// The end of the free list, or an owned buffer that is not posted.
const IDLE: u32 = 1 << 16;
const POSTED: u32 = 2 << 16;
/// The slot's buffer is the SRQ's own. Such slots never enter the free list; tickets bring them back.
const POSTED_OWNED: u32 = 3 << 16;

struct Slot {
    /// The user's token, or for an owned buffer the SRQ's id.
    token: AtomicU64,
    state: AtomicU32,
}

#[derive(Clone, Default)]
pub(crate) struct SrqLedger(Arc<[Slot]>);

impl SrqLedger {
    /// All slots are free and in order. The head is slot 0, and the spare is slot `depth`.
    pub(crate) fn for_tokens(depth: u32) -> Self {
        Self::new(depth, 0, |index| index + 1)
    }

    /// No slot is posted yet.
    pub(crate) fn for_owned(depth: u32, srq_id: u64) -> Self {
        Self::new(depth, srq_id, |_| IDLE)
    }

    fn new(depth: u32, token: u64, state: impl Fn(u32) -> u32) -> Self {
        let states = (0..depth).map(state).chain([IDLE]);
        Self(states.map(|state| Slot { token: token.into(), state: state.into() }).collect())
    }

    #[inline(always)]
    pub(crate) fn poster(&self) -> Poster<'_> {
        Poster(&self.0)
    }

    /// The poller's side. A ledger has only one. The addresses are those of what a repost will need: the
    /// poster's own state, and WQEs of `stride` bytes each.
    pub(crate) fn returner(&self, poster_state: usize, wqes: usize, stride: u32) -> Returner {
        Returner { ledger: self.clone(), tail: self.0.len() as u32 - 1, poster_state, wqes, stride }
    }
}

pub(crate) struct Poster<'a>(&'a [Slot]);

impl Poster<'_> {
    /// Marks the head of the free list as posted, and gives the new head. `None` if `head` is the spare.
    #[inline(always)]
    pub(crate) fn post(&self, head: u32, token: u64) -> Option<u32> {
        let slot = self.0.get(head as usize)?;
        let next = Some(slot.state.load(Acquire)).filter(|&state| state < IDLE)?;
        slot.token.store(token, Relaxed);
        slot.state.store(POSTED, Release);
        Some(next)
    }

    /// Marks the spare as posted, if this is the ledger of the SRQ with `srq_id`.
    #[inline(always)]
    pub(crate) fn post_owned(&self, spare: u32, srq_id: u64) -> bool {
        let slot = self.0.get(spare as usize).filter(|slot| slot.token.load(Relaxed) == srq_id);
        slot.inspect(|slot| slot.state.store(POSTED_OWNED, Release)).is_some()
    }
}

/// What a completed slot held.
#[derive(Clone, Copy)]
pub(crate) enum Taken {
    Token(u64),
    /// The buffer of the SRQ with this id, which the caller may now lend.
    Buffer(u64),
}

/// The poller's side of an SRQ. The default has no slots.
#[derive(Default)]
pub(crate) struct Returner {
    ledger: SrqLedger,
    tail: u32,
    /// This and `wqes` are only ever prefetched.
    poster_state: usize,
    wqes: usize,
    stride: u32,
}

impl Returner {
    /// The slots that are posted with a token.
    pub(crate) fn slots_with_tokens(&self) -> impl Iterator<Item = u16> {
        (0..=u16::MAX)
            .zip(&*self.ledger.0)
            .filter(|(_, slot)| slot.state.load(Acquire) == POSTED)
            .map(|(n, _)| n)
    }

    /// Starts fetching what completing slot `index`, and posting again, will touch.
    #[inline(always)]
    pub(crate) fn prefetch(&self, index: u16) {
        let address = |index: usize| self.ledger.0.as_ptr().wrapping_add(index).addr();
        // In a full SRQ, the spare is the slot that completed before this one.
        let index = usize::from(index);
        let spare = index.wrapping_sub(1).min(self.ledger.0.len().saturating_sub(1));
        let wqe = self.wqes + spare * self.stride as usize;
        [address(index), address(spare), self.poster_state, wqe].into_iter().for_each(prefetch);
    }

    /// Ends the receive in slot `index`, if there is one.
    #[inline(always)]
    pub(crate) fn complete(&mut self, index: u16) -> Option<Taken> {
        let slots = &*self.ledger.0;
        let slot = slots.get(usize::from(index))?;
        let state = slot.state.load(Acquire);
        let token = slot.token.load(Relaxed);
        if state == POSTED {
            let tail = slots.get(std::mem::replace(&mut self.tail, index.into()) as usize)?;
            slot.state.store(IDLE, Relaxed);
            tail.state.store(index.into(), Release);
            Some(Taken::Token(token))
        } else if state == POSTED_OWNED {
            slot.state.store(IDLE, Relaxed);
            Some(Taken::Buffer(token))
        } else {
            None
        }
    }
}
