//! Where the entries of the event queues go.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::event::Report;
use super::queue::EventQueue;
use super::{Event, Signal};

/// How many events wait for the user before further ones are dropped.
const BACKLOG: usize = 4096;

pub(super) struct Recipients {
    pub(super) backlog: VecDeque<Event>,
    /// Raised when the backlog grows.
    backlog_signal: Arc<Signal>,
    /// By CQ number.
    pub(super) waiters: HashMap<u32, Arc<Signal>>,
    /// The token and status of the last command that reported by event.
    pub(super) last_command: Option<(u16, u8)>,
}

impl Recipients {
    pub(super) fn new(backlog_signal: Arc<Signal>) -> Self {
        Self { backlog: VecDeque::new(), backlog_signal, waiters: HashMap::new(), last_command: None }
    }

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
        let full = self.backlog.len() >= BACKLOG;
        match self.backlog.back_mut() {
            Some(Event::Lost(count)) if full => *count += 1,
            _ => self.backlog.push_back(if full { Event::Lost(1) } else { event }),
        }
        self.backlog_signal.wake();
        if event == Event::Fatal {
            self.waiters.values().for_each(|signal| signal.wake());
        }
    }
}
