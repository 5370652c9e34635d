//! Fast registration: a key that work requests point at memory and take away again, with no firmware command.
//!
//! Such a request hands the card raw bus addresses, so unlike any other it cannot simply fault once its
//! memory is gone. The memory is held from the post until the card confirms a later request on the same key.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, OnceLock};

use zerocopy::IntoBytes;
use zerocopy::big_endian::U64;

use super::{ProtectionDomain, Region, RemoteAccess, RemoteAddress, mpt};
use crate::dma::{DmaBuf, PAGE};
use crate::error::{BoundsError, Error, Result, check_range};
use crate::hca::Object;
use crate::icm::{Number, PRESENT};
use crate::ids::Qpn;
use crate::sync::lock;

/// The list must lie within one page, and the card reads one entry beyond it.
const MAX_PAGES: u32 = 511;

/// What one registration has lent.
struct Loan {
    _memory: Arc<DmaBuf>,
    page_list: Arc<DmaBuf>,
    qpn: Qpn,
    /// Its request can no longer run.
    is_settled: AtomicBool,
}

/// What outlives a [`FastRegion`] while requests for it are outstanding.
#[derive(Default)]
struct Account {
    /// All that the key may be pointing at.
    loans: Mutex<Vec<Arc<Loan>>>,
    /// A queued request must not find another region under its key.
    number: OnceLock<Number>,
}

/// A key that gives a peer one piece of a [`Region`] at a time, for example for one I/O.
///
/// [`RcQp::register`](crate::RcQp::register) points it at memory, under a key that differs from the last.
/// [`RcQp::invalidate`](crate::RcQp::invalidate), or the peer's
/// [`SendRequest::invalidate`](crate::SendRequest::invalidate), must end that before the next registration.
/// A [`Registrar`](crate::Registrar) does both with no connection. Dropping it ends the access at once.
pub struct FastRegion {
    object: Object,
    account: Arc<Account>,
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

/// What the send queue keeps until a request for a [`FastRegion`] has completed.
pub(crate) struct Pending {
    account: Arc<Account>,
    own: Option<Arc<Loan>>,
    /// The loans that are certain to come before this request, and that its success therefore ends.
    earlier: Vec<Arc<Loan>>,
}

impl Pending {
    pub(crate) fn succeed(self) {
        lock(&self.account.loans)
            .retain(|loan| !self.earlier.iter().any(|earlier| Arc::ptr_eq(loan, earlier)));
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.own.iter().for_each(|loan| loan.is_settled.store(true, Release));
    }
}

impl FastRegion {
    /// Creates a key for pieces that touch up to `max_pages` pages of 4 KiB.
    ///
    /// # Errors
    /// [`OutOfRange`](Error::OutOfRange) unless `max_pages` is from 1 to 511,
    /// [`Unsupported`](Error::Unsupported), [`Exhausted`](Error::Exhausted), or a failed command.
    pub fn new(pd: &ProtectionDomain, max_pages: u32) -> Result<Self> {
        let max_pages = check_range("a fast region's pages", max_pages, 1..=MAX_PAGES)?;
        if !pd.hca().caps.fast_registration {
            return Err(Error::Unsupported("this card's firmware has no fast registration".into()));
        }
        let (mut object, key) = mpt::reserve_for_fast_registration(pd, max_pages)?;
        let account = Arc::<Account>::default();
        object.hold(account.clone());
        Ok(Self { object, account, key, max_pages, is_stale: false })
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

    fn pending(&self, qp: &Object, qpn: Qpn, own: Option<Arc<Loan>>) -> Result<Pending> {
        qp.require_same_device(&self.object)?;
        if self.is_stale {
            return Err(Error::Invalid(format!(
                "the fast region with key {:#x} is stale; create another",
                self.key
            )));
        }
        let mut earlier = lock(&self.account.loans).clone();
        earlier.retain(|loan| loan.qpn == qpn || loan.is_settled.load(Acquire));
        Ok(Pending { account: self.account.clone(), own, earlier })
    }

    pub(crate) fn prepare_invalidation(&self, qp: &Object, qpn: Qpn) -> Result<Pending> {
        self.pending(qp, qpn, None)
    }

    /// Changes nothing: see [`FastRegion::commit`].
    pub(crate) fn prepare(&self, qp: &Object, qpn: Qpn, piece: Piece<'_>) -> Result<(Binding, Pending)> {
        let Piece { region, offset, len, access } = piece;
        self.object.require_same_device(&region.object)?;
        if offset.checked_add(len).is_none_or(|end| end > region.size()) {
            return Err(BoundsError { offset, len, size: region.size() }.into());
        }
        check_range("a fast registration's bytes", len, 1..=self.max_pages as usize * PAGE)?;
        let start = region.memory.iova() + offset as u64;
        let pages = (start - start % PAGE as u64..start + len as u64).step_by(PAGE);
        let list: Vec<_> = pages.map(|page| U64::new(page | PRESENT)).collect();
        check_range("the pages that a fast registration touches", list.len(), 1..=self.max_pages as usize)?;

        // A list of its own, since an earlier request may not have been read yet.
        let page_list = self.object.hca.firmware.dma.allocate((list.len() + 1) * size_of::<U64>())?;
        page_list.write(0, list.as_bytes());
        // Only the tag moves. A carry out of it would name another region.
        let key = self.key & !0xff | u32::from((self.key as u8).wrapping_add(1));
        let remote = RemoteAddress { address: mpt::fresh_address(start, len)?, key };
        let loan =
            Arc::new(Loan { _memory: region.memory.clone(), page_list, qpn, is_settled: false.into() });
        let binding = Binding { remote, len: len as u64, access, page_list: loan.page_list.iova() };
        Ok((binding, self.pending(qp, qpn, Some(loan))?))
    }

    /// Only once the request has been posted. Had the key moved for one that the card never saw, the next
    /// invalidation would name a key that the card does not have.
    pub(crate) fn commit(&mut self, binding: &Binding, pending: &Pending) {
        self.key = binding.remote.key;
        lock(&self.account.loans).extend(pending.own.clone());
    }
}

impl Drop for FastRegion {
    fn drop(&mut self) {
        if let Some(number) = self.object.close() {
            self.account.number.get_or_init(|| number);
            lock(&self.account.loans).clear();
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
