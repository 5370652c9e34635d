//! Blocks whose size is a power of two and whose address is a multiple of their size.
//!
//! The card asks that of page lists and rings alike. This one allocator deals out bus addresses, arena
//! memory and translation entries.

use std::collections::BTreeSet;
use std::ops::Range;

pub(crate) struct Buddy {
    /// The addresses of free blocks, by log2 of their size.
    free: Vec<BTreeSet<u64>>,
}

impl Buddy {
    /// Empty. Blocks never merge beyond `1 << max_order`.
    pub(crate) fn new(max_order: u32) -> Self {
        Self { free: vec![BTreeSet::new(); max_order as usize + 1] }
    }

    /// Log2 of the smallest block that holds `size`.
    pub(crate) fn order(size: u64) -> u32 {
        size.checked_next_power_of_two().map_or(u64::BITS, u64::ilog2)
    }

    pub(crate) fn add(&mut self, range: Range<u64>) {
        let mut start = range.start;
        while start < range.end {
            let order = start.trailing_zeros().min((range.end - start).ilog2()).min(self.max_order());
            self.free(start, order);
            start += 1 << order;
        }
    }

    fn max_order(&self) -> u32 {
        self.free.len() as u32 - 1
    }

    /// From the smallest block that is large enough.
    pub(crate) fn allocate(&mut self, order: u32) -> Option<u64> {
        let block = self.first_blocks(order, 0).next()?;
        Some(self.split(block, order))
    }

    /// From the lowest block that is large enough, and starts at `floor` or above.
    pub(crate) fn allocate_lowest(&mut self, order: u32, floor: u64) -> Option<u64> {
        let block = self.first_blocks(order, floor).min()?;
        Some(self.split(block, order))
    }

    /// The address and order of one free block of each size from `order` up.
    fn first_blocks(&self, order: u32, floor: u64) -> impl Iterator<Item = (u64, u32)> {
        (order..=self.max_order())
            .filter_map(move |o| Some((*self.free[o as usize].range(floor..).next()?, o)))
    }

    fn split(&mut self, (start, found): (u64, u32), order: u32) -> u64 {
        self.free[found as usize].remove(&start);
        for spare in order..found {
            self.free[spare as usize].insert(start + (1 << spare));
        }
        start
    }

    pub(crate) fn free(&mut self, mut start: u64, mut order: u32) {
        while order < self.max_order() && self.free[order as usize].remove(&(start ^ (1 << order))) {
            start &= !(1 << order);
            order += 1;
        }
        self.free[order as usize].insert(start);
    }

    /// Withdraws a wholly free block of the largest size, if another remains.
    pub(crate) fn take_surplus(&mut self) -> Option<u64> {
        self.free.last_mut().filter(|largest| largest.len() > 1)?.pop_last()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_and_avoid_holes() {
        let ranges = [3..100, 130..256];
        let mut buddy = Buddy::new(8);
        ranges.iter().for_each(|range| buddy.add(range.clone()));
        let mut taken = BTreeSet::new();
        for order in [4, 0, 5, 2, 6, 3, 3, 1] {
            let start = buddy.allocate(order).unwrap();
            assert_eq!(start % (1 << order), 0);
            for unit in start..start + (1 << order) {
                assert!(ranges.iter().any(|range| range.contains(&unit)) && taken.insert(unit));
            }
        }
        assert_eq!(buddy.allocate(7), None);
        assert_eq!(buddy.allocate(64), None);
    }

    #[test]
    fn freed_blocks_merge() {
        let mut buddy = Buddy::new(4);
        buddy.add(0..16);
        let units: Vec<_> = std::iter::from_fn(|| buddy.allocate(0)).collect();
        assert_eq!(units.len(), 16);
        units.into_iter().for_each(|unit| buddy.free(unit, 0));
        assert_eq!(buddy.allocate(4), Some(0));
    }
}
