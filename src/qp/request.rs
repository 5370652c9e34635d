//! What a user asks a send queue to do.

use super::opcode::*;
use crate::mr::{Bind, Binding, Destination, RemoteAddress, Source};

#[derive(Clone, Copy, Debug)]
pub(super) enum Payload<'a> {
    Gather(&'a [Source]),
    Inline(&'a [u8]),
    Scatter(&'a [Destination]),
    /// The operands, and where the old value goes.
    Atomic {
        swap_or_add: u64,
        compare: u64,
        old: Destination,
    },
    Register(&'a Binding),
    Bind(&'a Bind),
    Invalidate {
        key: u32,
    },
}

/// No opcode: a combination that does not exist.
pub(super) const NONSENSE: u8 = 0xff;

/// One request for a send queue. It is signaled unless told otherwise. Its token is verbs' `wr_id`.
///
/// A combination that does not exist, such as a read with immediate data, is refused when it is posted.
#[derive(Clone, Copy, Debug)]
#[must_use = "a request does nothing until it is posted"]
#[doc(alias("wr", "ibv_send_wr"))]
pub struct SendRequest<'a> {
    pub(super) wr_id: u64,
    pub(super) opcode: u8,
    pub(super) payload: Payload<'a>,
    pub(super) remote: Option<RemoteAddress>,
    /// Immediate data, or the key to invalidate.
    pub(super) word: u32,
    pub(super) signaled: bool,
    pub(super) solicited: bool,
    pub(super) fenced: bool,
}

impl<'a> SendRequest<'a> {
    #[inline(always)]
    pub(super) fn new(wr_id: u64, opcode: u8, payload: Payload<'a>, remote: Option<RemoteAddress>) -> Self {
        Self { wr_id, opcode, payload, remote, word: 0, signaled: true, solicited: false, fenced: false }
    }

    /// Exactly as in rdma-core's `mlx4_post_send`: inline data, a read, or a write of no bytes. Those need nothing
    /// more from host memory before they can leave. Nor does an empty send, but no card is known to take one so.
    #[inline(always)]
    pub(super) fn suits_blueflame(&self) -> bool {
        match self.payload {
            Payload::Inline([]) | Payload::Gather([]) => self.remote.is_some(),
            Payload::Inline(_) | Payload::Scatter(_) => true,
            _ => false,
        }
    }

    /// Sends `buffers` as one message. The card reads them at some time before the request completes.
    #[inline(always)]
    pub fn gather(token: u64, buffers: &'a [Source]) -> Self {
        Self::new(token, SEND, Payload::Gather(buffers), None)
    }

    /// Sends `bytes`, which are copied into the request when it is posted. They need no region, and spare
    /// the card a read.
    #[inline(always)]
    pub fn inline(token: u64, bytes: &'a [u8]) -> Self {
        Self::new(token, SEND, Payload::Inline(bytes), None)
    }

    /// Fills `buffers` from the peer's memory, by an RDMA read.
    #[inline(always)]
    pub fn read(token: u64, from: RemoteAddress, buffers: &'a [Destination]) -> Self {
        Self::new(token, READ, Payload::Scatter(buffers), Some(from))
    }

    /// Atomically replaces the peer's aligned 64-bit word with `new`, if it equals `expected`. Either way
    /// `old`, which must be 8 bytes, gets what it was.
    #[inline(always)]
    pub fn compare_swap(token: u64, word: RemoteAddress, expected: u64, new: u64, old: Destination) -> Self {
        Self::new(
            token,
            COMPARE_SWAP,
            Payload::Atomic { swap_or_add: new, compare: expected, old },
            Some(word),
        )
    }

    /// Atomically adds to the peer's aligned 64-bit word. `old`, which must be 8 bytes, gets what it was.
    #[inline(always)]
    pub fn fetch_add(token: u64, word: RemoteAddress, add: u64, old: Destination) -> Self {
        Self::new(token, FETCH_ADD, Payload::Atomic { swap_or_add: add, compare: 0, old }, Some(word))
    }

    /// Binds a window. Later requests of its QP wait for it. [`RcQp::bind`](crate::RcQp::bind) is the safe way.
    ///
    /// # Safety
    /// Peers get at whatever region has the bind's `lkey`, as if it had been registered with the bind's rights.
    #[allow(unsafe_code)]
    #[inline(always)]
    pub unsafe fn bind(token: u64, bind: &'a Bind) -> Self {
        Self::new(token, BIND, Payload::Bind(bind), None)
    }

    /// Ends the access that this end gave under `key`, with a window of type 2. Later requests of its QP wait for it.
    #[doc(alias = "IBV_WR_LOCAL_INV")]
    #[inline(always)]
    pub fn local_invalidate(token: u64, key: u32) -> Self {
        Self::new(token, INVALIDATE, Payload::Invalidate { key }, None)
    }

    /// Makes a send an RDMA write. It uses up a receive at the peer only if it has immediate data.
    #[inline(always)]
    pub fn write_to(self, to: RemoteAddress) -> Self {
        let opcode = match self.opcode {
            SEND | WRITE => WRITE,
            SEND_IMMEDIATE | WRITE_IMMEDIATE => WRITE_IMMEDIATE,
            _ => NONSENSE,
        };
        Self { opcode, remote: Some(to), ..self }
    }

    /// Adds to a send or a write a word that the peer finds in its completion.
    #[inline(always)]
    pub fn immediate(self, word: u32) -> Self {
        let opcode = match self.opcode {
            SEND | SEND_IMMEDIATE => SEND_IMMEDIATE,
            WRITE | WRITE_IMMEDIATE => WRITE_IMMEDIATE,
            _ => NONSENSE,
        };
        Self { opcode, word, ..self }
    }

    /// Makes a send also end the access that the peer gave under `rkey` with a [`FastRegion`](crate::FastRegion),
    /// or a [window](crate::MemoryWindow) of type 2. This driver lets no other key be invalidated from afar.
    #[inline(always)]
    pub fn invalidate(self, rkey: u32) -> Self {
        let opcode = if matches!(self.opcode, SEND | SEND_INVALIDATE) { SEND_INVALIDATE } else { NONSENSE };
        Self { opcode, word: rkey, ..self }
    }

    /// Sets whether success gives a completion; failure always does. An unsignaled request keeps its place in
    /// the queue until a later one's completion is polled.
    #[inline(always)]
    pub fn signaled(self, signaled: bool) -> Self {
        Self { signaled, ..self }
    }

    /// Sets whether the peer's completion raises an event on a CQ that is armed only for
    /// [`Notify::Solicited`](crate::Notify::Solicited).
    #[inline(always)]
    pub fn solicited(self, solicited: bool) -> Self {
        Self { solicited, ..self }
    }

    /// Sets whether the request waits for earlier reads and atomics to finish.
    #[inline(always)]
    pub fn fenced(self, fenced: bool) -> Self {
        Self { fenced, ..self }
    }
}
