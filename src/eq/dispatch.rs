//! Where each EQE goes: to the processes that hold its object, or if it has none to all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::eqe::Report;
use super::queue::EventQueue;
use crate::error::{Error, Result};
use crate::event::{Event, Listeners, PortChanges};
use crate::icm::Layout;
use crate::ids::Qpn;
use crate::platform::EventCounter;
use crate::snapshot::Subject;

/// The session of the owner's own process. It also gets the events of objects that nobody holds.
pub(crate) const OWNER_SESSION: u64 = 0;

const MOST_EARLY: usize = 4096;

/// An object's kind and number, a session, and the handle by which that holds it.
pub(crate) type Holder = (Subject, u32, u64, u64);

/// What is known of one QP's last-WQE event.
#[derive(Default)]
struct LastWqe {
    has_come: bool,
    /// The driver has caused it, so the user does not hear of it.
    is_claimed: bool,
}

#[derive(Default)]
pub(crate) struct Dispatch {
    pub(crate) sessions: BTreeMap<u64, Arc<Listeners>>,
    /// What came during bring-up, before anybody listened.
    early: Vec<Event>,
    pub(crate) holders: BTreeSet<Holder>,
    /// By CQ number.
    comp_channels: BTreeMap<u32, Arc<dyn EventCounter>>,
    last_wqes: BTreeMap<Qpn, LastWqe>,
    pub(crate) port_changes: BTreeMap<u8, PortChanges>,
    /// The token and status of the last command that reported by event.
    pub(super) last_command: Option<(u16, u8)>,
    /// The firmware's requests for work that nobody has taken up.
    pub(super) op_requests: u32,
}

impl Dispatch {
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
                self.comp_channels.get(&cqn).iter().for_each(|counter| counter.add(1))
            }
            Report::Request => self.op_requests = self.op_requests.saturating_add(1),
            Report::PortChanged(port, new) => {
                let all = self.port_changes.entry(port).or_default();
                (all.lid, all.gids) = (all.lid + new.lid, all.gids + new.gids);
                (all.pkeys, all.reregistrations) =
                    (all.pkeys + new.pkeys, all.reregistrations + new.reregistrations);
                self.announce(Event::PortChanged(port));
            }
            Report::Event(event) => self.announce(event),
        }
    }

    pub(crate) fn announce(&mut self, event: Event) {
        if let Event::LastReceiveTaken(qpn) = event
            && let Some(last_wqe) = self.last_wqes.get_mut(&qpn)
        {
            last_wqe.has_come = true;
            if last_wqe.is_claimed {
                return;
            }
        }
        log::log!(event.level(), "{event}");
        let Some((kind, number)) = object_of(event) else {
            self.early.extend((self.sessions.is_empty() && self.early.len() < MOST_EARLY).then_some(event));
            return self.sessions.values().for_each(|listeners| listeners.announce(event));
        };
        let holders = self.holders.range((kind, number, 0, 0)..=(kind, number, u64::MAX, u64::MAX));
        let mut sessions: BTreeSet<_> = holders.map(|&(_, _, session, _)| session).collect();
        sessions.extend(sessions.is_empty().then_some(OWNER_SESSION));
        sessions
            .iter()
            .filter_map(|id| self.sessions.get(id))
            .for_each(|listeners| listeners.announce(event));
    }

    pub(crate) fn add_session(&mut self, id: u64, listeners: Arc<Listeners>) {
        std::mem::take(&mut self.early).into_iter().for_each(|event| listeners.announce(event));
        self.sessions.insert(id, listeners);
    }

    /// From now on, each completion event of the CQ adds 1 to `counter`.
    pub(crate) fn watch_cq(&mut self, cqn: u32, counter: Arc<dyn EventCounter>) -> Result<()> {
        // With no more than this, the queues for completions cannot overrun.
        if self.comp_channels.len() >= (Layout::MAX_EQ_ENTRIES - super::queue::SPARE_ENTRIES) as usize {
            return Err(Error::Exhausted {
                what: "places in the event queues",
                fix: "at most 130944 CQs can wait for events; poll the others",
            });
        }
        self.comp_channels.insert(cqn, counter);
        Ok(())
    }

    pub(crate) fn forget_cq(&mut self, cqn: u32) {
        self.comp_channels.remove(&cqn);
    }

    /// From now on, notes whether the QP's last-WQE event has come. An earlier one does not count.
    pub(crate) fn track_last_wqe(&mut self, qpn: Qpn) {
        self.last_wqes.insert(qpn, LastWqe::default());
    }

    /// Whether that event has come. If not, it will be noted but not announced.
    pub(crate) fn claim_last_wqe(&mut self, qpn: Qpn) -> bool {
        let last_wqe = self.last_wqes.entry(qpn).or_default();
        last_wqe.is_claimed = true;
        last_wqe.has_come
    }

    pub(crate) fn forget_last_wqe(&mut self, qpn: Qpn) {
        self.last_wqes.remove(&qpn);
    }
}

fn object_of(event: Event) -> Option<(Subject, u32)> {
    match event {
        Event::Established(qpn)
        | Event::SendQueueDrained(qpn)
        | Event::LastReceiveTaken(qpn)
        | Event::QpError(qpn, _) => Some((Subject::Qp, qpn.get())),
        Event::SrqLimit(srqn) | Event::SrqError(srqn) => Some((Subject::Srq, srqn.get())),
        Event::CqOverrun(cqn) | Event::CqAccessError(cqn) => Some((Subject::Cq, cqn)),
        _ => None,
    }
}
