//! The memory protection table (MPT): one entry for each region, found by its key.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use zerocopy::FromZeros;
use zerocopy::big_endian::{U32, U64};

use super::{ProtectionDomain, RemoteAccess};
use crate::cmd::opcode::{HW2SW_MPT, SW2HW_MPT};
use crate::cmd::{Command, Subject};
use crate::dma::DmaBuf;
use crate::error::{Error, Result};
use crate::hca::Object;
use crate::icm::{Kind, Mtt};
use crate::platform::HUGE_PAGE;

layout! {
    struct MptEntry[0x40] {
        0x00 => flags: U32,
        /// The key rotated right by 8: the tag on top of the index.
        0x08 => key: U32,
        0x0c => pd: U32,
        0x10 => start: U64,
        0x18 => length: U64,
        0x2c => mtt_offset: U64,
        /// Only for fast registration.
        0x34 => mtt_entries: U32,
        /// Of the size in bytes, unlike in a queue's context.
        0x38 => log_page_size: U32,
    }
}

const STATUS_SOFTWARE_OWNS: u32 = 0xf << 28;
/// It points nowhere until a work request registers it.
const STATUS_FREE: u32 = 0x3 << 28;
const MEMORY_IO: u32 = 1 << 17;
const RIGHTS_SHIFT: u32 = 10;
const IS_REGION: u32 = 1 << 8;
/// In the PD word.
const ENABLE_INVALIDATION: u32 = 1 << 25;
/// In the PD word. Linux sets it on every region, so any peer can disable any. Here only fast regions have it.
const ENABLE_REMOTE_INVALIDATION: u32 = 1 << 24;
/// In the PD word, with the right to give remote access.
const ENABLE_FAST_REGISTRATION: u32 = 3 << 27;

/// Every buffer is contiguous on the bus, so any page size fits; large pages spare the card's cache.
const REGION_PAGE: u64 = HUGE_PAGE as u64;

/// The addresses by which cards know regions. None is used twice, so a stale descriptor misses even when
/// its key has come round again.
static NEXT_ADDRESS: AtomicU64 = AtomicU64::new(1 << 40);

/// The card finds a byte's page by its address, which must therefore have the buffer's offset in the page.
pub(super) fn fresh_address(iova: u64, len: usize) -> Result<u64> {
    let offset = iova % REGION_PAGE;
    let span = (offset + len as u64).next_multiple_of(REGION_PAGE);
    match NEXT_ADDRESS.fetch_update(Relaxed, Relaxed, |next| next.checked_add(span)) {
        Ok(start) => Ok(start + offset),
        Err(_) => Err(Error::Exhausted { what: "region addresses", fix: "restart the process" }),
    }
}

pub(super) struct Registration {
    pub(super) object: Arc<Object>,
    pub(super) key: u32,
    pub(super) address: u64,
}

pub(super) fn register(
    pd: &ProtectionDomain,
    memory: &Arc<DmaBuf>,
    access: RemoteAccess,
) -> Result<Registration> {
    let hca = pd.hca();
    let address = fresh_address(memory.iova(), memory.len())?;
    let entry = MptEntry {
        flags: (STATUS_SOFTWARE_OWNS | access.with_local_rights() << RIGHTS_SHIFT).into(),
        start: address.into(),
        length: (memory.len() as u64).into(),
        log_page_size: REGION_PAGE.ilog2().into(),
        ..MptEntry::new_zeroed()
    };
    let (object, key) =
        hand_over(pd, entry, hca.icm.translate(&hca.firmware, memory, REGION_PAGE as usize)?)?;
    Ok(Registration { object: Arc::new(object), key, address })
}

/// The card copies each registration's page list into the entry's own run of the MTT.
pub(super) fn reserve_for_fast_registration(pd: &ProtectionDomain, pages: u32) -> Result<(Object, u32)> {
    let (hca, entries) = (pd.hca(), pages.next_power_of_two());
    let entry = MptEntry {
        flags: STATUS_FREE.into(),
        pd: (ENABLE_FAST_REGISTRATION | ENABLE_REMOTE_INVALIDATION).into(),
        mtt_entries: entries.into(),
        ..MptEntry::new_zeroed()
    };
    hand_over(pd, entry, hca.icm.reserve_mtts(&hca.firmware, entries.into())?)
}

/// Completes `entry` with what every region has, and gives its key.
fn hand_over(pd: &ProtectionDomain, mut entry: MptEntry, mtt: Mtt) -> Result<(Object, u32)> {
    let hca = pd.hca();
    let number = hca.backed_number(&hca.pools.mpts, Kind::Mpt)?;
    let (index, key) = (number.get(), number.get() << 8 | u32::from(number.next_tag()));
    let mut object = Object::new(hca, number);
    entry.flags |= U32::new(MEMORY_IO | IS_REGION);
    entry.key = key.rotate_right(8).into();
    entry.pd |= U32::new(object.depend_on(&pd.0)? | ENABLE_INVALIDATION);
    entry.mtt_offset = mtt.offset().into();
    // A region's bytes are the user's, and stay out of bug reports.
    object.list_as(Subject::Mpt, index, 0..0);
    object.hold(mtt);
    object.hand_over(Command::new(SW2HW_MPT, index), &entry, Command::take_back(HW2SW_MPT, index))?;
    Ok((object, key))
}
