//! An error on its way from the owner to a client, where it is the same variant again.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::sync::lock;

#[derive(Serialize, Deserialize)]
pub(super) enum WireError {
    Host { problem: String, fix: String },
    Io { action: String, errno: Option<i32>, cause: String },
    Command { command: String, modifier: u32, status: u8 },
    Timeout { waiting_for: String, after: Duration, hint: String },
    NotResponding,
    Fatal(Vec<u32>),
    Halted(String),
    Unsupported(String),
    OutOfRange { what: String, value: u64, min: u64, max: u64 },
    Exhausted { what: String, fix: String },
    NotFound(String),
    Port(u8, String),
    QueueFull,
    Invalid(String),
}

impl From<Error> for WireError {
    fn from(error: Error) -> Self {
        match error {
            Error::Host { problem, fix } => Self::Host { problem, fix },
            Error::Io { action, cause } => {
                Self::Io { action, errno: cause.raw_os_error(), cause: cause.to_string() }
            }
            Error::Command { command, modifier, status, .. } => {
                Self::Command { command: command.into(), modifier, status }
            }
            Error::Timeout { waiting_for, after, hint } => {
                Self::Timeout { waiting_for, after, hint: hint.into() }
            }
            Error::NotResponding => Self::NotResponding,
            Error::Fatal { words } => Self::Fatal(words),
            Error::Halted { command } => Self::Halted(command.into()),
            Error::Unsupported(text) => Self::Unsupported(text),
            Error::OutOfRange { what, value, min, max } => {
                Self::OutOfRange { what: what.into(), value, min, max }
            }
            Error::Exhausted { what, fix } => Self::Exhausted { what: what.into(), fix: fix.into() },
            Error::NotFound(text) => Self::NotFound(text),
            Error::Port { port, problem } => Self::Port(port, problem),
            Error::Post(crate::error::PostError::QueueFull) => Self::QueueFull,
            other => Self::Invalid(other.to_string()),
        }
    }
}

impl From<WireError> for Error {
    fn from(error: WireError) -> Self {
        match error {
            WireError::Host { problem, fix } => Self::Host { problem, fix },
            WireError::Io { action, errno, cause } => {
                let cause =
                    errno.map_or_else(|| std::io::Error::other(cause), std::io::Error::from_raw_os_error);
                Self::Io { action, cause }
            }
            WireError::Command { command, modifier, status } => Self::Command {
                command: intern(command),
                modifier,
                status,
                meaning: crate::cmd::status::meaning(status),
            },
            WireError::Timeout { waiting_for, after, hint } => {
                Self::Timeout { waiting_for, after, hint: intern(hint) }
            }
            WireError::NotResponding => Self::NotResponding,
            WireError::Fatal(words) => Self::Fatal { words },
            WireError::Halted(command) => Self::Halted { command: intern(command) },
            WireError::Unsupported(text) => Self::Unsupported(text),
            WireError::OutOfRange { what, value, min, max } => {
                Self::OutOfRange { what: intern(what), value, min, max }
            }
            WireError::Exhausted { what, fix } => Self::Exhausted { what: intern(what), fix: intern(fix) },
            WireError::NotFound(text) => Self::NotFound(text),
            WireError::Port(port, problem) => Self::Port { port, problem },
            WireError::QueueFull => crate::error::PostError::QueueFull.into(),
            WireError::Invalid(text) => Self::Invalid(text),
        }
    }
}

/// These were literals in the owner, so there are only so many.
fn intern(text: String) -> &'static str {
    static KNOWN: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut known = lock(&KNOWN);
    let kept = known.get(text.as_str()).copied().unwrap_or_else(|| text.leak());
    known.insert(kept);
    kept
}
