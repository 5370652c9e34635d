//! What can go wrong on a fabric.

use std::time::Duration;

/// The result of anything here.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any failure of a service.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The driver failed.
    #[error(transparent)]
    Driver(#[from] mlx4_vfio::Error),

    /// A system call failed.
    #[error("{action} failed: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was being done.
        action: String,
        /// What the system said.
        cause: std::io::Error,
    },

    /// Nobody answered in time.
    #[error("gave up on {waiting_for} after {after:?}; {hint}")]
    #[non_exhaustive]
    Timeout {
        /// What never came.
        waiting_for: String,
        /// How long the wait was.
        after: Duration,
        /// The likely cause.
        hint: &'static str,
    },

    /// The subnet administrator said no.
    #[error("the subnet administrator refused {request} with status {status:#06x}: {}", refusal(*status))]
    #[non_exhaustive]
    Refused {
        /// What was asked.
        request: String,
        /// The status of its answer.
        status: u16,
    },

    /// The peer's connection manager said no.
    #[error("the peer rejected the connection with reason {reason}: {}", rejection(*reason))]
    #[non_exhaustive]
    Rejected {
        /// InfiniBand's code for why. 28 means that the peer's program chose to.
        reason: u16,
        /// What that program added, padded with zeroes.
        private_data: Vec<u8>,
    },

    /// The call does not fit its arguments or their state, or a table is full.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// For `map_err`.
    pub(crate) fn io(action: impl Into<String>) -> impl FnOnce(std::io::Error) -> Self {
        |cause| Self::Io { action: action.into(), cause }
    }
}

fn refusal(status: u16) -> &'static str {
    match status >> 8 {
        0 => "it does not support the request",
        1 => "it is out of resources",
        2 => "the request is not valid, or does not fit the group",
        3 => "it knows of no such thing",
        4 => "several records match",
        5 => "the GID is not valid",
        6 => "the group does not exist, and the request does not say enough to create it",
        7 => "the request is denied",
        _ => "an unknown reason",
    }
}

fn rejection(reason: u16) -> &'static str {
    match reason {
        1..=3 => "it is out of resources",
        4 => "it has given up waiting",
        6 | 7 => "it knows of no such connection",
        8 => "nothing listens for that service",
        9 => "the service has another transport",
        10 => "it still has a connection with that QP",
        12..=17 => "it cannot use the path",
        26 => "it cannot use the MTU",
        28 => "its program declined",
        _ => "see the InfiniBand specification, section 12.6.7.2",
    }
}

macro_rules! from_driver {
    ($($type:ident),+) => {$(
        impl From<mlx4_vfio::$type> for Error {
            fn from(error: mlx4_vfio::$type) -> Self {
                Self::Driver(error.into())
            }
        }
    )+};
}

from_driver!(BadCompletion, BoundsError, ForeignTicket, PostError, WorkError);
