//! A ring that software fills and the card reads: a send queue or a receive queue.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{DmaBuf, barrier};

/// Slots are at least `MIN` bytes, so the bounds check of an access below that compiles to nothing.
#[repr(C)]
pub(crate) struct WorkRing<const MIN: usize> {
    first: NonNull<u8>,
    mask: u32,
    stride: u32,
    _buffer: Arc<DmaBuf>,
}

// SAFETY: the buffer keeps the pointer valid, and every access needs `&mut self`.
unsafe impl<const MIN: usize> Send for WorkRing<MIN> {}
// SAFETY: as above.
unsafe impl<const MIN: usize> Sync for WorkRing<MIN> {}

impl<const MIN: usize> WorkRing<MIN> {
    /// Lays `slots` slots of `stride` bytes, both powers of two, over `buffer` from `offset` on.
    pub(crate) fn new(buffer: Arc<DmaBuf>, offset: usize, slots: u32, stride: usize) -> Self {
        assert!(
            slots.is_power_of_two()
                && stride.is_power_of_two()
                && stride >= MIN
                && offset.is_multiple_of(stride)
        );
        let first = buffer.at(offset, slots as usize * stride);
        Self { first, mask: slots - 1, stride: stride as u32, _buffer: buffer }
    }

    #[inline(always)]
    pub(crate) fn wqes(&mut self) -> Wqes<'_, MIN> {
        Wqes { first: self.first, mask: self.mask, stride: self.stride, _ring: PhantomData }
    }
}

/// A copy of a ring's shape, which stays in registers across the barriers that would have it loaded again.
pub(crate) struct Wqes<'a, const MIN: usize> {
    first: NonNull<u8>,
    mask: u32,
    stride: u32,
    _ring: PhantomData<&'a mut ()>,
}

impl<const MIN: usize> Wqes<'_, MIN> {
    #[inline(always)]
    pub(crate) fn count(&self) -> u32 {
        self.mask + 1
    }

    #[inline(always)]
    pub(crate) fn stride(&self) -> usize {
        self.stride as usize
    }

    /// For a ring whose stride is known to be `MIN`, which spares a multiplication.
    #[inline(always)]
    pub(crate) fn of_least_stride(self) -> Self {
        Self { stride: MIN as u32, ..self }
    }

    /// The slot that the low bits of `index` choose.
    #[inline(always)]
    pub(crate) fn get(&mut self, index: u32) -> Wqe<'_, MIN> {
        // SAFETY: the masked index is that of a slot.
        unsafe { self.at((index & self.mask) as usize * self.stride()) }
    }

    /// # Safety
    /// A slot must start `offset` bytes into the ring.
    #[inline(always)]
    pub(crate) unsafe fn at(&mut self, offset: usize) -> Wqe<'_, MIN> {
        // SAFETY: `WorkRing::new` checked that all slots are in the buffer.
        let start = unsafe { self.first.add(offset) };
        Wqe { start, len: self.stride(), _ring: PhantomData }
    }
}

/// One work request's bytes. An access outside them is a bug in the driver, and panics.
pub(crate) struct Wqe<'a, const MIN: usize> {
    start: NonNull<u8>,
    len: usize,
    _ring: PhantomData<&'a mut ()>,
}

impl<const MIN: usize> Wqe<'_, MIN> {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn at(&self, offset: usize, len: usize) -> NonNull<u8> {
        let end = offset.saturating_add(len);
        assert!(end <= MIN || end <= self.len, "work request out of bounds");
        // SAFETY: the offset is within the slot.
        unsafe { self.start.add(offset) }
    }

    /// Writes bytes that the card does not yet take as valid, in any order and width.
    #[inline(always)]
    pub(crate) fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, offset: usize, value: &T) {
        let bytes = value.as_bytes();
        // SAFETY: `at` checked the range. No reference into a work ring exists, so `bytes` lies elsewhere.
        unsafe { self.at(offset, bytes.len()).as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// Writes the big-endian word that makes earlier writes valid: after them, and in one store.
    #[inline(always)]
    pub(crate) fn commit(&mut self, offset: usize, word: u32) {
        assert!(offset.is_multiple_of(4));
        barrier::after_writes();
        // SAFETY: `at` checked the range, and slots are aligned to their size.
        unsafe { self.at(offset, 4).cast::<u32>().write_volatile(word.to_be()) }
    }

    #[inline(always)]
    pub(crate) fn get<T: FromBytes>(&self, offset: usize) -> T {
        // SAFETY: `at` checked the range, any bytes are a `T`, and the card never writes a work ring.
        unsafe { self.at(offset, size_of::<T>()).cast().read_unaligned() }
    }
}
