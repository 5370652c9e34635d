//! A table of objects by number that costs little when it is large and sparse.

use std::ops::Range;

const CHUNK: usize = 64;

pub(crate) struct Table<T> {
    chunks: Vec<Option<Box<[Option<T>; CHUNK]>>>,
    len: usize,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Table { chunks: Vec::new(), len: 0 }
    }
}

impl<T> Table<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn get(&self, number: u32) -> Option<&T> {
        self.chunks.get(number as usize / CHUNK)?.as_ref()?[number as usize % CHUNK].as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.chunks.get_mut(number as usize / CHUNK)?.as_mut()?[number as usize % CHUNK].as_mut()
    }

    pub fn insert(&mut self, number: u32, object: T) {
        let index = number as usize / CHUNK;
        if self.chunks.len() <= index {
            self.chunks.resize_with(index + 1, || None);
        }
        let chunk = self.chunks[index].get_or_insert_with(|| Box::new(std::array::from_fn(|_| None)));
        self.len += usize::from(chunk[number as usize % CHUNK].replace(object).is_none());
    }

    pub fn remove(&mut self, number: u32) -> Option<T> {
        let slot = self.chunks.get_mut(number as usize / CHUNK)?;
        let chunk = slot.as_mut()?;
        let object = chunk[number as usize % CHUNK].take()?;
        self.len -= 1;
        if chunk.iter().all(Option::is_none) {
            *slot = None;
        }
        Some(object)
    }

    /// The lowest number in the range that is in use.
    pub fn first_in(&self, numbers: Range<u32>) -> Option<u32> {
        let end = numbers.end.min((self.chunks.len() * CHUNK) as u32);
        (numbers.start..end).find(|&number| self.get(number).is_some())
    }
}
