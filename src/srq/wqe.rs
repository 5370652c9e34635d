//! The list of receive WQEs, and the record that tells the card how many it may take.

use std::mem::offset_of;

use zerocopy::big_endian::U16;

use crate::dma::{Record, WorkRing, barrier};
use crate::mr::{Segment, Destination};

layout! {
    /// Starts every WQE. A scatter list follows.
    struct Link[16] {
        0x02 => next: U16,
    }
}

const SEGMENT: usize = Segment::BYTES;
pub(super) const MIN_STRIDE: usize = size_of::<Link>() + SEGMENT;

pub(super) fn stride(buffers: u32) -> usize {
    (size_of::<Link>() + buffers as usize * SEGMENT).next_power_of_two()
}

pub(super) struct WqeList {
    ring: WorkRing<MIN_STRIDE>,
    record: Record,
    /// The unposted WQE that the last posted one names.
    pub(super) next: u16,
    posted: u16,
}

impl WqeList {
    /// Links every WQE to the one after it, and empties its scatter list. The card starts at WQE 0.
    pub(super) fn new(mut ring: WorkRing<MIN_STRIDE>, record: Record) -> Self {
        let (slots, stride) = (ring.slots(), ring.stride());
        for index in 0..slots {
            let mut wqe = ring.slot(index);
            wqe.put(offset_of!(Link, next), &U16::new(((index + 1) % slots) as u16));
            (size_of::<Link>()..stride)
                .step_by(SEGMENT)
                .for_each(|at| Segment::END_OF_LIST.write(&mut wqe, at, false));
        }
        Self { ring, record, next: 0, posted: 0 }
    }

    #[inline(always)]
    pub(super) fn max_buffers(&self) -> usize {
        (self.ring.stride() - size_of::<Link>()) / SEGMENT
    }

    /// Writes the scatter list of an unposted WQE.
    #[inline(always)]
    pub(super) fn fill(&mut self, index: u16, buffers: &[Destination]) {
        let stride = self.ring.stride();
        let mut wqe = self.ring.slot(index.into());
        let mut at = size_of::<Link>();
        for buffer in buffers {
            buffer.0.write(&mut wqe, at, false);
            at += SEGMENT;
        }
        if at < stride {
            Segment::END_OF_LIST.write(&mut wqe, at, false);
        }
    }

    /// Counts the next WQE as posted, with `successor` as the one after it.
    #[inline(always)]
    pub(super) fn append(&mut self, successor: u16) {
        self.ring.slot(self.next.into()).put(offset_of!(Link, next), &U16::new(successor));
        self.next = successor;
        self.posted = self.posted.wrapping_add(1);
    }

    /// Lets the card take all that has been appended.
    #[inline(always)]
    pub(super) fn announce(&self) {
        let posted = self.posted;
        // The card reads a WQE as soon as the count covers it.
        barrier::after_writes();
        self.record.set(posted.into());
    }
}
