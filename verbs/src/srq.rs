//! SRQs, and the XRC domains that some are in.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use mlx4_vfio::{Device, Error, SrqConfig, SrqHandle, XrcDomain, raw};

use crate::abi;
use crate::context::{Context, Subject};
use crate::cq::Cq;
use crate::errno::{EINVAL, EOPNOTSUPP, Errno, Result, require};
use crate::handle::{Held, Kind, Tag, find, publish, publish_in};
use crate::lock::Lock;
use crate::mr::Pd;

pub struct Xrcd(pub XrcDomain);

impl Kind for Xrcd {
    const TAG: Tag = Tag::Xrcd;
    type Public = abi::Xrcd;
    type Hot = ();
}

/// The errors are Linux's.
fn domain_of(device: &Device, file: BorrowedFd<'_>, flags: c_int) -> Result<XrcDomain> {
    let is_exclusive = flags & libc::O_EXCL != 0;
    match raw::xrc_domain_of(device, file, None) {
        Err(Error::NotFound(_)) if flags & libc::O_CREAT == 0 => Err(Errno(libc::EAGAIN)),
        Err(Error::NotFound(_)) => {
            let new = device.xrc_domain()?;
            let found = raw::xrc_domain_of(device, file, Some(&new))?;
            require(!is_exclusive || found.number() == new.number(), EINVAL).map(|()| found)
        }
        Ok(_) if is_exclusive => Err(EINVAL),
        outcome => Ok(outcome?),
    }
}

#[allow(unsafe_code)]
pub fn open_xrcd(context: usize, attr: Option<&abi::XrcdInitAttr>) -> Result<usize> {
    const FD_AND_OFLAGS: u32 = 3;
    let (owner, attr) = (find::<Context>(context)?, attr.ok_or(EINVAL)?);
    require(attr.comp_mask & !FD_AND_OFLAGS == 0, EOPNOTSUPP)?;
    require(attr.comp_mask == FD_AND_OFLAGS, EINVAL)?;
    let domain = if attr.fd == -1 {
        owner.device.xrc_domain()?
    } else {
        // SAFETY: the program keeps it open during the call. If it is no descriptor, only a system call fails.
        let file = unsafe { BorrowedFd::borrow_raw(attr.fd) };
        // A failure to send it would look like the end of the owner.
        rustix::io::fcntl_getfd(file)?;
        domain_of(&owner.device, file, attr.oflags)?
    };
    Ok(publish(context, abi::Xrcd { context }, Xrcd(domain)).address())
}

pub struct Srq {
    pub handle: SrqHandle,
    max_sge: u32,
    pub xrc: Option<(Held<Xrcd>, Held<Cq>)>,
    _pd: Held<Pd>,
    subject: Subject,
}

impl Kind for Srq {
    const TAG: Tag = Tag::Srq;
    type Public = abi::Srq;
    type Hot = Lock<raw::SrqQueue>;
}

fn create(
    pd: Held<Pd>,
    srq_context: usize,
    attr: &mut abi::SrqAttr,
    xrc: Option<(Held<Xrcd>, Held<Cq>)>,
) -> Result<usize> {
    require((1..=pd.owner.device.capabilities().max_srq_depth).contains(&attr.max_wr), EINVAL)?;
    // All that its ring holds.
    let depth = (attr.max_wr + 1).next_power_of_two() - 1;
    let room = Arc::new_uninit();
    let (queue, handle) = raw::SrqQueue::new(
        &pd.pd,
        xrc.as_ref().map(|(xrcd, cq)| (&xrcd.0, &cq.handle)),
        SrqConfig::new(depth).max_buffers(attr.max_sge.max(1)),
        Arc::as_ptr(&room).addr(),
    )?;
    attr.max_wr = depth;
    let (context, number) = (pd.context, handle.number().get());
    let public = abi::Srq {
        context,
        srq_context: srq_context.into(),
        pd: pd.address(),
        handle: number,
        ..Default::default()
    };
    let subject = Subject::new(&pd.owner);
    let srq = publish_in(
        room,
        context,
        Lock::new(queue),
        public,
        Srq { handle, max_sge: attr.max_sge, xrc, _pd: pd, subject },
    );
    Ok(srq.subject.enlist(&srq, number))
}

pub fn create_srq(pd: usize, init: Option<&mut abi::SrqInitAttr>) -> Result<usize> {
    let init = init.ok_or(EINVAL)?;
    create(Held::of(find(pd)?), init.srq_context, &mut init.attr, None)
}

pub fn create_srq_ex(context: usize, init: Option<&mut abi::SrqInitAttrEx>) -> Result<usize> {
    const TYPE: u32 = 1 << 0;
    const PD: u32 = 1 << 1;
    const XRCD_AND_CQ: u32 = 3 << 2;
    const BASIC: u32 = 0;
    const XRC: u32 = 1;
    let init = init.filter(|init| init.comp_mask & PD != 0).ok_or(EINVAL)?;
    let xrc = match if init.comp_mask & TYPE == 0 { BASIC } else { init.srq_type } {
        _ if init.comp_mask & !(TYPE | PD | XRCD_AND_CQ) != 0 => return Err(EOPNOTSUPP),
        BASIC => None,
        XRC if init.comp_mask & XRCD_AND_CQ != XRCD_AND_CQ => return Err(EINVAL),
        XRC => Some((Held::new(context, init.xrcd)?, Held::new(context, init.cq)?)),
        _ => return Err(EOPNOTSUPP),
    };
    create(Held::new(context, init.pd)?, init.srq_context, &mut init.attr, xrc)
}

pub fn get_srq_num(srq: usize, into: Option<&mut u32>) -> Result<()> {
    let srq = find::<Srq>(srq)?;
    require(srq.xrc.is_some(), EOPNOTSUPP)?;
    *into.ok_or(EINVAL)? = srq.handle.number().get();
    Ok(())
}

/// The card cannot resize an SRQ.
pub fn modify_srq(srq: usize, attr: Option<&abi::SrqAttr>, mask: c_int) -> Result<()> {
    const LIMIT: c_int = 1 << 1;
    let (srq, attr) = (find::<Srq>(srq)?, attr.ok_or(EINVAL)?);
    match mask {
        0 => Ok(()),
        LIMIT => Ok(srq.handle.arm_limit(attr.srq_limit)?),
        _ => Err(EINVAL),
    }
}

pub fn query_srq(srq: usize, into: Option<&mut abi::SrqAttr>) -> Result<()> {
    let srq = find::<Srq>(srq)?;
    let status = srq.handle.query()?;
    *into.ok_or(EINVAL)? =
        abi::SrqAttr { max_wr: status.depth, max_sge: srq.max_sge, srq_limit: status.limit };
    Ok(())
}
