//! Memory windows: keys that a work request points at a part of a region, with rights of their own.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::{ProtectionDomain, Region, RemoteAccess, RemoteAddress, Rights, mpt};
use crate::context::Object;
use crate::error::{BoundsError, Error, Result};
use crate::fw::Features;

/// What a window is tied to, and how its access ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_mw_type")]
pub enum WindowType {
    /// It serves every QP of its protection domain. Each bind replaces the last, and one of no bytes ends the access.
    One,
    /// It serves only the QP that bound it. An invalidation, which the peer can send too, must come before the next bind.
    Two,
}

/// The fields of a bind WQE.
#[derive(Clone, Copy, Debug)]
pub struct Bind {
    /// The window's type.
    pub kind: WindowType,
    /// Its key from now on. Only the low byte may differ from the last.
    pub rkey: u32,
    /// The region's key.
    pub lkey: u32,
    /// Where the window starts in the region.
    pub address: u64,
    /// Its length in bytes.
    pub len: u64,
    /// What peers may do.
    pub access: RemoteAccess,
    /// Whether they call its first byte 0. Only type 2 can do that.
    pub is_zero_based: bool,
}

/// A window that a [`Bind`] can point at any region of its protection domain.
#[doc(alias = "ibv_mw")]
pub struct Mw {
    object: Object,
    rkey: AtomicU32,
}

impl Mw {
    /// Creates a window that is bound to nothing.
    ///
    /// # Errors
    /// [`Unsupported`](Error::Unsupported), [`Exhausted`](Error::Exhausted), or a failed command.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn new(pd: &ProtectionDomain, kind: WindowType) -> Result<Self> {
        Self::create(pd, kind, None)
    }

    fn create(pd: &ProtectionDomain, kind: WindowType, region: Option<&Region>) -> Result<Self> {
        let caps = pd.context().caps();
        if !if kind == WindowType::One {
            caps.features.contains(Features::MEMORY_WINDOWS)
        } else {
            caps.type_2_windows
        } {
            return Err(Error::Unsupported("this card's firmware has no memory windows of that type".into()));
        }
        let (object, rkey) = mpt::reserve_window(pd, kind, region.map(|region| region.object.clone()))?;
        Ok(Self { object, rkey: rkey.into() })
    }

    /// The key of the last bind that was noted, or else its first.
    pub fn rkey(&self) -> u32 {
        self.rkey.load(Relaxed)
    }

    /// Notes the key of a bind that has been posted, so that the window's number is not soon reused under that key.
    pub fn note_rkey(&self, rkey: u32) {
        self.rkey.store(rkey, Relaxed);
    }
}

impl Drop for Mw {
    fn drop(&mut self) {
        let tag = self.rkey() as u8;
        self.object.destroy().into_iter().for_each(|mut number| number.last_key_tag = Some(tag));
    }
}

debug_by!(Mw: rkey);

/// A key that gives peers one part of a [`Region`] at a time. [`RcQp::bind`](crate::RcQp::bind) moves it, with no
/// firmware command.
///
/// Its region stays registered for as long as it lives. Dropping it ends the access at once.
#[derive(Debug)]
#[doc(alias("mw", "ibv_mw"))]
pub struct MemoryWindow {
    pub(crate) mw: Mw,
    kind: WindowType,
    region: RemoteAddress,
    region_size: usize,
}

impl MemoryWindow {
    /// Creates a window for `region`, which [`Region::for_windows`] must have made in `pd`.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) for any other region, [`Unsupported`](Error::Unsupported),
    /// [`Exhausted`](Error::Exhausted), or a failed command.
    pub fn new(pd: &ProtectionDomain, region: &Region, kind: WindowType) -> Result<Self> {
        if !region.rights.contains(Rights::BIND) || region.object.grant.parents != [pd.number()] {
            return Err(Error::Invalid(
                "a window needs a region that `Region::for_windows` made in its domain".into(),
            ));
        }
        Ok(Self {
            mw: Mw::create(pd, kind, Some(region))?,
            kind,
            region: region.remote(),
            region_size: region.size(),
        })
    }

    /// The key of the last bind that was posted.
    pub fn key(&self) -> u32 {
        self.mw.rkey()
    }

    pub(crate) fn prepare(
        &self,
        qp: &Object,
        offset: usize,
        len: usize,
        access: RemoteAccess,
    ) -> Result<Bind> {
        qp.require_device(&self.mw.object.context)?;
        if offset.checked_add(len).is_none_or(|end| end > self.region_size) {
            return Err(BoundsError { offset, len, size: self.region_size }.into());
        }
        let (RemoteAddress { address, key: lkey }, rkey) =
            (self.region.offset(offset as u64), mpt::next_key(self.key()));
        Ok(Bind { kind: self.kind, rkey, lkey, address, len: len as u64, access, is_zero_based: false })
    }
}
