//! The memory protection table (MPT): one entry for each region, found by its key.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use zerocopy::FromZeros;
use zerocopy::big_endian::{U32, U64};

use super::ProtectionDomain;
use crate::cmd::Command;
use crate::cmd::opcode::{HW2SW_MPT, SW2HW_MPT};
use crate::dma::DmaBuf;
use crate::error::{Error, Result};
use crate::hca::Object;
use crate::icm::Kind;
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
        /// Of the size in bytes, unlike in a queue's context.
        0x38 => log_page_size: U32,
    }
}

const STATUS_SOFTWARE_OWNS: u32 = 0xf << 28;
const MEMORY_IO: u32 = 1 << 17;
const LOCAL_WRITE: u32 = 1 << 11;
const LOCAL_READ: u32 = 1 << 10;
const IS_REGION: u32 = 1 << 8;
/// In the PD word. Linux sets both bits on every region.
const ENABLE_INVALIDATION: u32 = 3 << 24;

/// Every buffer is contiguous on the bus, so any page size fits; large pages spare the card's cache.
const REGION_PAGE: u64 = HUGE_PAGE as u64;

/// The addresses by which cards know regions. None is used twice, so a stale descriptor misses even when
/// its key has come round again.
static NEXT_ADDRESS: AtomicU64 = AtomicU64::new(1 << 40);

/// The card finds a byte's page by its address, which must therefore have the buffer's offset in the page.
fn fresh_address(memory: &DmaBuf) -> Result<u64> {
    let offset = memory.iova() % REGION_PAGE;
    let span = (offset + memory.len() as u64).next_multiple_of(REGION_PAGE);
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

pub(super) fn register(pd: &ProtectionDomain, memory: &Arc<DmaBuf>) -> Result<Registration> {
    let hca = pd.hca();
    let number = hca.backed_number(&hca.pools.mpts, Kind::Mpt)?;
    let (index, key) = (number.get(), number.get() << 8 | u32::from(number.lap()));
    let mut object = Object::new(hca, number);
    let mtt = hca.icm.translate(&hca.firmware, memory, REGION_PAGE as usize)?;
    let address = fresh_address(memory)?;
    let entry = MptEntry {
        flags: (STATUS_SOFTWARE_OWNS | MEMORY_IO | IS_REGION | LOCAL_READ | LOCAL_WRITE).into(),
        key: key.rotate_right(8).into(),
        pd: (object.depend_on(&pd.0)? | ENABLE_INVALIDATION).into(),
        start: address.into(),
        length: (memory.len() as u64).into(),
        mtt_offset: mtt.offset().into(),
        log_page_size: REGION_PAGE.ilog2().into(),
        ..MptEntry::new_zeroed()
    };
    object.hold(mtt);
    object.hand_over(Command::new(SW2HW_MPT, index), &entry, Command::take_back(HW2SW_MPT, index))?;
    Ok(Registration { object: Arc::new(object), key, address })
}
