//! An SRQ in two parts.

use crate::dma::CACHE_LINE;
use crate::srq::{Scope, WqeList};
use crate::{CqHandle, Destination, ProtectionDomain, ReceiveBatch, Result, SrqConfig, SrqHandle, XrcDomain};

/// The poster's part of an SRQ. Unlike an [`Srq`](crate::Srq) it is not boxed, so it can lie beside its lock.
pub struct SrqQueue(WqeList);

impl SrqQueue {
    /// Creates an SRQ, which lives for as long as its handle.
    ///
    /// Without `xrc` it is a plain one that has no CQ. Each of its [`Qp`](super::Qp)s names one, and their pollers share a lock.
    /// A QP that is reset or dropped takes its unpolled receives with it. Their slots are free after [`catch_up`](super::catch_up).
    ///
    /// A CQ with many SRQs prefetches two cache lines at `address` ahead of each completion. Give the place where the queue will be.
    ///
    /// # Errors
    /// Those of [`Srq::new`](crate::Srq::new).
    pub fn new(
        pd: &ProtectionDomain,
        xrc: Option<(&XrcDomain, &CqHandle)>,
        config: SrqConfig,
        address: usize,
    ) -> Result<(Self, SrqHandle)> {
        let scope = xrc.map_or_else(|| Scope::plain(pd), |(domain, cq)| domain.scope(cq));
        let (list, handle) =
            config.create(pd, xrc.map(|(_, cq)| cq), scope, [address, address.wrapping_add(CACHE_LINE)])?;
        Ok((Self(list), handle))
    }

    /// Posts a receive if there is room and the SRQ is for lists of one buffer, and says whether it has. It calls nothing, so
    /// its caller need save no registers.
    #[inline(always)]
    #[must_use]
    pub fn try_post(&mut self, token: u64, buffer: Destination) -> bool {
        self.0.try_post(token, buffer)
    }

    /// Starts a chain of receives.
    #[inline(always)]
    pub fn batch(&mut self) -> ReceiveBatch<'_> {
        ReceiveBatch::new(&mut self.0)
    }
}

debug_by!(SrqQueue:);
