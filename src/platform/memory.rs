//! Host memory that a card may read or write at any moment.
//!
//! No reference to it is ever formed here. Copies go through `asm!`, which the compiler must treat as it
//! would relaxed atomic accesses to each byte, so they stay defined when threads or the card race.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ptr::NonNull;

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::error::{Error, Result};

/// The size of a huge page. An IOMMU's TLB holds few entries, so small pages cost throughput.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// A zeroed, page-aligned mapping.
pub(crate) struct HostMemory {
    map: MmapRaw,
    /// Where the usable bytes start in `map`.
    skip: usize,
    len: usize,
}

impl HostMemory {
    /// Takes reserved huge pages if there are any, and otherwise asks for transparent ones.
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
        // After a fork, copy-on-write could move our side to pages that the card does not see.
        map.advise(Advice::DontFork).map_err(failed())?;
        Ok(Self { map, skip, len })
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
        // SAFETY: `skip + offset` is within the mapping, which is not at address zero.
        unsafe { NonNull::new_unchecked(self.map.as_mut_ptr().add(self.skip + offset)) }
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
