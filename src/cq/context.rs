//! A CQ as the card knows it, from SW2HW_CQ to HW2SW_CQ.

use std::sync::{Arc, Mutex};

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32, U64};

use super::routes::queue_of;
use crate::cmd::opcode::{HW2SW_CQ, MODIFY_CQ, SW2HW_CQ};
use crate::cmd::{Command, Subject};
use crate::dma::{EntryRing, Record, RecordLines};
use crate::error::{Error, Result, check_range};
use crate::hca::{Hca, Object};
use crate::icm::{Kind, Mtt, Translation};
use crate::ledger::{Attachments, CqHandle, CqShared, Unpolled};
use crate::sync::lock;

layout! {
    struct CqContext[0x40] {
        /// Log2 of the entries in bits 28:24, above the UAR page.
        0x0c => size_and_uar: U32,
        /// In microseconds.
        0x10 => moderation_period: U16,
        0x12 => moderation_count: U16,
        0x17 => eqn: u8,
        0x18 => translation: Translation,
        0x38 => record: U64,
    }
}

// The variants of MODIFY_CQ.
const RESIZE: u8 = 0;
const MODERATE: u8 = 1;

/// The size of a [`CompletionQueue`](crate::CompletionQueue), and where its events go.
#[derive(Clone, Copy, Debug)]
pub struct CqConfig {
    capacity: u32,
    overcommit: bool,
    vector: Option<u8>,
}

impl CqConfig {
    /// A CQ that holds at least `capacity` completions: the sum of the depths of its queues.
    pub fn new(capacity: u32) -> Self {
        Self { capacity, overcommit: false, vector: None }
    }

    setters! {
        /// Sets whether queues may join though they could overrun the CQ. The default is to refuse them,
        /// because an overrun has been seen to crash a card's firmware. Leave room for flushed sends, which a QP
        /// on an SRQ also causes when it is reset or dropped.
        overcommit: bool,
        /// Sets which of the device's [completion vectors](crate::Device::completion_vectors) its events
        /// use. By default CQs take them in turn.
        vector: u8,
    }
}

impl From<u32> for CqConfig {
    fn from(capacity: u32) -> Self {
        Self::new(capacity)
    }
}

/// The rings that the card may be writing: one, unless a resize never finished.
pub(super) type Rings = Arc<Mutex<Vec<Mtt>>>;

/// An empty ring whose first entry will have index `start`.
pub(super) fn new_ring(hca: &Hca, capacity: u32, start: u32) -> Result<(EntryRing, Mtt)> {
    let capacity = check_range("a CQ's capacity", capacity, 1..=hca.caps.max_cq_capacity)?;
    // A full ring keeps one entry free.
    let entries = (capacity + 1).next_power_of_two();
    let (memory, mtt) = hca.ring_memory(entries as usize * hca.cqe_bytes)?;
    Ok((EntryRing::new(memory, entries, hca.cqe_bytes, start), mtt))
}

pub(super) struct Created {
    pub(super) handle: CqHandle,
    pub(super) ring: EntryRing,
    pub(super) record: Record,
    pub(super) rings: Rings,
}

pub(super) fn create(hca: &Arc<Hca>, config: CqConfig) -> Result<Created> {
    let (ring, mtt) = new_ring(hca, config.capacity, 0)?;
    let mut object = Object::new(hca, hca.backed_number(&hca.pools.cqs, Kind::Cq)?);
    let (cqn, record, uar) = (object.number(), Record::alone(&hca.firmware.dma)?, hca.uars.next());
    let vector = config.vector.unwrap_or((cqn % u32::from(hca.events.completion_vectors())) as u8);
    let context = CqContext {
        size_and_uar: (ring.entries().ilog2() << 24 | uar.index).into(),
        eqn: hca.events.eqn(vector)?,
        translation: mtt.translation(),
        record: record.iova().into(),
        ..CqContext::new_zeroed()
    };
    object.list_as(Subject::Cq, cqn, mtt.place());
    let rings = Arc::new(Mutex::new(vec![mtt]));
    object.hold((rings.clone(), record.clone()));
    // Variant 1 spares the firmware filling the ring, which `EntryRing::new` has done.
    let opening = Command::new(SW2HW_CQ, cqn).variant(hca.caps.software_cq_init.into());
    object.hand_over(opening, &context, Command::take_back(HW2SW_CQ, cqn))?;

    let unpolled = Unpolled::new(ring.clone(), queue_of);
    let attachments = Arc::new(Attachments::new(cqn, unpolled, record.clone(), config.overcommit));
    let shared = CqShared { attachments, uar, srq_records: RecordLines::default(), object };
    Ok(Created { handle: CqHandle(Arc::new(shared)), ring, record, rings })
}

pub(super) fn moderate(hca: &Hca, cqn: u32, count: u16, period: u16) -> Result<()> {
    let context = CqContext {
        moderation_count: count.into(),
        moderation_period: period.into(),
        ..CqContext::new_zeroed()
    };
    hca.firmware.send(Command::new(MODIFY_CQ, cqn).variant(MODERATE), &context)
}

pub(super) fn resize(hca: &Hca, cqn: u32, rings: &Rings, entries: u32, mtt: Mtt) -> Result<()> {
    let size_and_uar = (entries.ilog2() << 24).into();
    let context = CqContext { size_and_uar, translation: mtt.translation(), ..CqContext::new_zeroed() };
    let outcome = hca.firmware.send(Command::new(MODIFY_CQ, cqn).variant(RESIZE), &context);
    match outcome {
        Ok(()) => {
            hca.firmware.enlist(Subject::Cq, cqn, mtt.place());
            *lock(rings) = vec![mtt];
        }
        Err(Error::Command { .. }) => {}
        Err(_) => lock(rings).push(mtt),
    }
    outcome
}
