//! All in one process who want to hear of a device's asynchronous events.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use super::stream::Readers;
use super::{CompChannel, Event, EventStream};
use crate::platform::EventCounter;
use crate::sync::lock;

#[derive(Default)]
struct Waiters {
    /// By address. Those with `true` wait on a CQ.
    channels: BTreeMap<usize, (Arc<CompChannel>, bool)>,
    /// The ports that the user's QPs have been on. Another port's link is no waiter's concern.
    used_ports: BTreeSet<u8>,
}

pub(crate) struct Listeners {
    readers: Arc<Readers>,
    waiters: Mutex<Waiters>,
}

impl Listeners {
    /// Each stream has room for a burst of so many events.
    pub(crate) fn new(burst: u32) -> Arc<Self> {
        Arc::new(Self { readers: Readers::new(burst), waiters: Mutex::default() })
    }

    pub(crate) fn stream(&self, counter: Arc<dyn EventCounter>) -> EventStream {
        self.readers.stream(counter)
    }

    /// Wakes `counter` when the card fails, and for a CQ also when a link or the interrupts do.
    pub(crate) fn subscribe(self: &Arc<Self>, counter: Arc<dyn EventCounter>, is_cq: bool) -> Subscription {
        let channel = Arc::new(CompChannel::new(counter));
        lock(&self.waiters).channels.insert(Arc::as_ptr(&channel).addr(), (channel.clone(), is_cq));
        Subscription { channel, listeners: self.clone() }
    }

    /// From now on, losing this port's link wakes those who wait on a CQ.
    pub(crate) fn watch_port(&self, port: u8) {
        lock(&self.waiters).used_ports.insert(port);
    }

    pub(crate) fn announce(&self, event: Event) {
        self.readers.push(event);
        let Waiters { channels, used_ports } = &*lock(&self.waiters);
        let concerned = channels.values().filter(|(_, is_cq)| *is_cq || event == Event::Fatal);
        match event {
            Event::PortDown(port) if !used_ports.contains(&port) => {}
            Event::Fatal | Event::InterruptsLost | Event::PortDown(_) => {
                concerned.for_each(|(channel, _)| channel.interrupt(event))
            }
            Event::PortActive(port) => {
                concerned.for_each(|(channel, _)| channel.note_end_of(Event::PortDown(port)))
            }
            _ => {}
        }
    }
}

/// A channel that hears of failures until this is dropped.
pub(crate) struct Subscription {
    channel: Arc<CompChannel>,
    listeners: Arc<Listeners>,
}

impl Deref for Subscription {
    type Target = CompChannel;

    fn deref(&self) -> &CompChannel {
        &self.channel
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        lock(&self.listeners.waiters).channels.remove(&Arc::as_ptr(&self.channel).addr());
    }
}
