//! Host memory that a card may read or write at any moment.
//!
//! No reference to it is ever formed here. Copies go through `asm!`, which the compiler must treat as it
//! would relaxed atomic accesses to each byte, so they stay defined when threads or the card race.
#![allow(unsafe_code)]

use std::arch::asm;
use std::fs::File;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};
use nix::unistd::{SysconfVar, sysconf};

use crate::error::{Error, Result};

/// The size of a huge page. An IOMMU's TLB holds few entries, so small pages cost throughput.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Whole pages.
pub(crate) struct HostMemory {
    start: NonNull<u8>,
    len: usize,
    /// What keeps the pages mapped, unless they are the user's.
    _map: Option<MmapRaw>,
    file: Option<Arc<File>>,
}

// SAFETY: the pages stay mapped wherever this goes, and every access to them allows for races.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// Zeroed memory. Takes reserved huge pages if there are any, and otherwise asks for transparent ones.
    pub(crate) fn private(len: usize) -> Result<Self> {
        let failed = || Error::io(format!("allocating {len} bytes for DMA"));
        let huge = len.is_multiple_of(HUGE_PAGE);
        let reserved =
            huge.then(|| MmapOptions::new().len(len).huge(Some(HUGE_PAGE.ilog2() as u8)).map_anon());
        let (map, skip) = if let Some(Ok(map)) = reserved {
            (MmapRaw::from(map), 0)
        } else {
            // Only an aligned range can be given transparent huge pages.
            let slack = if huge { HUGE_PAGE } else { 0 };
            let map = MmapOptions::new().len(len.saturating_add(slack)).map_anon().map_err(failed())?;
            if let Err(error) = map.advise(Advice::HugePage) {
                log::debug!("no transparent huge pages: {error}");
            }
            let skip = if huge { map.as_ptr().addr().wrapping_neg() % HUGE_PAGE } else { 0 };
            (MmapRaw::from(map), skip)
        };
        Self::within(map, skip, len, None).map_err(failed())
    }

    /// Memory that another process can map too.
    #[cfg(feature = "model")]
    pub(crate) fn shared(len: usize) -> Result<Self> {
        use nix::sys::memfd::{MFdFlags, memfd_create};
        let create = || {
            let file = File::from(memfd_create("mlx4-dma", MFdFlags::MFD_CLOEXEC)?);
            file.set_len(len as u64)?;
            Self::within(MmapOptions::new().len(len).map_raw(&file)?, 0, len, Some(Arc::new(file)))
        };
        create().map_err(Error::io(format!("allocating {len} bytes for DMA")))
    }

    fn within(map: MmapRaw, skip: usize, len: usize, file: Option<Arc<File>>) -> io::Result<Self> {
        // After a fork, copy-on-write could move our side to pages that the card does not see.
        map.advise(Advice::DontFork)?;
        let start =
            NonNull::new(map.as_mut_ptr().wrapping_add(skip)).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { start, len, _map: Some(map), file })
    }

    /// The pages around `len` bytes of the user's at `start`, and the offset of those bytes in them.
    ///
    /// # Safety
    /// Those bytes must be writable for as long as they are accessed through the result, or by a card.
    pub(crate) unsafe fn around(start: NonNull<u8>, len: usize) -> Result<(Self, usize)> {
        let page = sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(4096) as usize;
        let offset = start.addr().get() % page;
        let first = NonNull::new(start.as_ptr().wrapping_sub(offset));
        let start =
            first.ok_or_else(|| Error::Invalid("memory in the first page cannot be registered".into()))?;
        Ok((Self { start, len: (offset + len).next_multiple_of(page), _map: None, file: None }, offset))
    }

    #[cfg_attr(not(feature = "model"), expect(dead_code))]
    pub(super) fn file(&self) -> Option<&Arc<File>> {
        self.file.as_ref()
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The address of `len` bytes at `offset`, valid for as long as `self` lives.
    ///
    /// # Panics
    /// If the range is out of bounds. Callers check what comes from outside the driver.
    #[inline]
    pub(crate) fn at(&self, offset: usize, len: usize) -> NonNull<u8> {
        assert!(offset <= self.len && len <= self.len - offset, "DMA access out of bounds");
        // The user's pages may lie partly outside any allocation, so this is no `add`.
        NonNull::new(self.start.as_ptr().wrapping_add(offset)).unwrap_or(self.start)
    }

    #[inline]
    pub(crate) fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: `at` checked the source, and `into` is exclusive, so it lies elsewhere.
        unsafe { copy(self.at(offset, into.len()).as_ptr(), into.as_mut_ptr(), into.len()) }
    }

    #[inline]
    pub(crate) fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: `at` checked the destination. Bytes that are lent as a slice are never written.
        unsafe { copy(from.as_ptr(), self.at(offset, from.len()).as_ptr(), from.len()) }
    }
}

/// Copies bytes that something else may be using. Four or eight aligned bytes move in one access.
///
/// # Safety
/// `from` must be readable and `to` writable for `len` bytes.
#[cfg(target_arch = "x86_64")]
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each arm touches exactly `len` bytes of both ranges. The ABI keeps the direction flag clear.
    unsafe {
        match len {
            4 => asm!("mov {0:e}, [{1}]", "mov [{2}], {0:e}", out(reg) _, in(reg) from, in(reg) to,
                options(nostack, preserves_flags)),
            8 => asm!("mov {0}, [{1}]", "mov [{2}], {0}", out(reg) _, in(reg) from, in(reg) to,
                options(nostack, preserves_flags)),
            _ => asm!("rep movsb", inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _,
                options(nostack, preserves_flags)),
        }
    }
}

/// Copies bytes that something else may be using. Four or eight aligned bytes move in one access.
///
/// # Safety
/// `from` must be readable and `to` writable for `len` bytes.
#[cfg(target_arch = "aarch64")]
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    let mut done = 0;
    while done < len {
        let (from, to) = (from.wrapping_add(done), to.wrapping_add(done));
        // SAFETY: each arm touches no more bytes than remain in both ranges.
        done += unsafe {
            match len - done {
                8.. => {
                    asm!("ldr {0}, [{1}]", "str {0}, [{2}]", out(reg) _, in(reg) from, in(reg) to, options(nostack));
                    8
                }
                4.. => {
                    asm!("ldr {0:w}, [{1}]", "str {0:w}, [{2}]", out(reg) _, in(reg) from, in(reg) to, options(nostack));
                    4
                }
                _ => {
                    asm!("ldrb {0:w}, [{1}]", "strb {0:w}, [{2}]", out(reg) _, in(reg) from, in(reg) to, options(nostack));
                    1
                }
            }
        };
    }
}
