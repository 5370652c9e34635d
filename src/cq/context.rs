//! A CQ as the card knows it, from SW2HW_CQ to HW2SW_CQ.

use std::sync::Arc;

use zerocopy::FromZeros;
use zerocopy::big_endian::{U32, U64};

use crate::cmd::Command;
use crate::cmd::opcode::{HW2SW_CQ, SW2HW_CQ};
use crate::dma::{EntryRing, Record};
use crate::error::{Result, check_range};
use crate::hca::{Hca, Object};
use crate::icm::{Kind, Translation};
use crate::ledger::{CqHandle, CqShared};

layout! {
    struct CqContext[0x40] {
        /// Log2 of the entries in bits 28:24, above the UAR page.
        0x0c => size_and_uar: U32,
        0x17 => eqn: u8,
        0x18 => translation: Translation,
        0x38 => record: U64,
    }
}

/// The size of a [`CompletionQueue`](crate::CompletionQueue).
#[derive(Clone, Copy, Debug)]
pub struct CqConfig {
    capacity: u32,
    overcommit: bool,
}

impl CqConfig {
    /// A CQ that holds at least `capacity` completions: the sum of the depths of its queues.
    pub fn new(capacity: u32) -> Self {
        Self { capacity, overcommit: false }
    }

    setters! {
        /// Sets whether queues may join though they could overrun the CQ. The default is to refuse them,
        /// because an overrun has been seen to crash a card's firmware.
        overcommit: bool,
    }
}

impl From<u32> for CqConfig {
    fn from(capacity: u32) -> Self {
        Self::new(capacity)
    }
}

/// Gives the CQ, its ring, and the record of its consumer index.
pub(super) fn create(hca: &Arc<Hca>, config: CqConfig) -> Result<(CqHandle, EntryRing, Record)> {
    let capacity = check_range("a CQ's capacity", config.capacity, 1..=hca.caps.max_cq_capacity)?;
    // A full ring keeps one entry free.
    let entries = (capacity + 1).next_power_of_two();
    let mut object = Object::new(hca, hca.backed_number(&hca.pools.cqs, Kind::Cq)?);
    let (memory, mtt) = hca.ring_memory(entries as usize * hca.cqe_bytes)?;
    let ring = EntryRing::new(memory, entries, hca.cqe_bytes);
    let record = Record::alone(&hca.firmware.dma)?;
    let uar = hca.uars.next();
    let context = CqContext {
        size_and_uar: (entries.ilog2() << 24 | uar.index).into(),
        eqn: hca.events.completion_eqn,
        translation: mtt.translation(),
        record: record.iova().into(),
        ..CqContext::new_zeroed()
    };
    object.hold((mtt, record.clone()));
    let cqn = object.number();
    // Variant 1 spares the firmware filling the ring, which `EntryRing::new` has done.
    let opening = Command::new(SW2HW_CQ, cqn).variant(hca.caps.software_cq_init.into());
    object.hand_over(opening, &context, Command::take_back(HW2SW_CQ, cqn))?;

    let room = if config.overcommit { u64::MAX } else { (entries - 1).into() };
    let shared = CqShared::new(object, uar, ring.clone(), record.clone(), room);
    Ok((CqHandle(Arc::new(shared)), ring, record))
}
