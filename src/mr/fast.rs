//! Fast registration: a key that work requests point at memory and take away again, with no firmware command.

use std::sync::{Arc, Mutex};

use zerocopy::big_endian::U64;

use super::pinned::{Pending, Pinned, Registration};
use super::{ProtectionDomain, Region, RemoteAccess, RemoteAddress, mpt};
use crate::context::Object;
use crate::dma::PAGE;
use crate::error::{BoundsError, Error, Result, check_range};
use crate::icm::PRESENT;
use crate::ids::Qpn;
use crate::sync::lock;

/// The list must lie within one page, and the card reads one entry beyond it.
const MAX_PAGES: u32 = 511;

/// A key that gives a peer one piece of a [`Region`] at a time, for example for one I/O.
///
/// [`RcQp::register`](crate::RcQp::register) points it at memory, under a key that differs from the last.
/// [`RcQp::invalidate`](crate::RcQp::invalidate), or the peer's
/// [`SendRequest::invalidate`](crate::SendRequest::invalidate), must end that before the next registration.
/// A [`Registrar`](crate::Registrar) does both with no connection. Dropping it ends the access at once.
#[doc(alias("frwr", "ib_alloc_mr"))]
pub struct FastRegion {
    object: Object,
    pinned: Arc<Mutex<Pinned>>,
    key: u32,
    max_pages: u32,
    pub(crate) is_stale: bool,
}

/// The fields of a fast-register WQE.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Binding {
    pub(crate) remote: RemoteAddress,
    pub(crate) len: u64,
    pub(crate) access: RemoteAccess,
    pub(crate) page_list: u64,
}

impl FastRegion {
    /// Creates a key for pieces that touch up to `max_pages` pages of 4 KiB.
    ///
    /// # Errors
    /// [`OutOfRange`](Error::OutOfRange) unless `max_pages` is from 1 to 511,
    /// [`Unsupported`](Error::Unsupported), [`Exhausted`](Error::Exhausted), or a failed command.
    pub fn new(pd: &ProtectionDomain, max_pages: u32) -> Result<Self> {
        let max_pages = check_range("a fast region's pages", max_pages, 1..=MAX_PAGES)?;
        if !pd.context().caps().fast_registration {
            return Err(Error::Unsupported("this card's firmware has no fast registration".into()));
        }
        let pinned = Arc::<Mutex<Pinned>>::default();
        let (object, key) = mpt::reserve_for_fast_registration(pd, max_pages, pinned.clone())?;
        Ok(Self { object, pinned, key, max_pages, is_stale: false })
    }

    /// The key of the last registration that was posted.
    pub fn key(&self) -> u32 {
        self.key
    }

    /// Whether a [`Registrar`](crate::Registrar)'s request for it has failed. Nobody knows then what the key
    /// points at, so it can only be dropped.
    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    fn check_usable(&self, qp: &Object) -> Result<()> {
        qp.require_device(&self.object.context)?;
        if self.is_stale {
            return Err(Error::Invalid(format!(
                "the fast region with key {:#x} is stale; create another",
                self.key
            )));
        }
        Ok(())
    }

    pub(crate) fn prepare_invalidation(&self, qp: &Object, qpn: Qpn) -> Result<Pending> {
        self.check_usable(qp).map(|()| Pending::new(&self.pinned, qpn))
    }

    /// Changes nothing: see [`FastRegion::commit`].
    pub(crate) fn prepare(
        &self,
        qp: &Object,
        qpn: Qpn,
        piece: Piece<'_>,
    ) -> Result<(Binding, Pending, Registration)> {
        self.check_usable(qp)?;
        let Piece { region, offset, len, access } = piece;
        self.object.require_device(&region.object.context)?;
        if offset.checked_add(len).is_none_or(|end| end > region.size()) {
            return Err(BoundsError { offset, len, size: region.size() }.into());
        }
        check_range("a fast registration's bytes", len, 1..=self.max_pages as usize * PAGE)?;
        let start = region.memory.iova() + offset as u64;
        let pages = (start - start % PAGE as u64..start + len as u64).step_by(PAGE);
        let list: Vec<_> = pages.map(|page| U64::new(page | PRESENT)).collect();
        check_range("the pages that a fast registration touches", list.len(), 1..=self.max_pages as usize)?;

        // A list of its own, since an earlier request may not have been read yet.
        let page_list = self.object.context.dma.allocate((list.len() + 1) * size_of::<U64>())?;
        page_list.store(0, &list[..])?;
        let key = mpt::next_key(self.key);
        let remote = RemoteAddress { address: mpt::fresh_address(start, len)?, key };
        let binding = Binding { remote, len: len as u64, access, page_list: page_list.iova() };
        let registration = Registration { _memory: region.memory.clone(), _page_list: page_list };
        Ok((binding, Pending::new(&self.pinned, qpn), registration))
    }

    /// Only once the request has been posted. Had the key moved for one that the card never saw, the next
    /// invalidation would name a key that the card does not have.
    pub(crate) fn commit(&mut self, binding: &Binding) {
        self.key = binding.remote.key;
    }
}

impl Drop for FastRegion {
    fn drop(&mut self) {
        if let Some(mut number) = self.object.destroy() {
            number.last_key_tag = Some(self.key as u8);
            lock(&self.pinned).close(number);
        }
    }
}

debug_by!(FastRegion: key, is_stale);

/// The bytes that a fast registration gives to a peer. [`Region::piece`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct Piece<'a> {
    pub(super) region: &'a Region,
    pub(super) offset: usize,
    pub(super) len: usize,
    pub(super) access: RemoteAccess,
}
