//! Polling: reading the next CQE in place, finding its queue, and freeing its request's slot.

use std::sync::Arc;

use super::Completion;
use super::completion::Outcome;
use super::cqe::{self, ERROR, Entry, Flags, GOOD_RECEIVE, RECEIVE, RECEIVE_INVALIDATE, RECEIVE_WRITE};
use crate::dma::{DoorbellRecord, EntryRing, barrier};
use crate::error::BadCompletion;
use crate::ids::{MASK_24, Qpn, Srqn};
use crate::qp::opcode;
use crate::sync::lock;
use crate::table::Table;
use crate::wq::{
    Attachments, Attention, CqeBytes, Locked, Queue, Receiver, Route, SharedCompleter, SrqUser, Taken,
    Unpolled, WrIds,
};
use crate::xrc::{SrqTable, receiving_srq};

/// The queue that a CQE names.
pub(crate) fn queue_of(cqe: &CqeBytes) -> Queue {
    let entry = Entry::parse(cqe);
    match receiving_srq(entry.qpn(), entry.rqpn_or_srqn()) {
        _ if entry.flags.is_send() => Queue::Sender(entry.qpn()),
        Some(srqn) => Queue::XrcSrq(srqn),
        None => Queue::Receiver(entry.qpn()),
    }
}

/// Gives the `wr_id`.
#[inline(never)]
fn complete_shared(srq: &SharedCompleter, slot: u16) -> Option<u64> {
    lock(srq).complete(slot).map(|taken| taken.wr_id)
}

/// Gives the entries before `index` back to the card. This comes before their slots are freed, and not once a batch: a
/// slot that is posted and completes again must find the room that its queue has claimed.
#[inline(always)]
pub(super) fn give_back(record: &DoorbellRecord, index: u32) {
    // The card may overwrite an entry as soon as it sees the index pass it.
    barrier::after_reads();
    record.set(index);
    barrier::after_writes();
}

/// So many entries are prefetched for together, which spreads the cost of finding them in the ring.
const GROUP: u32 = 16;

/// With a backlog over many SRQs, overlaps the cache misses of later entries with the work on the one at `index`. Says
/// after how many entries it must be called again.
#[inline(always)]
pub(super) fn look_ahead(ring: &EntryRing, index: u32, srqs: &SrqTable) -> usize {
    if index.is_multiple_of(GROUP) {
        prefetch_groups(ring, index, srqs);
    }
    (GROUP - index % GROUP) as usize
}

/// Out of line, it has the registers to itself.
#[inline(never)]
fn prefetch_groups(ring: &EntryRing, index: u32, srqs: &SrqTable) {
    const DISTANCE: u32 = 16;
    // If one is no XRC receive, a prefetch is wasted.
    let mut run = ring.run(index.wrapping_add(2 * DISTANCE), GROUP as usize, GOOD_RECEIVE);
    while let Some(entry) = Entry::next_of(&run) {
        srqs.prefetch_entry(Srqn::from_word(entry.rqpn_or_srqn()));
        run.advance();
    }
    let mut run = ring.run(index.wrapping_add(DISTANCE), GROUP as usize, GOOD_RECEIVE);
    while let Some(entry) = Entry::next_of(&run) {
        srqs.prefetch_slot(Srqn::from_word(entry.rqpn_or_srqn()), entry.wqe_index());
        run.advance();
    }
}

/// A CQ's queues, by the numbers in their CQEs.
#[derive(Default)]
pub(crate) struct Routes {
    pub(super) xrc_srqs: SrqTable,
    /// Apart from the XRC ones, so that no XRC receive can name one.
    plain_srqs: SrqTable,
    pub(super) senders: Table<Option<Arc<WrIds>>>,
    pub(super) receivers: Table<Option<Receiver>>,
}

/// All that only a CQ's poller uses.
pub(crate) struct Consumer {
    pub(super) ring: EntryRing,
    /// The consumer index: the next entry to read.
    pub(super) index: u32,
    pub(super) record: DoorbellRecord,
    pub(super) attachments: Arc<Attachments>,
    pub(super) routes: Routes,
    /// The CQE that was last taken under the lock.
    copy: CqeBytes,
    /// If that is an SRQ's but does not lead there: its QP, which has gone, its SRQ, and whether it is a datagram.
    orphan: Option<(Qpn, Queue, bool)>,
    cqn: u32,
}

impl Consumer {
    pub(crate) fn new(ring: EntryRing, record: DoorbellRecord, attachments: Arc<Attachments>) -> Self {
        let (routes, copy, orphan) = Default::default();
        let cqn = attachments.cqn;
        Self { ring, index: 0, record, attachments, routes, copy, orphan, cqn }
    }

    /// `has_failed` says whether the card will write no more CQEs. Outstanding requests are then flushed.
    #[inline(always)]
    pub(crate) fn poll(
        &mut self,
        has_failed: impl Fn() -> bool,
    ) -> Result<Option<Completion>, BadCompletion> {
        let index = self.index;
        let (entry, next_index) = match (Entry::read(&self.ring, index), self.attachments.attention()) {
            (Some(entry), Attention::NONE) => (entry, index.wrapping_add(1)),
            (Some(entry), Attention::LOOK_AHEAD) => {
                // There a jump is nothing beside a cache miss.
                std::hint::cold_path();
                look_ahead(&self.ring, index, &self.routes.xrc_srqs);
                (entry, index.wrapping_add(1))
            }
            (None, attention) if attention != Attention::TAKE_LOCK && !has_failed() => return Ok(None),
            _ if self.take_with_lock(has_failed()) => (Entry::parse(&self.copy), self.index),
            _ => return Ok(None),
        };
        self.consume_up_to(next_index);
        self.complete(entry).map(Some)
    }

    /// Whether a poll would find nothing.
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        Entry::read(&self.ring, self.index).is_none() && self.attachments.attention() != Attention::TAKE_LOCK
    }

    #[inline(always)]
    pub(super) fn consume_up_to(&mut self, index: u32) {
        self.index = index;
        give_back(&self.record, index & MASK_24);
    }

    /// Checks a CQE against what its queue has outstanding, and frees the request's slot.
    #[inline(always)]
    fn complete(&mut self, entry: Entry) -> Result<Completion, BadCompletion> {
        if entry.flags.is_good_receive() {
            return self.receive(entry, Outcome::Received);
        }
        // Every receive has a CQE, but most sends are unsignaled.
        std::hint::cold_path();
        let outcome = self.outcome(entry.flags)?;
        if entry.flags.is_send() { self.send(entry, outcome) } else { self.receive(entry, outcome) }
    }

    #[inline(always)]
    fn outcome(&self, flags: Flags) -> Result<Outcome, BadCompletion> {
        match (flags.is_send(), flags.opcode()) {
            (_, ERROR) => Ok(Outcome::Failed),
            (true, code) if opcode::is_known(code) => Ok(Outcome::Sent),
            (false, RECEIVE_WRITE) => Ok(Outcome::ReceivedWrite),
            (false, RECEIVE..=RECEIVE_INVALIDATE) => Ok(Outcome::Received),
            (_, opcode) => Err(BadCompletion::UnknownOpcode { cqn: self.cqn, opcode }),
        }
    }

    #[inline(always)]
    fn receive(&mut self, entry: Entry, outcome: Outcome) -> Result<Completion, BadCompletion> {
        let (cqn, qpn, wqe_index) = (self.cqn, entry.qpn(), entry.wqe_index());
        if let Some(srqn) = receiving_srq(qpn, entry.rqpn_or_srqn()) {
            let taken = self.routes.xrc_srqs.complete(cqn, srqn, wqe_index)?;
            return Ok(Completion::new(entry, taken, Some(srqn), outcome));
        }
        std::hint::cold_path();
        let (srqs, srqn, is_datagram) =
            match self.routes.receivers.get_mut(qpn.get()).and_then(|found| found.as_ref()) {
                Some(&Receiver::Srq(SrqUser { srqn, takes_datagrams })) => {
                    (&mut self.routes.plain_srqs, srqn, takes_datagrams)
                }
                Some(Receiver::SrqOfManyCqs(SrqUser { srqn, takes_datagrams }, srq)) => {
                    let unposted = BadCompletion::SrqSlotNotPosted { cqn, srqn: srqn.get(), slot: wqe_index };
                    let taken = complete_shared(srq, wqe_index).ok_or(unposted)?;
                    return Ok(Completion::new(
                        entry,
                        Taken::request(taken),
                        Some(*srqn),
                        outcome.of_datagram(*takes_datagrams),
                    ));
                }
                // Linux does not read the index of such a CQE, so nothing shows that it is valid.
                Some(Receiver::Own { wr_ids, takes_datagrams }) => {
                    let unexpected = BadCompletion::NotOutstanding { cqn, qpn: qpn.get(), index: wqe_index };
                    let taken = Taken::request(wr_ids.complete(wr_ids.oldest()).ok_or(unexpected)?);
                    return Ok(Completion::new(entry, taken, None, outcome.of_datagram(*takes_datagrams)));
                }
                None => match self.orphan.take().filter(|&(gone, ..)| gone == qpn) {
                    Some((_, Queue::XrcSrq(srqn), _)) => (&mut self.routes.xrc_srqs, srqn, false),
                    Some((_, Queue::PlainSrq(srqn), is_datagram)) => {
                        (&mut self.routes.plain_srqs, srqn, is_datagram)
                    }
                    _ => return Err(BadCompletion::UnknownQp { cqn, qpn: qpn.get() }),
                },
            };
        let taken = srqs.complete(cqn, srqn, wqe_index)?;
        Ok(Completion::new(entry, taken, Some(srqn), outcome.of_datagram(is_datagram)))
    }

    #[inline(always)]
    fn send(&mut self, entry: Entry, outcome: Outcome) -> Result<Completion, BadCompletion> {
        let (cqn, qpn, index) = (self.cqn, entry.qpn().get(), entry.wqe_index());
        let found = self.routes.senders.get_mut(qpn).and_then(|found| found.as_ref());
        let wr_ids = found.ok_or(BadCompletion::UnknownQp { cqn, qpn })?;
        if outcome == Outcome::Failed {
            wr_ids.note_failure();
        }
        let wr_id = wr_ids.complete(index).ok_or(BadCompletion::NotOutstanding { cqn, qpn, index })?;
        Ok(Completion::new(entry, Taken::request(wr_id), None, outcome))
    }
}

/// What a poll does after a queue has come or gone, or the card has failed.
impl Consumer {
    /// Puts the next CQE in `copy`, and says whether there is one.
    #[cold]
    #[inline(never)]
    fn take_with_lock(&mut self, has_failed: bool) -> bool {
        self.attachments.clone().with_lock(|locked| {
            self.catch_up(locked);
            if locked.unpolled.is_idle() {
                if let Some(cqe) = self.ring.copy_out(self.index) {
                    self.copy = cqe;
                    self.consume_up_to(self.index.wrapping_add(1));
                    return true;
                } else if has_failed {
                    self.flush(&mut locked.unpolled);
                }
            }
            let Some(copy) = locked.unpolled.pop() else { return false };
            let orphan = (Entry::parse(&copy.bytes).qpn(), copy.queue, copy.is_datagram);
            (self.copy, self.orphan) = (copy.bytes, (queue_of(&copy.bytes) != copy.queue).then_some(orphan));
            true
        })
    }

    /// Skips the CQEs that cleaning has copied, and brings the tables up to date.
    pub(super) fn catch_up(&mut self, locked: &mut Locked) {
        self.consume_up_to(self.index.wrapping_add(locked.unpolled.take_over()));
        while let Some((cqe, srq)) = locked.unpolled.pop_discarded() {
            complete_shared(&srq, Entry::parse(&cqe).wqe_index());
        }
        locked.apply_changes(|queue, route| self.set_route(queue, route));
        locked.looks_ahead = self.routes.xrc_srqs.is_large();
    }

    /// Routes `queue`'s CQEs from now on, or with `None` forgets it.
    fn set_route(&mut self, queue: Queue, route: Option<Route>) {
        let (mut srq, mut sender, mut receiver) = (None, None, None);
        match route {
            Some(Route::Srq(completer)) => srq = Some(completer),
            Some(Route::Sender(wr_ids)) => sender = Some(wr_ids),
            Some(Route::Receiver(route)) => receiver = Some(route),
            None => {}
        }
        match queue {
            Queue::XrcSrq(srqn) => self.routes.xrc_srqs.set(srqn, srq),
            Queue::PlainSrq(srqn) => self.routes.plain_srqs.set(srqn, srq),
            Queue::Sender(qpn) => self.routes.senders.set(qpn.get(), sender.map(Some)),
            Queue::Receiver(qpn) => self.routes.receivers.set(qpn.get(), receiver.map(Some)),
            Queue::Discarded => {}
        }
    }

    /// Writes a flushed CQE for each outstanding request, for a card that has failed and never will. Linux's
    /// `mlx4_ib_poll_sw_comp` does this for QPs; here SRQs return their requests too.
    fn flush(&self, into: &mut Unpolled) {
        let senders =
            self.routes.senders.iter().filter_map(|(qpn, wr_ids)| Some((qpn, true, wr_ids.as_ref()?)));
        let receivers = self.routes.receivers.iter().filter_map(|(qpn, receiver)| match receiver {
            Some(Receiver::Own { wr_ids, .. }) => Some((qpn, false, wr_ids)),
            _ => None,
        });
        for (qpn, is_send, wr_ids) in senders.chain(receivers) {
            for cqe in wr_ids.outstanding_indices().map(|index| cqe::flushed(qpn, is_send, index)) {
                into.push(queue_of(&cqe), cqe);
            }
        }
        let plain = self.routes.plain_srqs.srqs().map(|(srqn, srq)| (Queue::PlainSrq(srqn), srq));
        for (queue, srq) in
            plain.chain(self.routes.xrc_srqs.srqs().map(|(srqn, srq)| (Queue::XrcSrq(srqn), srq)))
        {
            srq.posted_requests().for_each(|slot| into.push(queue, cqe::flushed(0, false, slot)));
        }
    }
}
