//! Catastrophic errors (catas): crashing firmware writes an error buffer in BAR0, and raises no interrupt.

use std::sync::{Arc, OnceLock};

use crate::error::{Error, Result};
use crate::event::{Cause, Failure};
use crate::platform::pci::{BUS_MASTER, Config};
use crate::platform::{Bar, Platform};
use crate::trace::Tracer;

/// In BAR0. Reading zero takes it, and locks out flash updates. The reset releases it. Firmware needs it to
/// start, so nothing else may ever read it.
pub(crate) const FLASH_SEMAPHORE: u64 = 0xf03fc;
/// A read claims this word of BAR0 too.
const OWNERSHIP: u64 = 0x8069c;
/// As many as cards report.
const MAX_WORDS: u32 = 16;

pub(crate) struct ErrorBuffer {
    bar: Bar,
    offset: u64,
    words: u32,
}

impl ErrorBuffer {
    pub(crate) fn new(bar: Bar, offset: u64, words: u32) -> Result<Self> {
        let words = words.clamp(1, MAX_WORDS);
        let place = offset..offset.saturating_add(u64::from(words) * 4);
        let takes_a_lock = [FLASH_SEMAPHORE, OWNERSHIP].iter().any(|lock| place.contains(lock));
        if takes_a_lock || place.end > bar.len() || !offset.is_multiple_of(4) {
            return Err(Error::Unsupported(format!("the firmware's error buffer cannot be at {offset:#x}")));
        }
        Ok(Self { bar, offset, words })
    }

    fn words(&self) -> impl Iterator<Item = u32> {
        (0..self.words).map(|index| self.bar.read32(self.offset + u64::from(index) * 4))
    }
}

/// Finds out whether the card has failed.
pub(crate) struct Catas {
    pub(crate) failure: Arc<Failure>,
    buffer: OnceLock<ErrorBuffer>,
    platform: Arc<dyn Platform>,
    tracer: Tracer,
}

impl Catas {
    pub(crate) fn new(platform: Arc<dyn Platform>, tracer: Tracer) -> Self {
        Self { failure: Arc::default(), buffer: OnceLock::new(), platform, tracer }
    }

    /// From now on, a firmware crash ends every wait.
    pub(crate) fn watch(&self, buffer: ErrorBuffer) {
        self.buffer.get_or_init(|| buffer);
    }

    pub(crate) fn words(&self) -> Vec<u32> {
        self.buffer.get().map(|buffer| buffer.words().collect()).unwrap_or_default()
    }

    /// Asks the card. Crashed firmware may leave the hardware running, so a failure also takes away the bus.
    pub(crate) fn check(&self) -> Result<()> {
        if self.buffer.get().and_then(|buffer| buffer.words().next()).is_some_and(|first| first != 0) {
            self.failure.record(|| {
                let config = Config { platform: &*self.platform, tracer: &self.tracer };
                config.command(0, BUS_MASTER).unwrap_or_else(|error| log::error!("{error}"));
                match self.words() {
                    words if words.first() == Some(&Bar::ALL_ONES) => Cause::NotResponding,
                    words => Cause::Crashed(words),
                }
            });
        }
        self.failure.check()
    }
}
