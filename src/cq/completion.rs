//! A finished request, as the user sees it.

use std::fmt;

use super::cqe::{Flags, RECEIVE_IMMEDIATE};
use crate::error::{Syndrome, WorkError};
use crate::ids::{Qpn, Srqn};
use crate::ledger::Taken;
use crate::srq::Ticket;

/// Which kind of request completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A send.
    Send,
    /// A receive.
    Receive,
}

/// A request that has finished, well or badly. Fields that are never asked for are never read.
#[must_use = "a completion may report a failure, or hold a buffer's ticket"]
pub struct Completion {
    pub(super) taken: Taken,
    pub(super) qpn: Qpn,
    pub(super) srqn: Option<Srqn>,
    pub(super) flags: Flags,
    /// The syndrome, and the vendor's.
    pub(super) failure: Option<(u8, u8)>,
    pub(super) slot: u16,
    pub(super) byte_count: u32,
    pub(super) immediate: u32,
}

impl Completion {
    /// Whether the request succeeded.
    ///
    /// # Errors
    /// Why it did not.
    #[inline(always)]
    pub fn status(&self) -> Result<(), WorkError> {
        match self.failure {
            None => Ok(()),
            Some((code, vendor_syndrome)) => {
                Err(WorkError { syndrome: Syndrome::from_code(code), vendor_syndrome })
            }
        }
    }

    /// The token that the request was posted with. For an [`OwnedSrq`](crate::OwnedSrq), the buffer's index.
    #[inline(always)]
    pub fn token(&self) -> u64 {
        match self.taken {
            Taken::Token(token) => token,
            Taken::Buffer(_) | Taken::Doubtful => self.slot.into(),
        }
    }

    /// Which kind of request it was.
    #[inline(always)]
    pub fn operation(&self) -> Operation {
        if self.flags.is_send() { Operation::Send } else { Operation::Receive }
    }

    /// The local QP. For an XRC receive this is the target, which is the only clue to the sender.
    #[inline(always)]
    pub fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// The SRQ that a receive was posted to.
    #[inline(always)]
    pub fn srqn(&self) -> Option<Srqn> {
        self.srqn
    }

    /// The length of a received message. Zero for a send, and after a failure.
    #[inline(always)]
    pub fn byte_count(&self) -> u32 {
        self.byte_count
    }

    /// The word that the sender gave to [`SendRequest::immediate`](crate::SendRequest::immediate).
    #[inline(always)]
    pub fn immediate(&self) -> Option<u32> {
        (!self.flags.is_send() && self.flags.opcode() == RECEIVE_IMMEDIATE).then_some(self.immediate)
    }

    /// The ticket for the buffer of an [`OwnedSrq`](crate::OwnedSrq).
    ///
    /// A failed XRC receive has none, since the card may have named the wrong SRQ. Its buffer comes back
    /// when the SRQ is dropped.
    #[inline(always)]
    pub fn into_ticket(self) -> Option<Ticket> {
        match self.taken {
            Taken::Buffer(srq_id) => Some(Ticket::new(srq_id, self.slot, self.byte_count)),
            Taken::Token(_) | Taken::Doubtful => None,
        }
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("operation", &self.operation())
            .field("status", &self.status())
            .field("token", &self.token())
            .field("qpn", &self.qpn)
            .field("srqn", &self.srqn)
            .field("byte_count", &self.byte_count)
            .field("immediate", &self.immediate())
            .finish()
    }
}
