//! Failures, and the ways in which the functions of verbs report them.

use std::ffi::c_int;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use mlx4_vfio::{Error, PostError};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Errno(pub c_int);

pub type Result<T, E = Errno> = std::result::Result<T, E>;

pub const EAGAIN: Errno = Errno(libc::EAGAIN);
pub const EBUSY: Errno = Errno(libc::EBUSY);
pub const EFAULT: Errno = Errno(libc::EFAULT);
pub const EINVAL: Errno = Errno(libc::EINVAL);
pub const EIO: Errno = Errno(libc::EIO);
pub const EOPNOTSUPP: Errno = Errno(libc::EOPNOTSUPP);

pub fn require(holds: bool, otherwise: Errno) -> Result<()> {
    if holds { Ok(()) } else { Err(otherwise) }
}

pub fn say(text: impl std::fmt::Display) {
    drop(writeln!(std::io::stderr(), "libmlx4_verbs: {text}"));
}

/// An errno says little, so what a person must mend is also printed, and on request everything.
impl From<Error> for Errno {
    fn from(error: Error) -> Self {
        if matches!(error, Error::Host { .. }) || std::env::var_os("MLX4_VERBS_DEBUG").is_some() {
            say(&error);
        }
        match error {
            // Once the device is open, that is a limit on locked memory, mappings or descriptors.
            Error::Host { .. } => Self(libc::ENOMEM),
            Error::Port { .. } => EINVAL,
            Error::OwnerGone | Error::NotResponding => EIO,
            _ => Self(error.kind().errno()),
        }
    }
}

/// As libmlx4 has them.
impl From<PostError> for Errno {
    #[inline(always)]
    fn from(error: PostError) -> Self {
        match error {
            PostError::QueueFull | PostError::TooManyBuffers { .. } | PostError::InlineTooLong { .. } => {
                Self(libc::ENOMEM)
            }
            _ => EINVAL,
        }
    }
}

impl From<rustix::io::Errno> for Errno {
    fn from(errno: rustix::io::Errno) -> Self {
        Self(errno.raw_os_error())
    }
}

impl From<std::num::TryFromIntError> for Errno {
    fn from(_: std::num::TryFromIntError) -> Self {
        EINVAL
    }
}

impl Errno {
    pub fn last() -> Self {
        Self(std::io::Error::last_os_error().raw_os_error().unwrap_or(0))
    }

    #[cold]
    #[allow(unsafe_code)]
    pub fn set(self) {
        // SAFETY: the C library gives the address of this thread's own.
        unsafe { *libc::__errno_location() = self.0 };
    }
}

/// What a function returns to C.
pub trait Reply {
    type Value;
    fn success(value: Self::Value) -> Self;
    fn failure(errno: Errno) -> Self;
}

macro_rules! replies {
    ($($(#[$meta:meta])* $name:ident($inner:ty) from $value:ty: $success:expr, $failure:expr;)+) => {$(
        $(#[$meta])*
        #[repr(transparent)]
        pub struct $name($inner);

        impl Reply for $name {
            type Value = $value;

            #[inline(always)]
            fn success(value: $value) -> Self {
                Self($success(value))
            }

            #[inline(always)]
            fn failure(errno: Errno) -> Self {
                Self($failure(errno))
            }
        }
    )+};
}

replies! {
    /// An address or another word, or zero.
    Pointer(usize) from usize: |address| address, |_| 0;
    /// Zero, or the errno.
    Status(c_int) from (): |()| 0, |errno: Errno| errno.0;
    /// Zero, or -1.
    Flag(c_int) from (): |()| 0, |_| -1;
    /// A number, or -1.
    Number(c_int) from c_int: |number| number, |_| -1;
    /// A length, or -1.
    Length(isize) from usize: |len| len as isize, |_| -1;
    /// A count, or the errno negated.
    Count(isize) from usize: |count| count as isize, |errno: Errno| -errno.0 as isize;
    /// `ibv_rereg_mr`'s. It tells bad input, which leaves the region as it was, from a failed command.
    ReregStatus(c_int) from (): |()| 0, |errno| if [EINVAL, EBUSY, EFAULT].contains(&errno) { -1 } else { -4 };
}

impl Status {
    pub fn is_success(&self) -> bool {
        self.0 == 0
    }
}

/// Runs one function for C. A failure also sets `errno`, and a panic is `EIO`.
#[inline(always)]
pub fn answer<R: Reply>(work: impl FnOnce() -> Result<R::Value>) -> R {
    match catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(EIO)) {
        Ok(value) => R::success(value),
        Err(errno) => {
            errno.set();
            R::failure(errno)
        }
    }
}
