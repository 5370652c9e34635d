//! Two ways into a buffer: checked copies for the control path, and one word for a doorbell record.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use vm_memory::VolatileSlice;

use super::{Dma, DmaBuf};
use crate::error::Result;

impl DmaBuf {
    /// For mailboxes and translation entries, which one thread at a time writes while the card is not using them.
    pub(crate) fn slice(&self) -> VolatileSlice<'_> {
        // SAFETY: the bytes are mapped for as long as `self` is borrowed, and no reference to them exists.
        unsafe { VolatileSlice::new(self.at(0, self.len()).as_ptr(), self.len()) }
    }
}

/// A doorbell record: a big-endian counter in host memory that the card reads when it needs to.
pub(crate) struct Record {
    word: NonNull<AtomicU32>,
    buffer: Arc<DmaBuf>,
}

// SAFETY: `buffer` keeps the pointer valid, and every access through it is atomic.
unsafe impl Send for Record {}
// SAFETY: as above.
unsafe impl Sync for Record {}

impl Record {
    /// A CQ's record is two words, and must be aligned to its size.
    const BYTES: usize = 8;

    pub(crate) fn new(dma: &Arc<Dma>) -> Result<Self> {
        let buffer = dma.allocate(Self::BYTES)?;
        Ok(Self { word: buffer.at(0, Self::BYTES).cast(), buffer })
    }

    pub(crate) fn buffer(&self) -> &Arc<DmaBuf> {
        &self.buffer
    }

    /// Another handle to the same word.
    pub(crate) fn share(&self) -> Self {
        Self { word: self.word, buffer: self.buffer.clone() }
    }

    #[inline(always)]
    fn word(&self) -> &AtomicU32 {
        // SAFETY: the word is mapped and aligned, and the card only reads it.
        unsafe { self.word.as_ref() }
    }

    #[inline(always)]
    pub(crate) fn set(&self, value: u32) {
        self.word().store(value.to_be(), Relaxed);
    }

    pub(crate) fn get(&self) -> u32 {
        u32::from_be(self.word().load(Relaxed))
    }
}
