//! The SRQ of verbs: the user posts buffers, each with a token (its `wr_id`) that its completion returns.

use super::context::SrqInit;
use super::wqe::{Appender, WqeList};
use super::{Scope, SrqHandle};
use crate::error::{PostError, Result};
use crate::ids::Srqn;
use crate::mr::{Destination, ProtectionDomain};
use crate::wq::{CqHandle, SrqSlots};

/// The size of an [`Srq`].
#[derive(Clone, Copy, Debug)]
pub struct SrqConfig {
    depth: u32,
    max_buffers: u32,
}

impl SrqConfig {
    /// An SRQ that holds up to `depth` receives, and takes as many entries of its CQ.
    pub fn new(depth: u32) -> Self {
        Self { depth, max_buffers: 1 }
    }

    setters! {
        /// Sets how many buffers one receive may scatter over. The default is 1.
        max_buffers: u32,
    }

    /// The list is going to lie in the cache lines of `addresses`.
    pub(crate) fn create(
        self,
        pd: &ProtectionDomain,
        cq: Option<&CqHandle>,
        scope: Scope,
        addresses: [usize; 2],
    ) -> Result<(WqeList, SrqHandle)> {
        let init = SrqInit::new(pd, cq, scope, self.depth, self.max_buffers)?;
        init.create(SrqSlots::for_requests(init.depth), None, |list| Ok((list, addresses)))
    }
}

/// A shared receive queue whose buffers are pieces of the user's regions.
///
/// [`Srq::new`] makes a plain one, for [`RcQp`](crate::RcQp)s.
/// [`XrcDomain::srq`](crate::XrcDomain::srq) makes one that XRC initiators address by number.
///
/// Dropping it discards its completions that have not been polled, and no others. A plain SRQ lives on
/// until its QPs have been dropped too.
#[doc(alias = "ibv_srq")]
pub struct Srq(Box<Parts>);

/// Boxed, so that a table of SRQs is small, and the poller knows where `list` is.
#[repr(C, align(64))]
struct Parts {
    list: WqeList,
    handle: SrqHandle,
}

impl Srq {
    /// Creates a plain SRQ. The receives of all its QPs complete on `cq`.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange) for a size beyond the card's limits,
    /// [`NoRoomInCq`](crate::Error::NoRoomInCq), [`Exhausted`](crate::Error::Exhausted), or a failed command.
    pub fn new(pd: &ProtectionDomain, cq: &impl AsRef<CqHandle>, config: SrqConfig) -> Result<Self> {
        Self::create(pd, cq.as_ref(), Scope::plain(pd), config)
    }

    pub(crate) fn create(
        pd: &ProtectionDomain,
        cq: &CqHandle,
        scope: Scope,
        config: SrqConfig,
    ) -> Result<Self> {
        let parts = Box::<Parts>::new_uninit();
        let (list, handle) = config.create(pd, Some(cq), scope, [parts.as_ptr().addr(); 2])?;
        Ok(Self(Box::write(parts, Parts { list, handle })))
    }

    /// Its number.
    pub fn number(&self) -> Srqn {
        self.0.handle.number()
    }

    /// For its limit event, and for querying it.
    pub fn handle(&self) -> &SrqHandle {
        &self.0.handle
    }

    /// Posts one receive, whose message fills `buffers` in order.
    ///
    /// # Errors
    /// If the queue is full, or the list too long.
    #[doc(alias = "ibv_post_srq_recv")]
    #[inline(always)]
    pub fn post(&mut self, token: u64, buffers: &[Destination]) -> Result<(), PostError> {
        self.0.list.post(token, buffers)
    }

    /// Starts a run of receives that the card is told of together.
    #[inline(always)]
    pub fn batch(&mut self) -> ReceiveBatch<'_> {
        ReceiveBatch::new(&mut self.0.list)
    }
}

impl AsRef<SrqHandle> for Srq {
    fn as_ref(&self) -> &SrqHandle {
        &self.0.handle
    }
}

debug_by!(Srq: number);

/// Receives that reach the card when this is dropped. If it is leaked after a post, its SRQ stays full.
#[derive(Debug)]
pub struct ReceiveBatch<'a>(Appender<'a>);

impl<'a> ReceiveBatch<'a> {
    #[inline(always)]
    pub(crate) fn new(list: &'a mut WqeList) -> Self {
        Self(list.appender())
    }

    /// Like [`Srq::post`].
    ///
    /// # Errors
    /// As there. The batch's earlier receives stand.
    #[inline(always)]
    pub fn post(&mut self, token: u64, buffers: &[Destination]) -> Result<(), PostError> {
        self.0.post(token, buffers)
    }
}

impl Drop for ReceiveBatch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.announce();
    }
}
