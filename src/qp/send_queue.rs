//! A send queue: its size, its room, and its doorbell.

use std::sync::Arc;

use super::context::RingShape;
use super::request::Payload;
use super::wqe::{self, BLOCK, ControlSegment};
use super::{Role, SendRequest, Transport};
use crate::context::BlueFlame;
use crate::dma::{DmaBuf, WorkRing, barrier};
use crate::error::{PostError, Result, check_range};
use crate::fw::Capabilities;
use crate::ids::Qpn;
use crate::mr::Sge;
use crate::platform::Doorbell;
use crate::wq::WrIds;

/// How far the card may read ahead of the last posted WQE.
const PREFETCH_BYTES: usize = 2048;

/// The WQE of a read may take only 512 bytes.
const MAX_READ_BUFFERS: u32 = 30;

/// Slots that stay unused and stamped, so that the card never prefetches a WQE of the lap before.
const fn headroom(stride: usize) -> u32 {
    (PREFETCH_BYTES / stride) as u32 + 1
}

/// The size of a send queue.
#[derive(Clone, Copy, Debug)]
#[doc(alias("ibv_qp_cap", "max_send_wr", "max_send_sge", "max_inline_data"))]
pub struct SendQueueConfig {
    depth: u32,
    max_buffers: u32,
    max_inline: u32,
    pub(super) fast_registration: bool,
}

impl SendQueueConfig {
    /// A queue that holds up to `depth` requests. It takes as many entries of its CQ, since a failure
    /// completes them all, signaled or not.
    pub fn new(depth: u32) -> Self {
        Self { depth, max_buffers: 1, max_inline: 0, fast_registration: false }
    }

    setters! {
        /// Sets how many buffers one request may have, at least. The default is 1.
        max_buffers: u32,
        /// Sets how many bytes one request may carry inline, at least. Every queue takes 28.
        max_inline: u32,
        /// Sets whether an RC QP may [register](crate::RcQp::register) fast regions. The default is no.
        fast_registration: bool,
    }
}

/// A size that the card allows.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) depth: u32,
    pub(super) ring: RingShape,
    max_buffers: u32,
    max_inline: u32,
}

impl Shape {
    pub(super) fn new(config: SendQueueConfig, role: Role, caps: &Capabilities) -> Result<Self> {
        /// What the size field of a WQE can express.
        const LARGEST_WQE: usize = 63 * 16;
        let largest = caps.max_send_wqe_bytes.min(LARGEST_WQE);
        let overhead = if role.is_datagram() { wqe::DATAGRAM_OVERHEAD } else { wqe::CONNECTED_OVERHEAD };
        let data = |bytes: usize| bytes.min(largest).saturating_sub(overhead);
        let buffers = |bytes: usize| caps.max_buffers.min((data(bytes) / Sge::BYTES) as u32);
        let inline = |bytes: usize| wqe::max_inline(data(bytes)) as u32;
        let depth = check_range("a send queue's depth", config.depth, 1..=caps.max_send_depth)?;
        check_range("the buffers in one send", config.max_buffers, 1..=buffers(largest))?;
        check_range("the inline bytes in one send", config.max_inline, 0..=inline(largest))?;

        let mut stride = BLOCK;
        while buffers(stride) < config.max_buffers || inline(stride) < config.max_inline {
            stride *= 2;
        }
        let slots = (depth + headroom(stride)).next_power_of_two();
        Ok(Self {
            depth,
            ring: RingShape { slots, stride },
            max_buffers: buffers(stride),
            max_inline: inline(stride),
        })
    }
}

pub(crate) struct SendQueue {
    ring: WorkRing<BLOCK>,
    pub(super) wr_ids: Arc<WrIds>,
    /// Posting needs no look at the poller's count until its own gets here.
    limit: u32,
    headroom: u32,
    /// Takes an index's lap bit to the sign bit.
    lap_factor: u32,
    /// Whether the QP's state lets it take requests.
    pub(super) is_open: bool,
    shape: Shape,
    doorbell: Doorbell,
    /// In the card's byte order, which spares each post a swap.
    doorbell_value: u32,
    blueflame: Option<Box<BlueFlame>>,
}

impl SendQueue {
    pub(super) fn new(
        memory: Arc<DmaBuf>,
        offset: usize,
        shape: Shape,
        doorbell: Doorbell,
        blueflame: Option<BlueFlame>,
        qpn: Qpn,
    ) -> Self {
        let mut ring = WorkRing::new(memory, offset, shape.ring.slots, shape.ring.stride);
        wqe::invalidate(&mut ring);
        let wr_ids = Arc::new(WrIds::new(shape.ring.slots, 0));
        let (headroom, doorbell_value) =
            (headroom(shape.ring.stride), ControlSegment::QPN.place(qpn.get()).to_be());
        Self {
            ring,
            wr_ids,
            limit: 0,
            headroom,
            lap_factor: 1 << (31 - shape.ring.slots.ilog2()),
            is_open: false,
            shape,
            doorbell,
            doorbell_value,
            blueflame: blueflame.map(Box::new),
        }
    }

    /// Lets it hold as many requests as its ring can, and gives that with the most buffers and inline bytes in one.
    pub(crate) fn use_all_slots(&mut self) -> [u32; 3] {
        self.shape.depth = self.shape.ring.slots - self.headroom;
        [self.shape.depth, self.shape.max_buffers, self.shape.max_inline]
    }

    /// Starts afresh. The card must have let go of the QP.
    pub(super) fn restart(&mut self) {
        wqe::invalidate(&mut self.ring);
        self.wr_ids = Arc::new(WrIds::new(self.shape.ring.slots, self.wr_ids.outstanding()));
        (self.limit, self.is_open) = (0, false);
    }

    #[inline(always)]
    pub(crate) fn append(
        &mut self,
        request: &SendRequest<'_>,
        transport: &Transport<'_>,
    ) -> Result<(), PostError> {
        let Shape { max_buffers, max_inline, .. } = self.shape;
        let index = self.wr_ids.head();
        let max_read_buffers = max_buffers.min(MAX_READ_BUFFERS);
        match request.payload {
            _ if !transport.can_carry(request.opcode) => return Err(PostError::Unsupported),
            Payload::Atomic { old, .. } if old.len() != size_of::<u64>() => {
                return Err(PostError::AtomicLength);
            }
            Payload::Scatter(buffers) if buffers.len() > max_read_buffers as usize => {
                return Err(PostError::TooManyBuffers { limit: max_read_buffers });
            }
            Payload::Gather(buffers) if buffers.len() > 1 && buffers.len() > max_buffers as usize => {
                return Err(PostError::TooManyBuffers { limit: max_buffers });
            }
            Payload::Inline(bytes) if bytes.len() > max_inline as usize => {
                return Err(PostError::InlineTooLong { limit: max_inline });
            }
            _ if index == self.limit => self.limit = self.wr_ids.find_room(self.shape.depth, self.is_open)?,
            _ => {}
        }
        self.wr_ids.post(index, request.wr_id);
        let mut slots = self.ring.wqes();
        wqe::write(&mut slots.get(index), request, transport, index.wrapping_mul(self.lap_factor));
        if slots.stride() > BLOCK {
            wqe::stamp(&mut slots.get(index.wrapping_add(self.headroom)));
        }
        Ok(())
    }

    /// Tells the card of one request.
    #[inline(always)]
    pub(crate) fn announce(&mut self, request: &SendRequest<'_>) {
        if request.suits_blueflame()
            && let Some(register) = &mut self.blueflame
        {
            std::hint::cold_path();
            let index = self.wr_ids.head().wrapping_sub(1);
            if wqe::push(&mut self.ring.wqes().get(index), register, u32::from_be(self.doorbell_value), index)
            {
                return;
            }
        }
        self.ring_doorbell();
    }

    #[inline(always)]
    pub(crate) fn ring_doorbell(&self) {
        // The card reads the ring when the doorbell arrives.
        barrier::after_writes();
        self.doorbell.ring(u32::from_be(self.doorbell_value));
    }
}
