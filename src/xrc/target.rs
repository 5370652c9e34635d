//! The receiving end of an XRC connection.

use super::{TARGET_BIT, XrcDomain};
use crate::context::Object;
use crate::dma::PAGE;
use crate::error::Result;
use crate::ids::Qpn;
use crate::owner::{Kind, Memory, Spec};
use crate::qp::{
    Control, Controlled, Fixed, QpAttributes, QpState, QueuePair, RingShape, Role, Service, unused_slot,
};

const TARGET: Role = Role { service: Service::Xrc, requester: false, responder: true };
/// A target has no queues. Linux gives it this send ring all the same.
const UNUSED_RING: RingShape = RingShape { slots: PAGE as u32 / 32, stride: 32 };

/// Takes one initiator's messages, and delivers each to the SRQ that it names. See [`QueuePair`] for
/// connecting it.
///
/// It has no queues and no completions of its own. What it has delivered is still reported after it has
/// been dropped. A peer's reads, writes and atomics reach the regions of the PD of the SRQ that they name.
#[doc(alias("IBV_QPT_XRC_RECV", "xrc_tgt"))]
pub struct XrcTarget(pub(crate) Control);

impl XrcTarget {
    /// Creates a target for the SRQs of `domain`.
    ///
    /// # Errors
    /// [`Exhausted`](crate::Error::Exhausted), or a failure to lend the card memory.
    pub fn new(domain: &XrcDomain) -> Result<Self> {
        // The ring is in the owner's memory, so that the target can outlive this process.
        let spec = Spec { qpn_tag: TARGET_BIT, ..Spec::new(Kind::Qp, Memory::Idle(unused_slot())) };
        Object::new(&domain.object.context, spec, vec![domain.object.clone()])
            .map(|object| Self::of(domain, object))
    }

    /// Holds a target that any process has created in `domain`. It lives until its last holder has gone, and each
    /// holder gets its events.
    ///
    /// # Errors
    /// [`NotFound`](crate::Error::NotFound) if the domain has no target with that number.
    #[doc(alias = "ibv_open_qp")]
    pub fn open(domain: &XrcDomain, number: Qpn) -> Result<Self> {
        let device = &domain.object.context;
        let grant = device.owner.open_target(domain.object.handle(), number.get())?;
        Ok(Self::of(domain, Object::granted(device, grant, vec![domain.object.clone()])))
    }

    /// What makes a QP a target is the xrcd in its context. It names no SRQ there: each message does that.
    fn of(domain: &XrcDomain, object: Object) -> Self {
        let (cqn, pd) = domain.target_cq_and_pd();
        Self(Control::new(
            object,
            Fixed { xrcd: domain.number(), ..Fixed::new(TARGET, pd, cqn, UNUSED_RING) },
        ))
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
