//! A QP's own receive queue: a plain ring of scatter lists, which complete in order.

use std::sync::Arc;

use super::context::RingShape;
use crate::dma::{DmaBuf, DoorbellRecord, WorkRing, barrier};
use crate::error::{PostError, Result, check_range};
use crate::fw::Capabilities;
use crate::mr::{Destination, Sge};
use crate::srq::SrqHandle;
use crate::wq::{CqHandle, WrIds};

/// Where a QP's receives come from.
#[derive(Clone, Copy, Debug)]
pub struct Receives<'a>(pub(crate) Origin<'a>);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Origin<'a> {
    /// With the CQ, if the SRQ has none of its own.
    Shared(&'a SrqHandle, Option<&'a CqHandle>),
    Own {
        cq: &'a CqHandle,
        config: ReceiveQueueConfig,
    },
}

/// The size of a QP's own receive queue. A plain number converts to one of that depth.
#[derive(Clone, Copy, Debug)]
pub struct ReceiveQueueConfig {
    pub(super) depth: u32,
    pub(super) max_buffers: u32,
}

impl ReceiveQueueConfig {
    /// A queue that holds up to `depth` receives, and takes as many entries of its CQ.
    pub fn new(depth: u32) -> Self {
        Self { depth, max_buffers: 1 }
    }

    setters! {
        /// Sets how many buffers one receive may scatter over. The default is 1.
        max_buffers: u32,
    }
}

impl From<u32> for ReceiveQueueConfig {
    fn from(depth: u32) -> Self {
        Self::new(depth)
    }
}

impl<'a> Receives<'a> {
    /// From a queue of the QP's own, whose receives complete on `cq`.
    pub fn own(cq: &'a impl AsRef<CqHandle>, config: impl Into<ReceiveQueueConfig>) -> Self {
        Self(Origin::Own { cq: cq.as_ref(), config: config.into() })
    }
}

/// From a plain SRQ, and on that SRQ's CQ.
impl<'a, T: AsRef<SrqHandle>> From<&'a T> for Receives<'a> {
    fn from(srq: &'a T) -> Self {
        Self(Origin::Shared(srq.as_ref(), None))
    }
}

pub(super) fn shape(depth: u32, max_buffers: u32, caps: &Capabilities) -> Result<RingShape> {
    check_range("a receive queue's depth", depth, 1..=caps.max_send_depth)?;
    check_range("the buffers in one receive", max_buffers, 1..=caps.max_buffers)?;
    Ok(RingShape {
        slots: depth.next_power_of_two(),
        stride: max_buffers.next_power_of_two() as usize * Sge::BYTES,
    })
}

pub(crate) struct ReceiveQueue {
    ring: WorkRing<{ Sge::BYTES }>,
    pub(super) wr_ids: Arc<WrIds>,
    record: DoorbellRecord,
    /// How many receives have been posted since the last reset.
    head: u32,
    /// Posting needs no look at `wr_ids` until `head` gets here.
    limit: u32,
    pub(crate) depth: u32,
    /// Whether the card has the QP.
    pub(crate) is_open: bool,
}

impl ReceiveQueue {
    pub(super) fn new(
        memory: Arc<DmaBuf>,
        offset: usize,
        shape: RingShape,
        depth: u32,
        record: DoorbellRecord,
    ) -> Self {
        let ring = WorkRing::new(memory, offset, shape.slots, shape.stride);
        let wr_ids = Arc::new(WrIds::new(shape.slots, 0));
        Self { ring, wr_ids, record, head: 0, limit: 0, depth, is_open: false }
    }

    /// Starts afresh. The card must have let go of the QP.
    pub(super) fn restart(&mut self) {
        self.wr_ids = Arc::new(WrIds::new(self.ring.wqes().count(), self.wr_ids.outstanding()));
        (self.head, self.limit, self.is_open) = (0, 0, false);
        self.record.set(0);
    }

    pub(crate) fn max_buffers(&mut self) -> u32 {
        (self.ring.wqes().stride() / Sge::BYTES) as u32
    }

    /// Lets it hold a receive in every slot.
    pub(crate) fn use_all_slots(&mut self) {
        self.depth = self.ring.wqes().count();
    }

    #[inline(always)]
    pub(super) fn post(&mut self, wr_id: u64, buffers: &[Destination]) -> Result<(), PostError> {
        self.append(wr_id, buffers).map(|()| self.announce())
    }

    #[inline(always)]
    pub(crate) fn batch(&mut self) -> QpReceiveBatch<'_> {
        QpReceiveBatch(self)
    }

    #[inline(always)]
    fn append(&mut self, wr_id: u64, buffers: &[Destination]) -> Result<(), PostError> {
        let (index, mut slots) = (self.head, self.ring.wqes());
        let limit = slots.stride() / Sge::BYTES;
        if buffers.len() > 1 && buffers.len() > limit {
            return Err(PostError::TooManyBuffers { limit: limit as u32 });
        } else if index == self.limit {
            self.limit = self.wr_ids.find_room(self.depth, self.is_open)?;
        }
        self.head = index.wrapping_add(1);
        self.wr_ids.post(index, wr_id);
        Sge::write_scatter_list(&mut slots.get(index), 0, buffers);
        Ok(())
    }

    /// There is no doorbell. The card reads a WQE as soon as the count covers it.
    #[inline(always)]
    fn announce(&self) {
        let head = self.head;
        barrier::after_writes();
        self.record.set(head & 0xffff);
    }
}

/// Receives for a QP's own queue, which reach the card when this is dropped.
pub struct QpReceiveBatch<'a>(&'a mut ReceiveQueue);

impl QpReceiveBatch<'_> {
    /// Like [`RcQp::post_receive`](crate::RcQp::post_receive).
    ///
    /// # Errors
    /// As there. The batch's earlier receives stand.
    #[inline(always)]
    pub fn post(&mut self, token: u64, buffers: &[Destination]) -> Result<(), PostError> {
        self.0.append(token, buffers)
    }
}

impl Drop for QpReceiveBatch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.announce();
    }
}

impl std::fmt::Debug for QpReceiveBatch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("QpReceiveBatch").field("head", &self.0.head).finish_non_exhaustive()
    }
}
