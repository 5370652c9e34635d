//! Protection domains.

use std::sync::Arc;

use crate::error::Result;
use crate::hca::{Hca, Object};

/// A set of regions and queues. A queue can use only the regions of its own domain.
///
/// Clones are handles to the same domain.
#[derive(Clone)]
pub struct ProtectionDomain(pub(crate) Arc<Object>);

impl ProtectionDomain {
    /// The card has no context for a domain: it only compares the numbers in other contexts.
    pub(crate) fn new(hca: &Arc<Hca>) -> Result<Self> {
        Ok(Self(Arc::new(Object::new(hca, hca.pools.pds.allocate()?))))
    }

    pub(crate) fn hca(&self) -> &Arc<Hca> {
        &self.0.hca
    }

    /// The domain's number.
    pub fn number(&self) -> u32 {
        self.0.number()
    }
}

debug_by!(ProtectionDomain: number);
