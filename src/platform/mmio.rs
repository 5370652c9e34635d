//! The card's registers. All are big-endian.
//!
//! Reading some of them takes a lock inside the card, so no reference ever spans more than the one
//! register being used, and none is formed to such a register at all.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::MmapRaw;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use volatile_register::{RO, WO};
use zerocopy::{Immutable, IntoBytes};

use super::HostMemory;
use crate::error::{Error, Result};

/// A BAR that is reached by calls and not by loads and stores.
pub trait RemoteBar: Send + Sync {
    /// One access. If nothing answers, it gives all ones.
    fn read(&self, offset: u64, into: &mut [u8]);

    /// One access, which may be posted.
    fn write(&self, offset: u64, from: &[u8]);
}

#[derive(Clone)]
enum Access {
    Mapped { base: NonNull<u8>, _mapping: Arc<dyn Send + Sync> },
    Remote { bar: Arc<dyn RemoteBar>, start: u64 },
}

/// One base address register's window. As on the bus, a read outside it gives all ones, and a write is lost.
#[derive(Clone)]
pub struct Bar {
    access: Access,
    len: u64,
}

// SAFETY: the pointer is kept valid by the `Arc` beside it, and is used only for single volatile accesses.
unsafe impl Send for Bar {}
// SAFETY: as above; the card orders concurrent accesses.
unsafe impl Sync for Bar {}

debug_by!(Bar: len);

impl Bar {
    /// What a read gives when nothing answers.
    pub(crate) const ALL_ONES: u32 = u32::MAX;

    /// The registers at `base`, which `keep` unmaps when it is dropped.
    ///
    /// # Safety
    /// `base` must be aligned to a page, and all `len` bytes must take volatile accesses for as long as `keep` lives.
    pub unsafe fn mapped(base: NonNull<u8>, len: u64, keep: impl Send + Sync + 'static) -> Self {
        Self { access: Access::Mapped { base, _mapping: Arc::new(keep) }, len }
    }

    /// `len` bytes of registers that `bar` reaches.
    pub fn remote(bar: impl RemoteBar + 'static, len: u64) -> Self {
        Self { access: Access::Remote { bar: Arc::new(bar), start: 0 }, len }
    }

    /// `device` is kept until the BAR has been unmapped, since a mapped device cannot leave its group.
    pub(super) fn of_mmap(map: MmapRaw, device: impl Send + Sync + 'static) -> Self {
        let (base, len) =
            NonNull::new(map.as_mut_ptr()).map_or((NonNull::dangling(), 0), |base| (base, map.len()));
        // SAFETY: `map` has those bytes, and no reference to them.
        unsafe { Self::mapped(base, len as u64, (map, device)) }
    }

    /// Plain memory in place of registers, as a benchmark's model has.
    pub(crate) fn of_memory(memory: Arc<HostMemory>) -> Self {
        // SAFETY: `memory` has those bytes, and every access to them allows for races.
        unsafe { Self::mapped(memory.start(), memory.len() as u64, memory) }
    }

    /// Lets go of the device behind a BAR from [`Bar::of_mmap`], while other threads may be ringing its doorbells.
    pub(super) fn replace_with_memory(&self) {
        let Access::Mapped { base, .. } = &self.access else { return };
        let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: the range is this BAR's own mapping, and stays valid throughout.
        if let Err(error) = unsafe { mmap_anonymous(base.as_ptr().cast(), self.len as usize, rights, flags) }
        {
            log::error!("the card stays mapped until this process ends: {error}");
        }
    }

    /// The part before `boundary`, and the rest.
    #[must_use]
    pub fn split(self, boundary: u64) -> (Self, Self) {
        let boundary = boundary.min(self.len);
        let mut rest = Self { access: self.access.clone(), len: self.len - boundary };
        match &mut rest.access {
            // SAFETY: the boundary is within the mapping, or at its end.
            Access::Mapped { base, .. } => *base = unsafe { base.add(boundary as usize) },
            Access::Remote { start, .. } => *start += boundary,
        }
        (Self { len: boundary, ..self }, rest)
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    fn holds<T>(&self, offset: u64) -> bool {
        let size = size_of::<T>() as u64;
        offset.is_multiple_of(size) && offset < self.len && size <= self.len - offset
    }

    /// The register's address, if it exists and is mapped.
    fn address<T>(&self, offset: u64) -> Option<NonNull<T>> {
        match &self.access {
            Access::Mapped { base, .. } if self.holds::<T>(offset) => {
                // SAFETY: the offset is within the mapping.
                Some(unsafe { base.add(offset as usize) }.cast())
            }
            _ => None,
        }
    }

    pub(crate) fn read32(&self, offset: u64) -> u32 {
        match self.address::<RO<u32>>(offset) {
            // SAFETY: the register is mapped and aligned, and reading it has no effect.
            Some(register) => u32::from_be(unsafe { register.as_ref() }.read()),
            None => self.read_remote(offset),
        }
    }

    /// Reads a register that the read itself locks. The compiler may read through a reference at will.
    pub(crate) fn read_to_acquire(&self, offset: u64) -> u32 {
        match self.address::<u32>(offset) {
            // SAFETY: the register is mapped and aligned.
            Some(register) => u32::from_be(unsafe { register.read_volatile() }),
            None => self.read_remote(offset),
        }
    }

    fn read_remote(&self, offset: u64) -> u32 {
        let mut bytes = Self::ALL_ONES.to_be_bytes();
        if let (Access::Remote { bar, start }, true) = (&self.access, self.holds::<u32>(offset)) {
            bar.read(start + offset, &mut bytes);
        }
        u32::from_be_bytes(bytes)
    }

    pub(crate) fn write32(&self, offset: u64, value: u32) {
        self.write(offset, value.to_be());
    }

    /// Two dwords in one store, so that no other thread's can come between them.
    pub(crate) fn write64(&self, offset: u64, value: u64) {
        self.write(offset, value.to_be());
    }

    /// One store of a value that is already in the card's byte order.
    #[inline(never)]
    fn write<T: Copy + IntoBytes + Immutable>(&self, offset: u64, value: T) {
        if let Some(register) = self.address::<WO<T>>(offset) {
            // SAFETY: the register is mapped and aligned. The IOMMU confines what the card does in response.
            unsafe { register.as_ref().write(value) }
        } else if let (Access::Remote { bar, start }, true) = (&self.access, self.holds::<T>(offset)) {
            bar.write(start + offset, value.as_bytes());
        }
    }

    /// One store for each word, in rising order, which `memcpy` does not promise. They are in the card's byte order.
    #[inline(always)]
    pub(crate) fn write_burst(&self, offset: u64, words: &[u64]) {
        let last = offset.saturating_add(size_of_val(words).saturating_sub(8) as u64);
        match (&self.access, self.address::<u64>(offset)) {
            _ if !self.holds::<u64>(last) => {}
            (Access::Remote { bar, start }, _) => bar.write(start + offset, words.as_bytes()),
            (_, None) => {}
            (_, Some(first)) => words.iter().enumerate().for_each(|(index, &word)| {
                // SAFETY: the first word and the last are mapped and aligned.
                unsafe { first.add(index).write_volatile(word) }
            }),
        }
    }

    pub(crate) fn doorbell(&self, offset: u64) -> Result<Doorbell> {
        if !self.holds::<u32>(offset) {
            let len = self.len;
            return Err(Error::Unsupported(format!(
                "a doorbell at {offset:#x} lies outside a BAR of {len:#x} bytes"
            )));
        }
        Ok(Doorbell { register: self.address(offset), bar: self.clone(), offset })
    }
}

/// One 32-bit register, checked once so that ringing it is a single store.
pub(crate) struct Doorbell {
    register: Option<NonNull<WO<u32>>>,
    bar: Bar,
    offset: u64,
}

// SAFETY: as for `Bar`, which keeps the pointer valid.
unsafe impl Send for Doorbell {}
// SAFETY: as for `Bar`.
unsafe impl Sync for Doorbell {}

impl Doorbell {
    #[inline(always)]
    pub(crate) fn ring(&self, value: u32) {
        match self.register {
            // SAFETY: as in `Bar::write`.
            Some(register) => unsafe { register.as_ref().write(value.to_be()) },
            None => {
                std::hint::cold_path();
                self.bar.write32(self.offset, value);
            }
        }
    }
}
