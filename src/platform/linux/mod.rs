//! What a Linux process has for any card, real or modelled: memory, eventfds, a thread for interrupts, and time.

mod eventfd;
mod fork;
mod interrupts;
pub(crate) mod memory;

use std::os::fd::BorrowedFd;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::{MembarrierCommand, membarrier};

pub(crate) use eventfd::EventFd;
pub(super) use fork::Listed;
pub(crate) use fork::Uninherited;
pub(crate) use interrupts::Vectors;

pub(crate) fn now() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}

/// A signal ends the wait early.
pub(crate) fn is_readable_within(descriptor: BorrowedFd<'_>, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).ok();
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], timeout.as_ref()).is_ok_and(|ready| ready > 0)
}

pub(super) fn fence_threads() -> bool {
    static IS_REGISTERED: LazyLock<bool> =
        LazyLock::new(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());
    *IS_REGISTERED && membarrier(MembarrierCommand::PrivateExpedited).is_ok()
}
