//! A ring that the card fills and software reads in place: a CQ or an EQ.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use zerocopy::{FromBytes, Immutable, Unaligned};

use super::{DmaBuf, barrier};

/// The part of an entry that has meaning. In a 64-byte entry it is the second half.
pub(crate) const ENTRY_BYTES: usize = 32;
/// In an entry's last byte, and so in its last dword read as little-endian. It is clear on the card's first lap, and flips
/// on each one after.
const OWNER_BIT: u32 = 1 << 31;
/// What firmware itself fills a new ring with. A zeroed ring would look full of valid entries.
pub(crate) const FILLER: u8 = 0xcc;
const LAST: usize = ENTRY_BYTES - 4;

/// Indices run freely: their low bits choose the entry, and the next bit is the lap.
#[derive(Clone)]
pub(crate) struct EntryRing {
    /// The meaningful part of entry 0.
    first: NonNull<u8>,
    stride: u32,
    /// Takes a running byte count to an offset in the ring.
    offset_mask: u32,
    /// Takes an index's lap bit to the sign bit.
    lap_factor: u32,
    entries: u32,
    buffer: Arc<DmaBuf>,
}

// SAFETY: `buffer` keeps the pointer valid. Threads other than the consumer only read, and atomically.
unsafe impl Send for EntryRing {}
// SAFETY: as above.
unsafe impl Sync for EntryRing {}

impl EntryRing {
    /// `entries` is a power of two, and `stride` 32 or 64. The card will write index `start` first.
    pub(crate) fn new(buffer: Arc<DmaBuf>, entries: u32, stride: usize, start: u32) -> Self {
        let bytes = entries as usize * stride;
        assert!(bytes.is_power_of_two() && bytes <= u32::MAX as usize && stride >= ENTRY_BYTES);
        buffer.fill(FILLER);
        let skip = stride - ENTRY_BYTES;
        let (first, offset_mask) = (buffer.at(skip, bytes - skip), (bytes - stride) as u32);
        let ring = Self {
            first,
            stride: stride as u32,
            offset_mask,
            lap_factor: 1 << (31 - entries.ilog2()),
            entries,
            buffer,
        };
        for index in (0..entries).map(|n| start.wrapping_add(n)).filter(|index| index & entries != 0) {
            ring.last_dword(index).store(u32::from_le_bytes([FILLER; 4]) & !OWNER_BIT, Relaxed);
        }
        ring
    }

    #[inline(always)]
    pub(crate) fn entries(&self) -> u32 {
        self.entries
    }

    pub(crate) fn buffer(&self) -> &Arc<DmaBuf> {
        &self.buffer
    }

    #[inline(always)]
    fn entry(&self, index: u32) -> NonNull<u8> {
        // SAFETY: the masked offset is that of an entry, and `new` checked that all are in the buffer.
        unsafe { self.first.add((index.wrapping_mul(self.stride) & self.offset_mask) as usize) }
    }

    #[inline(always)]
    fn last_dword(&self, index: u32) -> &AtomicU32 {
        // SAFETY: the dword is in the buffer and aligned, and software writes it only through this atomic.
        unsafe { self.entry(index).add(LAST).cast().as_ref() }
    }

    /// Whether the card has written the entry. Any thread may ask.
    pub(crate) fn is_written(&self, index: u32) -> bool {
        self.get::<()>(index).is_some()
    }

    /// Borrows an entry where the card wrote it, with its last dword as little-endian. For the ring's one
    /// consumer, and the borrow must end before the card is told that the entry is free.
    #[inline(always)]
    pub(crate) fn get<T: FromBytes + Immutable + Unaligned>(&self, index: u32) -> Option<(&T, u32)> {
        const { assert!(size_of::<T>() <= LAST) };
        let (entry, last) = (self.entry(index), self.last_dword(index).load(Relaxed));
        let is_written = (last ^ index.wrapping_mul(self.lap_factor)).cast_signed() >= 0;
        // The rest of the entry, read earlier than this, could be the previous lap's.
        barrier::after_reads();
        // SAFETY: any bytes are a valid `T` at any address. The card does not write an entry that it has
        // handed over, since overrun is never ignored, and `T` stops short of the dword that threads share.
        is_written.then(|| (unsafe { entry.cast().as_ref() }, last))
    }

    /// Up to `limit` entries from `index` on that fit `pattern`, for the ring's one consumer. The ring's last is never among
    /// them, so that no count wraps within a run.
    #[inline(always)]
    pub(crate) fn run(&self, index: u32, limit: usize, pattern: Pattern) -> EntryRun<'_> {
        let before_last = !index & (self.entries - 1);
        let owner = index.wrapping_mul(self.lap_factor) & OWNER_BIT;
        let next = self.entry(index);
        EntryRun {
            next,
            // SAFETY: that is the ring's last entry at most.
            end: unsafe { next.add(limit.min(before_last as usize) * self.stride as usize) },
            stride: self.stride as usize,
            pattern: Pattern { least: pattern.least | owner, mask: pattern.mask | OWNER_BIT },
            _ring: PhantomData,
        }
    }

    /// A copy of the entry, if the card has written it. Any thread may ask, but if the consumer passes the entry
    /// meanwhile, the bytes mean nothing.
    pub(crate) fn copy_out(&self, index: u32) -> Option<[u8; ENTRY_BYTES]> {
        let mut bytes = [0; ENTRY_BYTES];
        let offset = self.entry(index).addr().get() - self.buffer.at(0, 0).addr().get();
        self.is_written(index).then(|| self.buffer.read(offset, &mut bytes))?;
        barrier::after_reads();
        Some(bytes)
    }

    /// Copies a written entry of the ring that this one replaces. The owner bit belongs to the position, and does
    /// not travel with the entry.
    pub(crate) fn adopt(&mut self, old: &Self, from: u32, to: u32) {
        let owner = if to & self.entries == 0 { 0 } else { OWNER_BIT };
        // SAFETY: both are in their buffers, and `&mut self` shows that the consumer has not borrowed the destination.
        unsafe { old.entry(from).copy_to(self.entry(to), LAST) };
        self.last_dword(to).store(old.last_dword(from).load(Relaxed) & !OWNER_BIT | owner, Relaxed);
    }
}

/// A test of an entry's last dword: less `least`, it has no bit of `mask`.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    least: u32,
    mask: u32,
}

impl Pattern {
    /// No dword that fits may reach the owner bit.
    pub(crate) const fn new(least: u32, mask: u32) -> Self {
        assert!(least + (!mask & !OWNER_BIT) < OWNER_BIT);
        Self { least, mask }
    }

    #[inline(always)]
    pub(crate) fn fits(self, last: u32) -> bool {
        last.wrapping_sub(self.least) & self.mask == 0
    }
}

/// Entries that follow each other in memory. They have one owner bit, so one test does for that and for a pattern.
pub(crate) struct EntryRun<'a> {
    next: NonNull<u8>,
    end: NonNull<u8>,
    stride: usize,
    pattern: Pattern,
    _ring: PhantomData<&'a EntryRing>,
}

impl EntryRun<'_> {
    /// Like [`EntryRing::get`], for the next entry.
    #[inline(always)]
    pub(crate) fn get<T: FromBytes + Immutable + Unaligned>(&self) -> Option<(&T, u32)> {
        const { assert!(size_of::<T>() <= LAST) };
        if self.next == self.end {
            return None;
        }
        // SAFETY: as in `EntryRing::last_dword`. `end` keeps `next` within the ring.
        let last = unsafe { self.next.add(LAST).cast::<AtomicU32>().as_ref() }.load(Relaxed);
        barrier::after_reads();
        // SAFETY: as in `EntryRing::get`.
        self.pattern.fits(last).then(|| (unsafe { self.next.cast().as_ref() }, last))
    }

    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        if self.next != self.end {
            // SAFETY: the ring's last entry is still ahead.
            self.next = unsafe { self.next.add(self.stride) };
        }
    }
}
