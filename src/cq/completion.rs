//! A finished request, as the user sees it.

use std::fmt;
use std::mem::ManuallyDrop;

use super::cqe::{self, Entry};
use crate::error::WorkError;
use crate::ids::{Qpn, Srqn};
use crate::qp::opcode;
use crate::srq::{Ticket, repost_dropped};
use crate::wq::Taken;
use crate::xrc::receiving_srq;

/// Which kind of request completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_wc_opcode")]
pub enum Operation {
    /// A send. The card also reports every *failed* request of a send queue as one.
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// A compare-and-swap.
    CompareSwap,
    /// A fetch-and-add.
    FetchAdd,
    /// A fast registration.
    Register,
    /// A local invalidation.
    Invalidate,
    /// A receive.
    Receive,
    /// A receive that a peer's RDMA write with immediate data used up. Its buffers are untouched.
    ReceiveWrite,
    /// The binding of a window.
    Bind,
}

/// Where a datagram came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DatagramSource {
    /// The sender's LID. On Ethernet it means nothing, and the [`Grh`](crate::Grh) names the sender.
    pub lid: u16,
    /// The sender's QP.
    pub qpn: Qpn,
    /// The packet's service level. On Ethernet, its upper three bits are the priority.
    pub service_level: u8,
    /// The place of its P_Key in the port's table. Only QP1 takes more than one.
    pub pkey_index: u8,
    /// Whether the first 40 bytes of the buffer hold a [`Grh`](crate::Grh). The payload follows them either way.
    pub has_grh: bool,
    /// The low bits of our LID that it was sent to.
    #[doc(alias = "dlid_path_bits")]
    pub path_bits: u8,
}

/// A request that has finished, well or badly. Fields that are never asked for are never read.
///
/// Dropping one that holds a [`Ticket`] drops the ticket, which posts its buffer again.
#[must_use = "a completion may report a failure, or hold a buffer's ticket"]
#[doc(alias("wc", "ibv_wc", "cqe"))]
// A `BadCompletion` overlays its first bytes, which makes the compiler split the fields there. So the rare ones come first.
#[repr(C)]
pub struct Completion {
    entry: Entry,
    taken: Taken,
    srqn: Option<Srqn>,
    byte_count: u32,
    /// How many of those are in the receive's buffers.
    payload_bytes: u32,
    outcome: Outcome,
}

/// What the poller has found out, so that the accessors need not.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Sent,
    /// A send or a write, if the poller knows that much.
    SentMessage,
    Received,
    ReceivedDatagram,
    ReceivedWrite,
    Failed,
}

impl Outcome {
    #[inline(always)]
    pub(super) fn of_datagram(self, is_datagram: bool) -> Self {
        if is_datagram && self == Self::Received { Self::ReceivedDatagram } else { self }
    }
}

impl Completion {
    /// The poller calls this where it knows the kind of entry, so the usual one is left with no test to make.
    #[inline(always)]
    pub(super) fn new(entry: Entry, taken: Taken, srqn: Option<Srqn>, outcome: Outcome) -> Self {
        let byte_count = match (outcome, entry.flags.opcode()) {
            (Outcome::Received | Outcome::ReceivedDatagram | Outcome::ReceivedWrite, _)
            | (Outcome::Sent, opcode::READ) => entry.byte_count(),
            (Outcome::Sent, opcode::COMPARE_SWAP | opcode::FETCH_ADD) => 8,
            _ => 0,
        };
        let payload_bytes = if outcome == Outcome::ReceivedWrite { 0 } else { byte_count };
        Self { entry, taken, srqn, byte_count, payload_bytes, outcome }
    }

    /// Whether the request succeeded.
    ///
    /// # Errors
    /// Why it did not.
    #[inline(always)]
    pub fn status(&self) -> Result<(), WorkError> {
        match self.outcome {
            Outcome::Failed => Err(self.entry.error()),
            _ => Ok(()),
        }
    }

    /// The token that the request was posted with. For an [`OwnedSrq`](crate::OwnedSrq), the buffer's index.
    #[doc(alias = "wr_id")]
    #[inline(always)]
    pub fn token(&self) -> u64 {
        self.taken.wr_id
    }

    #[inline(always)]
    fn is_send(&self) -> bool {
        match self.outcome {
            Outcome::Failed => self.entry.flags.is_send(),
            outcome => matches!(outcome, Outcome::Sent | Outcome::SentMessage),
        }
    }

    /// Which kind of request it was.
    #[inline(always)]
    pub fn operation(&self) -> Operation {
        match (self.is_send(), self.entry.flags.opcode()) {
            _ if matches!(self.outcome, Outcome::Received | Outcome::ReceivedDatagram) => Operation::Receive,
            (_, code) if self.outcome == Outcome::SentMessage => {
                if code < opcode::SEND {
                    Operation::Write
                } else {
                    Operation::Send
                }
            }
            (false, cqe::RECEIVE_WRITE) => Operation::ReceiveWrite,
            (false, _) => Operation::Receive,
            (true, opcode::WRITE | opcode::WRITE_IMMEDIATE) => Operation::Write,
            (true, opcode::READ) => Operation::Read,
            (true, opcode::COMPARE_SWAP) => Operation::CompareSwap,
            (true, opcode::FETCH_ADD) => Operation::FetchAdd,
            (true, opcode::BIND) => Operation::Bind,
            (true, opcode::REGISTER) => Operation::Register,
            (true, opcode::INVALIDATE) => Operation::Invalidate,
            (true, _) => Operation::Send,
        }
    }

    /// The local QP. For an XRC receive this is the target, which is the only clue to the sender. It is 0 for an
    /// SRQ's receive that was flushed because the card has failed.
    #[inline(always)]
    pub fn qpn(&self) -> Qpn {
        self.entry.qpn()
    }

    /// The SRQ that a receive was posted to.
    #[inline(always)]
    pub fn srqn(&self) -> Option<Srqn> {
        self.srqn
    }

    /// How many bytes came: a received message's or write's, a read's, or an atomic's 8. A datagram's count
    /// includes the 40 for the GRH. It is zero for the rest, and after a failure.
    #[doc(alias = "byte_len")]
    #[inline(always)]
    pub fn byte_count(&self) -> u32 {
        self.byte_count
    }

    #[inline(always)]
    fn word_of(&self, opcodes: &[u8]) -> Option<u32> {
        (!self.is_send() && opcodes.contains(&self.entry.flags.opcode())).then_some(self.entry.immediate())
    }

    /// The word that the sender gave to [`SendRequest::immediate`](crate::SendRequest::immediate).
    #[doc(alias = "imm_data")]
    #[inline(always)]
    pub fn immediate(&self) -> Option<u32> {
        self.word_of(&[cqe::RECEIVE_IMMEDIATE, cqe::RECEIVE_WRITE])
    }

    /// The key that the sender gave to [`SendRequest::invalidate`](crate::SendRequest::invalidate), and
    /// which no longer works.
    #[doc(alias = "invalidated_rkey")]
    #[inline(always)]
    pub fn invalidated_key(&self) -> Option<u32> {
        self.word_of(&[cqe::RECEIVE_INVALIDATE])
    }

    /// The sender of a datagram. For any other completion the card leaves these fields undefined. On a CQ with
    /// [timestamps](crate::CqConfig::timestamps), so it does the LID and the service level.
    #[inline(always)]
    pub fn source(&self) -> Option<DatagramSource> {
        (self.outcome == Outcome::ReceivedDatagram).then(|| self.source_fields())
    }

    #[inline(always)]
    pub(crate) fn source_fields(&self) -> DatagramSource {
        let entry = self.entry;
        DatagramSource {
            lid: entry.source_lid(),
            qpn: Qpn::from_word(entry.rqpn_or_srqn()),
            service_level: entry.service_level(),
            pkey_index: if entry.flags.opcode() == cqe::RECEIVE { entry.immediate() as u8 & 0x7f } else { 0 },
            has_grh: entry.has_grh(),
            path_bits: entry.path_bits(),
        }
    }

    #[inline(always)]
    pub(crate) fn sent_immediate(&self) -> bool {
        self.is_send()
            && matches!(self.entry.flags.opcode(), opcode::SEND_IMMEDIATE | opcode::WRITE_IMMEDIATE)
    }

    #[inline(always)]
    pub(super) fn is_xrc_receive(&self) -> bool {
        self.entry.flags.is_good_receive() && receiving_srq(self.qpn(), 0).is_some()
    }

    #[inline(always)]
    pub(crate) fn timestamp(&self) -> u64 {
        self.entry.timestamp()
    }

    /// The ticket for the buffer of an [`OwnedSrq`](crate::OwnedSrq).
    ///
    /// A failed receive has one too, with no payload.
    #[inline(always)]
    pub fn into_ticket(self) -> Option<Ticket> {
        let len = self.payload_bytes;
        ManuallyDrop::new(self).taken.buffer.map(|buffer| Ticket::new(buffer, len))
    }
}

impl Drop for Completion {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(buffer) = self.taken.buffer {
            repost_dropped(buffer);
        }
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("operation", &self.operation())
            .field("status", &self.status())
            .field("token", &self.token())
            .field("qpn", &self.qpn())
            .field("srqn", &self.srqn)
            .field("byte_count", &self.byte_count())
            .field("immediate", &self.immediate())
            .finish_non_exhaustive()
    }
}
