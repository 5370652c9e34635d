//! What the interrupt thread concludes from silence, and when it asks after the card's health.

use std::time::{Duration, Instant};

use super::Event;

/// The thread looks this often, whatever else it does: an interrupt may be lost, and crashed firmware raises none.
const PATROL: Duration = Duration::from_millis(100);
/// An interrupt follows its entry, and on a busy host may be this many patrols late.
const PATIENCE: u8 = 10;

pub(super) struct Watchdog {
    next_patrol: Instant,
    /// Patrols since an entry was found that no interrupt had announced.
    overdue: Option<u8>,
    has_told_of_crash: bool,
}

impl Watchdog {
    pub(super) fn new(now: Instant) -> Self {
        Self { next_patrol: now + PATROL, overdue: None, has_told_of_crash: false }
    }

    pub(super) fn millis_to_patrol(&self, now: Instant) -> i32 {
        self.next_patrol.saturating_duration_since(now).as_nanos().div_ceil(1_000_000) as i32
    }

    pub(super) fn interrupted(&mut self) {
        self.overdue = None;
    }

    pub(super) fn missed_interrupt(&mut self) {
        self.overdue.get_or_insert(0);
    }

    /// Does nothing until a patrol is due.
    pub(super) fn patrol(&mut self, now: Instant, has_failed: impl FnOnce() -> bool) -> Option<Event> {
        if now < self.next_patrol {
            return None;
        }
        self.next_patrol = now + PATROL;
        if has_failed() {
            return (!std::mem::replace(&mut self.has_told_of_crash, true)).then_some(Event::Fatal);
        }
        let overdue = self.overdue?;
        self.overdue = Some(overdue.saturating_add(1));
        (overdue == PATIENCE).then_some(Event::InterruptsLost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_of_interrupts_does_not_delay_the_news_of_a_crash() {
        let start = Instant::now();
        let (mut watchdog, mut checks) = (Watchdog::new(start), 0);
        let news = (1..=1000).filter_map(|ms| {
            watchdog.interrupted();
            let event = watchdog.patrol(start + Duration::from_millis(ms), || {
                checks += 1;
                ms >= 250
            });
            Some((ms, event?))
        });
        assert_eq!(news.collect::<Vec<_>>(), [(300, Event::Fatal)]);
        assert_eq!(checks, 10);
    }
}
