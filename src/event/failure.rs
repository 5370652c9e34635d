//! Whether the card is lost to this process. It stays so until the device is opened again.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Acquire, Ordering::Release};

use crate::error::{Error, Result};

pub(crate) enum Cause {
    /// With the firmware's error buffer.
    Crashed(Vec<u32>),
    NotResponding,
    OwnerGone,
}

#[derive(Default)]
pub(crate) struct Failure {
    is_stopped: AtomicBool,
    cause: OnceLock<Cause>,
}

impl Failure {
    /// `stop` ends the card's access to host memory, and says why. Only the first one runs.
    pub(crate) fn record(&self, stop: impl FnOnce() -> Cause) {
        self.cause.get_or_init(stop);
        self.is_stopped.store(true, Release);
    }

    /// What is known so far, with no access to the card.
    pub(crate) fn check(&self) -> Result<()> {
        match self.cause.get() {
            None => Ok(()),
            Some(Cause::Crashed(words)) => Err(Error::Fatal { words: words.clone() }),
            Some(Cause::NotResponding) => Err(Error::NotResponding),
            Some(Cause::OwnerGone) => Err(Error::OwnerGone),
        }
    }

    /// Whether the card has failed, and will touch host memory no more.
    #[inline(always)]
    pub(crate) fn is_stopped(&self) -> bool {
        self.is_stopped.load(Acquire)
    }
}
