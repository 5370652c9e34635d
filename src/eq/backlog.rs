//! Events that wait for one reader.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};

use super::{Event, Signal};
use crate::error::Result;
use crate::sync::lock;

/// How many events wait before further ones are dropped.
const MOST: usize = 4096;

pub(super) struct Backlog {
    events: Mutex<VecDeque<Event>>,
    signal: Signal,
}

impl Backlog {
    pub(super) fn push(&self, event: Event) {
        let mut events = lock(&self.events);
        let full = events.len() >= MOST;
        match events.back_mut() {
            Some(Event::Lost(count)) if full => *count += 1,
            _ => events.push_back(if full { Event::Lost(1) } else { event }),
        }
        self.signal.wake();
    }
}

/// One reader's copy of a device's events. [`Device::event_stream`](crate::Device::event_stream) gives it.
///
/// Its descriptor is readable while an event waits; do not read that. It does not keep the device open.
pub struct EventStream(Arc<Backlog>);

impl EventStream {
    pub(super) fn new() -> Result<Self> {
        Ok(Self(Arc::new(Backlog { events: Mutex::default(), signal: Signal::new()? })))
    }

    pub(super) fn feed(&self) -> Weak<Backlog> {
        Arc::downgrade(&self.0)
    }

    /// Takes the oldest event, if there is one. Up to 4096 wait.
    pub fn next_event(&self) -> Option<Event> {
        let mut events = lock(&self.0.events);
        if events.len() <= 1 {
            self.0.signal.clear();
        }
        events.pop_front()
    }
}

impl AsFd for EventStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.signal.as_fd()
    }
}

debug_by!(EventStream:);
