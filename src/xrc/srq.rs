//! XRC SRQs. They are posted to as plain ones are. Their contexts differ in two fields:
//!
//! - the domain, where a plain SRQ has a number that no target can have;
//! - the CQ. A plain SRQ's receives complete on the CQ of the QP that took them, but a target serves
//!   receivers that do not know each other, so each SRQ brings its own.

use super::XrcDomain;
use crate::error::Result;
use crate::mr::ProtectionDomain;
use crate::srq::{OwnedSrq, OwnedSrqConfig, Scope, Srq, SrqConfig};
use crate::wq::{CqHandle, Queue};

impl XrcDomain {
    pub(crate) fn scope(&self, cq: &CqHandle) -> Scope {
        Scope {
            domain: Some(self.object.clone()),
            xrcd: self.number(),
            cqn: cq.number(),
            queue: Queue::XrcSrq,
        }
    }

    /// Creates an SRQ in this domain, with buffers from the regions of `pd` and completions on `cq`.
    ///
    /// Stop its senders before dropping it: a send to an SRQ that is gone breaks the connection that
    /// carried it, for every SRQ that the connection serves.
    ///
    /// # Errors
    /// Those of [`Srq::new`].
    pub fn srq(&self, pd: &ProtectionDomain, cq: &impl AsRef<CqHandle>, config: SrqConfig) -> Result<Srq> {
        Srq::create(pd, cq.as_ref(), self.scope(cq.as_ref()), config)
    }

    /// Like [`XrcDomain::srq`], for an SRQ that owns its buffers.
    ///
    /// # Errors
    /// Those of [`OwnedSrq::new`].
    pub fn owned_srq(
        &self,
        pd: &ProtectionDomain,
        cq: &impl AsRef<CqHandle>,
        config: OwnedSrqConfig,
    ) -> Result<OwnedSrq> {
        OwnedSrq::create(pd, cq.as_ref(), self.scope(cq.as_ref()), config)
    }
}
