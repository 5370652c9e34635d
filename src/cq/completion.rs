//! A finished request, as the user sees it.

use std::fmt;
use std::mem::ManuallyDrop;

use super::cqe::{self, Entry};
use crate::error::{Syndrome, WorkError};
use crate::ids::{Qpn, Srqn};
use crate::ledger::Taken;
use crate::qp::opcode;
use crate::srq::{Ticket, repost_dropped};

/// Which kind of request completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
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
}

/// A request that has finished, well or badly. Fields that are never asked for are never read.
///
/// Dropping one that holds a [`Ticket`] drops the ticket, which posts its buffer again.
#[must_use = "a completion may report a failure, or hold a buffer's ticket"]
pub struct Completion {
    pub(super) entry: Entry,
    pub(super) taken: Taken,
    pub(super) srqn: Option<Srqn>,
    pub(super) outcome: Outcome,
}

/// What the poller has found out, so that the accessors need not.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Sent,
    Received,
    ReceivedDatagram,
    Failed,
}

impl Outcome {
    #[inline(always)]
    pub(super) fn of_datagram(self, is_datagram: bool) -> Self {
        if is_datagram && self == Self::Received { Self::ReceivedDatagram } else { self }
    }
}

impl Completion {
    /// Whether the request succeeded.
    ///
    /// # Errors
    /// Why it did not.
    #[inline(always)]
    pub fn status(&self) -> Result<(), WorkError> {
        let Entry { syndrome, vendor_syndrome, .. } = self.entry;
        match self.outcome {
            Outcome::Failed => Err(WorkError { syndrome: Syndrome::from_code(syndrome), vendor_syndrome }),
            _ => Ok(()),
        }
    }

    /// The token that the request was posted with. For an [`OwnedSrq`](crate::OwnedSrq), the buffer's index.
    #[inline(always)]
    pub fn token(&self) -> u64 {
        match self.taken {
            Taken::Token(token) => token,
            Taken::Buffer(_) => self.entry.slot.into(),
        }
    }

    /// Which kind of request it was.
    #[inline(always)]
    pub fn operation(&self) -> Operation {
        match (self.entry.flags.is_send(), self.entry.flags.opcode()) {
            (false, cqe::RECEIVE_WRITE) => Operation::ReceiveWrite,
            (false, _) => Operation::Receive,
            (true, opcode::WRITE | opcode::WRITE_IMMEDIATE) => Operation::Write,
            (true, opcode::READ) => Operation::Read,
            (true, opcode::COMPARE_SWAP) => Operation::CompareSwap,
            (true, opcode::FETCH_ADD) => Operation::FetchAdd,
            (true, opcode::REGISTER) => Operation::Register,
            (true, opcode::INVALIDATE) => Operation::Invalidate,
            (true, _) => Operation::Send,
        }
    }

    /// The local QP. For an XRC receive this is the target, which is the only clue to the sender. It is 0 for an
    /// SRQ's receive that was flushed because the card has failed.
    #[inline(always)]
    pub fn qpn(&self) -> Qpn {
        self.entry.qpn
    }

    /// The SRQ that a receive was posted to.
    #[inline(always)]
    pub fn srqn(&self) -> Option<Srqn> {
        self.srqn
    }

    /// How many bytes came: a received message's or write's, a read's, or an atomic's 8. A datagram's count
    /// includes the 40 for the GRH. It is zero for the rest, and after a failure.
    #[inline(always)]
    pub fn byte_count(&self) -> u32 {
        match (self.outcome, self.entry.flags.opcode()) {
            (Outcome::Received | Outcome::ReceivedDatagram, _) | (Outcome::Sent, opcode::READ) => {
                self.entry.byte_count
            }
            (Outcome::Sent, opcode::COMPARE_SWAP | opcode::FETCH_ADD) => 8,
            _ => 0,
        }
    }

    #[inline(always)]
    fn word_of(&self, opcodes: &[u8]) -> Option<u32> {
        (!self.entry.flags.is_send() && opcodes.contains(&self.entry.flags.opcode()))
            .then_some(self.entry.immediate)
    }

    /// The word that the sender gave to [`SendRequest::immediate`](crate::SendRequest::immediate).
    #[inline(always)]
    pub fn immediate(&self) -> Option<u32> {
        self.word_of(&[cqe::RECEIVE_IMMEDIATE, cqe::RECEIVE_WRITE])
    }

    /// The key that the sender gave to [`SendRequest::invalidate`](crate::SendRequest::invalidate), and
    /// which no longer works.
    #[inline(always)]
    pub fn invalidated_key(&self) -> Option<u32> {
        self.word_of(&[cqe::RECEIVE_INVALIDATE])
    }

    /// The sender of a datagram. For any other completion the card leaves these fields undefined.
    #[inline(always)]
    pub fn source(&self) -> Option<DatagramSource> {
        const HAS_GRH: u32 = 1 << 31;
        let Entry { dword2, level_and_lid, immediate, flags, .. } = self.entry;
        (self.outcome == Outcome::ReceivedDatagram).then_some(DatagramSource {
            lid: level_and_lid as u16,
            qpn: Qpn::from_word(dword2),
            service_level: (level_and_lid >> 28) as u8,
            pkey_index: if flags.opcode() == cqe::RECEIVE { immediate as u8 & 0x7f } else { 0 },
            has_grh: dword2 & HAS_GRH != 0,
        })
    }

    /// The ticket for the buffer of an [`OwnedSrq`](crate::OwnedSrq).
    ///
    /// A failed receive has one too, with no payload.
    #[inline(always)]
    pub fn into_ticket(self) -> Option<Ticket> {
        let Taken::Buffer(srq_id) = self.taken else { return None };
        let len = if self.entry.flags.opcode() == cqe::RECEIVE_WRITE { 0 } else { self.byte_count() };
        Some(Ticket::new(srq_id, ManuallyDrop::new(self).entry.slot, len))
    }
}

impl Drop for Completion {
    #[inline(always)]
    fn drop(&mut self) {
        if let Taken::Buffer(srq_id) = self.taken {
            repost_dropped(srq_id, self.entry.slot.into());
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
