//! The state of each slot of an SRQ.
//!
//! Slots complete in any order, so the free ones form a list: the poller appends at its tail, and the
//! poster takes from its head. The last slot is never taken, so the two never write the same word. The
//! card needs that spare as well, since every posted WQE must name a successor.
//!
//! An index from the card is checked once, here. The list holds only indices that have been, and so needs no more checks.
#![allow(unsafe_code)]

use std::num::NonZeroU64;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::dma::CACHE_LINE;
use crate::prefetch::prefetch;
use crate::sync::{AtomicU32, AtomicU64};

/// A slot's place is its index times this. It finds the slot with no shift, and a WQE with none that costs an instruction.
pub(crate) const PLACE: u32 = size_of::<Slot>() as u32;

// A lower state means "free, and followed by the slot at that place".
/// The end of the free list, or an owned buffer that is not posted.
const IDLE: u32 = PLACE << 16;
/// With a `wr_id` of the user's.
const POSTED: u32 = 2 * IDLE;
const POSTED_OWNED: u32 = 3 * IDLE;

struct Slot {
    /// For an owned buffer, its [`BufferId`].
    wr_id: AtomicU64,
    state: AtomicU32,
    /// For an owned buffer, the place that its WQE was last linked to. Only the poster uses it.
    link: AtomicU32,
}

/// A slot, which whoever has this keeps alive.
#[derive(Clone, Copy)]
struct SlotAddress(NonNull<Slot>);

// SAFETY: it stands for a `&Slot`.
unsafe impl Send for SlotAddress {}
// SAFETY: as above.
unsafe impl Sync for SlotAddress {}

impl SlotAddress {
    /// # Safety
    /// The slots must outlive `'a`, and have one at `place` from here.
    #[inline(always)]
    unsafe fn at<'a>(self, place: u32) -> &'a Slot {
        // SAFETY: as the caller says.
        unsafe { self.0.byte_add(place as usize).as_ref() }
    }
}

#[derive(Clone)]
#[repr(C)]
pub(crate) struct SrqSlots {
    first: SlotAddress,
    all: Arc<Box<[Slot]>>,
}

impl SrqSlots {
    /// All slots are free and in order. The head is slot 0, and the spare is slot `depth`.
    pub(crate) fn for_requests(depth: u32) -> Self {
        Self::new(depth, 0, |index| (index + 1) * PLACE)
    }

    /// No slot is posted yet. `srq_id` must be one that no other SRQ has had.
    pub(crate) fn for_owned(depth: u32, srq_id: u64) -> Self {
        Self::new(depth, srq_id, |_| IDLE)
    }

    fn new(depth: u32, first_wr_id: u64, state: impl Fn(u32) -> u32) -> Self {
        assert!(depth < IDLE / PLACE && first_wr_id.is_multiple_of(BufferId::SLOTS));
        let states = (0..depth).map(state).chain([IDLE]).zip(first_wr_id..);
        Self::of(
            states
                .map(|(state, wr_id)| Slot { wr_id: wr_id.into(), state: state.into(), link: IDLE.into() })
                .collect(),
        )
    }

    fn of(slots: Box<[Slot]>) -> Self {
        let all = Arc::new(slots);
        Self { first: SlotAddress(NonNull::from(&all[..]).cast()), all }
    }

    /// That of an SRQ which owns its buffers, or 0. It can be asked until the first post.
    fn srq_id(&self) -> u64 {
        self.all.first().map_or(0, |slot| slot.wr_id.load(Relaxed))
    }

    /// All owned buffers but the first, which starts as the spare.
    pub(crate) fn idle_buffers(&self) -> Vec<BufferId> {
        let owned = self.all.iter().skip(1).filter(|_| self.srq_id() != 0);
        owned.flat_map(|slot| NonZeroU64::new(slot.wr_id.load(Relaxed))).map(BufferId).collect()
    }

    /// An SRQ has only one.
    pub(crate) fn poster(&self) -> SrqPoster {
        SrqPoster { at: Position { head: 0, posted: 0 }, slots: self.clone() }
    }

    /// The poller's side. An SRQ has only one, which is made before its first post. The addresses are those of what a
    /// repost will need: the poster's own state, and WQEs of `stride` bytes each.
    pub(crate) fn completer(&self, poster_state: [usize; 2], wqes: usize, stride: u32) -> SrqCompleter {
        let tail = self.all.last().map_or(self.first, |slot| SlotAddress(slot.into()));
        // An owned buffer's WQE is seldom written again.
        let (wqes, wqe_scale) =
            if self.srq_id() == 0 { (wqes, stride / PLACE) } else { (poster_state[0], 0) };
        let end = self.all.len() as u32 * PLACE;
        SrqCompleter { slots: self.clone(), end, tail, poster_state, wqes, wqe_scale }
    }
}

#[derive(Clone, Copy)]
struct Position {
    /// The place of the slot that the next post takes. The last posted WQE names it.
    head: u32,
    posted: u32,
}

/// The poster's side of an SRQ.
#[repr(C)]
pub(crate) struct SrqPoster {
    at: Position,
    slots: SrqSlots,
}

impl SrqPoster {
    pub(crate) fn slots(&self) -> usize {
        self.slots.all.len()
    }

    #[inline(always)]
    pub(crate) fn start(&mut self) -> Posts<'_> {
        Posts { at: self.at, first: self.slots.first, poster: self }
    }
}

/// A run of posts, whose position stays in registers. If it never finishes, its first slot stays posted, and so the SRQ full.
pub(crate) struct Posts<'a> {
    at: Position,
    first: SlotAddress,
    poster: &'a mut SrqPoster,
}

impl Posts<'_> {
    /// The place of the slot that the next post takes.
    #[inline(always)]
    pub(crate) fn head(&self) -> u32 {
        self.at.head
    }

    #[inline(always)]
    fn head_slot(&self) -> &Slot {
        // SAFETY: the head is 0, a link of the free list, or the slot of one of this SRQ's buffers.
        unsafe { self.first.at(self.at.head) }
    }

    #[inline(always)]
    fn advance(&mut self, state: u32, head: u32) {
        self.head_slot().state.store(state, Release);
        self.at = Position { head, posted: self.at.posted.wrapping_add(1) };
    }

    /// Takes the head of the free list, unless that is the spare.
    #[inline(always)]
    pub(crate) fn post(&mut self, wr_id: u64) -> bool {
        let next = self.head_slot().state.load(Acquire);
        if next < IDLE {
            self.head_slot().wr_id.store(wr_id, Relaxed);
            self.advance(POSTED, next);
        }
        next < IDLE
    }

    /// Posts the spare with the buffer that it has, and makes `slot` the spare. Says whether its WQE needs a new link.
    ///
    /// Buffers mostly come back in the order in which they left. The ring then stays unwritten, and the card's reads of it
    /// never take a line from a CPU's cache.
    ///
    /// # Safety
    /// `slot` must be that of one of this SRQ's buffers.
    #[inline(always)]
    pub(crate) unsafe fn post_owned(&mut self, slot: u16) -> bool {
        let (place, link) = (u32::from(slot) * PLACE, &self.head_slot().link);
        let is_new = link.load(Relaxed) != place;
        if is_new {
            std::hint::cold_path();
            link.store(place, Relaxed);
        }
        self.advance(POSTED_OWNED, place);
        is_new
    }

    /// Gives the count of all posts.
    #[inline(always)]
    pub(crate) fn finish(&mut self) -> u32 {
        self.poster.at = self.at;
        self.at.posted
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

    #[inline(always)]
    pub(crate) fn srq_id(self) -> u64 {
        self.0.get() & !(Self::SLOTS - 1)
    }

    #[inline(always)]
    pub(crate) fn slot(self) -> u16 {
        self.0.get() as u16
    }

    /// Its slot, if it is that SRQ's.
    #[inline(always)]
    pub(crate) fn slot_in(self, srq_id: u64) -> Option<u16> {
        u16::try_from(self.0.get() ^ srq_id).ok()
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

/// The poller's side of an SRQ.
pub(crate) struct SrqCompleter {
    slots: SrqSlots,
    /// The place after the last slot.
    end: u32,
    /// Of the free list. An SRQ that owns its buffers does not use it, since tickets bring its slots back.
    tail: SlotAddress,
    /// This and `wqes` are only ever prefetched. With its number, an entry of the SRQ table is then one cache line.
    poster_state: [usize; 2],
    wqes: usize,
    /// Takes a slot's place to its WQE's offset.
    wqe_scale: u32,
}

/// It has no slots.
impl Default for SrqCompleter {
    fn default() -> Self {
        SrqSlots::of(Box::default()).completer([0; 2], 0, 0)
    }
}

impl SrqCompleter {
    /// The slots that are posted with a `wr_id` of the user's.
    pub(crate) fn posted_requests(&self) -> impl Iterator<Item = u16> {
        (0..=u16::MAX)
            .zip(self.slots.all.iter())
            .filter(|(_, slot)| slot.state.load(Acquire) == POSTED)
            .map(|(n, _)| n)
    }

    /// Starts fetching what completing slot `index`, and posting again, will touch.
    ///
    /// Slots mostly complete in turn. So the spare of a full SRQ is the slot before this one, and the next cache line of slots,
    /// which has gone unused for the longest, is wanted soon.
    #[inline(always)]
    pub(crate) fn prefetch(&self, index: u16) {
        let place = usize::from(index) * PLACE as usize;
        let (slot, spare) =
            (self.slots.first.0.addr().get().wrapping_add(place), place.wrapping_sub(PLACE as usize));
        let wqe = self.wqes.wrapping_add(spare.wrapping_mul(self.wqe_scale as usize));
        let [state, more_state] = self.poster_state;
        for address in [slot, state, more_state, wqe, slot.wrapping_add(CACHE_LINE)] {
            prefetch(address);
        }
    }

    #[inline(always)]
    pub(crate) fn complete(&mut self, index: u16) -> Option<Taken> {
        self.complete_after(index, || ())
    }

    /// If slot `index` is posted, calls `first`, and then frees the slot or lends its buffer.
    #[inline(always)]
    pub(crate) fn complete_after(&mut self, index: u16, first: impl FnOnce()) -> Option<Taken> {
        let place = Some(u32::from(index) * PLACE).filter(|&place| place < self.end)?;
        // SAFETY: the slots go on to `end`.
        let slot = unsafe { self.slots.first.at(place) };
        let end = || {
            first();
            let wr_id = slot.wr_id.load(Relaxed);
            slot.state.store(IDLE, Relaxed);
            wr_id
        };
        match slot.state.load(Acquire) {
            POSTED => {
                let wr_id = end();
                // SAFETY: the tail is one of the same slots.
                let last = unsafe { std::mem::replace(&mut self.tail, SlotAddress(slot.into())).at(0) };
                last.state.store(place, Release);
                Some(Taken::request(wr_id))
            }
            POSTED_OWNED => {
                // SAFETY: only an SRQ with an id posts owned buffers, and nothing changes the ids in its slots.
                let buffer = BufferId(unsafe { NonZeroU64::new_unchecked(end()) });
                Some(Taken { wr_id: buffer.slot().into(), buffer: Some(buffer) })
            }
            _ => None,
        }
    }
}
