//! The event queue entry (EQE), and what it means.

use std::fmt;

use zerocopy::big_endian::U32;

use crate::cmd::{Capabilities, Features};
use crate::ids::{MASK_24, Qpn, Srqn};

layout! {
    /// Without the last byte, which holds the owner bit.
    pub(super) struct Eqe[31] {
        0x01 => kind: u8,
        0x03 => subtype: u8,
        /// In its low bits: the QP, SRQ or CQ, a command's token, or the port of a manager's change or a bad
        /// cable. A warning of heat has the temperature and its threshold.
        0x04 => subject: U32,
        /// A port change has the port in bits 31:28. A command or a CQ error has its status in the low byte.
        0x0c => detail: U32,
    }
}

const COMPLETION: u8 = 0x00;
const PATH_MIGRATED: u8 = 0x01;
const ESTABLISHED: u8 = 0x02;
const SEND_QUEUE_DRAINED: u8 = 0x03;
const CQ_ERROR: u8 = 0x04;
const QP_FATAL: u8 = 0x05;
const EE_FATAL: u8 = 0x06;
const PATH_MIGRATION_FAILED: u8 = 0x07;
const PORT_CHANGE: u8 = 0x09;
const COMMAND: u8 = 0x0a;
const ECC_ERROR: u8 = 0x0e;
const EQ_OVERRUN: u8 = 0x0f;
const QP_INVALID_REQUEST: u8 = 0x10;
const QP_ACCESS_ERROR: u8 = 0x11;
const SRQ_FATAL: u8 = 0x12;
const LAST_WQE: u8 = 0x13;
const SRQ_LIMIT: u8 = 0x14;
const REQUEST: u8 = 0x1a;
const FATAL_WARNING: u8 = 0x1b;
const PORT_MANAGEMENT_CHANGE: u8 = 0x1d;
const RECOVERABLE_ERROR: u8 = 0x3e;

const PORT_WENT_DOWN: u8 = 1;
const WARMING: u8 = 0;
const BAD_CABLE: u8 = 1;
const UNSUPPORTED_CABLE: u8 = 2;
const CQ_OVERRUN: u32 = 1;

/// The events to ask for: Linux's, less those that serve virtual functions.
pub(super) fn event_mask(caps: &Capabilities) -> u64 {
    let always = [
        PATH_MIGRATED,
        ESTABLISHED,
        SEND_QUEUE_DRAINED,
        CQ_ERROR,
        QP_FATAL,
        EE_FATAL,
        PATH_MIGRATION_FAILED,
        PORT_CHANGE,
        COMMAND,
        ECC_ERROR,
        QP_INVALID_REQUEST,
        QP_ACCESS_ERROR,
        SRQ_FATAL,
        LAST_WQE,
        SRQ_LIMIT,
        REQUEST,
        FATAL_WARNING,
    ];
    let optional = [
        caps.features.contains(Features::PORT_MANAGEMENT_EVENTS).then_some(PORT_MANAGEMENT_CHANGE),
        caps.recoverable_error_event.then_some(RECOVERABLE_ERROR),
    ];
    always.into_iter().chain(optional.into_iter().flatten()).map(|kind| 1 << kind).sum()
}

/// Something that the card reports apart from completions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// This port became ACTIVE.
    PortActive(u8),
    /// This port lost its link.
    PortDown(u8),
    /// A manager changed this port's LID, P_Keys or GIDs, or has restarted. Query it again, and renew its joins.
    PortChanged(u8),
    /// The QP got its first packet while it was only ready to receive.
    Established(Qpn),
    /// The QP has finished the sends that it had started, and is now [`Drained`](crate::QpState::Drained).
    SendQueueDrained(Qpn),
    /// The QP is in the error state, and will take nothing more from its SRQ.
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
    /// The firmware has crashed, or the card has gone. [`Device::check_health`](crate::Device::check_health) says which.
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
    pub(super) fn level(self) -> log::Level {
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

/// What took a QP to the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpFault {
    /// The card could not use the QP's queues.
    Fatal,
    /// The peer broke the protocol, or named an SRQ that the QP may not use.
    InvalidRequest,
    /// The peer tried an access that it has no right to.
    Access,
}

/// An entry's meaning.
pub(super) enum Report {
    CommandDone {
        token: u16,
        status: u8,
    },
    Completion {
        cqn: u32,
    },
    /// The firmware has work for the driver.
    Request,
    Event(Event),
}

impl Eqe {
    pub(super) fn decode(&self) -> Report {
        let word = self.subject.get();
        let (qpn, srqn, detail) = (Qpn::from_word(word), Srqn::from_word(word), self.detail.get());
        Report::Event(match self.kind {
            COMPLETION => return Report::Completion { cqn: word & MASK_24 },
            COMMAND => return Report::CommandDone { token: word as u16, status: detail as u8 },
            REQUEST => return Report::Request,
            EQ_OVERRUN => Event::Lost(1),
            FATAL_WARNING if self.subtype == WARMING => {
                Event::Overheating { celsius: (word >> 16) as u16, threshold: word as u16 }
            }
            RECOVERABLE_ERROR if self.subtype == BAD_CABLE => Event::BadCable(word as u8),
            RECOVERABLE_ERROR if self.subtype == UNSUPPORTED_CABLE => Event::UnsupportedCable,
            PORT_CHANGE if self.subtype == PORT_WENT_DOWN => Event::PortDown((detail >> 28) as u8),
            PORT_CHANGE => Event::PortActive((detail >> 28) as u8),
            PORT_MANAGEMENT_CHANGE => Event::PortChanged(word as u8),
            ESTABLISHED => Event::Established(qpn),
            SEND_QUEUE_DRAINED => Event::SendQueueDrained(qpn),
            LAST_WQE => Event::LastReceiveTaken(qpn),
            QP_FATAL => Event::QpError(qpn, QpFault::Fatal),
            QP_INVALID_REQUEST => Event::QpError(qpn, QpFault::InvalidRequest),
            QP_ACCESS_ERROR => Event::QpError(qpn, QpFault::Access),
            SRQ_LIMIT => Event::SrqLimit(srqn),
            SRQ_FATAL => Event::SrqError(srqn),
            CQ_ERROR if detail & 0xff == CQ_OVERRUN => Event::CqOverrun(word & MASK_24),
            CQ_ERROR => Event::CqAccessError(word & MASK_24),
            kind => Event::Other(kind, self.subtype),
        })
    }
}
