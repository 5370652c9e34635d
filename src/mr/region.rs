//! Memory that requests can send from and receive into.

use std::ptr::NonNull;
use std::sync::Arc;

use super::{Destination, Piece, ProtectionDomain, RemoteAccess, RemoteAddress, Rights, Sge, Source, mpt};
use crate::context::Object;
use crate::dma::DmaBuf;
use crate::error::{BoundsError, Result, check_range};
use crate::platform::HostMemory;

/// The longest message, and so the longest descriptor, on every known card.
const MAX_DESCRIPTOR: usize = 1 << 30;
/// 128 TiB: a process's whole address space on x86-64.
const MAX_REGION: usize = 1 << 47;

/// Pinned memory that is registered with the card.
///
/// The card may write it at any time, so it never yields a slice. It yields descriptors for requests, and
/// copies bytes in and out. A copy that races with the card or another thread gives a mix of old and new
/// bytes, and nothing worse. For receiving without a copy, see [`OwnedSrq`](crate::OwnedSrq).
#[doc(alias("mr", "ibv_mr"))]
pub struct Region {
    address: u64,
    key: u32,
    len: usize,
    pub(super) rights: Rights,
    pub(crate) object: Arc<Object>,
    pub(crate) memory: Arc<DmaBuf>,
    /// After `object`, so that the card is first asked to let go.
    _revoker: Option<Revoker>,
}

/// Gives the user's memory back when its region is dropped, even if the card or a fast registration holds on.
pub(super) struct Revoker(pub(super) Arc<DmaBuf>);

impl Drop for Revoker {
    fn drop(&mut self) {
        self.0.revoke();
    }
}

impl Region {
    /// Allocates and registers `len` zeroed bytes, which no peer may access.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange) for a length of zero,
    /// [`Exhausted`](crate::Error::Exhausted) if the profile is used up, and [`Host`](crate::Error::Host)
    /// or [`Io`](crate::Error::Io) if the memory cannot be pinned.
    #[doc(alias = "ibv_reg_mr")]
    pub fn new(pd: &ProtectionDomain, len: usize) -> Result<Self> {
        Self::with_access(pd, len, RemoteAccess::empty())
    }

    /// Like [`Region::new`], for memory that peers may access. Its [`remote`](Region::remote) address is
    /// aligned for atomics.
    ///
    /// # Errors
    /// As there.
    pub fn with_access(pd: &ProtectionDomain, len: usize, access: RemoteAccess) -> Result<Self> {
        Self::register(pd, pd.context().dma.allocate(check_size(len)?)?, access.into(), None)
    }

    /// Like [`Region::new`], for memory that peers reach only through [windows](crate::MemoryWindow).
    ///
    /// # Errors
    /// As there.
    #[doc(alias = "IBV_ACCESS_MW_BIND")]
    pub fn for_windows(pd: &ProtectionDomain, len: usize) -> Result<Self> {
        let rights = Rights::from(RemoteAccess::empty()) | Rights::BIND;
        Self::register(pd, pd.context().dma.allocate(check_size(len)?)?, rights, None)
    }

    /// Registers memory that the caller owns. It is pinned until the region is dropped.
    ///
    /// # Safety
    /// `memory` must be writable, and stay allocated until the region is dropped; the region must not be
    /// leaked. The card writes it whenever a receive, a read or a peer's access says so, and reads it for sends
    /// and for peers. No reference to those bytes may exist at such a time, or during the region's own copies.
    ///
    /// # Errors
    /// As for [`Region::new`], and [`Unsupported`](crate::Error::Unsupported) on a model that is served over `unix:`.
    #[allow(unsafe_code)]
    pub unsafe fn from_raw(
        pd: &ProtectionDomain,
        memory: NonNull<[u8]>,
        access: RemoteAccess,
    ) -> Result<Self> {
        let len = check_size(memory.len())?;
        // SAFETY: the caller keeps the bytes writable until the revoker has ended the card's access, and the
        // region's copies and its MPT entry stay within them.
        let (pages, offset) =
            unsafe { HostMemory::around(memory.cast(), len, pd.context().platform.page_size(), false) }?;
        let memory = pd.context().dma.adopt(pages, offset, len, 0)?;
        Self::register(pd, memory.clone(), access.into(), Some(Revoker(memory)))
    }

    fn register(
        pd: &ProtectionDomain,
        memory: Arc<DmaBuf>,
        rights: Rights,
        revoker: Option<Revoker>,
    ) -> Result<Self> {
        let address = mpt::fresh_address(memory.iova(), memory.len())?;
        let (object, key) = mpt::register(pd, &memory, address, rights, None)?;
        Ok(Self {
            address,
            key,
            len: memory.len(),
            rights,
            object: Arc::new(object),
            memory,
            _revoker: revoker,
        })
    }

    /// Its size in bytes, which is never zero.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The key by which the card knows it.
    #[doc(alias("lkey", "rkey"))]
    pub fn key(&self) -> u32 {
        self.key
    }

    /// Describes `len` bytes at `offset` for a send.
    ///
    /// # Errors
    /// If they are not all in the region, or are more than 1 GiB.
    #[inline(always)]
    pub fn source(&self, offset: usize, len: usize) -> Result<Source, BoundsError> {
        let byte_count = Sge::count_of(len as u32);
        self.check(offset, len, len <= MAX_DESCRIPTOR)?;
        Ok(Source(Sge { byte_count, lkey: self.key, address: self.address + offset as u64 }))
    }

    /// Describes `len` bytes at `offset` for a receive.
    ///
    /// # Errors
    /// If they are not all in the region, are more than 1 GiB, or are none: to receive an empty message,
    /// post an empty list.
    #[inline(always)]
    pub fn destination(&self, offset: usize, len: usize) -> Result<Destination, BoundsError> {
        self.check(offset, len, (1..=MAX_DESCRIPTOR).contains(&len))?;
        Ok(Destination(Sge { byte_count: len as u32, lkey: self.key, address: self.address + offset as u64 }))
    }

    /// Its first byte, for a peer. The peer can do only what the region's [`RemoteAccess`] allows.
    pub fn remote(&self) -> RemoteAddress {
        RemoteAddress { address: self.address, key: self.key }
    }

    /// Describes `len` bytes at `offset` for a fast registration, which checks them. `access` does not depend
    /// on the region's own.
    pub fn piece(&self, offset: usize, len: usize, access: RemoteAccess) -> Piece<'_> {
        Piece { region: self, offset, len, access }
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
        if len_is_usable && self.len.checked_sub(len).is_some_and(|last| offset <= last) {
            return Ok(());
        }
        std::hint::cold_path();
        Err(BoundsError { offset, len, size: self.len })
    }
}

pub(super) fn check_size(len: usize) -> Result<usize> {
    check_range("a region's size in bytes", len, 1..=MAX_REGION)
}

debug_by!(Region: key, size);
