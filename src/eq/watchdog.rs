//! What the interrupt thread concludes from silence.

use super::Event;
use crate::cmd::Health;

/// The thread also looks this often without an interrupt: one may be lost, and crashed firmware raises none.
pub(super) const PATROL_MS: u16 = 100;
/// An interrupt follows its entry, and on a busy host may be this many patrols late.
const PATIENCE: u8 = 10;

#[derive(Default)]
pub(super) struct Watchdog {
    /// Patrols since an entry was found that no interrupt had announced.
    overdue: Option<u8>,
    has_told_of_crash: bool,
}

impl Watchdog {
    pub(super) fn interrupted(&mut self) {
        self.overdue = None;
    }

    pub(super) fn patrolled(&mut self, health: &Health, misses_interrupt: bool) -> Option<Event> {
        if health.check().is_err() {
            return (!std::mem::replace(&mut self.has_told_of_crash, true)).then_some(Event::Fatal);
        }
        self.overdue = self.overdue.map(|count| count.saturating_add(1)).or(misses_interrupt.then_some(0));
        (self.overdue == Some(PATIENCE)).then_some(Event::InterruptsLost)
    }
}
