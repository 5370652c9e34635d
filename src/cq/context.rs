//! A CQ as the card knows it, from SW2HW_CQ to HW2SW_CQ.

use std::sync::{Arc, Mutex};

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32, U64};

use super::poll::queue_of;
use crate::cmd::opcode::{MODIFY_CQ, SW2HW_CQ};
use crate::cmd::{Command, Commands};
use crate::context::{Context, Object, pages_of};
use crate::dma::{DmaBuf, DoorbellRecord, EntryRing, FILLER, PAGE, RecordLines};
use crate::error::{Error, Result, check_range};
use crate::icm::Translation;
use crate::owner::{Kind, Memory, Spec};
use crate::sync::lock;
use crate::wq::{Attachments, CqHandle, CqShared, Unpolled};

layout! {
    struct CqContext[0x40] {
        0x00 => U32 { timestamps[19] },
        0x0c => U32 { log_size[28:24], uar[23:0] },
        /// In microseconds.
        0x10 => moderation_period: U16,
        0x12 => moderation_count: U16,
        0x17 => eqn: u8,
        0x18 => translation: Translation,
        0x38 => record: U64,
    }
}

// The op modifiers of MODIFY_CQ.
const RESIZE: u8 = 0;
const MODERATE: u8 = 1;

/// The size of a [`CompletionQueue`](crate::CompletionQueue), and where its events go.
#[derive(Clone, Copy, Debug)]
pub struct CqConfig {
    capacity: u32,
    overcommit: bool,
    vector: Option<u8>,
    pub(super) timestamps: bool,
}

impl CqConfig {
    /// A CQ that holds at least `capacity` completions: the sum of the depths of its queues.
    pub fn new(capacity: u32) -> Self {
        Self { capacity, overcommit: false, vector: None, timestamps: false }
    }

    setters! {
        /// Sets whether queues may join though they could overrun the CQ. The default is to refuse them,
        /// because an overrun has been seen to crash a card's firmware. Leave room for flushed sends, which a QP
        /// on an SRQ also causes when it is reset or dropped.
        overcommit: bool,
        /// Sets which of the device's [completion vectors](crate::Device::completion_vectors) its events
        /// use. By default CQs take them in turn.
        vector: u8,
        /// Sets whether completions have [the card's time](crate::CompletionQueue::timestamp), in place of a datagram's
        /// source LID and service level. The default is no.
        timestamps: bool,
    }
}

impl From<u32> for CqConfig {
    fn from(capacity: u32) -> Self {
        Self::new(capacity)
    }
}

/// The rings that the card may be writing: one, unless a resize never finished.
pub(super) type Rings = Arc<Mutex<Vec<Arc<DmaBuf>>>>;

/// An empty ring whose first entry will have index `start`.
pub(super) fn new_ring(device: &Context, capacity: u32, start: u32) -> Result<EntryRing> {
    let capacity = check_range("a CQ's capacity", capacity, 1..=device.caps().max_cq_capacity)?;
    // A full ring keeps one entry free.
    let (entries, stride) = ((capacity + 1).next_power_of_two(), device.card.cqe_bytes);
    Ok(EntryRing::new(device.dma.allocate_pages(entries as usize * stride)?, entries, stride, start))
}

pub(super) struct Created {
    pub(super) handle: CqHandle,
    pub(super) ring: EntryRing,
    pub(super) record: DoorbellRecord,
    pub(super) rings: Rings,
}

pub(super) fn create(device: &Arc<Context>, config: CqConfig) -> Result<Created> {
    let ring = new_ring(device, config.capacity, 0)?;
    let mut object = Object::new(device, Spec::new(Kind::Cq, pages_of(ring.buffer(), PAGE)), Vec::new())?;
    let (record, rings) =
        (DoorbellRecord::alone(&device.dma)?, Arc::new(Mutex::new(vec![ring.buffer().clone()])));
    object.hold((rings.clone(), record.clone()));
    hand_over(&object, ring.entries(), record.iova(), config)?;

    let unpolled = Unpolled::new(ring.clone(), queue_of);
    let attachments =
        Arc::new(Attachments::new(object.number(), unpolled, record.clone(), config.overcommit));
    let shared = CqShared { attachments, srq_records: RecordLines::default(), object };
    Ok(Created { handle: CqHandle(Arc::new(shared)), ring, record, rings })
}

/// A CQ on which nothing ever completes, in the owner's memory.
pub(crate) fn create_idle(device: &Arc<Context>) -> Result<Object> {
    let object = Object::new(device, Spec::new(Kind::Cq, Memory::Idle([FILLER; _])), Vec::new())?;
    hand_over(&object, 2, object.grant.idle_record, CqConfig::new(1)).map(|()| object)
}

fn hand_over(cq: &Object, entries: u32, record: u64, config: CqConfig) -> Result<()> {
    let (cqn, card) = (cq.number(), &cq.context.card);
    if config.timestamps && !card.caps.timestamps {
        return Err(Error::Unsupported("this card cannot put the time into completions".into()));
    }
    let vector = config.vector.unwrap_or((cqn % u32::from(card.completion_vectors)) as u8);
    let context = CqContext {
        eqn: card.first_completion_eqn
            + check_range("a completion vector", vector, 0..=card.completion_vectors - 1)?,
        translation: cq.grant.mtt.translation(),
        record: record.into(),
        ..CqContext::new_zeroed()
            .with_log_size(entries.ilog2())
            .with_uar(cq.grant.uar)
            .with_timestamps(config.timestamps)
    };
    // Op modifier 1 spares the firmware filling the ring, which software has done.
    cq.send(Command::new(SW2HW_CQ, cqn).op_modifier(card.caps.software_cq_init.into()), &context)
}

pub(super) fn moderate(cq: &Object, count: u16, period: u16) -> Result<()> {
    let context = CqContext {
        moderation_count: count.into(),
        moderation_period: period.into(),
        ..CqContext::new_zeroed()
    };
    cq.send(Command::new(MODIFY_CQ, cq.number()).op_modifier(MODERATE), &context)
}

pub(super) fn resize(cq: &Object, rings: &Rings, ring: &EntryRing) -> Result<()> {
    let translation = cq.context.owner.add_ring(cq.handle(), pages_of(ring.buffer(), PAGE))?.translation();
    let context = CqContext { translation, ..CqContext::new_zeroed().with_log_size(ring.entries().ilog2()) };
    let outcome = cq.send(Command::new(MODIFY_CQ, cq.number()).op_modifier(RESIZE), &context);
    match outcome {
        Ok(()) => *lock(rings) = vec![ring.buffer().clone()],
        Err(Error::Command { .. }) => {}
        Err(_) => lock(rings).push(ring.buffer().clone()),
    }
    outcome
}
