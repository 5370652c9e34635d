//! Object numbers.
//!
//! They are dealt round-robin. Were the lowest free number reused at once, as Linux does for SRQs, a
//! peer's stale number would reach the next owner.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::error::{Error, Result};
use crate::sync::lock;

struct State {
    /// One bit a number, counted from the start of the range. The bits past its end are set.
    taken: Vec<u64>,
    in_use: u32,
    /// Where the search resumes.
    next: u32,
    lap: u8,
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
        Arc::new(Self { what, range, state: Mutex::new(State { taken, in_use: 0, next: 0, lap: 0 }) })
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
            let Some(taken) = state.taken.get_mut(word) else {
                (state.next, state.lap) = (0, state.lap.wrapping_add(1));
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
            return Ok(Number { numbers: self.clone(), value: self.range.start + index, lap: state.lap });
        }
    }
}

/// A number, which is free again when this is dropped.
pub(crate) struct Number {
    numbers: Arc<Numbers>,
    value: u32,
    lap: u8,
}

impl Number {
    pub(crate) fn get(&self) -> u32 {
        self.value
    }

    /// Differs from what the same number's last owner got, for 255 rounds of the allocator.
    pub(crate) fn lap(&self) -> u8 {
        self.lap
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
    fn a_freed_number_comes_last_and_on_a_new_lap() {
        for count in [1, 63, 64, 65, 200] {
            let numbers = Numbers::new("things", 10..10 + count);
            let dealt: Vec<_> =
                (0..=count).map(|_| numbers.allocate().map(|n| (n.get(), n.lap())).unwrap()).collect();
            let expected: Vec<_> = (10..10 + count).map(|number| (number, 0)).chain([(10, 1)]).collect();
            assert_eq!(dealt, expected);
        }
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
