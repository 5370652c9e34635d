//! Allocation of DMA memory.
//!
//! VFIO allows 65535 mappings and each costs a system call, so small buffers are carved from arenas of
//! one huge page. Large ones get a mapping of their own.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::{Buddy, CACHE_LINE, PAGE};
use crate::error::{Error, Result};
use crate::platform::{HUGE_PAGE, HostMemory, Platform};
use crate::sync::lock;

const ARENA_ORDER: u32 = HUGE_PAGE.ilog2();
const LARGEST_BLOCK: usize = HUGE_PAGE / 4;
/// Mappings are multiples of this, the largest page that a host may use.
const MAPPING_UNIT: usize = 64 << 10;
/// Bus addresses are kept below 2^57, the most that an IOMMU translates.
const IOVA_ORDER: u32 = 57;
/// Below this lie a PC's PCI hole, and on other hosts windows whose bus addresses sysfs does not show.
const FOUR_GIB: u64 = 1 << 32;

/// The lowest address above 4 GiB, if the IOMMU has any. Hosts have their memory there, and their bridges' 64-bit
/// windows after it. So this also keeps clear of windows that the platform could not learn of.
fn choose_iova(iovas: &mut Buddy, order: u32) -> Option<u64> {
    iovas.allocate_lowest(order, FOUR_GIB).or_else(|| iovas.allocate_lowest(order, 0))
}

/// The bus address space of one card.
struct Space {
    platform: Arc<dyn Platform>,
    iovas: Mutex<Buddy>,
    /// The length of each mapping, by its bus address.
    mapped: Mutex<BTreeMap<u64, u64>>,
    /// Their sum.
    pinned: AtomicU64,
}

/// Host memory that the card reaches at `iova`, until this is dropped.
struct Mapping {
    space: Arc<Space>,
    memory: Arc<HostMemory>,
    iova: u64,
    is_mapped: AtomicBool,
}

impl Mapping {
    fn allocate(space: &Arc<Space>, len: usize) -> Result<Arc<Self>> {
        Self::new(space, space.platform.allocate(len)?)
    }

    fn new(space: &Arc<Space>, memory: HostMemory) -> Result<Arc<Self>> {
        let (len, memory) = (memory.len(), Arc::new(memory));
        let order = Buddy::order(len as u64);
        let exhausted =
            Error::Exhausted { what: "bus addresses", fix: "drop large regions, or use smaller ones" };
        let iova = choose_iova(&mut lock(&space.iovas), order).ok_or(exhausted)?;
        space.platform.map_dma(iova, &memory).inspect_err(|_| lock(&space.iovas).free(iova, order))?;
        lock(&space.mapped).insert(iova, len as u64);
        space.pinned.fetch_add(len as u64, Relaxed);
        Ok(Arc::new(Self { space: space.clone(), memory, iova, is_mapped: true.into() }))
    }

    /// Says whether the card has lost its access.
    fn unmap(&self) -> bool {
        let len = self.memory.len();
        if self.is_mapped.swap(false, Relaxed) {
            if let Err(error) = self.space.platform.unmap_dma(self.iova, len) {
                log::error!("{error}; that range stays out of use");
                self.is_mapped.store(true, Relaxed);
                return false;
            }
            lock(&self.space.mapped).remove(&self.iova);
            self.space.pinned.fetch_sub(len as u64, Relaxed);
        }
        true
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.unmap() {
            lock(&self.space.iovas).free(self.iova, Buddy::order(self.memory.len() as u64));
        }
    }
}

struct Arenas {
    /// Free blocks of all arenas, by bus address.
    blocks: Buddy,
    by_iova: BTreeMap<u64, Arc<Mapping>>,
}

/// One card's allocator.
pub(crate) struct Dma {
    space: Arc<Space>,
    arenas: Mutex<Arenas>,
    in_use: AtomicU64,
}

impl Dma {
    pub(crate) fn new(platform: Arc<dyn Platform>) -> Result<Arc<Self>> {
        let mut iovas = Buddy::new(IOVA_ORDER);
        for range in platform.iova_ranges()? {
            // Nothing lies near zero, so an address that was never filled in faults.
            let start = (*range.start()).max(HUGE_PAGE as u64);
            iovas.add(start..range.end().saturating_add(1).min(1 << IOVA_ORDER));
        }
        Ok(Arc::new(Self {
            space: Arc::new(Space {
                platform,
                iovas: Mutex::new(iovas),
                mapped: Mutex::default(),
                pinned: 0.into(),
            }),
            arenas: Mutex::new(Arenas { blocks: Buddy::new(ARENA_ORDER), by_iova: BTreeMap::new() }),
            in_use: AtomicU64::new(0),
        }))
    }

    /// Zeroed memory. Its bus address is a multiple of `len` rounded up to a power of two.
    pub(crate) fn allocate(self: &Arc<Self>, len: usize) -> Result<Arc<DmaBuf>> {
        self.space.platform.admit_buffer(len)?;
        let (mapping, offset) = if len <= LARGEST_BLOCK {
            self.carve(block_order(len))?
        } else {
            let unit = if len < HUGE_PAGE { MAPPING_UNIT } else { HUGE_PAGE };
            (Mapping::allocate(&self.space, len.checked_next_multiple_of(unit).unwrap_or(usize::MAX))?, 0)
        };
        self.in_use.fetch_add(len as u64, Relaxed);
        let buffer = DmaBuf { dma: self.clone(), mapping, offset, len, is_carved: len <= LARGEST_BLOCK };
        if buffer.is_carved {
            buffer.fill(0);
        }
        Ok(Arc::new(buffer))
    }

    /// Zeroed whole pages, which is what translation entries describe.
    pub(crate) fn allocate_pages(self: &Arc<Self>, len: usize) -> Result<Arc<DmaBuf>> {
        self.allocate(len.checked_next_multiple_of(PAGE).unwrap_or(usize::MAX))
    }

    /// Maps the user's memory, of which `len` bytes at `offset` are the buffer.
    pub(crate) fn adopt(
        self: &Arc<Self>,
        memory: HostMemory,
        offset: usize,
        len: usize,
    ) -> Result<Arc<DmaBuf>> {
        let mapping = Mapping::new(&self.space, memory)?;
        self.in_use.fetch_add(len as u64, Relaxed);
        Ok(Arc::new(DmaBuf { dma: self.clone(), mapping, offset, len, is_carved: false }))
    }

    fn carve(&self, order: u32) -> Result<(Arc<Mapping>, usize)> {
        let mut arenas = lock(&self.arenas);
        loop {
            if let Some(iova) = arenas.blocks.allocate(order) {
                let offset = iova % HUGE_PAGE as u64;
                return Ok((arenas.by_iova[&(iova - offset)].clone(), offset as usize));
            }
            let arena = Mapping::allocate(&self.space, HUGE_PAGE)?;
            arenas.blocks.free(arena.iova, ARENA_ORDER);
            arenas.by_iova.insert(arena.iova, arena);
        }
    }

    pub(crate) fn pinned_bytes(&self) -> u64 {
        self.space.pinned.load(Relaxed)
    }

    pub(crate) fn mappings(&self) -> Vec<Range<u64>> {
        lock(&self.space.mapped).iter().map(|(&iova, len)| iova..iova + len).collect()
    }

    pub(crate) fn bytes_in_use(&self) -> u64 {
        self.in_use.load(Relaxed)
    }
}

fn block_order(len: usize) -> u32 {
    Buddy::order(len.max(CACHE_LINE) as u64)
}

/// A piece of DMA memory, contiguous on both sides. Whoever gives its address to the card keeps it
/// alive until the card has let go.
pub(crate) struct DmaBuf {
    dma: Arc<Dma>,
    mapping: Arc<Mapping>,
    offset: usize,
    len: usize,
    is_carved: bool,
}

impl DmaBuf {
    /// Ends the card's access to adopted memory now, whoever still holds the buffer. Its bus address stays taken.
    pub(crate) fn revoke(&self) {
        self.mapping.unmap();
    }

    pub(crate) fn iova(&self) -> u64 {
        self.mapping.iova + self.offset as u64
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Where `len` bytes at `offset` lie in the mapping. Callers check what comes from outside the driver.
    #[inline]
    fn locate(&self, offset: usize, len: usize) -> usize {
        assert!(offset <= self.len && len <= self.len - offset, "DMA access out of bounds");
        self.offset + offset
    }

    /// The address of `len` bytes at `offset`, valid for as long as `self` lives.
    #[inline]
    pub(crate) fn at(&self, offset: usize, len: usize) -> NonNull<u8> {
        self.mapping.memory.at(self.locate(offset, len), len)
    }

    #[inline]
    pub(crate) fn read(&self, offset: usize, into: &mut [u8]) {
        self.mapping.memory.read(self.locate(offset, into.len()), into);
    }

    #[inline]
    pub(crate) fn write(&self, offset: usize, from: &[u8]) {
        self.mapping.memory.write(self.locate(offset, from.len()), from);
    }

    pub(crate) fn fill(&self, byte: u8) {
        let page = [byte; PAGE];
        for offset in (0..self.len).step_by(PAGE) {
            self.write(offset, &page[..PAGE.min(self.len - offset)]);
        }
    }
}

impl Drop for DmaBuf {
    fn drop(&mut self) {
        self.dma.in_use.fetch_sub(self.len as u64, Relaxed);
        if self.is_carved {
            let mut arenas = lock(&self.dma.arenas);
            arenas.blocks.free(self.iova(), block_order(self.len));
            // One empty arena is kept, so that a queue that comes and goes costs no system call.
            if let Some(surplus) = arenas.blocks.take_surplus() {
                arenas.by_iova.remove(&surplus);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bus_addresses_rise_from_4_gib_and_lie_below_only_when_they_must() {
        const GIB: u64 = 1 << 30;
        let mut iovas = Buddy::new(IOVA_ORDER);
        // The last is a gap between two bridges' windows, which would be the best fit.
        [GIB..3 * GIB, 4 * GIB..6 * GIB, 65 * GIB..66 * GIB].into_iter().for_each(|range| iovas.add(range));
        let dealt: Vec<_> = std::iter::from_fn(|| choose_iova(&mut iovas, GIB.ilog2())).collect();
        assert_eq!(dealt, [4, 5, 65, 1, 2].map(|gib| gib * GIB));
    }
}
