//! A CQ's ring and record in loom's atomics.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::FromBytes;

use crate::sync::{AtomicU32, AtomicU64};

pub(crate) mod barrier {
    use super::{Acquire, Release};
    use crate::sync::fence;

    pub(crate) fn after_reads() {
        fence(Acquire);
    }

    pub(crate) fn after_writes() {
        fence(Release);
    }
}

#[derive(Clone, Default)]
pub(crate) struct DoorbellRecord(Arc<AtomicU32>);

impl DoorbellRecord {
    pub(crate) fn set(&self, value: u32) {
        self.0.store(value, Relaxed);
    }

    pub(crate) fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }
}

/// A word holds one entry: whether it is written, its last byte, its srqn and its slot. No scenario needs a second lap.
#[derive(Clone, Default)]
pub(crate) struct EntryRing(Arc<[AtomicU64; 8]>);

pub(crate) const CACHE_LINE: usize = 64;
pub(crate) const ENTRY_BYTES: usize = 32;
/// The QP of every entry. A receive's is an XRC target.
pub(crate) const QPN: u8 = 1;
pub(crate) const RECEIVE: u8 = 0x01;
pub(crate) const SEND: u8 = 0x4a;

impl EntryRing {
    /// Plays the card.
    pub(crate) fn write(&self, index: u32, kind: u8, srqn: u8, slot: u8) {
        self.0[index as usize].store(u32::from_be_bytes([1, kind, srqn, slot]).into(), Release);
    }

    pub(crate) fn entries(&self) -> u32 {
        self.0.len() as u32
    }

    pub(crate) fn get<T: FromBytes>(&self, index: u32) -> Option<(&T, u32)> {
        self.copy_out(index).map(|cqe| {
            (&*Box::leak(Box::new(T::read_from_prefix(&cqe).unwrap().0)), u32::from(cqe[31]) << 24)
        })
    }

    pub(crate) fn run(&self, index: u32, limit: usize, pattern: Pattern) -> EntryRun<'_> {
        EntryRun { ring: self, indices: index..index + limit as u32, pattern }
    }

    pub(crate) fn copy_out(&self, index: u32) -> Option<[u8; ENTRY_BYTES]> {
        let [is_written, kind, srqn, slot] = (self.0[index as usize].load(Relaxed) as u32).to_be_bytes();
        barrier::after_reads();
        let mut cqe = [0; ENTRY_BYTES];
        (cqe[1], cqe[3], cqe[0x0b], cqe[0x19]) = (if kind == RECEIVE { 0x80 } else { 0 }, QPN, srqn, slot);
        cqe[31] = kind;
        (is_written == 1).then_some(cqe)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Pattern(u32, u32);

impl Pattern {
    pub(crate) const fn new(least: u32, mask: u32) -> Self {
        Self(least, mask)
    }

    pub(crate) fn fits(self, last: u32) -> bool {
        last.wrapping_sub(self.0) & self.1 == 0
    }
}

pub(crate) struct EntryRun<'a> {
    ring: &'a EntryRing,
    indices: std::ops::Range<u32>,
    pattern: Pattern,
}

impl EntryRun<'_> {
    pub(crate) fn get<T: FromBytes>(&self) -> Option<(&T, u32)> {
        self.ring.get(self.indices.clone().next()?).filter(|&(_, last)| self.pattern.fits(last))
    }

    pub(crate) fn advance(&mut self) {
        self.indices.next();
    }
}
