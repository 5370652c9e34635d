//! From a CQE to its SRQ.
//!
//! An RC receive is routed by its QP, which has one receive queue. A target has none and serves many, so
//! the QPN in an XRC receive only says *that* it is one. The target may even be gone by the time of the poll.

use super::TARGET_BIT;
use crate::error::BadCompletion;
use crate::ids::{Qpn, Srqn};
use crate::ledger::{Returner, Taken};

/// The SRQ that a *receive* CQE names, if it is an XRC receive. `dword2` is the CQE's third dword.
///
/// Polling and cleaning must both ask here. In any other CQE that dword is a datagram's sender or is
/// reserved, and may equal an srqn by chance.
#[inline(always)]
pub(crate) fn receiving_srq(qpn: Qpn, dword2: u32) -> Option<Srqn> {
    (qpn.get() & TARGET_BIT != 0).then(|| Srqn::from_word(dword2))
}

/// The SRQs that report to one CQ, by srqn. Only that CQ's poller uses it, so it needs no lock.
///
/// It is indexed by the whole number. Masking would keep a wrong number in bounds by taking it for another.
#[derive(Default)]
pub(crate) struct SrqTable(Vec<Returner>);

impl SrqTable {
    /// Adds an SRQ, or with `None` removes it.
    pub(crate) fn set(&mut self, srqn: Srqn, srq: Option<Returner>) {
        let index = srqn.get() as usize;
        if srq.is_some() && index >= self.0.len() {
            self.0.resize_with(index + 1, Returner::default);
        }
        if let Some(entry) = self.0.get_mut(index) {
            *entry = srq.unwrap_or_default();
        }
    }

    /// Ends the receive in `slot` of SRQ `srqn`, if that SRQ is here and has the slot posted.
    ///
    /// The srqn of an *error* CQE is not `certain`: the layout calls its dword reserved, though every XRC
    /// driver reads it.
    #[inline(always)]
    pub(crate) fn complete(&mut self, srqn: Srqn, slot: u16, certain: bool) -> Option<Taken> {
        self.0.get_mut(srqn.get() as usize)?.complete(slot, certain)
    }

    /// Why [`SrqTable::complete`] found nothing.
    #[cold]
    pub(crate) fn explain(&self, cqn: u32, srqn: Srqn, slot: u16) -> BadCompletion {
        match self.0.get(srqn.get() as usize) {
            Some(srq) if srq.exists() => BadCompletion::SrqSlotNotPosted { cqn, srqn: srqn.get(), slot },
            _ => BadCompletion::UnknownSrq { cqn, srqn: srqn.get() },
        }
    }
}
