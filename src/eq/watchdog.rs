//! What the driver concludes from silence.

use crate::event::Event;

/// An interrupt follows its entry, and on a busy host may be this many ticks of the timer late.
const PATIENCE: u8 = 10;

#[derive(Default)]
pub(super) struct Watchdog {
    /// Ticks since an entry was found that no interrupt had announced.
    overdue: Option<u8>,
    has_told_of_crash: bool,
}

impl Watchdog {
    pub(super) fn interrupted(&mut self) {
        self.overdue = None;
    }

    pub(super) fn missed_interrupt(&mut self) {
        self.overdue.get_or_insert(0);
    }

    pub(super) fn tick(&mut self, has_failed: bool) -> Option<Event> {
        if has_failed {
            return (!std::mem::replace(&mut self.has_told_of_crash, true)).then_some(Event::Fatal);
        }
        let overdue = self.overdue?;
        self.overdue = Some(overdue.saturating_add(1));
        (overdue == PATIENCE).then_some(Event::InterruptsLost)
    }
}
