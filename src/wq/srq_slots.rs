//! The state of each slot of an SRQ.
//!
//! Slots complete in any order, so the free ones form a list: the poller appends at its tail, and the
//! poster takes from its head. The last slot is never taken, so the two never write the same word. The
//! card needs that spare as well, since every posted WQE must name a successor.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::prefetch::prefetch;
use crate::sync::{AtomicU32, AtomicU64};

// A state that fits in 16 bits means "free, and followed by that slot".
/// The end of the free list, or an owned buffer that is not posted.
const IDLE: u32 = 1 << 16;
const POSTED: u32 = 2 << 16;
/// The tail of an SRQ that owns its buffers. It has no free list, since tickets bring its slots back.
const NO_LIST: u32 = u32::MAX;

struct Slot {
    /// For an owned buffer, its [`BufferId`].
    wr_id: AtomicU64,
    state: AtomicU32,
}

#[derive(Clone, Default)]
pub(crate) struct SrqSlots(Arc<[Slot]>);

impl SrqSlots {
    /// All slots are free and in order. The head is slot 0, and the spare is slot `depth`.
    pub(crate) fn for_requests(depth: u32) -> Self {
        Self::new(depth, 0, |index| index + 1)
    }

    /// No slot is posted yet.
    pub(crate) fn for_owned(depth: u32, srq_id: u64) -> Self {
        Self::new(depth, srq_id, |_| IDLE)
    }

    fn new(depth: u32, first_wr_id: u64, state: impl Fn(u32) -> u32) -> Self {
        let states = (0..depth).map(state).chain([IDLE]);
        Self(
            states
                .zip(first_wr_id..)
                .map(|(state, wr_id)| Slot { wr_id: wr_id.into(), state: state.into() })
                .collect(),
        )
    }

    #[inline(always)]
    pub(crate) fn poster(&self) -> SrqPoster<'_> {
        SrqPoster(&self.0)
    }

    /// The poller's side. An SRQ has only one, which is made before its first post. The addresses are those of what a repost will need: the
    /// poster's own state, and WQEs of `stride` bytes each.
    pub(crate) fn completer(&self, poster_state: usize, wqes: usize, stride: u32) -> SrqCompleter {
        let owns_buffers = self.0.first().is_some_and(|slot| slot.wr_id.load(Relaxed) >= BufferId::SLOTS);
        let tail = if owns_buffers { NO_LIST } else { self.0.len() as u32 - 1 };
        SrqCompleter { slots: self.clone(), tail, poster_state, wqes, stride }
    }
}

pub(crate) struct SrqPoster<'a>(&'a [Slot]);

impl SrqPoster<'_> {
    /// Marks the head of the free list as posted, and gives the new head. `None` if `head` is the spare.
    #[inline(always)]
    pub(crate) fn post(&self, head: u32, wr_id: u64) -> Option<u32> {
        let slot = self.0.get(head as usize)?;
        let next = Some(slot.state.load(Acquire)).filter(|&state| state < IDLE)?;
        slot.wr_id.store(wr_id, Relaxed);
        slot.state.store(POSTED, Release);
        Some(next)
    }

    /// Marks the spare as posted, if `buffer` is of the same SRQ.
    #[inline(always)]
    pub(crate) fn post_owned(&self, spare: u32, buffer: BufferId) -> bool {
        let slot = self
            .0
            .get(spare as usize)
            .filter(|slot| slot.wr_id.load(Relaxed) ^ buffer.0.get() < BufferId::SLOTS);
        slot.inspect(|slot| slot.state.store(POSTED, Release)).is_some()
    }
}

/// One buffer of an SRQ that owns them: the SRQ's id, plus the slot.
///
/// It is one word so that dropping a completion reads little. The compiler then keeps a completion in registers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BufferId(NonZeroU64);

impl BufferId {
    /// SRQs' ids are multiples of this.
    pub(crate) const SLOTS: u64 = 1 << 16;

    pub(crate) fn new(srq_id: u64, slot: u16) -> Option<Self> {
        NonZeroU64::new(srq_id + u64::from(slot)).map(Self)
    }

    #[inline(always)]
    pub(crate) fn srq_id(self) -> u64 {
        self.0.get() & !(Self::SLOTS - 1)
    }

    #[inline(always)]
    pub(crate) fn slot(self) -> u16 {
        self.0.get() as u16
    }
}

/// What a completed slot held.
#[derive(Clone, Copy)]
pub(crate) struct Taken {
    pub(crate) wr_id: u64,
    /// An owned buffer, which the caller may now lend.
    pub(crate) buffer: Option<BufferId>,
}

impl Taken {
    #[inline(always)]
    pub(crate) fn request(wr_id: u64) -> Self {
        Self { wr_id, buffer: None }
    }
}

/// The poller's side of an SRQ. The default has no slots.
#[derive(Default)]
pub(crate) struct SrqCompleter {
    slots: SrqSlots,
    tail: u32,
    /// This and `wqes` are only ever prefetched.
    poster_state: usize,
    wqes: usize,
    stride: u32,
}

impl SrqCompleter {
    /// The slots that are posted with a `wr_id` of the user's.
    pub(crate) fn posted_requests(&self) -> impl Iterator<Item = u16> {
        (0..=u16::MAX)
            .zip(&*self.slots.0)
            .filter(|(_, slot)| self.tail != NO_LIST && slot.state.load(Acquire) == POSTED)
            .map(|(n, _)| n)
    }

    /// Starts fetching what completing slot `index`, and posting again, will touch.
    #[inline(always)]
    pub(crate) fn prefetch(&self, index: u16) {
        let address = |index: usize| self.slots.0.as_ptr().wrapping_add(index).addr();
        // In a full SRQ, the spare is the slot that completed before this one.
        let index = usize::from(index);
        let spare = index.wrapping_sub(1).min(self.slots.0.len().saturating_sub(1));
        let wqe = self.wqes + spare * self.stride as usize;
        [address(index), address(spare), self.poster_state, wqe].into_iter().for_each(prefetch);
    }

    /// Ends the receive in slot `index`, if there is one.
    #[inline(always)]
    pub(crate) fn complete(&mut self, index: u16) -> Option<Taken> {
        let slots = &*self.slots.0;
        let slot = slots.get(usize::from(index)).filter(|slot| slot.state.load(Acquire) == POSTED)?;
        let wr_id = slot.wr_id.load(Relaxed);
        slot.state.store(IDLE, Relaxed);
        let Some(tail) = slots.get(self.tail as usize) else {
            return Some(Taken { wr_id: index.into(), buffer: NonZeroU64::new(wr_id).map(BufferId) });
        };
        self.tail = index.into();
        tail.state.store(index.into(), Release);
        Some(Taken::request(wr_id))
    }
}
