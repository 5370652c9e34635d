//! A slice that any number can index, by its low bits.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};

pub(crate) struct Wrapping<S> {
    /// A power of two of them.
    items: S,
    /// Their count, less one.
    mask: u32,
}

impl<T> Wrapping<Box<[T]>> {
    /// Of at least `count` items.
    pub(crate) fn new(count: u32, item: impl FnMut() -> T) -> Self {
        let count = count.next_power_of_two();
        Self { items: std::iter::repeat_with(item).take(count as usize).collect(), mask: count - 1 }
    }

    /// For a loop to keep in registers.
    #[inline(always)]
    pub(crate) fn borrow(&mut self) -> Wrapping<&mut [T]> {
        Wrapping { items: &mut self.items, mask: self.mask }
    }

    pub(crate) fn items(&self) -> &[T] {
        &self.items
    }

    pub(crate) fn into_items(self) -> Box<[T]> {
        self.items
    }
}

impl<T, S: Deref<Target = [T]> + DerefMut> Wrapping<S> {
    #[inline(always)]
    pub(crate) fn at(&self, number: u32) -> &T {
        // SAFETY: `S` is a box or a reference, whose length `mask` was made from.
        unsafe { self.items.get_unchecked((number & self.mask) as usize) }
    }

    #[inline(always)]
    pub(crate) fn at_mut(&mut self, number: u32) -> &mut T {
        // SAFETY: as above.
        unsafe { self.items.get_unchecked_mut((number & self.mask) as usize) }
    }
}
