//! Where the entries of the event queues go.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use super::backlog::Backlog;
use super::event::Report;
use super::queue::EventQueue;
use super::{Event, Signal};

#[derive(Default)]
pub(super) struct Recipients {
    pub(super) readers: Vec<Weak<Backlog>>,
    /// By CQ number.
    pub(super) waiters: HashMap<u32, Arc<Signal>>,
    /// The ports that the user's QPs have been on. Another port's link is no waiter's concern.
    pub(super) used_ports: BTreeSet<u8>,
    /// The token and status of the last command that reported by event.
    pub(super) last_command: Option<(u16, u8)>,
}

impl Recipients {
    /// Says whether there were any entries.
    pub(super) fn drain(&mut self, queues: &mut [EventQueue]) -> bool {
        let mut found = false;
        for queue in queues {
            found |= queue.drain(|report| match report {
                Report::CommandDone { token, status } => self.last_command = Some((token, status)),
                Report::Completion { cqn } => {
                    self.waiters.get(&cqn).iter().for_each(|signal| signal.raise_for_event())
                }
                Report::Event(event) => self.announce(event),
            });
        }
        found
    }

    pub(super) fn announce(&mut self, event: Event) {
        log::debug!("{event:?}");
        self.readers.retain(|reader| reader.upgrade().inspect(|backlog| backlog.push(event)).is_some());
        let waiters = self.waiters.values();
        match event {
            Event::PortDown(port) if !self.used_ports.contains(&port) => {}
            Event::Fatal | Event::InterruptsLost | Event::PortDown(_) => {
                waiters.for_each(|signal| signal.disturb(event))
            }
            Event::PortActive(port) => waiters.for_each(|signal| signal.outdate(Event::PortDown(port))),
            _ => {}
        }
    }
}
