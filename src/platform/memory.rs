//! Host memory that a card may read or write at any moment.
//!
//! No reference to it is ever formed here. Copies go through `asm!`, which the compiler must treat as it
//! would relaxed atomic accesses to each byte, so they stay defined when threads or the card race.
#![allow(unsafe_code)]

use std::arch::asm;
use std::fs::File;
use std::ptr::NonNull;
use std::sync::Mutex;

use crate::error::{Error, Result};
use crate::sync::lock;

/// The size of a huge page. An IOMMU's TLB holds few entries, so small pages cost throughput.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Whole pages of the host's, for DMA.
pub struct HostMemory {
    start: NonNull<u8>,
    len: usize,
    /// The driver did not allocate it, so its pages may be missing or protected.
    pub(super) is_users: bool,
    is_read_only: bool,
    _keep: Box<dyn Send + Sync>,
    /// Until another process has been given it.
    file: Mutex<Option<File>>,
}

debug_by!(HostMemory: start, len);

// SAFETY: the pages stay mapped wherever this goes, and every access to them allows for races.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// The `len` bytes at `start`, which `keep` frees when it is dropped.
    ///
    /// # Safety
    /// They must be readable and writable for as long as `keep` lives, and no reference to them may exist.
    pub unsafe fn new(start: NonNull<u8>, len: usize, keep: impl Send + Sync + 'static) -> Self {
        Self {
            start,
            len,
            is_users: false,
            is_read_only: false,
            _keep: Box::new(keep),
            file: Mutex::default(),
        }
    }

    /// The pages around `len` bytes of the user's at `start`, and the offset of those bytes in them.
    ///
    /// # Safety
    /// Those bytes must be writable for as long as they are accessed through the result, or by a card. With
    /// `is_read_only`, they need only be readable, and nothing may write them through the result.
    pub(crate) unsafe fn around(
        start: NonNull<u8>,
        len: usize,
        page: usize,
        is_read_only: bool,
    ) -> Result<(Self, usize)> {
        let offset = start.addr().get() % page;
        let first = NonNull::new(start.as_ptr().wrapping_sub(offset));
        let start =
            first.ok_or_else(|| Error::Invalid("memory in the first page cannot be registered".into()))?;
        let len = (offset + len).next_multiple_of(page);
        Ok((
            Self { start, len, is_users: true, is_read_only, _keep: Box::new(()), file: Mutex::default() },
            offset,
        ))
    }

    pub(super) fn with_file(self, file: File) -> Self {
        Self { file: Mutex::new(Some(file)), ..self }
    }

    /// The file by which another process can map it, once. Keeping one open for each mapping would use them all up.
    pub(crate) fn take_file(&self) -> Option<File> {
        lock(&self.file).take()
    }

    /// Whether the card must not be allowed to write it.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// Its first byte.
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Its size in bytes.
    #[expect(clippy::len_without_is_empty, reason = "no mapping is empty")]
    pub fn len(&self) -> usize {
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
