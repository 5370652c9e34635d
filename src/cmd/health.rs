//! The buffer in which crashing firmware leaves its last words.

use crate::error::{Error, Result};
use crate::platform::Bar;

/// Cards report 16. The cap keeps a corrupt size from walking into registers that must not be read.
const MAX_WORDS: u32 = 16;

#[derive(Clone)]
pub(crate) struct ErrorBuffer {
    pub(super) bar: Bar,
    pub(super) offset: u64,
    pub(super) words: u32,
}

impl ErrorBuffer {
    fn word(&self, index: u32) -> u32 {
        self.bar.read32(self.offset.saturating_add(u64::from(index) * 4))
    }

    pub(super) fn words(&self) -> Vec<u32> {
        (0..self.words.min(MAX_WORDS)).map(|index| self.word(index)).collect()
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.word(0) {
            0 => Ok(()),
            Bar::ALL_ONES => Err(Error::NotResponding),
            _ => Err(Error::Fatal { words: self.words() }),
        }
    }
}
