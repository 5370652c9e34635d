//! What sort of failure an error is, for a program that decides by that or must give an errno.

use super::{Error, PostError};

/// The sort of an [`Error`]. Each has the errno that verbs would give on Linux.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// `EINVAL`: a bad argument, or a call that does not fit an object's state.
    InvalidInput,
    /// `ENOENT`: there is no such object.
    NotFound,
    /// `ENOMEM`: numbers, memory or a queue's room have run out.
    OutOfResources,
    /// `EBUSY`: the object is in use.
    Busy,
    /// `EOPNOTSUPP`: the card lacks it.
    Unsupported,
    /// `ETIMEDOUT`: a deadline passed.
    TimedOut,
    /// `ENETDOWN`: a port is not in a state for it.
    NetworkDown,
    /// `ENODEV`: the host is not set up for the card, or the card or its owner has gone.
    NoDevice,
    /// `EIO`: the card has failed, or has failed a command or a request.
    DeviceError,
    /// A system call failed with this errno.
    System(i32),
}

impl ErrorKind {
    /// Its errno, by Linux's numbers.
    pub fn errno(self) -> i32 {
        match self {
            Self::NotFound => 2,
            Self::DeviceError => 5,
            Self::OutOfResources => 12,
            Self::Busy => 16,
            Self::NoDevice => 19,
            Self::InvalidInput => 22,
            Self::Unsupported => 95,
            Self::NetworkDown => 100,
            Self::TimedOut => 110,
            Self::System(errno) => errno,
        }
    }

    /// As Linux's `mlx4_status_to_errno`, within these kinds.
    fn of_status(status: u8) -> Self {
        const BAD_OPCODE: u8 = 0x02;
        const BAD_PARAMETER: u8 = 0x03;
        const BAD_RESOURCE: u8 = 0x05;
        const RESOURCE_BUSY: u8 = 0x06;
        const OVER_LIMIT: u8 = 0x08;
        const BAD_RESOURCE_STATE: u8 = 0x09;
        const BAD_INDEX: u8 = 0x0a;
        const BAD_QP_STATE: u8 = 0x10;
        const REGION_HAS_WINDOWS: u8 = 0x21;
        const BAD_SIZE: u8 = 0x40;
        match status {
            BAD_OPCODE => Self::Unsupported,
            BAD_PARAMETER | BAD_RESOURCE | BAD_RESOURCE_STATE | BAD_INDEX | BAD_QP_STATE => {
                Self::InvalidInput
            }
            RESOURCE_BUSY | REGION_HAS_WINDOWS => Self::Busy,
            OVER_LIMIT | BAD_SIZE => Self::OutOfResources,
            _ => Self::DeviceError,
        }
    }
}

impl Error {
    /// What sort of failure it is. For a failed bring-up or shutdown, that is the sort of its cause.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::BringUp { cause, .. } | Self::Shutdown { cause, .. } => cause.kind(),
            Self::Io { cause, .. } => cause.raw_os_error().map_or(ErrorKind::DeviceError, ErrorKind::System),
            Self::Command { status, .. } => ErrorKind::of_status(*status),
            Self::Exhausted { .. } | Self::NoRoomInCq { .. } | Self::Post(PostError::QueueFull) => {
                ErrorKind::OutOfResources
            }
            Self::BadLocator { .. }
            | Self::OutOfRange { .. }
            | Self::Invalid(_)
            | Self::Post(_)
            | Self::Bounds(_) => ErrorKind::InvalidInput,
            Self::NotFound(_) => ErrorKind::NotFound,
            Self::Unsupported(_) => ErrorKind::Unsupported,
            Self::Timeout { .. } => ErrorKind::TimedOut,
            Self::LinkDown { .. } | Self::Port { .. } => ErrorKind::NetworkDown,
            Self::Host { .. } | Self::NotResponding | Self::OwnerGone => ErrorKind::NoDevice,
            Self::Fatal { .. }
            | Self::InterruptsLost
            | Self::Halted { .. }
            | Self::Work(_)
            | Self::BadCompletion(_) => ErrorKind::DeviceError,
        }
    }
}
