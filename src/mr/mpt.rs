//! The memory protection table (MPT): one entry for each region, found by its key.
//!
//! A region's lkey and its rkey are the same number.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use zerocopy::FromZeros;
use zerocopy::big_endian::{U32, U64};

use super::{ProtectionDomain, Rights, WindowType};
use crate::bits::{Bits, bits};
use crate::cmd::opcode::SW2HW_MPT;
use crate::cmd::{Command, Commands};
use crate::context::{HeldNumber, Object, Parent, pages_of};
use crate::dma::{DmaBuf, PAGE};
use crate::error::{Error, Result};
use crate::owner::{Kind, Memory, Spec};
use crate::platform::HUGE_PAGE;

layout! {
    struct MptEntry[0x40] {
        0x00 => U32 { status[31:28], memory_io[17], rights[15:10], is_region[8] },
        /// Only for a window of type 2.
        0x04 => U32 { is_bound_to_qp[7] },
        /// The key rotated right by 8: the tag on top of the index.
        0x08 => key: U32,
        0x0c => U32 {
            /// By fast registration.
            may_give_remote_access[28],
            fast_registration[27],
            invalidation[25],
            /// Linux sets it on every region, so any peer can disable any. Here only fast regions and
            /// windows of type 2 have it.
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
const KEY_TAG: Bits = bits(7, 0);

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

/// Lets the card know `memory` by `address`. With `succeeds`, under the key of a region that has been destroyed.
pub(super) fn register(
    pd: &ProtectionDomain,
    memory: &Arc<DmaBuf>,
    address: u64,
    rights: Rights,
    succeeds: Option<(&HeldNumber, u32)>,
) -> Result<(Object, u32)> {
    let page = if (address ^ memory.iova()).is_multiple_of(REGION_PAGE) { HUGE_PAGE } else { PAGE };
    let entry = MptEntry {
        start: address.into(),
        length: (memory.len() as u64).into(),
        log_page_size: page.ilog2().into(),
        ..region_entry().with_status(SOFTWARE_OWNS).with_rights(rights.bits())
    };
    let spec = Spec {
        succeeds: succeeds.map(|(number, _)| number.handle),
        ..Spec::new(Kind::Mpt, pages_of(memory, page))
    };
    let object = Object::new(pd.context(), spec, vec![pd.0.clone()])?;
    let key = succeeds.map_or_else(|| first_key(&object), |(_, key)| key);
    hand_over(object, entry, key, memory.clone())
}

/// The card copies each registration's page list into the entry's own run of the MTT.
pub(super) fn reserve_for_fast_registration(
    pd: &ProtectionDomain,
    pages: u32,
    pinned: impl Any + Send + Sync,
) -> Result<(Object, u32)> {
    let entries = pages.next_power_of_two();
    let entry = MptEntry { mtt_entries: entries.into(), ..region_entry() }
        .with_status(FREE)
        .with_fast_registration(true)
        .with_may_give_remote_access(true)
        .with_remote_invalidation(true);
    let object =
        Object::new(pd.context(), Spec::new(Kind::Mpt, Memory::Unwritten(entries)), vec![pd.0.clone()])?;
    let key = first_key(&object);
    hand_over(object, entry, key, pinned)
}

/// A window is an entry that is no region. `region` stays registered for as long as it exists.
pub(super) fn reserve_window(
    pd: &ProtectionDomain,
    kind: WindowType,
    region: Option<Arc<Object>>,
) -> Result<(Object, u32)> {
    let entry = match kind {
        WindowType::One => MptEntry::new_zeroed(),
        WindowType::Two => MptEntry::new_zeroed()
            .with_status(FREE)
            .with_is_bound_to_qp(true)
            .with_invalidation(true)
            .with_remote_invalidation(true),
    };
    let parents = [pd.0.clone()].into_iter().chain(region).map(|parent| parent as Arc<dyn Parent>).collect();
    let object = Object::new(pd.context(), Spec::new(Kind::Mw, Memory::None), parents)?;
    let key = first_key(&object);
    hand_over(object, entry, key, ())
}

fn region_entry() -> MptEntry {
    MptEntry::new_zeroed().with_memory_io(true).with_is_region(true).with_invalidation(true)
}

fn first_key(object: &Object) -> u32 {
    KEY_INDEX.place(object.number()) | KEY_TAG.place(object.grant.key_tag)
}

/// Only the tag moves. A carry out of it would name another entry.
pub(super) fn next_key(key: u32) -> u32 {
    key & !KEY_TAG.mask | KEY_TAG.of(key.wrapping_add(1))
}

/// Completes `entry` with what the owner has granted. `keep` is what the key can point at.
fn hand_over(
    mut object: Object,
    mut entry: MptEntry,
    key: u32,
    keep: impl Any + Send + Sync,
) -> Result<(Object, u32)> {
    entry.set_pd(object.grant.parents.first().copied().unwrap_or(0));
    entry.key = key.rotate_right(8).into();
    entry.mtt_offset = object.grant.mtt.offset.into();
    object.hold(keep);
    object.send(Command::new(SW2HW_MPT, object.number()), &entry)?;
    Ok((object, key))
}
