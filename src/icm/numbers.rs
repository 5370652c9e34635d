//! Object numbers.
//!
//! They are dealt round-robin. Were the lowest free number reused at once, as Linux does for SRQs, a
//! peer's stale number would reach the next owner. But each number that has ever been used keeps its context memory, so
//! the round is only as long as it needs to be.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::error::{Error, Result};
use crate::sync::lock;

/// A number comes again only after so many others, or twice as many as are in use.
const SHORTEST_ROUND: u32 = 4096;

struct State {
    /// One bit a number, counted from the start of the range. The bits past its end are set.
    taken: Vec<u64>,
    in_use: u32,
    /// Where the search resumes.
    next: u32,
    /// For memory keys: the tag that each number has next, as far as any has had one.
    tags: Vec<u8>,
}

/// The numbers of one kind of object.
pub(crate) struct Numbers {
    what: &'static str,
    range: Range<u32>,
    state: Mutex<State>,
}

impl Numbers {
    pub(crate) fn new(what: &'static str, range: Range<u32>) -> Arc<Self> {
        let mut taken = vec![0; range.len() / 64];
        taken.push(u64::MAX << (range.len() % 64));
        Arc::new(Self {
            what,
            range,
            state: Mutex::new(State { taken, in_use: 0, next: 0, tags: Vec::new() }),
        })
    }

    pub(crate) fn capacity(&self) -> u32 {
        self.range.len() as u32
    }

    pub(crate) fn in_use(&self) -> u32 {
        lock(&self.state).in_use
    }

    pub(crate) fn allocate(self: &Arc<Self>) -> Result<Number> {
        let mut state = lock(&self.state);
        if state.in_use == self.capacity() {
            return Err(Error::Exhausted {
                what: self.what,
                fix: "drop some and poll their CQs, or open the device with a larger profile",
            });
        }
        loop {
            let (word, bit) = (state.next as usize / 64, state.next % 64);
            let is_in_round = state.next < SHORTEST_ROUND.max(2 * state.in_use);
            let Some(taken) = state.taken.get_mut(word).filter(|_| is_in_round) else {
                state.next = 0;
                continue;
            };
            let free = bit + (*taken >> bit).trailing_ones();
            let index = word as u32 * 64 + free;
            if free == 64 {
                state.next = index;
                continue;
            }
            *taken |= 1 << free;
            state.next = index + 1;
            state.in_use += 1;
            return Ok(Number { numbers: self.clone(), value: self.range.start + index });
        }
    }
}

/// A number, which is free again when this is dropped.
pub(crate) struct Number {
    numbers: Arc<Numbers>,
    value: u32,
}

impl Number {
    pub(crate) fn get(&self) -> u32 {
        self.value
    }

    /// The next 8-bit tag for a memory key with this number. The count goes on from one owner to the next, so a key
    /// comes round only after 255 others.
    pub(crate) fn next_tag(&self) -> u8 {
        self.with_tag(|tag| std::mem::replace(tag, tag.wrapping_add(1)))
    }

    /// For an owner that has counted on by itself.
    pub(crate) fn set_last_tag(&self, last: u8) {
        self.with_tag(|tag| *tag = last.wrapping_add(1));
    }

    fn with_tag<T>(&self, change: impl FnOnce(&mut u8) -> T) -> T {
        let (index, tags) =
            ((self.value - self.numbers.range.start) as usize, &mut lock(&self.numbers.state).tags);
        tags.resize(tags.len().max(index + 1), 0);
        change(&mut tags[index])
    }
}

impl Drop for Number {
    fn drop(&mut self) {
        let index = self.value - self.numbers.range.start;
        let mut state = lock(&self.numbers.state);
        state.taken[index as usize / 64] &= !(1 << (index % 64));
        state.in_use -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_freed_number_comes_last_and_with_a_new_tag() {
        for count in [1, 63, 64, 65, 200] {
            let numbers = Numbers::new("things", 10..10 + count);
            let dealt: Vec<_> =
                (0..=count).map(|_| numbers.allocate().map(|n| (n.get(), n.next_tag())).unwrap()).collect();
            let expected: Vec<_> = (10..10 + count).map(|number| (number, 0)).chain([(10, 1)]).collect();
            assert_eq!(dealt, expected);
        }
    }

    #[test]
    fn numbers_that_come_and_go_touch_only_the_start_of_a_large_table() {
        let numbers = Numbers::new("things", 0..1 << 18);
        assert_eq!((0..10_000).map(|_| numbers.allocate().unwrap().get()).max(), Some(SHORTEST_ROUND - 1));
    }

    #[test]
    fn numbers_in_use_are_skipped_until_none_is_left() {
        let numbers = Numbers::new("things", 0..130);
        let mut held: Vec<_> = std::iter::from_fn(|| numbers.allocate().ok()).collect();
        assert_eq!(held.len(), 130);
        held.remove(70);
        assert_eq!(numbers.allocate().unwrap().get(), 70);
        assert!(Numbers::new("things", 5..5).allocate().is_err());
    }
}
