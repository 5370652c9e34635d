//! Regions as verbs has them: the program's own memory, at an address of its choice.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use super::region::{Revoker, check_size};
use super::{ProtectionDomain, RemoteAccess, Rights, mpt};
use crate::context::Object;
use crate::dma::{DmaBuf, PAGE};
use crate::error::{Error, ErrorKind, Result};
use crate::platform::HostMemory;

bitflags::bitflags! {
    /// What an [`Mr`] allows beyond local reads. The values are those of verbs.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    #[doc(alias = "ibv_access_flags")]
    pub struct Access: u32 {
        /// Receives, and the results of reads and atomics.
        const LOCAL_WRITE = 1 << 0;
        /// Peers' writes. It needs `LOCAL_WRITE`.
        const REMOTE_WRITE = 1 << 1;
        /// Peers' reads.
        const REMOTE_READ = 1 << 2;
        /// Peers' atomics. It needs `LOCAL_WRITE`.
        const REMOTE_ATOMIC = 1 << 3;
        /// Binding windows to it.
        const MW_BIND = 1 << 4;
    }
}

impl Access {
    /// The part that concerns peers.
    #[inline]
    pub fn remote(self) -> RemoteAccess {
        let mut remote = RemoteAccess::empty();
        remote.set(RemoteAccess::READ, self.contains(Self::REMOTE_READ));
        remote.set(RemoteAccess::WRITE, self.contains(Self::REMOTE_WRITE));
        remote.set(RemoteAccess::ATOMIC, self.contains(Self::REMOTE_ATOMIC));
        remote
    }

    fn rights(self) -> Result<Rights> {
        if self.intersects(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC) && !self.contains(Self::LOCAL_WRITE) {
            return Err(Error::Invalid("a region that peers may write needs local write access too".into()));
        }
        let mut rights = Rights::from(self.remote());
        rights.set(Rights::LOCAL_WRITE, self.contains(Self::LOCAL_WRITE));
        rights.set(Rights::BIND, self.contains(Self::MW_BIND));
        Ok(rights)
    }
}

/// What an [`Mr`] is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MrAttributes {
    /// The address of its first byte in this process.
    pub start: usize,
    /// Its size in bytes.
    pub len: usize,
    /// The address by which requests and peers name that byte. It must lie as far into its page of 4 KiB.
    #[doc(alias = "iova")]
    pub address: u64,
    /// What it allows.
    pub access: Access,
}

/// Registered memory of any origin: heap, stack, a file, or pages that cannot be written. Regions may overlap.
///
/// The card keeps a region while a window is bound to it. One that is dropped then loses its memory at once, but its key
/// stays out of use; [`Mr::deregister`] tells in time.
#[doc(alias = "ibv_mr")]
pub struct Mr {
    key: u32,
    attributes: MrAttributes,
    object: Object,
    /// After `object`, so that the card is first asked to let go.
    memory: Revoker,
}

impl Mr {
    /// Pins memory and registers it.
    ///
    /// # Safety
    /// The memory must stay allocated until the region is dropped, and the region must not be leaked. The card reads
    /// and writes it whenever a request, or a peer within `access`, says so. No reference to those bytes may exist then.
    ///
    /// # Errors
    /// [`System`](ErrorKind::System) with `EFAULT` if a page is missing, or cannot be written though `access` needs it;
    /// [`Invalid`](Error::Invalid) for attributes that do not fit each other; and those of
    /// [`Region::from_raw`](crate::Region::from_raw).
    #[doc(alias("ibv_reg_mr", "ibv_reg_mr_iova"))]
    pub unsafe fn register(pd: &ProtectionDomain, attributes: MrAttributes) -> Result<Self> {
        let rights = attributes.access.rights()?;
        // SAFETY: as the caller says.
        let memory = Revoker(unsafe { pin(pd, attributes) }?);
        let (object, key) = mpt::register(pd, &memory.0, attributes.address, rights, None)?;
        Ok(Self { key, attributes, object, memory })
    }

    /// Changes the region's domain, memory or rights. Its key stays. Requests that use it meanwhile fail.
    ///
    /// # Safety
    /// As for [`Mr::register`].
    ///
    /// # Errors
    /// As there, and as for [`Mr::deregister`]. The region is then unchanged, unless the profile has run out or the card
    /// has failed: after those it can only be dropped.
    #[doc(alias = "ibv_rereg_mr")]
    pub unsafe fn reregister(&mut self, pd: &ProtectionDomain, attributes: MrAttributes) -> Result<()> {
        let rights = attributes.access.rights()?;
        self.object.require_device(pd.context())?;
        let keeps_pages = MrAttributes { access: self.attributes.access, ..attributes } == self.attributes
            && !(self.memory.0.is_read_only() && attributes.access.contains(Access::LOCAL_WRITE));
        // SAFETY: as the caller says.
        let new = (!keeps_pages).then(|| unsafe { pin(pd, attributes) }.map(Revoker)).transpose()?;
        // Linux edits the entry in ICM, but on a virtual function it too hands over a new one.
        self.deregister()?;
        let number = self
            .object
            .destroy()
            .ok_or_else(|| Error::Invalid("the region is no longer registered".into()))?;
        new.into_iter().for_each(|new| self.memory = new);
        self.attributes = attributes;
        (self.object, _) =
            mpt::register(pd, &self.memory.0, attributes.address, rights, Some((&number, self.key)))?;
        Ok(())
    }

    /// Takes the region back from the card. It is then good only for dropping, or for [`Mr::reregister`].
    ///
    /// # Errors
    /// One of the kind [`Busy`](ErrorKind::Busy) while a window is bound to it, or another failed command.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn deregister(&mut self) -> Result<()> {
        self.object.context.owner.take_back(self.object.handle())
    }

    /// Its lkey, which is also its rkey.
    pub fn key(&self) -> u32 {
        self.key
    }

    /// What it was last registered with.
    pub fn attributes(&self) -> MrAttributes {
        self.attributes
    }
}

debug_by!(Mr: key, attributes);

/// Each region has a mapping of its own, so regions may overlap.
///
/// # Safety
/// As for [`Mr::register`].
unsafe fn pin(
    pd: &ProtectionDomain,
    MrAttributes { start, len, address, access }: MrAttributes,
) -> Result<Arc<DmaBuf>> {
    const EFAULT: i32 = 14;
    let (device, len) = (pd.context(), check_size(len)?);
    let wraps =
        start.checked_add(len + device.platform.page_size()).and(address.checked_add(len as u64)).is_none();
    if wraps || !(start as u64 ^ address).is_multiple_of(PAGE as u64) {
        return Err(Error::Invalid(format!(
            "{len} bytes at {start:#x} cannot have the address {address:#x}"
        )));
    }
    let null = || Error::io("registering memory")(std::io::Error::from_raw_os_error(EFAULT));
    let start = NonNull::new(std::ptr::with_exposed_provenance_mut(start)).ok_or_else(null)?;
    let map = |is_read_only| {
        // SAFETY: the caller keeps the bytes, no copy goes through an `Mr`, and the platform checks the pages' rights.
        let (pages, offset) =
            unsafe { HostMemory::around(start, len, device.platform.page_size(), is_read_only) }?;
        // A bus address that is as far into a huge page lets the card and the IOMMU use huge pages.
        device.dma.adopt(pages, offset, len, address.wrapping_sub(offset as u64))
    };
    // For writing, if the pages allow it. One that is pinned only for reading may still be shared, and the program's
    // first write would then move to a copy that the card does not see.
    map(false).or_else(|error| match error.kind() {
        ErrorKind::System(EFAULT) if !access.contains(Access::LOCAL_WRITE) => map(true),
        _ => Err(error),
    })
}
