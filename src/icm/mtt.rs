//! The memory translation table (MTT): the bus address of each page of a ring or region.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use vm_memory::Bytes;
use zerocopy::FromZeros;
use zerocopy::big_endian::U32;

use super::Icm;
use crate::cmd::{Firmware, RingPlace};
use crate::dma::{Buddy, DmaBuf, PAGE};
use crate::error::{Error, Result};
use crate::sync::lock;

/// In every entry that is in use, and in a fast registration's page list.
pub(crate) const PRESENT: u64 = 1;
const ENTRY_BYTES: u64 = 8;

layout! {
    /// How the context of every kind of queue points at its ring's entries.
    pub(crate) struct Translation[8] {
        /// In units of 4 KiB.
        0x00 => log_page_size: u8,
        0x03 => offset_high: u8,
        0x04 => offset_low: U32,
    }
}

/// A run of entries, and the memory that they describe.
pub(crate) struct Mtt {
    free_mtts: Arc<Mutex<Buddy>>,
    first: u64,
    order: u32,
    page: usize,
    memory: Option<Arc<DmaBuf>>,
}

impl Mtt {
    /// In bytes from the start of the table, which is how contexts count. It is not an ICM address.
    pub(crate) fn offset(&self) -> u64 {
        self.first * ENTRY_BYTES
    }

    pub(crate) fn place(&self) -> RingPlace {
        self.memory.as_ref().map_or(0..0, |memory| {
            let start = memory.at(0, 0).addr().get();
            start..start + memory.len()
        })
    }

    pub(crate) fn translation(&self) -> Translation {
        Translation {
            log_page_size: (self.page / PAGE).ilog2() as u8,
            offset_high: (self.offset() >> 32) as u8,
            offset_low: (self.offset() as u32).into(),
            ..Translation::new_zeroed()
        }
    }
}

impl Drop for Mtt {
    fn drop(&mut self) {
        lock(&self.free_mtts).free(self.first, self.order);
    }
}

impl Icm {
    /// At least `count` entries that nothing has written.
    pub(crate) fn reserve_mtts(&self, firmware: &Firmware, count: u64) -> Result<Mtt> {
        let order = Buddy::order(count);
        let first = lock(&self.free_mtts).allocate(order).ok_or(Error::Exhausted {
            what: "translation entries",
            fix: "open the device with a profile that has more translations",
        })?;
        let mtt = Mtt { free_mtts: self.free_mtts.clone(), first, order, page: PAGE, memory: None };
        self.back_table(firmware, self.layout.mtt, first as u32..(first + count) as u32).map(|()| mtt)
    }

    /// Describes `memory` in pages of `page` bytes. As Linux does, it writes the entries straight into ICM.
    pub(crate) fn translate(&self, firmware: &Firmware, memory: &Arc<DmaBuf>, page: usize) -> Result<Mtt> {
        let start = memory.iova() - memory.iova() % page as u64;
        let pages = (memory.iova() + memory.len() as u64 - start).div_ceil(page as u64);
        let mut mtt = self.reserve_mtts(firmware, pages)?;
        (mtt.page, mtt.memory) = (page, Some(memory.clone()));

        let table = self.layout.mtt;
        for index in 0..pages {
            let (block, offset) =
                self.block_at(firmware, table, table.address((mtt.first + index) as u32))?;
            let entry = (start + index * page as u64) | PRESENT;
            let stored = block.slice().store(entry.to_be(), offset, Relaxed);
            stored.map_err(std::io::Error::other).map_err(Error::io("writing a translation entry"))?;
        }
        Ok(mtt)
    }
}
