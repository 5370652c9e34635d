//! XRC domains.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::context::{Context, Object, Parent};
use crate::error::{Error, Result};
use crate::fw::Features;
use crate::mr::ProtectionDomain;
use crate::owner::{Kind, Memory, Spec};

/// A set of SRQs, and of the targets that may deliver to them.
///
/// A peer that is connected to one of a domain's targets can send to every SRQ of that domain, and to no
/// other. That is the only check that the card makes. Clones are handles to the same domain, and
/// [other processes](crate::Device::open_xrc_domain) can hold it too. It lives until its last holder has gone.
#[derive(Clone)]
#[doc(alias("xrcd", "ibv_xrcd"))]
pub struct XrcDomain {
    pub(super) object: Arc<Object>,
}

impl XrcDomain {
    /// Like a PD, an xrcd is only a number that the card compares.
    ///
    /// A QP's context must name a PD and CQs, though a target uses neither. So each domain has a PD with no regions,
    /// and a CQ on which nothing completes. The owner holds those two for as long as the domain lives.
    pub(crate) fn new(device: &Arc<Context>, idle_cq: impl FnOnce() -> Result<Object>) -> Result<Self> {
        require_xrc(device.caps().features)?;
        let parents: Vec<Arc<dyn Parent>> = vec![Arc::new(idle_cq()?), ProtectionDomain::new(device)?.0];
        Ok(Self { object: Arc::new(Object::new(device, Spec::new(Kind::Xrcd, Memory::None), parents)?) })
    }

    /// As in verbs, processes name a domain by a file's inode. `create` makes one if that file has none yet.
    pub(crate) fn open(
        device: &Arc<Context>,
        file: BorrowedFd<'_>,
        create: impl FnOnce() -> Result<Self>,
    ) -> Result<Self> {
        Self::of_file(device, file, None).or_else(|error| match error {
            Error::NotFound(_) => Self::of_file(device, file, Some(&create()?)),
            other => Err(other),
        })
    }

    /// If the file has no domain, `new` becomes it. If another process has been faster, this gives that one's.
    pub(crate) fn of_file(device: &Arc<Context>, file: BorrowedFd<'_>, new: Option<&Self>) -> Result<Self> {
        new.iter().try_for_each(|new| new.object.require_device(device))?;
        let grant = device.owner.open_xrcd(file, new.map(|new| new.object.handle()))?;
        let grant = grant.ok_or_else(|| Error::NotFound("the file has no XRC domain".into()))?;
        Ok(Self { object: Arc::new(Object::granted(device, grant, Vec::new())) })
    }

    /// The numbers of the CQ and the PD that its targets name.
    pub(super) fn target_cq_and_pd(&self) -> (u32, u32) {
        self.object.grant.parents.first_chunk().map_or((0, 0), |&[cqn, pd]| (cqn, pd))
    }

    /// The domain's number.
    pub fn number(&self) -> u32 {
        self.object.number()
    }
}

pub(crate) fn require_xrc(features: Features) -> Result<()> {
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
