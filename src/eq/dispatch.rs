//! Where the entries of the event queues go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::backlog::Readers;
use super::event::Report;
use super::queue::EventQueue;
use super::{Event, Signal};
use crate::ids::Qpn;

/// What is known of one QP's last-WQE event.
#[derive(Default)]
pub(super) struct LastWqe {
    pub(super) has_come: bool,
    /// The driver has caused it, so the user does not hear of it.
    pub(super) is_claimed: bool,
}

pub(super) struct Recipients {
    pub(super) readers: Arc<Readers>,
    /// By CQ number.
    pub(super) waiters: BTreeMap<u32, Arc<Signal>>,
    /// The ports that the user's QPs have been on. Another port's link is no waiter's concern.
    pub(super) used_ports: BTreeSet<u8>,
    pub(super) last_wqes: BTreeMap<Qpn, LastWqe>,
    /// The token and status of the last command that reported by event.
    pub(super) last_command: Option<(u16, u8)>,
    /// The firmware's requests for work that nobody has taken up.
    pub(super) requests: u32,
}

impl Recipients {
    pub(super) fn new(readers: Arc<Readers>) -> Self {
        let (waiters, used_ports, last_wqes) = Default::default();
        Self { readers, waiters, used_ports, last_wqes, last_command: None, requests: 0 }
    }

    /// Says whether there were any entries. Bit `i` of `fired` is set if queue `i` has interrupted.
    ///
    /// An interrupt disarms its queue, also when another thread has taken the entry that it was for.
    pub(super) fn drain(&mut self, queues: &mut [EventQueue], fired: u128) -> bool {
        let mut found = false;
        for (index, queue) in queues.iter_mut().enumerate() {
            let had_entries = queue.drain(|report| self.deliver(report));
            if had_entries || fired >> index & 1 != 0 {
                queue.arm();
            }
            if queue.take_overrun() {
                self.announce(Event::Lost(1));
            }
            found |= had_entries;
        }
        found
    }

    fn deliver(&mut self, report: Report) {
        match report {
            Report::CommandDone { token, status } => self.last_command = Some((token, status)),
            Report::Completion { cqn } => {
                self.waiters.get(&cqn).iter().for_each(|signal| signal.raise_for_event())
            }
            Report::Request => self.requests = self.requests.saturating_add(1),
            Report::Event(event) => self.announce(event),
        }
    }

    pub(super) fn announce(&mut self, event: Event) {
        if let Event::LastReceiveTaken(qpn) = event
            && let Some(last_wqe) = self.last_wqes.get_mut(&qpn)
        {
            last_wqe.has_come = true;
            if last_wqe.is_claimed {
                return;
            }
        }
        log::log!(event.level(), "{event}");
        self.readers.push(event);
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
