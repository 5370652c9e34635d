//! Where the entries of the event queues go.

use std::collections::HashMap;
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
    /// The token and status of the last command that reported by event.
    pub(super) last_command: Option<(u16, u8)>,
}

impl Recipients {
    pub(super) fn drain(&mut self, queues: &mut [EventQueue]) {
        for queue in queues {
            queue.drain(|report| match report {
                Report::CommandDone { token, status } => self.last_command = Some((token, status)),
                Report::Completion { cqn } => {
                    self.waiters.get(&cqn).iter().for_each(|signal| signal.raise_for_event())
                }
                Report::Event(event) => self.announce(event),
            });
        }
    }

    pub(super) fn announce(&mut self, event: Event) {
        log::debug!("{event:?}");
        self.readers.retain(|reader| reader.upgrade().inspect(|backlog| backlog.push(event)).is_some());
        if event == Event::Fatal {
            self.waiters.values().for_each(|signal| signal.wake());
        }
    }
}
