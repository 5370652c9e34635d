//! Protection domains.

use std::sync::Arc;

use crate::context::{Context, Object};
use crate::error::Result;
use crate::owner::{Kind, Memory, Spec};

/// A set of regions and queues. A queue can use only the regions of its own domain.
///
/// Clones are handles to the same domain.
#[derive(Clone)]
#[doc(alias("pd", "ibv_pd"))]
pub struct ProtectionDomain(pub(crate) Arc<Object>);

impl ProtectionDomain {
    /// The card has no context for a domain: it only compares the numbers in other contexts.
    pub(crate) fn new(device: &Arc<Context>) -> Result<Self> {
        Ok(Self(Arc::new(Object::new(device, Spec::new(Kind::Pd, Memory::None), Vec::new())?)))
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    /// The domain's number.
    pub fn number(&self) -> u32 {
        self.0.number()
    }
}

debug_by!(ProtectionDomain: number);
