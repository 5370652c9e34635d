//! Memory that requests can send from and receive into.

use std::sync::Arc;

use super::mpt::{self, Registration};
use super::{Destination, ProtectionDomain, Segment, Source};
use crate::dma::DmaBuf;
use crate::error::{BoundsError, Result, check_range};
use crate::hca::Object;

/// The longest message, and so the longest descriptor, on every known card.
const MAX_DESCRIPTOR: usize = 1 << 30;
/// 128 TiB: a process's whole address space on x86-64.
const MAX_REGION: usize = 1 << 47;

/// Zeroed, pinned memory that is registered with the card.
///
/// The card may write it at any time, so it never yields a slice. It yields descriptors for requests, and
/// copies bytes in and out. A copy that races with the card or another thread gives a mix of old and new
/// bytes, and nothing worse. For receiving without a copy, see [`OwnedSrq`](crate::OwnedSrq).
pub struct Region {
    address: u64,
    key: u32,
    len: usize,
    pub(crate) object: Arc<Object>,
    pub(crate) memory: Arc<DmaBuf>,
}

impl Region {
    /// Allocates and registers `len` bytes.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange) for a length of zero,
    /// [`Exhausted`](crate::Error::Exhausted) if the profile is used up, and [`Host`](crate::Error::Host)
    /// or [`Io`](crate::Error::Io) if the memory cannot be pinned.
    pub fn new(pd: &ProtectionDomain, len: usize) -> Result<Self> {
        check_range("a region's size in bytes", len, 1..=MAX_REGION)?;
        let memory = pd.hca().firmware.dma.allocate(len)?;
        let Registration { object, key, address } = mpt::register(pd, &memory)?;
        Ok(Self { address, key, len, object, memory })
    }

    /// Its size in bytes, which is never zero.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The key by which the card knows it.
    pub fn key(&self) -> u32 {
        self.key
    }

    /// Describes `len` bytes at `offset` for a send.
    ///
    /// # Errors
    /// If they are not all in the region, or are more than 1 GiB.
    #[inline(always)]
    pub fn source(&self, offset: usize, len: usize) -> Result<Source, BoundsError> {
        // A count of zero means 2 GiB to the card. Empty inline data is the way to say nothing.
        let byte_count = if len == 0 { Segment::INLINE } else { len as u32 };
        self.check(offset, len, len <= MAX_DESCRIPTOR)?;
        Ok(Source(Segment { byte_count, lkey: self.key, address: self.address + offset as u64 }))
    }

    /// Describes `len` bytes at `offset` for a receive.
    ///
    /// # Errors
    /// If they are not all in the region, are more than 1 GiB, or are none: to receive an empty message,
    /// post an empty list.
    #[inline(always)]
    pub fn destination(&self, offset: usize, len: usize) -> Result<Destination, BoundsError> {
        self.check(offset, len, (1..=MAX_DESCRIPTOR).contains(&len))?;
        Ok(Destination(Segment {
            byte_count: len as u32,
            lkey: self.key,
            address: self.address + offset as u64,
        }))
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Errors
    /// If they would not all fit. Nothing is written then.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), BoundsError> {
        self.check(offset, bytes.len(), true).map(|()| self.memory.write(offset, bytes))
    }

    /// Fills `bytes` from `offset`.
    ///
    /// # Errors
    /// If the region ends before `bytes` is full.
    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), BoundsError> {
        self.check(offset, bytes.len(), true).map(|()| self.memory.read(offset, bytes))
    }

    #[inline(always)]
    fn check(&self, offset: usize, len: usize, len_is_usable: bool) -> Result<(), BoundsError> {
        if len_is_usable && offset.checked_add(len).is_some_and(|end| end <= self.len) {
            return Ok(());
        }
        std::hint::cold_path();
        Err(BoundsError { offset, len, size: self.len })
    }
}

debug_by!(Region: key, size);
