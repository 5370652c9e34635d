//! What the card tells an observer, and its record of broken rules.

use std::cell::RefCell;

use crate::rules::{Checked, Failure, Violation};

/// How many refusals a card remembers, and how many warnings. The first ones explain the rest.
const REMEMBERED: usize = 256;

/// Something that a card is about to do, or has done.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A reset.
    #[non_exhaustive]
    Reset {
        /// `soft`, `function` or `bus`.
        kind: &'static str,
    },
    /// A command, before it runs.
    #[non_exhaustive]
    Command {
        /// Its opcode.
        opcode: u16,
        /// Its op modifier.
        op_modifier: u8,
        /// Its in modifier.
        in_modifier: u32,
        /// Its immediate input, or its mailbox's address.
        in_param: u64,
        /// Its input mailbox, if it has one.
        mailbox: &'a [u8],
    },
    /// The end of the last command.
    #[non_exhaustive]
    Reply {
        /// The command's opcode.
        opcode: u16,
        /// Its status.
        status: u8,
        /// Its immediate output, or 0.
        out_param: u64,
        /// Its output mailbox, if it has one.
        mailbox: &'a [u8],
    },
    /// A send WQE, before it runs.
    #[non_exhaustive]
    Send {
        /// Its QP.
        qpn: u32,
        /// The QP's service type, on which the segments depend.
        service: u8,
        /// The WQE, as long as it says it is.
        wqe: &'a [u8],
    },
    /// A receive WQE that a message takes.
    #[non_exhaustive]
    Receive {
        /// The QP on which the message arrived.
        qpn: u32,
        /// The SRQ that held the WQE, unless the QP's own queue did.
        srqn: Option<u32>,
        /// The whole slot.
        wqe: &'a [u8],
    },
    /// A completion, as the card writes it.
    #[non_exhaustive]
    Completion {
        /// Its CQ.
        cqn: u32,
        /// Its 32 bytes.
        cqe: &'a [u8],
    },
    /// A broken rule, which may be only a warning.
    Violation(&'a Violation),
}

/// A function that hears of each [`Event`].
pub type Observer = Box<dyn Fn(&Event<'_>) + Send + Sync>;

/// A packet that a card sends.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sent<'a> {
    /// The port, from 1.
    pub port: u8,
    /// Whether it is an Ethernet frame.
    pub is_ethernet: bool,
    /// From its first header to its last checksum.
    pub bytes: &'a [u8],
}

/// A function that gets each packet.
pub type Tap = Box<dyn Fn(Sent<'_>) + Send + Sync>;

/// What the card is working on, which a warning names.
#[derive(Clone, Copy, Default)]
pub(crate) enum Subject {
    #[default]
    Card,
    Command(&'static str, u32),
    Register(u8, u64),
    Qp(u32),
}

impl std::fmt::Display for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Subject::Card => f.write_str("the card"),
            Subject::Command(name, in_modifier) => write!(f, "{name} {in_modifier:#x}"),
            Subject::Register(bar, offset) => write!(f, "BAR{bar} + {offset:#x}"),
            Subject::Qp(qpn) => write!(f, "QP {qpn:#x}"),
        }
    }
}

#[derive(Default)]
pub(crate) struct Log {
    pub observer: Option<Observer>,
    pub tap: Option<Tap>,
    pub violations: RefCell<Vec<Violation>>,
    pub subject: Subject,
}

impl Log {
    #[inline]
    pub fn tell(&self, event: Event<'_>) {
        if let Some(observer) = &self.observer {
            observer(&event);
        }
    }

    /// Records the failure if it is a broken rule.
    pub fn record(&self, failure: Failure) {
        if let Failure::Broke(_, violation) = failure {
            self.tell(Event::Violation(&violation));
            let mut violations = self.violations.borrow_mut();
            let alike = violations.iter().filter(|other| other.is_warning == violation.is_warning);
            if alike.count() < REMEMBERED {
                violations.push(*violation);
            }
        }
    }

    /// Records a broken rule as a warning, for a caller that goes on regardless.
    #[inline]
    pub fn warn<T>(&self, outcome: Checked<T>) {
        if let Err(Failure::Broke(rule, mut violation)) = outcome {
            violation.is_warning = true;
            self.record(Failure::Broke(rule, violation).about(self.subject));
        }
    }
}
