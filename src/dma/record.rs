//! Doorbell records: Linux's `struct mlx4_db`.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use super::{CACHE_LINE, Dma, DmaBuf};
use crate::error::Result;
use crate::sync::lock;

const WORD: usize = size_of::<u32>();

/// A doorbell record: a big-endian counter in host memory that the card reads when it needs to.
#[derive(Clone)]
pub(crate) struct DoorbellRecord {
    word: NonNull<AtomicU32>,
    buffer: Arc<DmaBuf>,
}

// SAFETY: `buffer` keeps the pointer valid, and every access through it is atomic.
unsafe impl Send for DoorbellRecord {}
// SAFETY: as above.
unsafe impl Sync for DoorbellRecord {}

impl DoorbellRecord {
    /// The start of a cache line that nothing else uses.
    pub(crate) fn alone(dma: &Arc<Dma>) -> Result<Self> {
        Ok(Self::within(dma.allocate(CACHE_LINE)?, 0))
    }

    fn within(buffer: Arc<DmaBuf>, offset: usize) -> Self {
        Self { word: buffer.at(offset, WORD).cast(), buffer }
    }

    /// The second word of a record that is [alone](DoorbellRecord::alone).
    pub(crate) fn neighbour(&self) -> Self {
        Self::within(self.buffer.clone(), WORD)
    }

    pub(crate) fn iova(&self) -> u64 {
        self.buffer.iova() + (self.word.addr().get() % CACHE_LINE) as u64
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

/// Packs records that one thread is likely to write, so that thousands of them stay in its cache.
#[derive(Default)]
pub(crate) struct RecordLines {
    /// The line being dealt out, and how much of it has gone. It is freed with its last record.
    current: Mutex<(Weak<DmaBuf>, usize)>,
}

impl RecordLines {
    pub(crate) fn next(&self, dma: &Arc<Dma>) -> Result<DoorbellRecord> {
        let mut current = lock(&self.current);
        let (line, offset) = match current.0.upgrade() {
            Some(line) if current.1 < CACHE_LINE => (line, current.1),
            _ => (dma.allocate(CACHE_LINE)?, 0),
        };
        *current = (Arc::downgrade(&line), offset + WORD);
        Ok(DoorbellRecord::within(line, offset))
    }
}
