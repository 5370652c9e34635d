//! The memory protection table (MPT): one entry for each region, found by its key.
//!
//! A region's lkey and its rkey are the same number.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use zerocopy::FromZeros;
use zerocopy::big_endian::{U32, U64};

use super::{ProtectionDomain, RemoteAccess, Rights};
use crate::bits::{Bits, bits};
use crate::cmd::opcode::SW2HW_MPT;
use crate::cmd::{Command, Commands};
use crate::context::{Object, pages_of};
use crate::dma::DmaBuf;
use crate::error::{Error, Result};
use crate::owner::{Kind, Memory, Spec};
use crate::platform::HUGE_PAGE;

layout! {
    struct MptEntry[0x40] {
        0x00 => U32 { status[31:28], memory_io[17], rights[14:10], is_region[8] },
        /// The key rotated right by 8: the tag on top of the index.
        0x08 => key: U32,
        0x0c => U32 {
            /// By fast registration.
            may_give_remote_access[28],
            fast_registration[27],
            invalidation[25],
            /// Linux sets it on every region, so any peer can disable any. Here only fast regions have it.
            remote_invalidation[24],
            pd[23:0],
        },
        0x10 => start: U64,
        0x18 => length: U64,
        0x2c => mtt_offset: U64,
        /// Only for fast registration.
        0x34 => mtt_entries: U32,
        /// Of the size in bytes, unlike in a queue's context.
        0x38 => log_page_size: U32,
    }
}

// An entry's status.
const SOFTWARE_OWNS: u8 = 0xf;
/// It points nowhere until a work request registers it.
const FREE: u8 = 0x3;

const KEY_INDEX: Bits = bits(31, 8);
/// The part of a key that changes from one use of its entry to the next.
pub(super) const KEY_TAG: Bits = bits(7, 0);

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

pub(super) struct Registered {
    pub(super) object: Arc<Object>,
    pub(super) key: u32,
    pub(super) address: u64,
}

pub(super) fn register(
    pd: &ProtectionDomain,
    memory: &Arc<DmaBuf>,
    access: RemoteAccess,
) -> Result<Registered> {
    let address = fresh_address(memory.iova(), memory.len())?;
    let entry = MptEntry {
        start: address.into(),
        length: (memory.len() as u64).into(),
        log_page_size: REGION_PAGE.ilog2().into(),
        ..MptEntry::new_zeroed().with_status(SOFTWARE_OWNS).with_rights(Rights::from(access).bits())
    };
    let (object, key) = hand_over(pd, entry, pages_of(memory, REGION_PAGE as usize), memory.clone())?;
    Ok(Registered { object: Arc::new(object), key, address })
}

/// The card copies each registration's page list into the entry's own run of the MTT.
pub(super) fn reserve_for_fast_registration(
    pd: &ProtectionDomain,
    pages: u32,
    pinned: impl Any + Send + Sync,
) -> Result<(Object, u32)> {
    let entries = pages.next_power_of_two();
    let entry = MptEntry { mtt_entries: entries.into(), ..MptEntry::new_zeroed() }
        .with_status(FREE)
        .with_fast_registration(true)
        .with_may_give_remote_access(true)
        .with_remote_invalidation(true);
    hand_over(pd, entry, Memory::Unwritten(entries), pinned)
}

/// Completes `entry` with what every region has, and gives its key. `keep` is what the key can point at.
fn hand_over(
    pd: &ProtectionDomain,
    mut entry: MptEntry,
    memory: Memory,
    keep: impl Any + Send + Sync,
) -> Result<(Object, u32)> {
    let mut object = Object::new(pd.context(), Spec::new(Kind::Mpt, memory), vec![pd.0.clone()])?;
    let (index, key) =
        (object.number(), KEY_INDEX.place(object.number()) | KEY_TAG.place(object.grant.key_tag));
    entry = entry.with_memory_io(true).with_is_region(true).with_invalidation(true).with_pd(pd.number());
    entry.key = key.rotate_right(8).into();
    entry.mtt_offset = object.grant.mtt.offset.into();
    object.hold(keep);
    object.send(Command::new(SW2HW_MPT, index), &entry)?;
    Ok((object, key))
}
