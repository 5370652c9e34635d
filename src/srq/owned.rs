//! Receiving without a copy: an SRQ that owns one buffer for each slot, and lends it between a completion
//! and its repost. That is the only time at which the card is known not to write it.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::context::SrqInit;
use super::repost::{Batch, OwnedList, new_id, repost_dropped};
use super::wqe::WqeList;
use super::{Scope, SrqHandle};
use crate::dma::{CACHE_LINE, DmaBuf};
use crate::error::{BoundsError, Error, Result, check_range};
use crate::ids::Srqn;
use crate::mr::{ProtectionDomain, Region};
use crate::wq::{BufferId, CqHandle, SrqSlots};

/// The size of an [`OwnedSrq`].
#[derive(Clone, Copy, Debug)]
pub struct OwnedSrqConfig {
    depth: u32,
    buffer_bytes: u32,
}

impl OwnedSrqConfig {
    /// An SRQ for `depth` messages of up to `buffer_bytes` each. It takes `depth` entries of its CQ.
    pub fn new(depth: u32, buffer_bytes: u32) -> Self {
        Self { depth, buffer_bytes }
    }
}

/// The right to read one received message, and then to post its buffer again.
///
/// It can be kept for any time, or sent to another thread. Dropping it posts the buffer too, but
/// [`OwnedSrq::repost`] is far faster: a drop takes locks, and may make a system call.
#[derive(Debug)]
#[must_use = "the message can be read only through its ticket"]
pub struct Ticket {
    buffer: BufferId,
    len: u32,
}

impl Ticket {
    /// For the poller, when it has just ended the slot's receive. So a slot has at most one ticket.
    #[inline(always)]
    pub(crate) fn new(buffer: BufferId, len: u32) -> Self {
        Self { buffer, len }
    }

    #[inline(always)]
    fn spend(self, post: impl FnOnce(BufferId) -> bool) -> Result<(), ForeignTicket> {
        let ticket = ManuallyDrop::new(self);
        if !post(ticket.buffer) {
            std::hint::cold_path();
            return Err(ForeignTicket(ManuallyDrop::into_inner(ticket)));
        }
        Ok(())
    }
}

impl Drop for Ticket {
    #[inline(always)]
    fn drop(&mut self) {
        repost_dropped(self.buffer);
    }
}

/// A ticket was given to an SRQ that did not issue it. Here it is back.
#[derive(Debug, thiserror::Error)]
#[error("{FOREIGN_TICKET}")]
pub struct ForeignTicket(pub Ticket);

const FOREIGN_TICKET: &str = "the ticket belongs to another SRQ";

impl From<ForeignTicket> for Error {
    fn from(_: ForeignTicket) -> Self {
        Self::Invalid(FOREIGN_TICKET.into())
    }
}

/// A shared receive queue that owns its buffers, and starts with all of them posted.
///
/// Each of its completions gives a [`Ticket`], which lends the message as a slice and is spent to repost.
/// [`OwnedSrq::new`] makes a plain one, and [`XrcDomain::owned_srq`](crate::XrcDomain::owned_srq) one that
/// XRC initiators address by number. It is dropped as an [`Srq`](crate::Srq) is.
pub struct OwnedSrq {
    list: OwnedList,
    buffers: Box<Buffers>,
}

struct Buffers {
    handle: SrqHandle,
    srq_id: u64,
    bytes_each: u32,
    /// No descriptor of it exists but those in the WQEs, and it grants no remote access.
    memory: Arc<DmaBuf>,
}

impl OwnedSrq {
    /// Creates a plain SRQ. The receives of all its QPs complete on `cq`.
    ///
    /// # Errors
    /// Those of [`Srq::new`](crate::Srq::new) and [`Region::new`].
    pub fn new(pd: &ProtectionDomain, cq: &impl AsRef<CqHandle>, config: OwnedSrqConfig) -> Result<Self> {
        Self::create(pd, cq.as_ref(), Scope::plain(pd), config)
    }

    pub(crate) fn create(
        pd: &ProtectionDomain,
        cq: &CqHandle,
        scope: Scope,
        config: OwnedSrqConfig,
    ) -> Result<Self> {
        let init = SrqInit::new(pd, Some(cq), scope, config.depth, 1)?;
        let limit = pd.context().caps().max_message_bytes;
        let buffer_bytes = check_range("a receive buffer's size in bytes", config.buffer_bytes, 1..=limit)?;
        let depth = init.depth;
        // The spare slot has a buffer too: a repost makes the spare the last posted WQE, and itself the spare.
        let region = Region::new(pd, buffer_offset(depth + 1, buffer_bytes))?;
        let srq_id = new_id();
        let fill = |mut list: WqeList| {
            for slot in 0..=depth {
                list.fill(
                    slot,
                    &[region.destination(buffer_offset(slot, buffer_bytes), buffer_bytes as usize)?],
                );
            }
            let list = OwnedList::new(srq_id, list, pd.context().platform.clone());
            let address = list.address();
            Ok((list, [address; 2]))
        };
        let slots = SrqSlots::for_owned(depth, srq_id);
        let idle = slots.idle_buffers();
        let (mut list, handle) = init.create(slots, Some(&region), fill)?;
        let mut batch = list.batch();
        idle.into_iter().for_each(|buffer| _ = batch.post(buffer));
        drop(batch);
        let buffers = Buffers { handle, srq_id, bytes_each: buffer_bytes, memory: region.memory.clone() };
        Ok(Self { list, buffers: Box::new(buffers) })
    }

    /// Its number.
    pub fn number(&self) -> Srqn {
        self.buffers.handle.number()
    }

    /// For its limit event, and for querying it.
    pub fn handle(&self) -> &SrqHandle {
        &self.buffers.handle
    }

    /// The message that `ticket` stands for, where the card put it.
    ///
    /// ```
    /// # fn first(srq: &mut mlx4_vfio::OwnedSrq, ticket: mlx4_vfio::Ticket) -> mlx4_vfio::Result<u8> {
    /// let first = srq.payload(&ticket)?[0];
    /// srq.repost(ticket)?;
    /// # Ok(first) }
    /// ```
    ///
    /// The slice cannot outlive the repost:
    ///
    /// ```compile_fail,E0505
    /// # fn first(srq: &mut mlx4_vfio::OwnedSrq, ticket: mlx4_vfio::Ticket) -> mlx4_vfio::Result<u8> {
    /// let message = srq.payload(&ticket)?;
    /// srq.repost(ticket)?;
    /// let first = message[0];
    /// # Ok(first) }
    /// ```
    ///
    /// # Errors
    /// If the ticket is another SRQ's, or the card reported a length beyond the buffer.
    #[inline]
    #[allow(unsafe_code)]
    pub fn payload<'a>(&'a self, ticket: &'a Ticket) -> Result<&'a [u8]> {
        let (len, &Buffers { srq_id, bytes_each, ref memory, .. }) = (ticket.len as usize, &*self.buffers);
        if ticket.buffer.srq_id() != srq_id {
            return Err(Error::Invalid(FOREIGN_TICKET.into()));
        } else if ticket.len > bytes_each {
            return Err(BoundsError { offset: 0, len, size: bytes_each as usize }.into());
        }
        let start = memory.at(buffer_offset(ticket.buffer.slot().into(), bytes_each), len);
        // SAFETY: `self` keeps the bytes mapped. Only the card writes them, and only while the slot is
        // posted. The slot's one ticket shows that it has completed, and is borrowed, so it cannot be
        // spent or dropped to post the slot again.
        Ok(unsafe { std::slice::from_raw_parts(start.as_ptr(), len) })
    }

    /// Gives the ticket's buffer back to the card. There is always room for it.
    ///
    /// # Errors
    /// If the ticket is another SRQ's.
    #[inline(always)]
    pub fn repost(&mut self, ticket: Ticket) -> Result<(), ForeignTicket> {
        ticket.spend(|buffer| self.list.post(buffer))
    }

    /// Starts a run of reposts that the card is told of together.
    #[inline(always)]
    pub fn batch(&mut self) -> RepostBatch<'_> {
        RepostBatch(self.list.batch())
    }
}

/// Buffers start on cache lines, so that the card never writes a line that is being read.
#[inline(always)]
fn buffer_offset(slot: u32, buffer_bytes: u32) -> usize {
    slot as usize * (buffer_bytes as usize).next_multiple_of(CACHE_LINE)
}

impl AsRef<SrqHandle> for OwnedSrq {
    fn as_ref(&self) -> &SrqHandle {
        &self.buffers.handle
    }
}

debug_by!(OwnedSrq: number);

/// Reposts that reach the card when this is dropped. If it is leaked, they go with the SRQ's next repost.
pub struct RepostBatch<'a>(Batch<'a>);

impl std::fmt::Debug for RepostBatch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RepostBatch").finish_non_exhaustive()
    }
}

impl RepostBatch<'_> {
    /// Like [`OwnedSrq::repost`].
    ///
    /// # Errors
    /// As there. The batch's earlier reposts stand.
    #[inline(always)]
    pub fn repost(&mut self, ticket: Ticket) -> Result<(), ForeignTicket> {
        ticket.spend(|buffer| self.0.post(buffer))
    }
}
