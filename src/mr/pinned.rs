//! Keeping memory pinned for as long as a fast region's key may point at it.
//!
//! A fast-register WQE hands the card raw bus addresses, so unlike any other it cannot simply fault once its memory is
//! gone. The memory is held from the post until a request that is certain to come later has succeeded on the same key.
//! That is one behind it on the same QP, or one that was posted after it had ended.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::context::HeldNumber;
use crate::dma::DmaBuf;
use crate::ids::Qpn;
use crate::sync::lock;

/// What one registration gives the card.
pub(crate) struct Registration {
    pub(super) _memory: Arc<DmaBuf>,
    pub(super) _page_list: Arc<DmaBuf>,
}

/// One fast region's registrations whose requests have ended. It outlives the region while requests are outstanding.
#[derive(Default)]
pub(super) struct Pinned {
    /// Those that the key may still point at, by the order in which they ended.
    ended: BTreeMap<u64, (Qpn, Registration)>,
    /// Each QP's last one among them.
    last_of: BTreeMap<Qpn, u64>,
    ended_count: u64,
    /// Once the region has gone. A queued request must not find another region under its key.
    number: Option<HeldNumber>,
}

impl Pinned {
    /// The card has given the key back, so it points at nothing.
    pub(super) fn close(&mut self, number: HeldNumber) {
        *self = Self { number: Some(number), ..Self::default() };
    }
}

/// What a send queue keeps until a request for a fast region has ended, well or badly.
pub(crate) struct Pending {
    pinned: Arc<Mutex<Pinned>>,
    qpn: Qpn,
    /// How many registrations had ended when it was posted.
    ended_before: u64,
    registration: Option<Registration>,
}

impl Pending {
    /// Must come before the post.
    pub(super) fn new(pinned: &Arc<Mutex<Pinned>>, qpn: Qpn) -> Self {
        Self { pinned: pinned.clone(), qpn, ended_before: lock(pinned).ended_count, registration: None }
    }

    pub(crate) fn hold(&mut self, registration: Registration) {
        self.registration = Some(registration);
    }

    /// Its QP's earlier requests must have ended.
    pub(crate) fn succeed(self) {
        let Pinned { ended, last_of, .. } = &mut *lock(&self.pinned);
        last_of.remove(&self.qpn).and_then(|order| ended.remove(&order));
        for (order, (qpn, _)) in ended.extract_if(..self.ended_before, |_, _| true) {
            if last_of.get(&qpn) == Some(&order) {
                last_of.remove(&qpn);
            }
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let pinned = &mut *lock(&self.pinned);
        if let (Some(registration), None) = (self.registration.take(), &pinned.number) {
            pinned.ended.insert(pinned.ended_count, (self.qpn, registration));
            pinned.last_of.insert(self.qpn, pinned.ended_count);
            pinned.ended_count += 1;
        }
    }
}
