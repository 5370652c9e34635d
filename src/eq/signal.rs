//! How a completion event reaches whoever waits on its CQ.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::error::{Error, Result};

/// A descriptor that is readable from the event until it is cleared.
pub(crate) struct Signal {
    descriptor: EventFd,
    events: AtomicU32,
}

impl Signal {
    pub(crate) fn new() -> Result<Self> {
        let descriptor = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC);
        Ok(Self {
            descriptor: descriptor.map_err(Error::io("creating an eventfd"))?,
            events: AtomicU32::new(0),
        })
    }

    /// The count moves first, so that whoever is woken arms with the new one.
    pub(super) fn raise_for_event(&self) {
        self.events.fetch_add(1, SeqCst);
        self.wake();
    }

    pub(crate) fn wake(&self) {
        // A full counter is as readable as it can be.
        let _ = self.descriptor.write(1);
    }

    /// Makes the descriptor unreadable, and says how many events there have been.
    pub(crate) fn clear(&self) -> u32 {
        // It fails only if it was clear already.
        let _ = self.descriptor.read();
        self.events.load(SeqCst)
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
