//! BlueFlame: a register that takes a whole WQE, so that the card need not fetch it.

use super::Object;
use crate::dma::{PAGE, barrier};
use crate::platform::Bar;

/// The most that one write carries: half of the register of every known card.
const MAX_BYTES: usize = 256;

/// One register. Its halves take turns, so that a write never meets what is left of the last one.
pub(crate) struct BlueFlame {
    bar: Bar,
    offset: u64,
    half: u32,
}

impl BlueFlame {
    /// The one that a QP has been granted.
    pub(crate) fn of(qp: &Object) -> Option<Self> {
        let offset = u64::from(qp.grant.uar) * PAGE as u64 + u64::from(qp.grant.blueflame?);
        Some(Self {
            bar: qp.context.bar2.blueflame.clone()?,
            offset,
            half: qp.context.caps().blueflame?.bytes / 2,
        })
    }

    pub(crate) fn holds(&self, bytes: usize) -> bool {
        bytes <= MAX_BYTES.min(self.half as usize)
    }

    /// Writes whole blocks of 64 bytes, which it [holds](BlueFlame::holds). `word` gives the 8 bytes at an offset.
    #[inline(always)]
    pub(crate) fn write(&mut self, bytes: usize, word: impl Fn(usize) -> u64) {
        if bytes == 64 {
            return self.write_words(&std::array::from_fn::<_, 8, _>(|index| word(index * 8)));
        }
        let mut words = [0; MAX_BYTES / 8];
        let words = &mut words[..bytes / 8];
        words.iter_mut().enumerate().for_each(|(index, slot)| *slot = word(index * 8));
        self.write_words(words);
    }

    #[inline(always)]
    fn write_words(&mut self, words: &[u64]) {
        // The card may prefer the ring's copy, so that must be there first.
        barrier::around_combined_writes();
        self.bar.write_burst(self.offset, words);
        // Otherwise the CPU could hold the WQE back, or send the next one ahead of it.
        barrier::around_combined_writes();
        self.offset ^= u64::from(self.half);
    }
}
