//! Allocation of DMA memory.
//!
//! VFIO allows 65535 mappings and each costs a system call, so small buffers are carved from arenas of
//! one huge page. Large ones get a mapping of their own.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::{Buddy, CACHE_LINE, Iovas, PAGE};
use crate::error::Result;
use crate::platform::{HUGE_PAGE, HostMemory, Platform};
use crate::sync::lock;

const ARENA_ORDER: u32 = HUGE_PAGE.ilog2();
const LARGEST_BLOCK: usize = HUGE_PAGE / 4;
/// Mappings are multiples of this, the largest page that a host may use.
const MAPPING_UNIT: usize = 64 << 10;

/// One process's mappings.
struct Space {
    platform: Arc<dyn Platform>,
    iovas: Arc<dyn Iovas>,
    /// By bus address.
    mapped: Mutex<BTreeMap<u64, Arc<HostMemory>>>,
    /// The sum of their lengths.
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
        Self::new(space, space.platform.allocate(len)?, 0)
    }

    fn new(space: &Arc<Space>, memory: HostMemory, skew: u64) -> Result<Arc<Self>> {
        let (len, memory) = (memory.len(), Arc::new(memory));
        let iova = space.iovas.allocate(len as u64, skew)?;
        space.platform.map_dma(iova, &memory).inspect_err(|_| space.iovas.free(iova, len as u64))?;
        lock(&space.mapped).insert(iova, memory.clone());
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
            self.space.iovas.free(self.iova, self.memory.len() as u64);
        }
    }
}

struct Arenas {
    /// Free blocks of all arenas, by bus address.
    blocks: Buddy,
    by_iova: BTreeMap<u64, Arc<Mapping>>,
}

/// One process's allocator for one card.
pub(crate) struct Dma {
    space: Arc<Space>,
    arenas: Mutex<Arenas>,
    in_use: AtomicU64,
}

impl Dma {
    pub(crate) fn new(platform: Arc<dyn Platform>, iovas: Arc<dyn Iovas>) -> Arc<Self> {
        Arc::new(Self {
            space: Arc::new(Space { platform, iovas, mapped: Mutex::default(), pinned: 0.into() }),
            arenas: Mutex::new(Arenas { blocks: Buddy::new(ARENA_ORDER), by_iova: BTreeMap::new() }),
            in_use: AtomicU64::new(0),
        })
    }

    /// Zeroed memory. Its bus address is a multiple of `len` rounded up to a power of two.
    pub(crate) fn allocate(self: &Arc<Self>, len: usize) -> Result<Arc<DmaBuf>> {
        let is_carved = len <= self.space.platform.packing_limit().min(LARGEST_BLOCK);
        let (mapping, offset) = if is_carved {
            self.carve(block_order(len))?
        } else {
            let unit = if len < HUGE_PAGE { MAPPING_UNIT } else { HUGE_PAGE };
            (Mapping::allocate(&self.space, len.checked_next_multiple_of(unit).unwrap_or(usize::MAX))?, 0)
        };
        self.in_use.fetch_add(len as u64, Relaxed);
        let buffer = DmaBuf { dma: self.clone(), mapping, offset, len, is_carved };
        if buffer.is_carved {
            buffer.fill(0);
        }
        Ok(Arc::new(buffer))
    }

    /// Zeroed whole pages, which is what translation entries describe.
    pub(crate) fn allocate_pages(self: &Arc<Self>, len: usize) -> Result<Arc<DmaBuf>> {
        self.allocate(len.checked_next_multiple_of(PAGE).unwrap_or(usize::MAX))
    }

    /// Maps the user's memory, of which `len` bytes at `offset` are the buffer. See [`Iovas::allocate`] for `skew`.
    pub(crate) fn adopt(
        self: &Arc<Self>,
        memory: HostMemory,
        offset: usize,
        len: usize,
        skew: u64,
    ) -> Result<Arc<DmaBuf>> {
        let mapping = Mapping::new(&self.space, memory, skew)?;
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
        lock(&self.space.mapped).iter().map(|(&iova, memory)| iova..iova + memory.len() as u64).collect()
    }

    /// A copy of a ring that other threads may be writing, if it is in this process.
    pub(crate) fn peek(&self, ring: &Range<u64>) -> Option<Vec<u8>> {
        let (start, memory) = lock(&self.space.mapped)
            .range(..=ring.start)
            .next_back()
            .map(|(&at, memory)| (at, memory.clone()))?;
        let mut bytes = vec![0; (ring.end - ring.start) as usize];
        let is_here = ring.end - start <= memory.len() as u64;
        (is_here && self.space.platform.peek(&memory, (ring.start - start) as usize, &mut bytes).is_ok())
            .then_some(bytes)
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

    pub(crate) fn is_read_only(&self) -> bool {
        self.mapping.memory.is_read_only()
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
}

impl Drop for DmaBuf {
    fn drop(&mut self) {
        self.dma.in_use.fetch_sub(self.len as u64, Relaxed);
        if self.is_carved {
            let mut arenas = lock(&self.dma.arenas);
            arenas.blocks.free(self.iova(), block_order(self.len));
            // One empty arena is kept, so that a queue that comes and goes costs no system call.
            let surplus = arenas.blocks.take_surplus().and_then(|iova| arenas.by_iova.remove(&iova));
            // MPI libraries hook `munmap`, and may come back into the driver from there.
            drop(arenas);
            drop(surplus);
        }
    }
}
