//! Descriptors that a forked child does not keep.
//!
//! `O_CLOEXEC` covers a child that runs another program. One that only forks would hold the card, or hide the death of
//! its parent from the other end of a socket, for as long as it lives.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use nix::libc;

use super::EventFd;
use crate::error::{Error, Result};

const FREE: i32 = -1;
/// No lock guards it, since a child may have been forked while another thread held that.
static LISTED: [AtomicI32; 4096] = [const { AtomicI32::new(FREE) }; _];
/// What the child finds under those numbers. Were they closed, its own files could get them.
static STAND_IN: OnceLock<EventFd> = OnceLock::new();

extern "C" fn in_child() {
    let Some(stand_in) = STAND_IN.get() else { return };
    for number in LISTED.iter().map(|place| place.load(SeqCst)).filter(|&number| number != FREE) {
        // SAFETY: whoever listed the number owns it, and it stays valid with another file under it. The call is
        // async-signal-safe.
        unsafe { libc::dup3(stand_in.0.as_raw_fd(), number, libc::O_CLOEXEC) };
    }
}

/// Lists a descriptor by its number. It must be dropped before that is closed.
pub(in crate::platform) struct Listed(&'static AtomicI32);

impl Listed {
    pub(in crate::platform) fn new(number: RawFd) -> Result<Self> {
        if STAND_IN.get().is_none() && STAND_IN.set(EventFd::new()?).is_ok() {
            // SAFETY: the handler is async-signal-safe.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
        let take = |place: &&AtomicI32| place.compare_exchange(FREE, number, SeqCst, SeqCst).is_ok();
        let full = Error::Exhausted { what: "connections to owners and clients", fix: "close some" };
        LISTED.iter().find(take).map(Self).ok_or(full)
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.store(FREE, SeqCst);
    }
}

pub(crate) struct Uninherited {
    _listed: Listed,
    descriptor: OwnedFd,
}

impl Uninherited {
    pub(crate) fn new(descriptor: OwnedFd) -> Result<Self> {
        Ok(Self { _listed: Listed::new(descriptor.as_raw_fd())?, descriptor })
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
