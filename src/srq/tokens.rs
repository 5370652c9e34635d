//! The SRQ of verbs: the user posts buffers, each with a token that its completion returns.

use super::context::Plan;
use super::wqe::WqeList;
use super::{Scope, SrqHandle};
use crate::error::{PostError, Result};
use crate::ids::Srqn;
use crate::ledger::{CqHandle, ReceiveLedger};
use crate::mr::{Destination, ProtectionDomain};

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
}

/// A shared receive queue whose buffers are pieces of the user's regions.
///
/// [`Srq::new`] makes a plain one, for [`RcQp`](crate::RcQp)s.
/// [`XrcDomain::srq`](crate::XrcDomain::srq) makes one that XRC initiators address by number.
///
/// Dropping it discards its completions that have not been polled, and no others. A plain SRQ lives on
/// until its QPs have been dropped too.
pub struct Srq {
    list: WqeList,
    ledger: ReceiveLedger,
    handle: SrqHandle,
}

impl Srq {
    /// Creates a plain SRQ. The receives of all its QPs complete on `cq`.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange) for a size beyond the card's limits,
    /// [`NoRoomInCq`](crate::Error::NoRoomInCq), [`Exhausted`](crate::Error::Exhausted), or a failed command.
    pub fn new(pd: &ProtectionDomain, cq: &impl AsRef<CqHandle>, config: SrqConfig) -> Result<Self> {
        Self::create(pd, cq.as_ref(), Scope::Plain, config)
    }

    pub(crate) fn create(
        pd: &ProtectionDomain,
        cq: &CqHandle,
        scope: Scope<'_>,
        config: SrqConfig,
    ) -> Result<Self> {
        let plan = Plan::new(pd, cq, scope, config.depth, config.max_buffers)?;
        let ledger = ReceiveLedger::for_tokens(plan.depth);
        let (handle, list) = plan.create(&ledger, None)?;
        Ok(Self { list, ledger, handle })
    }

    /// Its number.
    pub fn number(&self) -> Srqn {
        self.handle.number()
    }

    /// Posts one receive, whose message fills `buffers` in order.
    ///
    /// # Errors
    /// If the queue is full, or the list too long.
    #[inline(always)]
    pub fn post(&mut self, token: u64, buffers: &[Destination]) -> Result<(), PostError> {
        self.append(token, buffers).map(|()| self.list.announce())
    }

    /// Starts a run of receives that the card is told of together.
    #[inline(always)]
    pub fn batch(&mut self) -> ReceiveBatch<'_> {
        ReceiveBatch(self)
    }

    #[inline(always)]
    fn append(&mut self, token: u64, buffers: &[Destination]) -> Result<(), PostError> {
        if buffers.len() > 1 && buffers.len() > self.list.max_buffers() {
            return Err(PostError::TooManyBuffers { limit: self.list.max_buffers() as u32 });
        }
        let index = self.list.next;
        let Some(successor) = self.ledger.post(index, token) else {
            std::hint::cold_path();
            return Err(PostError::QueueFull);
        };
        self.list.fill(index, buffers);
        self.list.append(successor);
        Ok(())
    }
}

impl AsRef<SrqHandle> for Srq {
    fn as_ref(&self) -> &SrqHandle {
        &self.handle
    }
}

debug_by!(Srq: number);

/// Receives that reach the card when this is dropped.
#[derive(Debug)]
pub struct ReceiveBatch<'a>(&'a mut Srq);

impl ReceiveBatch<'_> {
    /// Like [`Srq::post`].
    ///
    /// # Errors
    /// As there. The batch's earlier receives stand.
    #[inline(always)]
    pub fn post(&mut self, token: u64, buffers: &[Destination]) -> Result<(), PostError> {
        self.0.append(token, buffers)
    }
}

impl Drop for ReceiveBatch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.list.announce();
    }
}
