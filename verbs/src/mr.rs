//! Protection domains, regions and windows.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use mlx4_vfio::raw::{self, Access, MrAttributes};
use mlx4_vfio::{ProtectionDomain, WindowType};

use crate::abi;
use crate::context::Context;
use crate::errno::{EINVAL, EOPNOTSUPP, Result, require};
use crate::handle::{self, Held, Kind, Object, Tag, find, publish};
use crate::lock::lock;

pub struct Pd {
    pub pd: ProtectionDomain,
    pub owner: Arc<Object<Context>>,
}

impl Kind for Pd {
    const TAG: Tag = Tag::Pd;
    type Public = abi::Pd;
    type Hot = ();
}

pub fn alloc_pd(context: usize) -> Result<usize> {
    let owner = find::<Context>(context)?;
    let pd = owner.device.protection_domain()?;
    Ok(publish(context, abi::Pd { context, handle: pd.number() }, Pd { pd, owner }).address())
}

pub struct Mr(Mutex<(raw::Mr, Held<Pd>)>);

impl Kind for Mr {
    const TAG: Tag = Tag::Mr;
    type Public = abi::Mr;
    type Hot = ();
}

fn access(flags: u32) -> Result<Access> {
    const ON_DEMAND: u32 = 1 << 6;
    /// Zero-based addresses and huge pages, which Linux's mlx4 ignores, and the range that any driver may.
    const IGNORED: u32 = 1 << 5 | 1 << 7 | 0x3ff0_0000;
    require(flags & ON_DEMAND == 0, EOPNOTSUPP)?;
    Access::from_bits(flags & !IGNORED).ok_or(EINVAL)
}

pub fn reg_mr(pd: usize, start: usize, len: usize, flags: u32) -> Result<usize> {
    reg_mr_iova(pd, start, len, start as u64, flags)
}

#[allow(unsafe_code)]
pub fn reg_mr_iova(pd: usize, start: usize, len: usize, address: u64, flags: u32) -> Result<usize> {
    let pd = Held::of(find::<Pd>(pd)?);
    // SAFETY: verbs asks the same of the program. No Rust reference to its memory exists.
    let mr =
        unsafe { raw::Mr::register(&pd.pd, MrAttributes { start, len, address, access: access(flags)? }) }?;
    let (context, key) = (pd.context, mr.key());
    let public = abi::Mr {
        context,
        pd: pd.address().into(),
        addr: start.into(),
        length: len.into(),
        handle: key,
        lkey: key,
        rkey: key,
    };
    Ok(publish(context, public, Mr((mr, pd).into())).address())
}

#[allow(unsafe_code)]
pub fn rereg_mr(mr: usize, changes: c_int, pd: usize, start: usize, len: usize, flags: u32) -> Result<()> {
    const TRANSLATION: c_int = 1 << 0;
    const PD: c_int = 1 << 1;
    const ACCESS: c_int = 1 << 2;
    require(changes & !(TRANSLATION | PD | ACCESS) == 0 && (flags == 0 || changes & ACCESS != 0), EINVAL)?;
    let mr = find::<Mr>(mr)?;
    let new_pd = (changes & PD != 0).then(|| Held::<Pd>::new(mr.context, pd)).transpose()?;
    let (region, pd) = &mut *lock(&mr.0);
    let mut attributes = region.attributes();
    if changes & TRANSLATION != 0 {
        require(start != 0, EINVAL)?;
        attributes = MrAttributes { start, len, address: start as u64, ..attributes };
    }
    if changes & ACCESS != 0 {
        attributes.access = access(flags)?;
    }
    // SAFETY: as for `reg_mr_iova`.
    unsafe { region.reregister(&new_pd.as_ref().unwrap_or(pd).pd, attributes) }?;
    new_pd.into_iter().for_each(|new| *pd = new);
    mr.public.pd.store(pd.address(), Relaxed);
    mr.public.addr.store(attributes.start, Relaxed);
    mr.public.length.store(attributes.len, Relaxed);
    Ok(())
}

pub fn dereg_mr(mr: usize) -> Result<()> {
    match lock(&find::<Mr>(mr)?.0).0.deregister() {
        Err(error) if error.kind() == mlx4_vfio::ErrorKind::Busy => Err(error.into()),
        // Whatever has become of the card, the program can let go of its memory.
        _ => Ok(()),
    }
    .and_then(|()| handle::destroy::<Mr>(mr))
}

pub struct Mw {
    pub mw: raw::Mw,
    pub kind: WindowType,
    _pd: Held<Pd>,
}

impl Kind for Mw {
    const TAG: Tag = Tag::Mw;
    type Public = abi::Mw;
    type Hot = ();
}

pub fn alloc_mw(pd: usize, number: u32) -> Result<usize> {
    let pd = Held::of(find::<Pd>(pd)?);
    let kind = match number {
        1 => WindowType::One,
        2 => WindowType::Two,
        _ => return Err(EINVAL),
    };
    let mw = raw::Mw::new(&pd.pd, kind)?;
    let public = abi::Mw {
        context: pd.context,
        pd: pd.address(),
        rkey: mw.rkey().into(),
        handle: mw.rkey(),
        kind: number,
    };
    Ok(publish(pd.context, public, Mw { mw, kind, _pd: pd }).address())
}
