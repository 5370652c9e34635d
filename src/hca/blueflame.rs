//! BlueFlame: registers that take a whole WQE, so that the card need not fetch it.
//!
//! The upper half of BAR2 has a page of them for each UAR page, and a QP must use those of its own UAR.

use std::ops::Range;
use std::sync::Arc;

use crate::cmd::BlueFlameShape;
use crate::dma::{PAGE, barrier};
use crate::icm::{Number, Numbers};
use crate::platform::Bar;

/// The most that one write carries: half of the register of every known card.
const MAX_BYTES: usize = 256;

pub(super) struct Registers {
    bar: Bar,
    shape: BlueFlameShape,
    pages: Range<u32>,
    numbers: Arc<Numbers>,
}

impl Registers {
    /// `bar` is mapped with write combining, and starts at the registers of UAR 0.
    pub(super) fn new(bar: Bar, shape: BlueFlameShape, uars: Range<u32>) -> Self {
        let pages = uars.start..uars.end.min((bar.len() / PAGE as u64) as u32);
        let numbers = Numbers::new("BlueFlame registers", 0..pages.len() as u32 * shape.per_page);
        Self { bar, shape, pages, numbers }
    }

    /// Two threads' stores would mix in one register, so each QP gets its own, for as long as there are any.
    pub(super) fn take(&self) -> Option<BlueFlame> {
        let number =
            self.numbers.allocate().inspect_err(|_| log::info!("a QP has no BlueFlame register")).ok()?;
        let (nth, page) = (number.get() / self.pages.len() as u32, number.get() % self.pages.len() as u32);
        let uar = self.pages.start + page;
        let offset = u64::from(uar) * PAGE as u64 + u64::from(nth * self.shape.bytes);
        Some(BlueFlame { bar: self.bar.clone(), uar, offset, half: self.shape.bytes / 2, _number: number })
    }
}

/// One register. Its halves take turns, so that a write never meets what is left of the last one.
pub(crate) struct BlueFlame {
    bar: Bar,
    pub(crate) uar: u32,
    offset: u64,
    half: u32,
    _number: Number,
}

impl BlueFlame {
    pub(crate) fn holds(&self, bytes: usize) -> bool {
        bytes <= MAX_BYTES.min(self.half as usize)
    }

    /// Writes whole blocks of 64 bytes, which it [holds](BlueFlame::holds). `word` gives the 8 bytes at an offset.
    pub(crate) fn write(&mut self, bytes: usize, word: impl Fn(usize) -> u64) {
        let mut words = [0; MAX_BYTES / 8];
        let words = &mut words[..bytes / 8];
        words.iter_mut().enumerate().for_each(|(index, slot)| *slot = word(index * 8));
        // The card may prefer the ring's copy, so that must be there first.
        barrier::around_combined_writes();
        self.bar.write_burst(self.offset, words);
        // Otherwise the CPU could hold the WQE back, or send the next one ahead of it.
        barrier::around_combined_writes();
        self.offset ^= u64::from(self.half);
    }
}
