//! From a CQE to its SRQ.
//!
//! An RC receive is routed by its QP, which has one receive queue. A target has none and serves many, so
//! the QPN in an XRC receive only says *that* it is one. The target may even be gone by the time of the poll.

use super::TARGET_BIT;
use crate::error::BadCompletion;
use crate::ids::{Qpn, Srqn};
use crate::prefetch::prefetch;
use crate::table::Table;
use crate::wq::{SrqCompleter, Taken};

/// The SRQ that a *receive* CQE names, if it is an XRC receive. `rqpn_or_srqn` is from the CQE's third dword.
///
/// Polling and cleaning must both ask here. In any other CQE that dword is a datagram's sender or is
/// reserved, and may equal an srqn by chance.
///
/// The layout of an *error* CQE calls the dword reserved too, but rdma-core has always read the srqn there. So does
/// this: otherwise each bad message would cost an SRQ one buffer for good.
#[inline(always)]
pub(crate) fn receiving_srq(qpn: Qpn, rqpn_or_srqn: u32) -> Option<Srqn> {
    (qpn.get() & TARGET_BIT != 0).then(|| Srqn::from_word(rqpn_or_srqn))
}

/// The SRQs that report to one CQ, by srqn. Only that CQ's poller uses it, so it needs no lock.
#[derive(Default)]
pub(crate) struct SrqTable(Table<SrqCompleter, CacheLine>);

/// An entry fills one, and must not straddle two.
#[repr(align(64))]
struct CacheLine;

impl SrqTable {
    /// Adds an SRQ, or with `None` removes it.
    pub(crate) fn set(&mut self, srqn: Srqn, srq: Option<SrqCompleter>) {
        self.0.set(srqn.get(), srq);
    }

    pub(crate) fn srqs(&self) -> impl Iterator<Item = (Srqn, &SrqCompleter)> {
        self.0.iter().map(|(srqn, srq)| (Srqn::from_word(srqn), srq))
    }

    /// Whether there are so many SRQs that a message is likely to find its own out of the CPU's cache.
    pub(crate) fn is_large(&self) -> bool {
        self.0.len() > 256
    }

    #[inline(always)]
    pub(crate) fn prefetch_entry(&self, srqn: Srqn) {
        prefetch(std::ptr::from_ref(self.0.guess(srqn.get())).addr());
    }

    /// Reads the SRQ's entry, and prefetches what that leads to.
    #[inline(always)]
    pub(crate) fn prefetch_slot(&self, srqn: Srqn, slot: u16) {
        self.0.guess(srqn.get()).prefetch(slot);
    }

    /// Where [`SrqTable::complete`] usually finds an SRQ.
    #[inline(always)]
    pub(crate) fn in_place(&mut self, srqn: Srqn) -> Option<&mut SrqCompleter> {
        self.0.in_place(srqn.get())
    }

    /// Ends the receive in `slot` of SRQ `srqn`, if that SRQ is here and has the slot posted.
    #[inline(always)]
    pub(crate) fn complete(&mut self, cqn: u32, srqn: Srqn, slot: u16) -> Result<Taken, BadCompletion> {
        let srqn = srqn.get();
        let Some(taken) = self.0.with(srqn, |srq| srq.complete(slot)) else {
            std::hint::cold_path();
            return Err(BadCompletion::UnknownSrq { cqn, srqn });
        };
        let Some(taken) = taken else {
            std::hint::cold_path();
            return Err(BadCompletion::SrqSlotNotPosted { cqn, srqn, slot });
        };
        Ok(taken)
    }
}
