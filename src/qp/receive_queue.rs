//! A QP's own receive queue: a plain ring of scatter lists, which complete in order.

use std::sync::Arc;

use super::context::RingShape;
use crate::cmd::Capabilities;
use crate::dma::{DmaBuf, Record, WorkRing, barrier};
use crate::error::{PostError, Result, check_range};
use crate::ledger::{CqHandle, OrderedLedger};
use crate::mr::{Destination, Segment};
use crate::srq::SrqHandle;

/// Where a QP's receives come from.
#[derive(Clone, Copy, Debug)]
pub struct Receives<'a>(pub(super) Source<'a>);

#[derive(Clone, Copy, Debug)]
pub(super) enum Source<'a> {
    Shared(&'a SrqHandle),
    Own { cq: &'a CqHandle, config: ReceiveQueueConfig },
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
        Self(Source::Own { cq: cq.as_ref(), config: config.into() })
    }
}

/// From a plain SRQ, and on that SRQ's CQ.
impl<'a, T: AsRef<SrqHandle>> From<&'a T> for Receives<'a> {
    fn from(srq: &'a T) -> Self {
        Self(Source::Shared(srq.as_ref()))
    }
}

pub(super) fn shape(depth: u32, max_buffers: u32, caps: &Capabilities) -> Result<RingShape> {
    check_range("a receive queue's depth", depth, 1..=caps.max_send_depth)?;
    check_range("the buffers in one receive", max_buffers, 1..=caps.max_buffers)?;
    Ok(RingShape {
        slots: depth.next_power_of_two(),
        stride: max_buffers.next_power_of_two() as usize * Segment::BYTES,
    })
}

pub(super) struct ReceiveQueue {
    ring: WorkRing<{ Segment::BYTES }>,
    pub(super) ledger: Arc<OrderedLedger>,
    record: Record,
    /// How many receives have been posted since the last reset.
    head: u32,
    /// Posting needs no look at the ledger until `head` gets here.
    limit: u32,
    depth: u32,
    /// Whether the card has the QP.
    pub(super) is_open: bool,
}

impl ReceiveQueue {
    pub(super) fn new(
        memory: Arc<DmaBuf>,
        offset: usize,
        shape: RingShape,
        depth: u32,
        record: Record,
    ) -> Self {
        let ring = WorkRing::new(memory, offset, shape.slots, shape.stride);
        let ledger = Arc::new(OrderedLedger::new(shape.slots, 0));
        Self { ring, ledger, record, head: 0, limit: 0, depth, is_open: false }
    }

    /// Starts afresh, with a new ledger. The card must have let go of the QP.
    pub(super) fn restart(&mut self) {
        self.ledger = Arc::new(OrderedLedger::new(self.ring.slots().count(), self.ledger.outstanding()));
        (self.head, self.limit, self.is_open) = (0, 0, false);
        self.record.set(0);
    }

    #[inline(always)]
    pub(super) fn post(&mut self, token: u64, buffers: &[Destination]) -> Result<(), PostError> {
        let (index, mut slots) = (self.head, self.ring.slots());
        let limit = slots.stride() / Segment::BYTES;
        if buffers.len() > limit {
            return Err(PostError::TooManyBuffers { limit: limit as u32 });
        } else if index == self.limit {
            self.limit = self.ledger.find_room(self.depth, self.is_open)?;
        }
        self.head = index.wrapping_add(1);
        self.ledger.post(index, token);
        Segment::write_scatter_list(&mut slots.get(index), 0, buffers);
        // There is no doorbell. The card reads a WQE as soon as the count covers it.
        barrier::after_writes();
        self.record.set(index.wrapping_add(1) & 0xffff);
        Ok(())
    }
}
