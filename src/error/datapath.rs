//! Errors of the data path, which must cost no allocation.

use std::fmt;

/// A request was not posted. The queue is as it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PostError {
    /// Every slot holds a request whose completion has not been polled.
    #[error("the queue is full; poll its CQ (an unsignaled send leaves only with a later signaled one)")]
    QueueFull,
    /// A send needs the state ready-to-send, and a receive any state but reset.
    #[error("the QP is not ready for it; connect it first")]
    NotConnected,
    /// The QP takes its receives from an SRQ.
    #[error("the QP has no receive queue of its own; post to its SRQ")]
    NoReceiveQueue,
    /// No such request exists on this kind of QP, or at all.
    #[error(
        "the QP cannot carry such a request: UC has only sends and writes, UD only sends, and only those have immediate data"
    )]
    Unsupported,
    /// The buffer for an atomic's result is not 8 bytes.
    #[error("an atomic's result needs a buffer of 8 bytes")]
    AtomicLength,
    /// The gather or scatter list is longer than the queue was created for.
    #[error("the request has more buffers than the queue's limit of {limit}")]
    #[non_exhaustive]
    TooManyBuffers {
        /// The longest list that the queue takes.
        limit: u32,
    },
    /// The inline data is longer than the queue was created for.
    #[error("the request has more inline bytes than the queue's limit of {limit}")]
    #[non_exhaustive]
    InlineTooLong {
        /// The most bytes that the queue takes.
        limit: u32,
    },
}

/// A range does not lie within its buffer, or has a length that a request cannot carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{len} bytes at offset {offset} {}", self.reason())]
#[non_exhaustive]
pub struct BoundsError {
    /// Where the range starts.
    pub offset: usize,
    /// Its length.
    pub len: usize,
    /// The size of the buffer.
    pub size: usize,
}

impl BoundsError {
    fn reason(&self) -> String {
        match self.offset.checked_add(self.len) {
            Some(end) if end <= self.size && self.len == 0 => "cannot receive anything".into(),
            Some(end) if end <= self.size => "are more than one message can carry (1 GiB)".into(),
            _ => format!("do not fit in a buffer of {} bytes", self.size),
        }
    }
}

/// The card wrote a completion that fits no request. It has been skipped, and the CQ can be polled again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are the CQ's number and the numbers that the entry held")]
pub enum BadCompletion {
    /// An XRC receive names an SRQ that does not exist, is not XRC, or reports to another CQ.
    #[error("CQ {cqn:#x} has an entry for unknown XRC SRQ {srqn:#08x}")]
    #[non_exhaustive]
    UnknownSrq { cqn: u32, srqn: u32 },
    /// The entry names a QP that does not report to this CQ.
    #[error("CQ {cqn:#x} has an entry for unknown QP {qpn:#08x}")]
    #[non_exhaustive]
    UnknownQp { cqn: u32, qpn: u32 },
    /// The entry names a slot of an SRQ where nothing is posted.
    #[error("CQ {cqn:#x} has an entry for slot {slot} of SRQ {srqn:#08x}, where nothing is posted")]
    #[non_exhaustive]
    SrqSlotNotPosted { cqn: u32, srqn: u32, slot: u16 },
    /// The entry names a request that its QP does not have outstanding.
    #[error("CQ {cqn:#x} has an entry for request {index} of QP {qpn:#08x}, which is not outstanding")]
    #[non_exhaustive]
    NotOutstanding { cqn: u32, qpn: u32, index: u16 },
    /// The entry is of a kind that the driver never asks for.
    #[error("CQ {cqn:#x} has an entry with unknown opcode {opcode:#04x}")]
    #[non_exhaustive]
    UnknownOpcode { cqn: u32, opcode: u8 },
}

/// A request completed with an error. Its QP is now in the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{syndrome} (vendor syndrome {vendor_syndrome:#04x})")]
#[non_exhaustive]
pub struct WorkError {
    /// What went wrong.
    pub syndrome: Syndrome,
    /// The card's own, undocumented, code for it.
    pub vendor_syndrome: u8,
}

macro_rules! syndromes {
    ($($code:literal $name:ident $words:literal)+) => {
        /// Why a request failed.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[doc(alias = "ibv_wc_status")]
        pub enum Syndrome {
            $(#[doc = concat!("\"", $words, "\"")] $name,)+
            /// A code that Linux has no name for.
            Other(u8),
        }

        impl Syndrome {
            /// The syndrome with this code in a CQE.
            pub fn from_code(code: u8) -> Self {
                match code {
                    $($code => Self::$name,)+
                    other => Self::Other(other),
                }
            }
        }

        impl fmt::Display for Syndrome {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$name => f.write_str($words),)+
                    Self::Other(code) => write!(f, "unknown syndrome {code:#04x}"),
                }
            }
        }
    };
}

syndromes! {
    0x01 LocalLength "local length error: the message is longer than the receive buffer or than the port allows, or the two ends' MTUs differ"
    0x02 LocalQpOperation "local QP operation error: the card could not make sense of the request"
    0x04 LocalProtection "local protection error: a buffer's region is gone, or belongs to another protection domain"
    0x05 Flushed "flushed: the QP was in the error state, or the card has failed"
    0x06 Bind "bind error: a registration or invalidation was refused"
    0x10 BadResponse "bad response: the peer answered with an unexpected packet"
    0x11 LocalAccess "local access error: the peer's RDMA write with immediate data was refused"
    0x12 RemoteInvalidRequest "remote invalid request: the message is too long for the peer's buffer, the two ends' MTUs differ, or it names an SRQ outside its XRC domain"
    0x13 RemoteAccess "remote access error: the peer refused the key, the range or the kind of access"
    0x14 RemoteOperation "remote operation error: the peer could not use its receive buffer"
    0x15 RetriesExceeded "transport retries exceeded: the peer did not answer; check LID, QPN, PSN, P_Key and that both ports are ACTIVE"
    0x16 RnrRetriesExceeded "receiver-not-ready retries exceeded: the peer had no receive posted"
    0x22 RemoteAborted "remote aborted error: the peer gave the message up"
}
