//! The event queue entry (EQE), and what it means.

use zerocopy::big_endian::U32;

use crate::bits::{Bits, bits};
use crate::event::{ECC_ERROR, EE_FATAL, Event, FATAL_WARNING, PortChanges, QpFault};
use crate::fw::{Capabilities, Features};
use crate::ids::{MASK_24, Qpn, Srqn};

layout! {
    /// Without the last dword, which holds the owner bit.
    pub(super) struct Eqe[28] {
        0x01 => kind: u8,
        0x03 => subtype: u8,
        /// The QP, SRQ or CQ, a command's token, or the port of a manager's change or a bad cable.
        0x04 => subject: U32,
        /// The first is a port change's. The second is a command's or a CQ error's, or what a manager has changed.
        0x0c => U32 { port[31:28], status[7:0] },
    }
}

const COMPLETION: u8 = 0x00;
const PATH_MIGRATED: u8 = 0x01;
const ESTABLISHED: u8 = 0x02;
const SEND_QUEUE_DRAINED: u8 = 0x03;
const CQ_ERROR: u8 = 0x04;
const QP_FATAL: u8 = 0x05;
const PATH_MIGRATION_FAILED: u8 = 0x07;
const PORT_CHANGE: u8 = 0x09;
const COMMAND: u8 = 0x0a;
const EQ_OVERRUN: u8 = 0x0f;
const QP_INVALID_REQUEST: u8 = 0x10;
const QP_ACCESS_ERROR: u8 = 0x11;
const SRQ_FATAL: u8 = 0x12;
const LAST_WQE: u8 = 0x13;
const SRQ_LIMIT: u8 = 0x14;
const REQUEST: u8 = 0x1a;
const PORT_MANAGEMENT_CHANGE: u8 = 0x1d;
const RECOVERABLE_ERROR: u8 = 0x3e;

// In the subject of a warning of heat.
const TEMPERATURE: Bits = bits(31, 16);
const THRESHOLD: Bits = bits(15, 0);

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
    PortChanged(u8, PortChanges),
    Event(Event),
}

impl Eqe {
    fn port_changes(&self) -> PortChanges {
        // The subtype is the attribute that was set.
        const GUID_INFO: u8 = 0x14;
        const PORT_INFO: u8 = 0x15;
        const PKEY_TABLE: u8 = 0x16;
        const PREFIX: u32 = 1 << 1;
        const LID: u32 = 1 << 2;
        const REREGISTER: u32 = 1 << 3;
        let has = |field| self.subtype == PORT_INFO && self.status() & field != 0;
        PortChanges {
            lid: has(LID).into(),
            gids: (has(PREFIX) || self.subtype == GUID_INFO).into(),
            pkeys: (self.subtype == PKEY_TABLE).into(),
            reregistrations: has(REREGISTER).into(),
        }
    }

    pub(super) fn decode(&self) -> Report {
        let word = self.subject.get();
        let (qpn, srqn) = (Qpn::from_word(word), Srqn::from_word(word));
        Report::Event(match self.kind {
            COMPLETION => return Report::Completion { cqn: word & MASK_24 },
            COMMAND => return Report::CommandDone { token: word as u16, status: self.status() as u8 },
            REQUEST => return Report::Request,
            EQ_OVERRUN => Event::Lost(1),
            FATAL_WARNING if self.subtype == WARMING => Event::Overheating {
                celsius: TEMPERATURE.of(word) as u16,
                threshold: THRESHOLD.of(word) as u16,
            },
            RECOVERABLE_ERROR if self.subtype == BAD_CABLE => Event::BadCable(word as u8),
            RECOVERABLE_ERROR if self.subtype == UNSUPPORTED_CABLE => Event::UnsupportedCable,
            PORT_CHANGE if self.subtype == PORT_WENT_DOWN => Event::PortDown(self.port() as u8),
            PORT_CHANGE => Event::PortActive(self.port() as u8),
            PORT_MANAGEMENT_CHANGE => return Report::PortChanged(word as u8, self.port_changes()),
            ESTABLISHED => Event::Established(qpn),
            SEND_QUEUE_DRAINED => Event::SendQueueDrained(qpn),
            LAST_WQE => Event::LastReceiveTaken(qpn),
            QP_FATAL => Event::QpError(qpn, QpFault::Fatal),
            QP_INVALID_REQUEST => Event::QpError(qpn, QpFault::InvalidRequest),
            QP_ACCESS_ERROR => Event::QpError(qpn, QpFault::Access),
            SRQ_LIMIT => Event::SrqLimit(srqn),
            SRQ_FATAL => Event::SrqError(srqn),
            CQ_ERROR if self.status() == CQ_OVERRUN => Event::CqOverrun(word & MASK_24),
            CQ_ERROR => Event::CqAccessError(word & MASK_24),
            kind => Event::Other(kind, self.subtype),
        })
    }
}
