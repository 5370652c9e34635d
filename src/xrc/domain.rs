//! XRC domains.

use std::sync::Arc;

use crate::cmd::Features;
use crate::error::{Error, Result};
use crate::hca::{Hca, Object};
use crate::ledger::CqHandle;
use crate::mr::ProtectionDomain;

/// A set of SRQs, and of the targets that may deliver to them.
///
/// A peer that is connected to one of a domain's targets can send to every SRQ of that domain, and to no
/// other. That is the only check that the card makes. Clones are handles to the same domain.
#[derive(Clone)]
pub struct XrcDomain {
    pub(super) object: Arc<Object>,
    /// A QP's context must name a PD and CQs, though a target uses neither. This PD has no regions.
    pub(super) target_pd: ProtectionDomain,
    /// Nothing ever completes here.
    pub(super) target_cq: CqHandle,
}

impl XrcDomain {
    /// Like a PD, a domain is only a number that the card compares.
    pub(crate) fn new(hca: &Arc<Hca>, target_cq: CqHandle) -> Result<Self> {
        require_xrc(hca.caps.features)?;
        let object = Arc::new(Object::new(hca, hca.pools.xrc_domains.allocate()?));
        Ok(Self { object, target_pd: ProtectionDomain::new(hca)?, target_cq })
    }

    /// The domain's number.
    pub fn number(&self) -> u32 {
        self.object.number()
    }
}

pub(super) fn require_xrc(features: Features) -> Result<()> {
    match features.contains(Features::XRC) {
        true => Ok(()),
        false => Err(Error::Unsupported("this card's firmware has no XRC; update it with mstflint".into())),
    }
}

debug_by!(XrcDomain: number);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn firmware_without_xrc_is_named() {
        assert!(require_xrc(!Features::XRC).unwrap_err().to_string().contains("has no XRC"));
    }
}
