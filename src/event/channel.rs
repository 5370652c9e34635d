//! A completion channel: how a completion event reaches the thread that waits on its CQ.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::Event;
use crate::platform::EventCounter;
use crate::sync::lock;

/// The owner adds 1 to the counter for each completion event. Any other wake-up adds this, and so is not counted.
const NO_EVENT: u64 = 1 << 32;

pub(crate) struct CompChannel {
    counter: Arc<dyn EventCounter>,
    events: AtomicU32,
    /// An event that may keep the completion from ever coming, and whether its cause lasts.
    obstacle: Mutex<Option<(Event, bool)>>,
}

impl CompChannel {
    pub(super) fn new(counter: Arc<dyn EventCounter>) -> Self {
        Self { counter, events: AtomicU32::new(0), obstacle: Mutex::default() }
    }

    pub(super) fn interrupt(&self, obstacle: Event) {
        *lock(&self.obstacle) = Some((obstacle, true));
        self.counter.add(NO_EVENT);
    }

    pub(super) fn note_end_of(&self, obstacle: Event) {
        lock(&self.obstacle)
            .iter_mut()
            .filter(|(known, _)| *known == obstacle)
            .for_each(|(_, lasts)| *lasts = false);
    }

    /// A link that has come back ends only a wait that was under way while it was down.
    pub(crate) fn take_obstacle(&self, has_slept: bool) -> Option<Event> {
        lock(&self.obstacle).take().filter(|&(_, lasts)| lasts || has_slept).map(|(obstacle, _)| obstacle)
    }

    /// Makes the descriptor unreadable, and says whether a completion event has come since the last time.
    pub(crate) fn clear(&self) -> bool {
        let events = self.counter.take() as u32;
        self.events.fetch_add(events, Relaxed);
        events != 0
    }

    /// How many completion events there had been at the last [`CompChannel::clear`].
    pub(crate) fn events(&self) -> u32 {
        self.events.load(Relaxed)
    }
}

impl AsFd for CompChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.counter.as_fd()
    }
}
