//! The poller's tables: from a CQE to the ledger of its queue.

use std::sync::Arc;

use super::Completion;
use super::completion::Outcome;
use super::cqe::{self, ERROR, Entry, Flags, RECEIVE_INVALIDATE, RECEIVE_WRITE};
use crate::error::BadCompletion;
use crate::ids::Qpn;
use crate::ledger::{CqeBytes, CqeCopy, OrderedLedger, Queue, Receiver, Route, SrqUser, Taken, Unpolled};
use crate::qp::opcode;
use crate::table::Table;
use crate::xrc::{SrqTable, receiving_srq};

/// The queue that a CQE names.
pub(crate) fn queue_of(cqe: &CqeBytes) -> Queue {
    let entry = Entry::parse(cqe);
    match receiving_srq(entry.qpn, entry.dword2) {
        _ if entry.flags.is_send() => Queue::Sender(entry.qpn),
        Some(srqn) => Queue::XrcSrq(srqn),
        None => Queue::Receiver(entry.qpn),
    }
}

#[derive(Default)]
pub(super) struct Routes {
    pub(super) xrc_srqs: SrqTable,
    /// Apart from the XRC ones, so that no XRC receive can name one.
    plain_srqs: SrqTable,
    senders: Table<Option<Arc<OrderedLedger>>>,
    receivers: Table<Option<Receiver>>,
    cqn: u32,
}

impl Routes {
    pub(super) fn new(cqn: u32) -> Self {
        Self { cqn, ..Self::default() }
    }

    /// Routes `queue`'s CQEs from now on, or with `None` forgets it.
    pub(super) fn set(&mut self, queue: Queue, route: Option<Route>) {
        let (mut srq, mut sender, mut receiver) = (None, None, None);
        match route {
            Some(Route::Srq(returner)) => srq = Some(returner),
            Some(Route::Sender(ledger)) => sender = Some(ledger),
            Some(Route::Receiver(route)) => receiver = Some(route),
            None => {}
        }
        match queue {
            Queue::XrcSrq(srqn) => self.xrc_srqs.set(srqn, srq),
            Queue::PlainSrq(srqn) => self.plain_srqs.set(srqn, srq),
            Queue::Sender(qpn) => self.senders.set(qpn.get(), sender.map(Some)),
            Queue::Receiver(qpn) => self.receivers.set(qpn.get(), receiver.map(Some)),
        }
    }

    /// Writes a flushed CQE for each outstanding request, for a card that has failed and never will. Linux's
    /// `mlx4_ib_poll_sw_comp` does this for QPs; here SRQs return their tokens too.
    pub(super) fn flush(&self, into: &mut Unpolled) {
        let senders = self.senders.iter().filter_map(|(qpn, ledger)| Some((qpn, true, ledger.as_ref()?)));
        let receivers = self.receivers.iter().filter_map(|(qpn, receiver)| match receiver {
            Some(Receiver::Own { ledger, .. }) => Some((qpn, false, ledger)),
            _ => None,
        });
        for (qpn, is_send, ledger) in senders.chain(receivers) {
            for cqe in ledger.outstanding_indices().map(|index| cqe::flushed(qpn, is_send, index)) {
                into.push(queue_of(&cqe), cqe);
            }
        }
        let plain = self.plain_srqs.srqs().map(|(srqn, srq)| (Queue::PlainSrq(srqn), srq));
        for (queue, srq) in plain.chain(self.xrc_srqs.srqs().map(|(srqn, srq)| (Queue::XrcSrq(srqn), srq))) {
            srq.slots_with_tokens().for_each(|slot| into.push(queue, cqe::flushed(0, false, slot)));
        }
    }

    /// Checks a CQE against its queue's ledger, and frees the request's slot.
    #[inline(always)]
    pub(super) fn complete(&mut self, entry: Entry) -> Result<Completion, BadCompletion> {
        if entry.flags.is_good_receive() {
            return self.receive(entry, Outcome::Received);
        }
        // Every receive has a CQE, but most sends are unsignaled.
        std::hint::cold_path();
        let outcome = self.outcome(entry.flags)?;
        if entry.flags.is_send() { self.send(entry, outcome) } else { self.receive(entry, outcome) }
    }

    /// The same for a copy, which knows its SRQ even if the CQE does not say.
    pub(super) fn complete_copy(&mut self, copy: &CqeCopy) -> Result<Completion, BadCompletion> {
        let entry = Entry::parse(&copy.bytes);
        let outcome = self.outcome(entry.flags)?.of_datagram(copy.is_datagram);
        let (table, srqn) = match copy.queue {
            Queue::XrcSrq(srqn) => (&mut self.xrc_srqs, srqn),
            Queue::PlainSrq(srqn) => (&mut self.plain_srqs, srqn),
            Queue::Sender(_) | Queue::Receiver(_) => return self.complete(entry),
        };
        Ok(Completion {
            entry,
            taken: table.complete(self.cqn, srqn, entry.slot)?,
            srqn: Some(srqn),
            outcome,
        })
    }

    #[inline(always)]
    fn outcome(&self, flags: Flags) -> Result<Outcome, BadCompletion> {
        match (flags.is_send(), flags.opcode()) {
            (_, ERROR) => Ok(Outcome::Failed),
            (true, code) if opcode::is_known(code) => Ok(Outcome::Sent),
            (false, RECEIVE_WRITE..=RECEIVE_INVALIDATE) => Ok(Outcome::Received),
            (_, opcode) => Err(BadCompletion::UnknownOpcode { cqn: self.cqn, opcode }),
        }
    }

    #[inline(always)]
    fn receive(&mut self, entry: Entry, outcome: Outcome) -> Result<Completion, BadCompletion> {
        let (cqn, Entry { qpn, dword2, slot, .. }) = (self.cqn, entry);
        if let Some(srqn) = receiving_srq(qpn, dword2) {
            let taken = self.xrc_srqs.complete(cqn, srqn, slot)?;
            return Ok(Completion { entry, taken, srqn: Some(srqn), outcome });
        }
        std::hint::cold_path();
        let (taken, srqn, takes_datagrams) = match *find(&mut self.receivers, cqn, qpn)? {
            Receiver::Srq(SrqUser { srqn, takes_datagrams }) => {
                (self.plain_srqs.complete(cqn, srqn, slot)?, Some(srqn), takes_datagrams)
            }
            // Linux does not read the index of such a CQE, so nothing shows that it is valid.
            Receiver::Own { ref ledger, takes_datagrams } => {
                let unexpected = BadCompletion::NotOutstanding { cqn, qpn: qpn.get(), index: slot };
                (Taken::Token(ledger.complete_oldest().ok_or(unexpected)?), None, takes_datagrams)
            }
        };
        Ok(Completion { entry, taken, srqn, outcome: outcome.of_datagram(takes_datagrams) })
    }

    #[inline(always)]
    fn send(&mut self, entry: Entry, outcome: Outcome) -> Result<Completion, BadCompletion> {
        let (cqn, qpn, index) = (self.cqn, entry.qpn.get(), entry.slot);
        let ledger = find(&mut self.senders, cqn, entry.qpn)?;
        if outcome == Outcome::Failed {
            ledger.note_failure();
        }
        let token = ledger.complete(index).ok_or(BadCompletion::NotOutstanding { cqn, qpn, index })?;
        Ok(Completion { entry, taken: Taken::Token(token), srqn: None, outcome })
    }
}

#[inline(always)]
fn find<T>(table: &mut Table<Option<T>>, cqn: u32, qpn: Qpn) -> Result<&T, BadCompletion> {
    let found = table.get_mut(qpn.get()).and_then(|route| route.as_ref());
    found.ok_or(BadCompletion::UnknownQp { cqn, qpn: qpn.get() })
}
