//! A slice that any number can index, by its low bits.
#![allow(unsafe_code)]

pub(crate) struct Wrapping<T> {
    /// A power of two of them.
    items: Box<[T]>,
    /// Their count, less one.
    mask: u32,
}

impl<T> Wrapping<T> {
    /// Of at least `count` items.
    pub(crate) fn new(count: u32, item: impl FnMut() -> T) -> Self {
        let count = count.next_power_of_two();
        Self { items: std::iter::repeat_with(item).take(count as usize).collect(), mask: count - 1 }
    }

    pub(crate) fn items(&self) -> &[T] {
        &self.items
    }

    pub(crate) fn into_items(self) -> Box<[T]> {
        self.items
    }

    #[inline(always)]
    pub(crate) fn at(&self, number: u32) -> &T {
        // SAFETY: `mask` is less than their count.
        unsafe { self.items.get_unchecked((number & self.mask) as usize) }
    }

    #[inline(always)]
    pub(crate) fn at_mut(&mut self, number: u32) -> &mut T {
        // SAFETY: as above.
        unsafe { self.items.get_unchecked_mut((number & self.mask) as usize) }
    }
}
