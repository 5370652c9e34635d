//! Waits that end, and that notice Ctrl-C.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::terminal::check_interrupt;

pub(super) const SLICE: Duration = Duration::from_millis(50);

/// Repeats `attempt`, which waits a little, until it gives something. Fails with `late` after `timeout`.
pub(super) fn within<T>(
    timeout: Duration,
    late: &str,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        check_interrupt()?;
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        ensure!(start.elapsed() < timeout, "{late} within {timeout:?}");
    }
}

/// Whether any of `sockets` has one of `events`, or has failed, within `wait`.
pub(super) fn has_news<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    events: PollFlags,
    wait: Duration,
) -> bool {
    let mut sockets: Vec<_> = sockets.into_iter().map(|socket| PollFd::new(socket, events)).collect();
    poll(&mut sockets, PollTimeout::try_from(wait).unwrap_or(PollTimeout::MAX)).is_ok_and(|ready| ready > 0)
}
