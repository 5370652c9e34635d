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
pub(crate) struct SrqTable {
    entries: Vec<Returner>,
    live: usize,
}

impl SrqTable {
    /// Adds an SRQ, or with `None` removes it.
    pub(crate) fn set(&mut self, srqn: Srqn, srq: Option<Returner>) {
        let index = srqn.get() as usize;
        if srq.is_some() && index >= self.entries.len() {
            self.entries.resize_with(index + 1, Returner::default);
        }
        if let Some(entry) = self.entries.get_mut(index) {
            self.live = self.live + usize::from(srq.is_some()) - usize::from(entry.exists());
            *entry = srq.unwrap_or_default();
        }
    }

    pub(crate) fn srqs(&mut self) -> impl Iterator<Item = (Srqn, &mut Returner)> {
        (0..).map(Srqn::from_word).zip(&mut self.entries)
    }

    /// Whether there are so many SRQs that a message is likely to find its own out of the CPU's cache.
    #[inline(always)]
    pub(crate) fn is_large(&self) -> bool {
        self.live > 256
    }

    #[inline(always)]
    pub(crate) fn prefetch(&self, srqn: Srqn, slot: u16) {
        if let Some(srq) = self.entries.get(srqn.get() as usize) {
            srq.prefetch(slot);
        }
    }

    /// Ends the receive in `slot` of SRQ `srqn`, if that SRQ is here and has the slot posted.
    ///
    /// The srqn of an *error* CQE is not `certain`: the layout calls its dword reserved, though every XRC
    /// driver reads it.
    #[inline(always)]
    pub(crate) fn complete(
        &mut self,
        cqn: u32,
        srqn: Srqn,
        slot: u16,
        certain: bool,
    ) -> Result<Taken, BadCompletion> {
        let srqn = srqn.get();
        let Some(srq) = self.entries.get_mut(srqn as usize) else {
            std::hint::cold_path();
            return Err(BadCompletion::UnknownSrq { cqn, srqn });
        };
        let Some(taken) = srq.complete(slot, certain) else {
            std::hint::cold_path();
            return Err(match srq.exists() {
                true => BadCompletion::SrqSlotNotPosted { cqn, srqn, slot },
                false => BadCompletion::UnknownSrq { cqn, srqn },
            });
        };
        Ok(taken)
    }
}
