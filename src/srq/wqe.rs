//! The list of receive WQEs, and the record that tells the card how many it may take.

use std::mem::offset_of;

use zerocopy::big_endian::U16;

use crate::dma::{DoorbellRecord, WorkRing, Wqe, Wqes, barrier};
use crate::error::PostError;
use crate::mr::{Destination, Sge};
use crate::wq::{PLACE, Posts, SrqPoster};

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

/// All that a post needs, in 56 bytes. The ring comes last, and ends with what only keeps its memory.
#[repr(C)]
pub(crate) struct WqeList {
    slots: SrqPoster,
    record: DoorbellRecord,
    ring: WorkRing<MIN_STRIDE>,
}

const _: () = assert!(size_of::<WqeList>() == 64);

impl WqeList {
    /// Links every WQE to the one after it, and empties its scatter list. The card starts at WQE 0.
    pub(super) fn new(mut ring: WorkRing<MIN_STRIDE>, record: DoorbellRecord, slots: SrqPoster) -> Self {
        let mut wqes = ring.wqes();
        let count = wqes.count();
        assert!(slots.slots() <= count as usize);
        for index in 0..count {
            let mut wqe = wqes.get(index);
            wqe.put(offset_of!(Link, next), &U16::new(((index + 1) % count) as u16));
            for at in (size_of::<Link>()..wqe.len()).step_by(Sge::BYTES) {
                Sge::END_OF_LIST.write(&mut wqe, at, false);
            }
        }
        Self { ring, record, slots }
    }

    /// Writes the scatter list of an unposted WQE.
    pub(super) fn fill(&mut self, index: u32, buffers: &[Destination]) {
        Sge::write_scatter_list(&mut self.ring.wqes().get(index), size_of::<Link>(), buffers);
    }

    #[inline(always)]
    pub(super) fn appender(&mut self) -> Appender<'_> {
        Appender { wqes: self.ring.wqes(), slots: self.slots.start(), record: &self.record }
    }

    /// The usual list, of one sge for each WQE, gets code of its own.
    #[inline(always)]
    pub(super) fn post(&mut self, wr_id: u64, buffers: &[Destination]) -> Result<(), PostError> {
        if self.ring.wqes().stride() == MIN_STRIDE {
            return self.appender_of_one_sge().post_alone(wr_id, buffers);
        }
        match *buffers {
            [only] if self.post_one_of_many(wr_id, only) => Ok(()),
            [_] => Err(PostError::QueueFull),
            _ => self.appender().post_alone(wr_id, buffers),
        }
    }

    /// Only the usual case, which calls nothing. Says whether it has posted.
    #[inline(always)]
    pub(crate) fn try_post(&mut self, wr_id: u64, buffer: Destination) -> bool {
        self.ring.wqes().stride() == MIN_STRIDE
            && self.appender_of_one_sge().post_alone(wr_id, &[buffer]).is_ok()
    }

    /// Out of line, it takes no registers from the usual case. Says whether there was room.
    #[cold]
    #[inline(never)]
    fn post_one_of_many(&mut self, wr_id: u64, buffer: Destination) -> bool {
        self.appender().post_alone(wr_id, &[buffer]).is_ok()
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
    slots: Posts<'a>,
    record: &'a DoorbellRecord,
}

impl<'a> Appender<'a> {
    #[inline(always)]
    pub(super) fn post(&mut self, wr_id: u64, buffers: &[Destination]) -> Result<(), PostError> {
        let limit = (self.wqes.stride() - size_of::<Link>()) / Sge::BYTES;
        if buffers.len() > 1 && buffers.len() > limit {
            return Err(PostError::TooManyBuffers { limit: limit as u32 });
        }
        let Some(mut wqe) = self.append(|slots| slots.post(wr_id)) else {
            std::hint::cold_path();
            return Err(PostError::QueueFull);
        };
        Sge::write_scatter_list(&mut wqe, size_of::<Link>(), buffers);
        Ok(())
    }

    #[inline(always)]
    fn post_alone(mut self, wr_id: u64, buffers: &[Destination]) -> Result<(), PostError> {
        self.post(wr_id, buffers).map(|()| self.announce())
    }

    /// Lets `take` take the next slot. If it says so, links that slot's WQE to its successor, and gives the WQE.
    #[inline(always)]
    pub(super) fn append(
        &mut self,
        take: impl FnOnce(&mut Posts<'a>) -> bool,
    ) -> Option<Wqe<'_, MIN_STRIDE>> {
        let offset = self.slots.head() as usize * (self.wqes.stride() / PLACE as usize);
        // SAFETY: `WqeList::new` checked that each slot has a WQE.
        #[allow(unsafe_code)]
        let mut wqe = unsafe { self.wqes.at(offset) };
        take(&mut self.slots)
            .then(|| wqe.put(offset_of!(Link, next), &U16::new((self.slots.head() / PLACE) as u16)))?;
        Some(wqe)
    }

    /// Lets a later appender go on from here, even if this one is leaked.
    #[inline(always)]
    pub(super) fn save_position(&mut self) {
        self.slots.finish();
    }

    /// Lets the card take all that has been appended.
    #[inline(always)]
    pub(super) fn announce(&mut self) {
        let posted = self.slots.finish();
        // As soon as the count covers a WQE, the card reads it, and may write its buffers.
        barrier::after_reads();
        barrier::after_writes();
        self.record.set(posted & 0xffff);
    }
}

impl std::fmt::Debug for Appender<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Appender").field("head", &self.slots.head()).finish_non_exhaustive()
    }
}
