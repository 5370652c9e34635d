//! Events that wait for their readers.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use super::Event;
use crate::platform::EventCounter;
use crate::sync::lock;

/// So many events can wait, however small the profile.
const LEAST_ROOM: usize = 4096;

struct Backlog {
    events: Mutex<VecDeque<Event>>,
    counter: Arc<dyn EventCounter>,
}

impl Backlog {
    fn push(&self, event: Event, room: usize) {
        let mut events = lock(&self.events);
        let kept = match event {
            // The card's failure comes once, and explains all the rest.
            Event::Fatal | Event::Lost(_) => event,
            _ if events.len() >= room => Event::Lost(1),
            _ => event,
        };
        match (events.back_mut(), kept) {
            (Some(Event::Lost(count)), Event::Lost(more)) => *count += more,
            _ => events.push_back(kept),
        }
        self.counter.add(1);
    }

    /// What tells it from the others for as long as it lives.
    fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

/// The backlogs of a device's live streams.
pub(super) struct Readers {
    backlogs: Mutex<BTreeMap<usize, Arc<Backlog>>>,
    room: usize,
}

impl Readers {
    /// Each reader has room for a burst of so many events.
    pub(super) fn new(burst: u32) -> Arc<Self> {
        Arc::new(Self { backlogs: Mutex::default(), room: LEAST_ROOM.max(burst as usize) })
    }

    pub(super) fn stream(self: &Arc<Self>, counter: Arc<dyn EventCounter>) -> EventStream {
        let backlog = Arc::new(Backlog { events: Mutex::default(), counter });
        lock(&self.backlogs).insert(backlog.key(), backlog.clone());
        EventStream { backlog, readers: self.clone() }
    }

    pub(super) fn push(&self, event: Event) {
        lock(&self.backlogs).values().for_each(|backlog| backlog.push(event, self.room));
    }
}

/// One reader's copy of a device's events. [`Device::event_stream`](crate::Device::event_stream) gives it.
///
/// Its descriptor is readable while an event waits; do not read that. It does not keep the device open.
pub struct EventStream {
    backlog: Arc<Backlog>,
    readers: Arc<Readers>,
}

impl EventStream {
    /// Takes the oldest event, if there is one. As many wait as for [`Device::next_event`](crate::Device::next_event).
    pub fn next_event(&self) -> Option<Event> {
        let mut events = lock(&self.backlog.events);
        if events.len() <= 1 {
            self.backlog.counter.take();
            // The memory of a burst goes with its last event.
            events.shrink_to(16);
        }
        events.pop_front()
    }
}

impl AsFd for EventStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.backlog.counter.as_fd()
    }
}

impl Drop for EventStream {
    fn drop(&mut self) {
        lock(&self.readers.backlogs).remove(&self.backlog.key());
    }
}

debug_by!(EventStream:);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::linux::EventFd;

    #[test]
    fn a_dropped_stream_and_a_collected_burst_leave_nothing() {
        let readers = Readers::new(0);
        let stream = readers.stream(Arc::new(EventFd::new().unwrap()));
        (0..100).for_each(|_| drop(readers.stream(Arc::new(EventFd::new().unwrap()))));
        assert_eq!(lock(&readers.backlogs).len(), 1);
        (0..1000).for_each(|_| readers.push(Event::PortChanged(1)));
        assert_eq!(std::iter::from_fn(|| stream.next_event()).count(), 1000);
        assert!(lock(&stream.backlog.events).capacity() < 100);
    }

    #[test]
    fn a_full_backlog_counts_every_loss_and_still_takes_a_crash() {
        let readers = Readers::new(5000);
        let stream = readers.stream(Arc::new(EventFd::new().unwrap()));
        (0..5003).for_each(|_| readers.push(Event::PortChanged(1)));
        [Event::Lost(4), Event::Fatal].into_iter().for_each(|event| readers.push(event));
        let events: Vec<_> = std::iter::from_fn(|| stream.next_event()).collect();
        assert_eq!(events[4999..], [Event::PortChanged(1), Event::Lost(7), Event::Fatal]);
    }
}
