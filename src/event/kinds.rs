//! The asynchronous events.

use std::fmt;

use crate::ids::{Qpn, Srqn};

// Types of event that have no variant.
pub(crate) const EE_FATAL: u8 = 0x06;
pub(crate) const ECC_ERROR: u8 = 0x0e;
pub(crate) const FATAL_WARNING: u8 = 0x1b;

/// Something that the card reports apart from completions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
#[doc(alias = "ibv_async_event")]
pub enum Event {
    /// This port became ACTIVE.
    PortActive(u8),
    /// This port lost its link.
    PortDown(u8),
    /// A manager changed this port's LID, P_Keys or GIDs, or has restarted. Query it again, and renew its joins.
    /// [`Port::changes`](crate::Port::changes) tells which it was.
    PortChanged(u8),
    /// The QP got its first packet while it was only ready to receive.
    Established(Qpn),
    /// The QP has finished the sends that it had started, and is now [`Drained`](crate::QpState::Drained).
    SendQueueDrained(Qpn),
    /// The QP is in the error state, and will take nothing more from its SRQ.
    #[doc(alias = "IBV_EVENT_QP_LAST_WQE_REACHED")]
    LastReceiveTaken(Qpn),
    /// The QP went to the error state for a reason that no completion reports.
    QpError(Qpn, QpFault),
    /// The SRQ has fewer receives than its limit.
    SrqLimit(Srqn),
    /// The SRQ has failed.
    SrqError(Srqn),
    /// The CQ with this number was full when the card had another completion for it.
    CqOverrun(u32),
    /// The card could not write to the CQ with this number.
    CqAccessError(u32),
    /// The firmware has crashed, or the card or its owner has gone. [`Device::check_health`](crate::Device::check_health) says which.
    Fatal,
    /// The card's interrupts have stopped arriving. Events still come, but up to 100 ms late.
    InterruptsLost,
    /// This many events were dropped, because nobody collected earlier ones. If the card's own queue was full, it
    /// does not say how many, and that counts as one. Query whatever you were waiting to hear of.
    Lost(u64),
    /// An event that has no variant of its own, by its type and subtype.
    Other(u8, u8),
    /// The card has reached the temperature at which it warns. It needs more air.
    Overheating {
        /// Its temperature.
        celsius: u16,
        /// Where it starts to warn.
        threshold: u16,
    },
    /// The card has found this port's cable or module faulty.
    BadCable(u8),
    /// The card cannot use a cable or module. It does not say on which port.
    UnsupportedCable,
}

impl Event {
    /// What only a person can mend is a warning, since few programs look for it.
    pub(crate) fn level(self) -> log::Level {
        match self {
            Self::Overheating { .. }
            | Self::BadCable(_)
            | Self::UnsupportedCable
            | Self::Lost(_)
            | Self::Other(EE_FATAL | ECC_ERROR | FATAL_WARNING, _) => log::Level::Warn,
            _ => log::Level::Debug,
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PortActive(port) => write!(f, "port {port} is ACTIVE"),
            Self::PortDown(port) => write!(f, "port {port} has lost its link"),
            Self::PortChanged(port) => write!(f, "a subnet manager has changed port {port}"),
            Self::Established(qpn) => write!(f, "QP {qpn} has got its first packet"),
            Self::SendQueueDrained(qpn) => write!(f, "QP {qpn} has drained its send queue"),
            Self::LastReceiveTaken(qpn) => write!(f, "QP {qpn} takes no more from its SRQ"),
            Self::QpError(qpn, QpFault::Fatal) => {
                write!(f, "QP {qpn} has failed: the card cannot use its queues")
            }
            Self::QpError(qpn, QpFault::InvalidRequest) => {
                write!(f, "QP {qpn} has failed: its peer sent an invalid request")
            }
            Self::QpError(qpn, QpFault::Access) => {
                write!(f, "QP {qpn} has failed: its peer tried a forbidden access")
            }
            Self::SrqLimit(srqn) => write!(f, "SRQ {srqn} has fewer receives than its limit"),
            Self::SrqError(srqn) => write!(f, "SRQ {srqn} has failed"),
            Self::CqOverrun(cqn) => write!(f, "CQ {cqn:#x} has overrun"),
            Self::CqAccessError(cqn) => write!(f, "the card cannot write to CQ {cqn:#x}"),
            Self::Fatal => f.write_str("the card has failed; open it again"),
            Self::InterruptsLost => f.write_str("the card's interrupts have stopped arriving"),
            Self::Lost(count) => write!(f, "a queue of events was full, and {count} or more are lost"),
            Self::Other(ECC_ERROR, _) => f.write_str("the card reports an ECC error in its memory"),
            Self::Other(kind, subtype) => {
                write!(f, "the card reports event {kind:#04x}, subtype {subtype:#04x}")
            }
            Self::Overheating { celsius, threshold } => write!(
                f,
                "the card is overheating: it is at {celsius} °C, and warns from {threshold} °C; give it more airflow"
            ),
            Self::BadCable(port) => write!(f, "port {port} has a bad cable; plug it in again, or replace it"),
            Self::UnsupportedCable => {
                f.write_str("the card does not support a cable or module in it; use another")
            }
        }
    }
}

/// How often a subnet manager has changed each thing of a port. [`Port::changes`](crate::Port::changes) gives it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct PortChanges {
    /// Its LID.
    pub lid: u64,
    /// Its GUIDs, or the subnet's prefix.
    pub gids: u64,
    /// Its P_Keys.
    pub pkeys: u64,
    /// Its requests to register again with the subnet administrator.
    pub reregistrations: u64,
}

/// What took a QP to the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum QpFault {
    /// The card could not use the QP's queues.
    Fatal,
    /// The peer broke the protocol, or named an SRQ that the QP may not use.
    InvalidRequest,
    /// The peer tried an access that it has no right to.
    Access,
}
