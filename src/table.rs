//! A poller's table of queues, by their 24-bit numbers.
//!
//! An array over the whole range would cost each CQ as much as the device has queues, so this one follows its own
//! count. Numbers are dealt in order, so their low bits mostly differ: those choose a place, which holds the whole
//! number to check. Linux masks without that check, and can take a wrong number for another.

use rustc_hash::FxHashMap;

use crate::wrapping::Wrapping;

const VACANT: u32 = u32::MAX;
/// How many places for each entry it may grow to, for numbers that were dealt to several CQs in turn.
const MOST_SPREAD: usize = 8;

/// Each place is aligned as `A` is.
pub(crate) struct Table<T, A = ()> {
    places: Wrapping<(u32, T, [A; 0])>,
    /// The entries that found their place taken.
    displaced: FxHashMap<u32, T>,
    len: usize,
}

fn vacant<T: Default, A>() -> (u32, T, [A; 0]) {
    (VACANT, T::default(), [])
}

impl<T: Default, A> Default for Table<T, A> {
    fn default() -> Self {
        Self { places: Wrapping::new(1, vacant), displaced: FxHashMap::default(), len: 0 }
    }
}

impl<T: Default, A> Table<T, A> {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// What is in the place of `number`, whoever's it is. That is good enough for a prefetch.
    #[inline(always)]
    pub(crate) fn guess(&self, number: u32) -> &T {
        &self.places.at(number).1
    }

    /// Its entry, unless that has been displaced.
    #[inline(always)]
    pub(crate) fn in_place(&mut self, number: u32) -> Option<&mut T> {
        let (found, value, _) = self.places.at_mut(number);
        (*found == number).then_some(value)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        match self.places.at_mut(number) {
            (found, value, _) if *found == number => Some(value),
            _ => find_displaced(&mut self.displaced, number),
        }
    }

    /// Like [`Table::get_mut`], with a copy of `work` for each case. The usual one then needs no pointer to its entry.
    #[inline(always)]
    pub(crate) fn with<R>(&mut self, number: u32, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        match self.places.at_mut(number) {
            (found, value, _) if *found == number => Some(work(value)),
            _ => find_displaced(&mut self.displaced, number).map(work),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        let placed = self.places.items().iter().filter(|(number, ..)| *number != VACANT);
        placed
            .map(|(number, value, _)| (*number, value))
            .chain(self.displaced.iter().map(|(&n, value)| (n, value)))
    }

    /// Adds or replaces an entry, or with `None` removes it.
    pub(crate) fn set(&mut self, number: u32, value: Option<T>) {
        self.len -= usize::from(self.remove(number).is_some());
        if let Some(value) = value {
            self.place(number, value);
            self.len += 1;
        }
        let (len, places) = (self.len, self.places.items().len());
        if len > places || places > (4 * MOST_SPREAD * len).max(1) {
            self.rebuild(len);
        } else if self.displaced.len() > len / 4 && places < MOST_SPREAD * len {
            self.rebuild(2 * places);
        }
    }

    fn remove(&mut self, number: u32) -> Option<T> {
        match self.places.at_mut(number) {
            place if place.0 == number => Some(std::mem::replace(place, vacant()).1),
            _ => self.displaced.remove(&number),
        }
    }

    fn place(&mut self, number: u32, value: T) {
        match self.places.at_mut(number) {
            place if place.0 == VACANT => *place = (number, value, []),
            _ => drop(self.displaced.insert(number, value)),
        }
    }

    fn rebuild(&mut self, places: usize) {
        let old = std::mem::replace(&mut self.places, Wrapping::new(places as u32, vacant));
        let placed =
            old.into_items().into_iter().filter(|(n, ..)| *n != VACANT).map(|(n, value, _)| (n, value));
        placed.chain(std::mem::take(&mut self.displaced)).for_each(|(n, value)| self.place(n, value));
    }
}

#[cold]
#[inline(never)]
fn find_displaced<T>(displaced: &mut FxHashMap<u32, T>, number: u32) -> Option<&mut T> {
    displaced.get_mut(&number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_exactly_its_entries_in_memory_that_follows_their_count() {
        for step in [1, 2, 3, 8, 64, 4096] {
            let mut table = Table::<_>::default();
            let numbers: Vec<u32> = (0..1000).map(|n| 0x40 + n * step).collect();
            numbers.iter().for_each(|&number| table.set(number, Some(!number)));
            assert!(step > 8 || table.displaced.len() <= 250, "a step of {step} displaced most");
            for (gone, &number) in numbers.iter().enumerate() {
                assert_eq!((table.len(), table.iter().count()), (1000 - gone, 1000 - gone));
                assert!(table.places.items().len() <= 32 * table.len());
                assert_eq!(table.get_mut(number | 1 << 23), None);
                assert_eq!(table.get_mut(number).copied(), Some(!number));
                table.set(number, None);
                assert_eq!(table.get_mut(number), None);
            }
            assert_eq!((table.places.items().len(), table.displaced.capacity()), (1, 0));
        }
    }
}
