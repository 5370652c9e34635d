//! Linux's counter. Another process can hold it too.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::error::{Error, Result};
use crate::platform::EventCounter;

pub(crate) struct EventFd(pub(crate) OwnedFd);

impl EventFd {
    pub(crate) fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC)
            .map(Self)
            .map_err(Error::io("creating an eventfd"))
    }
}

impl EventCounter for EventFd {
    fn add(&self, count: u64) {
        // A full counter is as readable as it can be.
        let _ = rustix::io::write(&self.0, &count.to_ne_bytes());
    }

    fn take(&self) -> u64 {
        let mut count = [0; 8];
        rustix::io::read(&self.0, &mut count).map_or(0, |_| u64::from_ne_bytes(count))
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
