//! How a completion event reaches whoever waits on its CQ.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::Event;
use crate::error::{Error, Result};
use crate::sync::lock;

/// A descriptor that is readable from the event until it is cleared.
pub(crate) struct Signal {
    descriptor: EventFd,
    events: AtomicU32,
    /// What may keep the completion from ever coming, and whether that still holds.
    trouble: Mutex<Option<(Event, bool)>>,
}

impl Signal {
    pub(crate) fn new() -> Result<Self> {
        let descriptor = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC);
        Ok(Self {
            descriptor: descriptor.map_err(Error::io("creating an eventfd"))?,
            events: AtomicU32::new(0),
            trouble: Mutex::default(),
        })
    }

    /// The count moves first, so that whoever is woken arms with the new one.
    pub(super) fn raise_for_event(&self) {
        self.events.fetch_add(1, SeqCst);
        self.wake();
    }

    pub(super) fn disturb(&self, trouble: Event) {
        *lock(&self.trouble) = Some((trouble, true));
        self.wake();
    }

    pub(super) fn outdate(&self, trouble: Event) {
        lock(&self.trouble)
            .iter_mut()
            .filter(|(known, _)| *known == trouble)
            .for_each(|(_, holds)| *holds = false);
    }

    /// A trouble that is over counts only for one who slept through it.
    pub(crate) fn take_trouble(&self, has_slept: bool) -> Option<Event> {
        lock(&self.trouble).take().filter(|&(_, holds)| holds || has_slept).map(|(trouble, _)| trouble)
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
