//! The poller's tables: from a CQE to the ledger of its queue.

use std::sync::Arc;

use super::Completion;
use super::cqe::{Cqe, ERROR, Flags, SEND, SEND_IMMEDIATE};
use crate::error::BadCompletion;
use crate::ids::{Qpn, Srqn};
use crate::ledger::{Queue, Route, SendLedger, Taken};
use crate::xrc::{SrqTable, receiving_srq};

struct ByQpn<T>(Vec<Option<T>>);

impl<T> ByQpn<T> {
    #[inline(always)]
    fn get(&self, qpn: Qpn) -> Option<&T> {
        self.0.get(qpn.get() as usize)?.as_ref()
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
    senders: ByQpn<Arc<SendLedger>>,
    receivers: ByQpn<Srqn>,
    cqn: u32,
}

impl Routes {
    pub(super) fn new(cqn: u32) -> Self {
        let (xrc_srqs, plain_srqs) = Default::default();
        Self { xrc_srqs, plain_srqs, senders: ByQpn(Vec::new()), receivers: ByQpn(Vec::new()), cqn }
    }

    /// Routes `queue`'s entries from now on, or with `None` forgets it.
    pub(super) fn set(&mut self, queue: Queue, route: Option<Route>) {
        let (mut receives, mut sends, mut srqn) = (None, None, None);
        match route {
            Some(Route::Receives(returner)) => receives = Some(returner),
            Some(Route::Sends(ledger)) => sends = Some(ledger),
            Some(Route::PlainSrq(number)) => srqn = Some(number),
            None => {}
        }
        match queue {
            Queue::XrcSrq(number) => self.xrc_srqs.set(number, receives),
            Queue::PlainSrq(number) => self.plain_srqs.set(number, receives),
            Queue::Sender(qpn) => self.senders.set(qpn, sends.inspect(|ledger| ledger.clear_stale())),
            Queue::Receiver(qpn) => self.receivers.set(qpn, srqn),
        }
    }

    /// The queue whose request an entry completes.
    pub(super) fn owner(&self, cqe: &Cqe, flags: Flags) -> Option<Queue> {
        if flags.is_send() {
            Some(Queue::Sender(cqe.qpn()))
        } else if let Some(srqn) = receiving_srq(cqe.qpn(), cqe.dword2.get()) {
            Some(Queue::XrcSrq(srqn))
        } else {
            self.receivers.get(cqe.qpn()).copied().map(Queue::PlainSrq)
        }
    }

    /// Checks an entry against its queue's ledger, and frees the request's slot.
    #[inline(always)]
    pub(super) fn complete(&mut self, entry: Entry) -> Result<Completion, BadCompletion> {
        let flags = entry.flags;
        if flags.is_good_receive() {
            return self.receive(entry, false);
        }
        match (flags.is_send(), flags.opcode()) {
            (true, SEND | SEND_IMMEDIATE) => self.send(entry, false),
            (true, ERROR) => self.send(entry, true),
            (false, ERROR) => self.receive(entry, true),
            (_, opcode) => Err(BadCompletion::UnknownOpcode { cqn: self.cqn, opcode }),
        }
    }

    #[inline(always)]
    fn receive(&mut self, entry: Entry, failed: bool) -> Result<Completion, BadCompletion> {
        let (cqn, Entry { qpn, dword2, slot, .. }) = (self.cqn, entry);
        if let Some(srqn) = receiving_srq(qpn, dword2) {
            let taken = self.xrc_srqs.complete(cqn, srqn, slot, !failed)?;
            return Ok(entry.finish(taken, Some(srqn), failed));
        }
        std::hint::cold_path();
        let srqn = *self.receivers.get(qpn).ok_or(BadCompletion::UnknownQp { cqn, qpn: qpn.get() })?;
        Ok(entry.finish(self.plain_srqs.complete(cqn, srqn, slot, true)?, Some(srqn), failed))
    }

    #[inline(always)]
    fn send(&self, entry: Entry, failed: bool) -> Result<Completion, BadCompletion> {
        let (cqn, qpn, index) = (self.cqn, entry.qpn.get(), entry.slot);
        let ledger = self.senders.get(entry.qpn).ok_or(BadCompletion::UnknownQp { cqn, qpn })?;
        let token = ledger.complete(index).ok_or(BadCompletion::NotOutstanding { cqn, qpn, index })?;
        Ok(entry.finish(Taken::Token(token), None, failed))
    }
}

/// A CQE's fields, in registers.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    flags: Flags,
    qpn: Qpn,
    dword2: u32,
    slot: u16,
    byte_count: u32,
    immediate: u32,
    syndromes: (u8, u8),
}

impl Entry {
    #[inline(always)]
    pub(super) fn read(cqe: &Cqe, flags: Flags) -> Self {
        Self {
            flags,
            qpn: cqe.qpn(),
            dword2: cqe.dword2.get(),
            slot: cqe.wqe_index.get(),
            byte_count: cqe.byte_count.get(),
            immediate: cqe.immediate.get(),
            syndromes: (cqe.syndrome, cqe.vendor_syndrome),
        }
    }

    #[inline(always)]
    fn finish(self, taken: Taken, srqn: Option<Srqn>, failed: bool) -> Completion {
        let Self { flags, qpn, slot, immediate, .. } = self;
        let byte_count = if failed || srqn.is_none() { 0 } else { self.byte_count };
        Completion {
            taken,
            qpn,
            srqn,
            flags,
            failure: failed.then_some(self.syndromes),
            slot,
            byte_count,
            immediate,
        }
    }
}
