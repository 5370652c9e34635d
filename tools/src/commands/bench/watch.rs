//! The clock of a timed loop, and its ways out. On a card, nothing here makes a system call.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use mlx4_vfio::Device;

use super::plan::Length;
use crate::failure::Silence;

/// The CPU's own counter, where that runs at a constant rate.
pub(super) struct Clock {
    counter: quanta::Clock,
    pub(super) ticks_per_second: f64,
}

impl Clock {
    pub(super) fn new() -> Self {
        const MANY: u64 = 1 << 40;
        let counter = quanta::Clock::new();
        Self { ticks_per_second: MANY as f64 * 1e9 / counter.delta_as_nanos(0, MANY) as f64, counter }
    }

    /// Otherwise it is the system's, and its ticks are nanoseconds.
    pub(super) fn counts_cycles(&self) -> bool {
        (self.ticks_per_second - 1e9).abs() > 1.0
    }

    pub(super) fn ticks(&self, time: Duration) -> u64 {
        (time.as_secs_f64() * self.ticks_per_second) as u64
    }
}

/// Where a run for a time stands. A run for a count is measured throughout.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Phase {
    Warming,
    Measured,
    Cooling,
    Over,
}

/// Between the timed loops and their supervisor.
#[derive(Default)]
pub(super) struct Signs {
    /// Whoever sets it reports the reason.
    pub(super) stop: AtomicBool,
    /// A rally has come to its last message.
    pub(super) is_ending: AtomicBool,
}

pub(super) struct Watch<'a> {
    clock: &'a Clock,
    signs: &'a Signs,
    /// A card in software, which needs this CPU to get on.
    model: Option<&'a Device>,
    length: Length,
    timeout: Duration,
    patience: u64,
    /// When the phases after the first begin.
    bounds: [u64; 3],
    last_work: u64,
    /// As last read.
    pub(super) now: u64,
    /// The measured time that went into posting and into taking completions.
    pub(super) busy: u64,
}

impl<'a> Watch<'a> {
    pub(super) fn new(
        clock: &'a Clock,
        signs: &'a Signs,
        model: Option<&'a Device>,
        length: Length,
        timeout: Duration,
    ) -> Self {
        let (now, patience, bounds) = (clock.counter.raw(), clock.ticks(timeout), [u64::MAX; 3]);
        Self { clock, signs, model, length, timeout, patience, bounds, last_work: now, now, busy: 0 }
    }

    /// Starts the phases, and gives the time.
    pub(super) fn start(&mut self) -> u64 {
        self.now = self.clock.counter.raw();
        self.bounds = match self.length {
            Length::Messages(_) => [0, u64::MAX, u64::MAX],
            Length::Time { whole, margin } => {
                [margin, whole - margin, whole].map(|time| self.now.saturating_add(self.clock.ticks(time)))
            }
        };
        self.now
    }

    pub(super) fn announce_end(&self) {
        self.signs.is_ending.store(true, Relaxed);
    }

    #[inline(always)]
    pub(super) fn phase(&self) -> Phase {
        match self.bounds {
            [measured, ..] if self.now < measured => Phase::Warming,
            [_, cooling, _] if self.now < cooling => Phase::Measured,
            [.., over] if self.now < over => Phase::Cooling,
            _ => Phase::Over,
        }
    }

    /// Counts the time since the last reading as work.
    #[inline(always)]
    pub(super) fn worked(&mut self) -> Result<()> {
        let before = std::mem::replace(&mut self.now, self.clock.counter.raw());
        if self.phase() == Phase::Measured {
            self.busy += self.now.saturating_sub(before);
        }
        self.last_work = self.now;
        ensure!(!self.signs.stop.load(Relaxed), "stopped");
        Ok(())
    }

    /// Counts the time since the last reading as waiting.
    #[inline(always)]
    pub(super) fn waited(&mut self) -> Result<()> {
        if let Some(model) = self.model {
            model.sleep(Duration::from_micros(10));
        }
        self.now = self.clock.counter.raw();
        ensure!(!self.signs.stop.load(Relaxed), "stopped");
        ensure!(
            self.silence() < self.patience,
            Silence(format!(
                "nothing has come for {:?}; do both ends have the same flags, and a way to each other?",
                self.timeout
            ))
        );
        Ok(())
    }

    #[inline(always)]
    pub(super) fn silence(&self) -> u64 {
        self.now.saturating_sub(self.last_work)
    }
}
