//! Translation through MTTs, for regions and for rings.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use super::Hca;
use crate::figures::PAGE;
use crate::layout::Field;
use crate::layout::context::write_mtt;
use crate::rules::{Checked, ranged, require};

const MTT_SIZE: u64 = 8;
const PRESENT: u64 = 1;

/// A run of MTTs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pages {
    /// Its offset in the MTT table, in bytes.
    pub mtt: u64,
    pub log_size: u8,
}

/// An array of equal slots in some pages.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ring {
    mtt: u64,
    /// Where the first slot starts.
    start: u32,
    log_page: u8,
    log_slots: u8,
    log_stride: u8,
}

impl Ring {
    pub fn slots(self) -> u32 {
        1 << self.log_slots
    }

    pub fn stride(self) -> usize {
        1 << self.log_stride
    }

    pub fn bytes(self) -> u64 {
        1 << (self.log_slots + self.log_stride)
    }

    /// The owner bit of a valid entry with this index: it flips on each lap.
    pub fn lap(self, index: u32) -> bool {
        index & self.slots() != 0
    }

    /// Another ring in the same buffer, `offset` bytes after this one's start.
    pub fn sibling(self, offset: u64, log_slots: u32, log_stride: u32) -> Ring {
        Ring {
            start: self.start + offset as u32,
            log_slots: log_slots as u8,
            log_stride: log_stride as u8,
            ..self
        }
    }

    fn pages(self) -> Pages {
        Pages { mtt: self.mtt, log_size: self.log_page }
    }

    fn offset(self, index: u32) -> u64 {
        u64::from(self.start) + (u64::from(index & (self.slots() - 1)) << self.log_stride)
    }
}

impl Hca {
    /// Checks that `count` MTTs from byte offset `mtt` are the driver's to use.
    pub(super) fn check_mtts(&self, mtt: u64, count: u64) -> Checked<()> {
        let profile = &self.objects.profile;
        let (usable, end) = (&profile.mtt_offsets, mtt.saturating_add(count.saturating_mul(MTT_SIZE)));
        require!(
            mtt.is_multiple_of(MTT_SIZE) && usable.start <= mtt && end <= usable.end,
            MTT_ENTRY,
            "{count} entries at byte offset {mtt:#x} are not among the table's usable ones, {usable:#x?}"
        );
        self.check_backed(profile.mtt_base + mtt..profile.mtt_base + end, "an MTT")
    }

    /// Writes MTTs as firmware does.
    pub(super) fn store_mtts(&self, mtt: u64, entries: &[u8]) -> Checked<()> {
        self.check_mtts(mtt, entries.len() as u64 / MTT_SIZE)?;
        let addresses = (self.objects.profile.mtt_base + mtt..).step_by(MTT_SIZE as usize);
        let mut entries = entries.chunks_exact(MTT_SIZE as usize).zip(addresses);
        entries.try_for_each(|(entry, address)| self.bus.write(self.icm.translate(address)?, entry))
    }

    /// WRITE_MTT, which takes a byte offset as iPXE gives it. Linux's indices go from a virtual function to
    /// the host's driver, and never reach firmware.
    pub fn write_mtt(&self, mailbox: &[u8], count: u32) -> Checked<()> {
        let entries = write_mtt::ENTRIES.bytes(mailbox);
        let len = count as usize * MTT_SIZE as usize;
        require!(len <= entries.len(), COMMAND_PARAMETER, "{count} entries do not fit a mailbox");
        self.store_mtts(write_mtt::FIRST.get(mailbox), &entries[..len])
    }

    /// Calls `each` with the bus address of every part of a range that lies in one page.
    #[inline]
    pub(super) fn walk(
        &self,
        pages: Pages,
        offset: u64,
        len: usize,
        mut each: impl FnMut(u64, Range<usize>) -> Checked<()>,
    ) -> Checked<()> {
        let size = 1 << pages.log_size;
        let mut done = 0;
        while done < len && !self.bus.blind {
            let at = offset + done as u64;
            let mtt = pages.mtt + (at >> pages.log_size) * MTT_SIZE;
            let mut entry = [0; MTT_SIZE as usize];
            self.bus.read(self.icm.translate(self.objects.profile.mtt_base + mtt)?, &mut entry)?;
            let entry = u64::from_be_bytes(entry);
            require!(
                entry & (size - 1) == PRESENT,
                MTT_ENTRY,
                "the MTT at offset {mtt:#x} holds {entry:#x}, not a present page aligned to {size:#x}"
            );
            let inside = at & (size - 1);
            let run = (len - done).min((size - inside) as usize);
            each(entry - PRESENT + inside, done..done + run)?;
            done += run;
        }
        Ok(())
    }

    /// The ring that a context's three fields describe, checked from end to end.
    pub fn ring(&self, context: &[u8], fields: [Field; 3], log_slots: u32, log_stride: u32) -> Checked<Ring> {
        let [mtt, log_page, page_offset] = fields;
        let log_page = ranged(context, log_page, 0..=19)? + PAGE.ilog2();
        // The field counts 32 or 64 bytes, whichever makes it span a 4 KiB page.
        let start = page_offset.get(context) * PAGE / (page_offset.get(&[0xff; 0x100]) + 1);
        require!(
            start == 0 || log_page == PAGE.ilog2(),
            NOT_MODELLED in page_offset,
            "an offset in a large page"
        );
        let ring = Ring { mtt: mtt.get(context), log_page: log_page as u8, ..Ring::default() };
        let ring = ring.sibling(start, log_slots, log_stride);
        self.check_ring(ring).map_err(|failure| failure.in_field(mtt))?;
        Ok(ring)
    }

    pub fn check_ring(&self, ring: Ring) -> Checked<()> {
        let start = u64::from(ring.start);
        self.check_mtts(ring.mtt, (start + ring.bytes()).div_ceil(1 << ring.log_page))?;
        self.walk(ring.pages(), start, ring.bytes() as usize, |iova, part| {
            self.bus.probe(iova, part.len() as u64)
        })
    }

    /// Reads from `offset` bytes into a slot.
    #[inline]
    pub fn read_slot(&self, ring: Ring, index: u32, offset: usize, into: &mut [u8]) -> Checked<()> {
        let at = ring.offset(index) + offset as u64;
        self.walk(ring.pages(), at, into.len(), |iova, part| self.bus.read(iova, &mut into[part]))
    }

    /// Writes the 32 bytes of a CQE or an EQE. The dword with the owner bit goes last.
    pub(super) fn publish(&self, ring: Ring, index: u32, content: u64, entry: &[u8; 32]) -> Checked<()> {
        self.walk(ring.pages(), ring.offset(index) + content, 1, |iova, _| {
            self.bus.write(iova, &entry[..28])?;
            fence(Ordering::Release);
            self.bus.write(iova + 28, &entry[28..])
        })
    }

    /// Fills a ring with junk in which no entry is valid, for a producer that starts at `first`.
    pub(super) fn fill_ring(&self, ring: Ring, first: u32, junk: u8) -> Checked<()> {
        if self.bus.blind {
            return Ok(());
        }
        let split = ring.offset(first);
        let (start, end) = (u64::from(ring.start), u64::from(ring.start) + ring.bytes());
        for (range, lap) in [(split..end, ring.lap(first)), (start..split, !ring.lap(first))] {
            let filler = [if lap { junk & 0x7f } else { junk | 0x80 }; PAGE as usize];
            for offset in range.clone().step_by(filler.len()) {
                let len = filler.len().min((range.end - offset) as usize);
                self.walk(ring.pages(), offset, len, |iova, part| self.bus.write(iova, &filler[part]))?;
            }
        }
        Ok(())
    }
}
