//! The list of receive WQEs, and the record that tells the card how many it may take.

use std::mem::offset_of;

use zerocopy::big_endian::U16;

use crate::dma::{DoorbellRecord, WorkRing, Wqes, barrier};
use crate::error::PostError;
use crate::mr::{Destination, Sge};
use crate::wq::{BufferId, SrqPoster, SrqSlots};

layout! {
    /// Starts every WQE. A scatter list follows.
    struct Link[16] {
        0x02 => next: U16,
    }
}

const MIN_STRIDE: usize = size_of::<Link>() + Sge::BYTES;

pub(super) fn stride(buffers: u32) -> usize {
    (size_of::<Link>() + buffers as usize * Sge::BYTES).next_power_of_two()
}

#[derive(Clone, Copy)]
struct Position {
    /// The unposted WQE that the last posted one names.
    next: u32,
    /// The card is told the low 16 bits.
    posted: u32,
}

/// All that a post needs, in 56 bytes. The ring comes last, and ends with what only keeps its memory.
#[repr(C)]
pub(super) struct WqeList {
    position: Position,
    slots: SrqSlots,
    record: DoorbellRecord,
    ring: WorkRing<MIN_STRIDE>,
}

const _: () = assert!(size_of::<WqeList>() == 64);

impl WqeList {
    /// Links every WQE to the one after it, and empties its scatter list. The card starts at WQE 0.
    pub(super) fn new(mut ring: WorkRing<MIN_STRIDE>, record: DoorbellRecord, slots: SrqSlots) -> Self {
        let mut wqes = ring.wqes();
        let count = wqes.count();
        for index in 0..count {
            let mut wqe = wqes.get(index);
            wqe.put(offset_of!(Link, next), &U16::new(((index + 1) % count) as u16));
            for at in (size_of::<Link>()..wqe.len()).step_by(Sge::BYTES) {
                Sge::END_OF_LIST.write(&mut wqe, at, false);
            }
        }
        Self { ring, record, position: Position { next: 0, posted: 0 }, slots }
    }

    /// Writes the scatter list of an unposted WQE.
    pub(super) fn fill(&mut self, index: u32, buffers: &[Destination]) {
        Sge::write_scatter_list(&mut self.ring.wqes().get(index), size_of::<Link>(), buffers);
    }

    #[inline(always)]
    pub(super) fn appender(&mut self) -> Appender<'_> {
        let Self { ring, record, position, slots } = self;
        Appender { wqes: ring.wqes(), slots: slots.poster(), at: *position, home: position, record }
    }

    /// For a list whose WQEs have one sge each.
    #[inline(always)]
    pub(super) fn appender_of_one_sge(&mut self) -> Appender<'_> {
        let appender = self.appender();
        Appender { wqes: appender.wqes.of_least_stride(), ..appender }
    }
}

/// A run of posts, which keeps its position in registers until it is announced.
pub(super) struct Appender<'a> {
    wqes: Wqes<'a, MIN_STRIDE>,
    slots: SrqPoster<'a>,
    at: Position,
    home: &'a mut Position,
    record: &'a DoorbellRecord,
}

impl Appender<'_> {
    /// For one that a user holds, and could leak. The list then takes no more posts, where a stale position
    /// would have the card write to buffers that are lent.
    #[inline(always)]
    pub(super) fn guard_against_leak(&mut self) {
        self.home.next = u32::MAX;
    }

    #[inline(always)]
    pub(super) fn post(&mut self, wr_id: u64, buffers: &[Destination]) -> Result<(), PostError> {
        let limit = (self.wqes.stride() - size_of::<Link>()) / Sge::BYTES;
        if buffers.len() > 1 && buffers.len() > limit {
            return Err(PostError::TooManyBuffers { limit: limit as u32 });
        }
        let Some(successor) = self.slots.post(self.at.next, wr_id) else {
            std::hint::cold_path();
            return Err(PostError::QueueFull);
        };
        self.append(successor, Some(buffers));
        Ok(())
    }

    /// Posts the spare with the buffer that it has, and makes `buffer` the spare, if that is this SRQ's.
    #[inline(always)]
    pub(super) fn post_owned(&mut self, buffer: BufferId) -> bool {
        let is_ours = self.slots.post_owned(self.at.next, buffer);
        if is_ours {
            self.append(buffer.slot().into(), None);
        }
        is_ours
    }

    /// Counts the next WQE as posted, with `successor` as the one after it, and with `buffers` if they change.
    #[inline(always)]
    fn append(&mut self, successor: u32, buffers: Option<&[Destination]>) {
        let mut wqe = self.wqes.get(self.at.next);
        wqe.put(offset_of!(Link, next), &U16::new(successor as u16));
        if let Some(buffers) = buffers {
            Sge::write_scatter_list(&mut wqe, size_of::<Link>(), buffers);
        }
        self.at = Position { next: successor, posted: self.at.posted.wrapping_add(1) };
    }

    /// Lets the card take all that has been appended.
    #[inline(always)]
    pub(super) fn announce(&mut self) {
        *self.home = self.at;
        // As soon as the count covers a WQE, the card reads it, and may write its buffers.
        barrier::after_reads();
        barrier::after_writes();
        self.record.set(self.at.posted & 0xffff);
    }
}

impl std::fmt::Debug for Appender<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Appender").field("next", &self.at.next).finish_non_exhaustive()
    }
}
