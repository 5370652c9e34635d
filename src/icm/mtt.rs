//! The memory translation table (MTT): the bus address of each page of a ring or region.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use zerocopy::FromZeros;
use zerocopy::big_endian::U64;

use super::Icm;
use crate::dma::{Buddy, DmaBuf, PAGE};
use crate::error::{Error, Result};
use crate::fw::Firmware;
use crate::sync::lock;

/// In every entry that is in use, and in a fast registration's page list.
pub(crate) const PRESENT: u64 = 1;
const ENTRY_BYTES: u64 = 8;

layout! {
    /// How the context of every kind of queue points at its ring's entries.
    pub(crate) struct Translation[8] {
        /// In units of 4 KiB.
        0x00 => log_page_size: u8,
        0x03 => mtt_offset: [u8; 5],
    }
}

/// Where a run of entries is, which is all that a context says of it.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct MttPlace {
    /// In bytes from the start of the table, which is how contexts count. It is not an ICM address.
    pub(crate) offset: u64,
    log_page_size: u32,
}

impl MttPlace {
    pub(crate) fn translation(self) -> Translation {
        let [_, _, _, mtt_offset @ ..] = self.offset.to_be_bytes();
        Translation {
            log_page_size: self.log_page_size.saturating_sub(PAGE.ilog2()) as u8,
            mtt_offset,
            ..Translation::new_zeroed()
        }
    }
}

/// A run of entries.
pub(crate) struct Mtt {
    free_mtts: Arc<Mutex<Buddy>>,
    first: u64,
    order: u32,
    log_page_size: u32,
    memory: Range<u64>,
    /// That memory, if it is the owner's.
    buffer: Option<Arc<DmaBuf>>,
}

impl Mtt {
    pub(crate) fn place(&self) -> MttPlace {
        MttPlace { offset: self.first * ENTRY_BYTES, log_page_size: self.log_page_size }
    }

    /// The bus addresses that it describes.
    pub(crate) fn memory(&self) -> Range<u64> {
        self.memory.clone()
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
        let mtt = Mtt {
            free_mtts: self.free_mtts.clone(),
            first,
            order,
            log_page_size: PAGE.ilog2(),
            memory: 0..0,
            buffer: None,
        };
        self.back_table(firmware, self.layout.mtt, first as u32..(first + count) as u32).map(|()| mtt)
    }

    /// Describes a ring of the owner's, and keeps it.
    pub(crate) fn translate_own(&self, firmware: &Firmware, ring: &Arc<DmaBuf>) -> Result<Mtt> {
        let mut mtt = self.translate(firmware, ring.iova()..ring.iova() + ring.len() as u64, PAGE.ilog2())?;
        mtt.buffer = Some(ring.clone());
        Ok(mtt)
    }

    /// Describes these bus addresses. As Linux does, it writes the entries straight into ICM.
    pub(crate) fn translate(
        &self,
        firmware: &Firmware,
        memory: Range<u64>,
        log_page_size: u32,
    ) -> Result<Mtt> {
        let page = 1 << log_page_size;
        let start = memory.start - memory.start % page;
        let pages = (memory.end - start).div_ceil(page);
        let mut mtt = self.reserve_mtts(firmware, pages)?;
        (mtt.log_page_size, mtt.memory) = (log_page_size, memory);

        let (table, mut done) = (self.layout.mtt, 0);
        while done < pages {
            let (block, offset) = self.block_at(firmware, table, table.address((mtt.first + done) as u32))?;
            let end = pages.min(done + (block.len() - offset) as u64 / ENTRY_BYTES);
            let entries: Vec<_> =
                (done..end).map(|index| U64::new((start + index * page) | PRESENT)).collect();
            block.store(offset, &entries[..])?;
            done = end;
        }
        Ok(mtt)
    }
}
