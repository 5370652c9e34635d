//! What can go wrong. Each message says what failed, why, and what to do next.

mod datapath;
mod kind;

use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

pub use datapath::{BadCompletion, BoundsError, PostError, Syndrome, WorkError};
pub use kind::ErrorKind;

use crate::stage::Stage;

/// The result of anything but the data path, whose errors are small `Copy` types that convert to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any failure of the driver.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text does not name a device.
    #[error("{text:?} does not name a device: {reason}")]
    #[non_exhaustive]
    BadLocator {
        /// What was given.
        text: String,
        /// What is wrong with it.
        reason: String,
    },

    /// The host is not set up for this: a missing card, driver, right or limit.
    #[error("{problem}; {fix}")]
    #[non_exhaustive]
    Host {
        /// What was found.
        problem: String,
        /// What to do about it.
        fix: String,
    },

    /// A system call failed.
    #[error("{action} failed: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was being done.
        action: String,
        /// What the system said.
        cause: io::Error,
    },

    /// A stage of bring-up failed.
    #[error("bring-up stopped at stage {stage}: {cause}")]
    #[non_exhaustive]
    BringUp {
        /// The stage.
        stage: Stage,
        /// Why.
        cause: Box<Error>,
    },

    /// The card did not shut down in order. It has been stopped by force, and can be opened again.
    #[error("shutdown could not undo stage {stage}, so the card was stopped by force: {cause}")]
    #[non_exhaustive]
    Shutdown {
        /// The stage that could not be undone.
        stage: Stage,
        /// Why.
        cause: Box<Error>,
    },

    /// The firmware refused a command.
    #[error("{command} ({modifier:#x}) failed with status {status:#04x}: {meaning}")]
    #[non_exhaustive]
    Command {
        /// The command's name.
        command: &'static str,
        /// Its input modifier: usually the number of the object or port.
        modifier: u32,
        /// The firmware's status.
        status: u8,
        /// The status in words.
        meaning: &'static str,
    },

    /// A deadline passed.
    #[error("gave up on {waiting_for} after {after:?}; {hint}")]
    #[non_exhaustive]
    Timeout {
        /// What never came.
        waiting_for: String,
        /// How long the driver waited.
        after: Duration,
        /// The likely cause, or what to try.
        hint: &'static str,
    },

    /// The card's registers read as all ones.
    #[error(
        "the card does not respond (its registers read all ones): it has left the bus or lost its \
         configuration; check the kernel's log for PCIe errors, then open it again"
    )]
    NotResponding,

    /// The firmware has crashed.
    #[error("the firmware reports a fatal error, {words:08x?}; close the device and open it again")]
    #[non_exhaustive]
    Fatal {
        /// The firmware's error buffer.
        words: Vec<u32>,
    },

    /// A wait ended because this port lost its link. The CQ is still good.
    #[error("port {port} lost its link; check the cable, and connect again once the port is ACTIVE")]
    #[non_exhaustive]
    LinkDown {
        /// Its number, from 1.
        port: u8,
    },

    /// A wait ended because interrupts have stopped arriving. The CQ is still good, but waits last up to 100 ms longer.
    #[error(
        "the card's interrupts have stopped arriving; check interrupt remapping, then open the device again"
    )]
    InterruptsLost,

    /// An earlier command never finished, so the firmware takes no more.
    #[error(
        "the firmware takes no commands since {command} did not finish; close the device and open it again"
    )]
    #[non_exhaustive]
    Halted {
        /// That command.
        command: &'static str,
    },

    /// The card lacks something, or described itself in a way that makes no sense.
    #[error("{0}")]
    Unsupported(String),

    /// A size, count or number is outside what the card allows.
    #[error("{what} must be from {min} to {max}, not {value}")]
    #[non_exhaustive]
    OutOfRange {
        /// Which one.
        what: &'static str,
        /// What was given.
        value: u64,
        /// The least allowed.
        min: u64,
        /// The most allowed.
        max: u64,
    },

    /// Everything of one kind is in use.
    #[error("out of {what}; {fix}")]
    #[non_exhaustive]
    Exhausted {
        /// The kind.
        what: &'static str,
        /// How to get more.
        fix: &'static str,
    },

    /// A queue could overrun its CQ, which can crash the card.
    #[error(
        "CQ {cqn:#x} has room for {free} more completions, but the queue needs {needed}; create a larger \
         CQ, or poll it if destroyed queues still have completions there"
    )]
    #[non_exhaustive]
    NoRoomInCq {
        /// The CQ.
        cqn: u32,
        /// Entries that no queue has claimed.
        free: u64,
        /// Entries that the queue could fill.
        needed: u64,
    },

    /// The call does not fit the objects that it was given, or their state.
    #[error("{0}")]
    Invalid(String),

    /// A port cannot do what was asked.
    #[error("port {port} {problem}")]
    #[non_exhaustive]
    Port {
        /// Its number, from 1.
        port: u8,
        /// What stands in the way.
        problem: String,
    },

    /// No such object exists, or it is not this process's to open.
    #[error("{0}")]
    NotFound(String),

    /// This process is a client, and the card's owner has ended or no longer answers.
    #[error("the card's owner has gone; start one again, and open the device again")]
    OwnerGone,

    /// See [`PostError`].
    #[error(transparent)]
    Post(#[from] PostError),

    /// See [`BoundsError`].
    #[error(transparent)]
    Bounds(#[from] BoundsError),

    /// See [`WorkError`].
    #[error(transparent)]
    Work(#[from] WorkError),

    /// See [`BadCompletion`].
    #[error(transparent)]
    BadCompletion(#[from] BadCompletion),
}

impl Error {
    /// The error itself, or the cause of a failed bring-up or shutdown.
    pub fn root(&self) -> &Self {
        match self {
            Self::BringUp { cause, .. } | Self::Shutdown { cause, .. } => cause.root(),
            other => other,
        }
    }

    /// An [`Error::Host`], for a [`Platform`](crate::platform::Platform) to give.
    pub fn host(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Host { problem: problem.into(), fix: fix.into() }
    }

    /// Makes an [`Error::Io`], in `map_err`.
    pub fn io<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        |cause| Self::Io { action: action.into(), cause: cause.into() }
    }
}

/// Passes `value` if it lies in `range`.
#[inline]
pub(crate) fn check_range<T>(what: &'static str, value: T, range: RangeInclusive<T>) -> Result<T>
where
    T: Copy + PartialOrd + TryInto<u64>,
{
    if range.contains(&value) {
        return Ok(value);
    }
    let wide = |number: T| number.try_into().unwrap_or(u64::MAX);
    Err(Error::OutOfRange { what, value: wide(value), min: wide(*range.start()), max: wide(*range.end()) })
}
