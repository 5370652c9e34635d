//! Polling a run of CQEs of one usual kind.
//!
//! Each kind has a loop of its own, which reads only the fields that the kind has. A loop stops before any CQE that is not
//! just what it expects, and whenever the CQ needs attention. So every failure is left to [`Consumer::poll`].

use super::Completion;
use super::completion::Outcome;
use super::cqe::{Entry, GOOD_RECEIVE, GOOD_SEND_OR_WRITE};
use super::poll::{Consumer, Routes, give_back, look_ahead};
use crate::dma::Pattern;
use crate::ids::MASK_24;
use crate::sync::lock;
use crate::wq::{Attention, Receiver, Taken};
use crate::xrc::receiving_srq;

pub(crate) trait Kind {
    const PATTERN: Pattern;

    /// Checks a CQE that fits the pattern. If it is good, calls `consume`, and then frees its request's slot.
    fn take(routes: &mut Routes, entry: Entry, consume: impl FnOnce()) -> Option<Completion>;
}

pub(crate) struct XrcReceives;

impl Kind for XrcReceives {
    const PATTERN: Pattern = GOOD_RECEIVE;

    #[inline(always)]
    fn take(routes: &mut Routes, entry: Entry, consume: impl FnOnce()) -> Option<Completion> {
        let srqn = receiving_srq(entry.qpn(), entry.rqpn_or_srqn())?;
        let taken = routes.xrc_srqs.in_place(srqn)?.complete_after(entry.wqe_index(), consume)?;
        Some(Completion::new(entry, taken, Some(srqn), Outcome::Received))
    }
}

/// Those of a QP's own queue.
struct OwnReceives;

impl Kind for OwnReceives {
    const PATTERN: Pattern = GOOD_RECEIVE;

    #[inline(always)]
    fn take(routes: &mut Routes, entry: Entry, consume: impl FnOnce()) -> Option<Completion> {
        let Receiver::Own { wr_ids, takes_datagrams } =
            routes.receivers.in_place(entry.qpn().get())?.as_ref()?
        else {
            return None;
        };
        let taken = Taken::request(wr_ids.complete_after(wr_ids.oldest(), consume)?);
        Some(Completion::new(entry, taken, None, Outcome::Received.of_datagram(*takes_datagrams)))
    }
}

/// Those that a QP takes from an SRQ whose other QPs may report to other CQs, as verbs allows.
struct SrqReceives;

impl Kind for SrqReceives {
    const PATTERN: Pattern = GOOD_RECEIVE;

    #[inline(always)]
    fn take(routes: &mut Routes, entry: Entry, consume: impl FnOnce()) -> Option<Completion> {
        let Receiver::SrqOfManyCqs(user, srq) = routes.receivers.in_place(entry.qpn().get())?.as_ref()?
        else {
            return None;
        };
        let taken = lock(srq).complete_after(entry.wqe_index(), consume)?;
        let outcome = Outcome::Received.of_datagram(user.takes_datagrams);
        Some(Completion::new(entry, Taken::request(taken.wr_id), Some(user.srqn), outcome))
    }
}

struct Sends;

impl Kind for Sends {
    const PATTERN: Pattern = GOOD_SEND_OR_WRITE;

    #[inline(always)]
    fn take(routes: &mut Routes, entry: Entry, consume: impl FnOnce()) -> Option<Completion> {
        let wr_id = routes
            .senders
            .in_place(entry.qpn().get())?
            .as_ref()?
            .complete_after(entry.wqe_index(), consume)?;
        Some(Completion::new(entry, Taken::request(wr_id), None, Outcome::SentMessage))
    }
}

impl Consumer {
    /// Gives `each` up to `limit` completions, and says how many.
    #[inline(always)]
    pub(crate) fn take_run<K: Kind>(&mut self, mut limit: usize, each: &mut impl FnMut(Completion)) -> usize {
        self.index &= MASK_24;
        let (first, attachments) = (self.index, &*self.attachments);
        if attachments.attention() == Attention::LOOK_AHEAD {
            std::hint::cold_path();
            limit = limit.min(look_ahead(&self.ring, first, &self.routes.xrc_srqs));
        }
        let mut run = self.ring.run(first, limit, K::PATTERN);
        while let Some(entry) = Entry::next_of(&run) {
            if attachments.attention() == Attention::TAKE_LOCK {
                std::hint::cold_path();
                break;
            }
            let consume = || {
                self.index += 1;
                give_back(&self.record, self.index);
            };
            let Some(completion) = K::take(&mut self.routes, entry, consume) else {
                std::hint::cold_path();
                break;
            };
            each(completion);
            run.advance();
        }
        (self.index - first) as usize
    }

    /// A run of whichever kind the next CQE starts.
    #[inline(always)]
    pub(super) fn take_any_run(&mut self, limit: usize, each: &mut impl FnMut(Completion)) -> usize {
        match Entry::read(&self.ring, self.index) {
            None => 0,
            Some(next) if next.flags.is_send() => self.take_run::<Sends>(limit, each),
            Some(next) if receiving_srq(next.qpn(), 0).is_some() => self.take_run::<XrcReceives>(limit, each),
            Some(next) => match self.routes.receivers.in_place(next.qpn().get()) {
                Some(Some(Receiver::SrqOfManyCqs(..))) => self.take_run::<SrqReceives>(limit, each),
                _ => self.take_run::<OwnReceives>(limit, each),
            },
        }
    }
}
