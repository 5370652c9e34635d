//! The poller's tables: from a CQE to the ledger of its queue.

use std::sync::Arc;

use super::Completion;
use super::completion::Outcome;
use super::cqe::{ERROR, Entry, RECEIVE_INVALIDATE, RECEIVE_WRITE};
use crate::error::BadCompletion;
use crate::ids::Qpn;
use crate::ledger::{OrderedLedger, Queue, Receiver, Route, Supply, Taken};
use crate::qp::opcode;
use crate::xrc::{SrqTable, receiving_srq};

struct ByQpn<T>(Vec<Option<T>>);

impl<T> ByQpn<T> {
    #[inline(always)]
    fn get(&self, qpn: Qpn) -> Option<&T> {
        self.0.get(qpn.get() as usize)?.as_ref()
    }

    fn iter(&self) -> impl Iterator<Item = (Qpn, &T)> {
        (0..).zip(&self.0).filter_map(|(index, value)| Some((Qpn::from_word(index), value.as_ref()?)))
    }

    fn set(&mut self, qpn: Qpn, value: Option<T>) {
        let index = qpn.get() as usize;
        if value.is_some() && index >= self.0.len() {
            self.0.resize_with(index + 1, || None);
        }
        if let Some(entry) = self.0.get_mut(index) {
            *entry = value;
        }
    }
}

pub(super) struct Routes {
    pub(super) xrc_srqs: SrqTable,
    /// Apart from the XRC ones, so that no XRC receive can name one.
    plain_srqs: SrqTable,
    senders: ByQpn<Arc<OrderedLedger>>,
    receivers: ByQpn<Receiver>,
    cqn: u32,
}

impl Routes {
    pub(super) fn new(cqn: u32) -> Self {
        let (xrc_srqs, plain_srqs) = Default::default();
        Self { xrc_srqs, plain_srqs, senders: ByQpn(Vec::new()), receivers: ByQpn(Vec::new()), cqn }
    }

    /// Routes `queue`'s entries from now on, or with `None` forgets it.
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
            Queue::Sender(qpn) => self.senders.set(qpn, sender),
            Queue::Receiver(qpn) | Queue::SrqUser(qpn) => self.receivers.set(qpn, receiver),
        }
    }

    /// Ends every outstanding request, and gives their tokens. Those of a QP's queue are in order.
    pub(super) fn flush(&mut self) -> Vec<(Queue, u64)> {
        let mut all = Vec::new();
        for (qpn, ledger) in self.senders.iter() {
            all.extend(ledger.flush().map(|token| (Queue::Sender(qpn), token)));
        }
        for (qpn, receiver) in self.receivers.iter() {
            if let Supply::Own(ledger) = &receiver.supply {
                all.extend(ledger.flush().map(|token| (Queue::Receiver(qpn), token)));
            }
        }
        for (srqn, srq) in self.plain_srqs.srqs() {
            all.extend(srq.flush().map(|token| (Queue::PlainSrq(srqn), token)));
        }
        for (srqn, srq) in self.xrc_srqs.srqs() {
            all.extend(srq.flush().map(|token| (Queue::XrcSrq(srqn), token)));
        }
        all
    }

    /// The queue whose request an entry completes.
    pub(super) fn owner(&self, entry: &Entry) -> Queue {
        if entry.flags.is_send() {
            Queue::Sender(entry.qpn)
        } else if let Some(srqn) = receiving_srq(entry.qpn, entry.dword2) {
            Queue::XrcSrq(srqn)
        } else if let Some(&Receiver { supply: Supply::Srq(srqn), .. }) = self.receivers.get(entry.qpn) {
            Queue::PlainSrq(srqn)
        } else {
            Queue::Receiver(entry.qpn)
        }
    }

    /// Checks an entry against its queue's ledger, and frees the request's slot.
    #[inline(always)]
    pub(super) fn complete(&mut self, entry: Entry) -> Result<Completion, BadCompletion> {
        let flags = entry.flags;
        if flags.is_good_receive() {
            return self.receive(entry, Outcome::Received);
        }
        // Every receive has a CQE, but most sends are unsignaled.
        std::hint::cold_path();
        match (flags.is_send(), flags.opcode()) {
            (true, ERROR) => self.send(entry, Outcome::Failed),
            (true, code) if opcode::is_known(code) => self.send(entry, Outcome::Sent),
            (false, ERROR) => self.receive(entry, Outcome::Failed),
            (false, RECEIVE_WRITE | RECEIVE_INVALIDATE) => self.receive(entry, Outcome::Received),
            (_, opcode) => Err(BadCompletion::UnknownOpcode { cqn: self.cqn, opcode }),
        }
    }

    #[inline(always)]
    fn receive(&mut self, entry: Entry, mut outcome: Outcome) -> Result<Completion, BadCompletion> {
        let (cqn, Entry { qpn, dword2, slot, .. }) = (self.cqn, entry);
        if let Some(srqn) = receiving_srq(qpn, dword2) {
            let taken = self.xrc_srqs.complete(cqn, srqn, slot, outcome != Outcome::Failed)?;
            return Ok(Completion { entry, taken, srqn: Some(srqn), outcome });
        }
        std::hint::cold_path();
        let receiver = self.receivers.get(qpn).ok_or(BadCompletion::UnknownQp { cqn, qpn: qpn.get() })?;
        if receiver.takes_datagrams && outcome == Outcome::Received {
            outcome = Outcome::ReceivedDatagram;
        }
        let (taken, srqn) = match receiver.supply {
            Supply::Srq(srqn) => (self.plain_srqs.complete(cqn, srqn, slot, true)?, Some(srqn)),
            // Linux does not read the index of such an entry, so nothing shows that it is valid.
            Supply::Own(ref ledger) => {
                let unexpected = BadCompletion::NotOutstanding { cqn, qpn: qpn.get(), index: slot };
                (Taken::Token(ledger.complete_oldest().ok_or(unexpected)?), None)
            }
        };
        Ok(Completion { entry, taken, srqn, outcome })
    }

    #[inline(always)]
    fn send(&self, entry: Entry, outcome: Outcome) -> Result<Completion, BadCompletion> {
        let (cqn, qpn, index) = (self.cqn, entry.qpn.get(), entry.slot);
        let ledger = self.senders.get(entry.qpn).ok_or(BadCompletion::UnknownQp { cqn, qpn })?;
        if outcome == Outcome::Failed {
            ledger.note_failure();
        }
        let token = ledger.complete(index).ok_or(BadCompletion::NotOutstanding { cqn, qpn, index })?;
        Ok(Completion { entry, taken: Taken::Token(token), srqn: None, outcome })
    }
}
