//! The receiving end of an XRC connection.

use super::{TARGET_BIT, XrcDomain};
use crate::error::Result;
use crate::qp::{Control, Controlled, QpAttributes, QpState, QueuePair, Role, Service, idle_rings};

const TARGET: Role =
    Role { service: Service::Xrc, number_tag: TARGET_BIT, requester: false, responder: true };

/// Takes one initiator's messages, and delivers each to the SRQ that it names. See [`QueuePair`] for
/// connecting it.
///
/// It has no queues and no completions of its own. What it has delivered is still reported after it has
/// been dropped. A peer's reads, writes and atomics reach the regions of the PD of the SRQ that they name.
pub struct XrcTarget(Control);

impl XrcTarget {
    /// Creates a target for the SRQs of `domain`.
    ///
    /// # Errors
    /// [`Exhausted`](crate::Error::Exhausted), or a failure to lend the card memory.
    pub fn new(domain: &XrcDomain) -> Result<Self> {
        let rings = idle_rings(domain.target_pd.hca())?;
        let mut control = Control::new(&domain.target_pd, &domain.target_cq, TARGET, None, rings)?;
        control.serve_xrc_domain(&domain.object)?;
        Ok(Self(control))
    }
}

impl Controlled for XrcTarget {
    fn control(&self) -> &Control {
        &self.0
    }

    fn change(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
        self.0.modify(to, attributes)
    }
}

impl QueuePair for XrcTarget {}

debug_by!(XrcTarget: number);
