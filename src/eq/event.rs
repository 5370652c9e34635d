//! The event queue entry (EQE), and what it means.

use zerocopy::big_endian::U32;

use crate::cmd::{Capabilities, Features};
use crate::ids::{MASK_24, Qpn, Srqn};

layout! {
    /// Without the last byte, which holds the owner bit.
    pub(super) struct Eqe[31] {
        0x01 => kind: u8,
        0x03 => subtype: u8,
        /// In its low bits: the QP, SRQ or CQ, a command's token, or the port that a manager changed.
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
const QP_INVALID_REQUEST: u8 = 0x10;
const QP_ACCESS_ERROR: u8 = 0x11;
const SRQ_FATAL: u8 = 0x12;
const LAST_WQE: u8 = 0x13;
const SRQ_LIMIT: u8 = 0x14;
const TEMPERATURE_WARNING: u8 = 0x1b;
const PORT_MANAGEMENT_CHANGE: u8 = 0x1d;
const RECOVERABLE_ERROR: u8 = 0x3e;

const PORT_WENT_DOWN: u8 = 1;
const CQ_OVERRUN: u32 = 1;

/// The events to ask for: Linux's, less those that serve virtual functions and the one (0x1a) by which
/// the firmware asks the driver for work.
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
        TEMPERATURE_WARNING,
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
    /// This many events were dropped, because nobody collected earlier ones.
    Lost(u64),
    /// An event that has no variant of its own, by its type and subtype.
    Other(u8, u8),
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
    CommandDone { token: u16, status: u8 },
    Completion { cqn: u32 },
    Event(Event),
}

impl Eqe {
    pub(super) fn decode(&self) -> Report {
        let word = self.subject.get();
        let (qpn, srqn, detail) = (Qpn::from_word(word), Srqn::from_word(word), self.detail.get());
        Report::Event(match self.kind {
            COMPLETION => return Report::Completion { cqn: word & MASK_24 },
            COMMAND => return Report::CommandDone { token: word as u16, status: detail as u8 },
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
