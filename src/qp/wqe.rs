//! The bytes of a send work queue entry (WQE), and the order in which they must be written.
//!
//! The card prefetches, in blocks of 64 bytes, and may run a WQE before its doorbell. It takes a WQE's first
//! block as valid by the owner bit, and each later block by a first dword that is not all ones. So in every
//! block the first dword is written last.

use std::mem::offset_of;

use zerocopy::big_endian::U32;

use super::SendRequest;
use super::request::Payload;
use crate::dma::{PAGE, Slot, WorkRing};
use crate::error::Result;
use crate::hca::Hca;
use crate::icm::Mtt;
use crate::mr::{Segment, Source};

layout! {
    /// Starts every WQE.
    struct ControlSegment[16] {
        0x00 => owner_and_opcode: U32,
        /// Of the whole WQE, in units of 16 bytes, in the low 6 bits.
        0x04 => size: U32,
        /// The low byte. The rest is the transport's.
        0x08 => flags: U32,
        0x0c => immediate: U32,
    }
}

pub(super) const BLOCK: usize = 64;
const UNIT: usize = 16;
const CONTROL: usize = size_of::<ControlSegment>();
const SEGMENT: usize = Segment::BYTES;
const INLINE_HEADER: usize = 4;
/// As rdma-core does, every WQE leaves room for the remote address of an RDMA request.
const OVERHEAD: usize = CONTROL + 16;

const OWNER: u32 = 1 << 31;
const OPCODE_SEND: u32 = 0x0a;
const OPCODE_SEND_IMMEDIATE: u32 = 0x0b;
/// It takes both bits.
const SIGNALED: u32 = 3 << 2;
const SIZE_MASK: u8 = 0x3f;
const STAMP: u32 = u32::MAX;

pub(super) type Wqe<'a> = Slot<'a, BLOCK>;

pub(super) fn max_buffers(wqe_bytes: usize) -> usize {
    wqe_bytes.saturating_sub(OVERHEAD) / SEGMENT
}

/// Inline data needs a header in each block that it touches.
pub(super) fn max_inline(wqe_bytes: usize) -> usize {
    wqe_bytes.saturating_sub(OVERHEAD + INLINE_HEADER * wqe_bytes.div_ceil(BLOCK))
}

/// Writes a request that fits, and hands it to the card. `second_lap` is the owner bit.
#[inline(always)]
pub(super) fn write(wqe: &mut Wqe<'_>, request: &SendRequest<'_>, transport_flags: u32, second_lap: bool) {
    let end = match request.payload {
        Payload::Gather(buffers) => write_gather(wqe, CONTROL, buffers),
        Payload::Inline(bytes) => write_inline(wqe, CONTROL, bytes),
    };
    let flags = transport_flags | if request.signaled { SIGNALED } else { 0 };
    wqe.put(offset_of!(ControlSegment, size), &U32::new(end.div_ceil(UNIT) as u32));
    wqe.put(offset_of!(ControlSegment, flags), &U32::new(flags));
    wqe.put(offset_of!(ControlSegment, immediate), &U32::new(request.immediate.unwrap_or(0)));
    let opcode = if request.immediate.is_some() { OPCODE_SEND_IMMEDIATE } else { OPCODE_SEND };
    wqe.commit(offset_of!(ControlSegment, owner_and_opcode), opcode | if second_lap { OWNER } else { 0 });
}

/// Last to first, so that the segment that starts a block follows the rest of that block.
#[inline(always)]
fn write_gather(wqe: &mut Wqe<'_>, start: usize, buffers: &[Source]) -> usize {
    for (index, Source(segment)) in buffers.iter().enumerate().rev() {
        let at = start + index * SEGMENT;
        segment.write(wqe, at, at.is_multiple_of(BLOCK));
    }
    start + buffers.len() * SEGMENT
}

/// An inline segment may not cross into the next block, so each block gets one of its own.
#[inline(always)]
fn write_inline(wqe: &mut Wqe<'_>, mut at: usize, mut bytes: &[u8]) -> usize {
    while !bytes.is_empty() {
        let (piece, rest) = bytes.split_at(bytes.len().min(BLOCK - at % BLOCK - INLINE_HEADER));
        wqe.put(at + INLINE_HEADER, piece);
        wqe.commit(at, Segment::INLINE | piece.len() as u32);
        (at, bytes) = (at + INLINE_HEADER + piece.len(), rest);
    }
    at
}

/// Makes the later blocks of a used WQE invalid again, before the card can prefetch them.
#[inline(always)]
pub(super) fn stamp(wqe: &mut Wqe<'_>) {
    let used = usize::from(wqe.byte(offset_of!(ControlSegment, flags) - 1) & SIZE_MASK) * UNIT;
    let mut at = BLOCK;
    while at < used {
        wqe.commit(at, STAMP);
        at += BLOCK;
    }
}

/// Makes every slot look like a leftover of the lap before the first. Needed before each RST2INIT_QP.
pub(super) fn invalidate<const MIN: usize>(ring: &mut WorkRing<MIN>) {
    let mut slots = ring.slots();
    let stride = slots.stride();
    for index in 0..slots.count() {
        let mut wqe = slots.get(index);
        wqe.put(offset_of!(ControlSegment, size), &U32::new(0));
        (BLOCK..stride).step_by(BLOCK).for_each(|at| wqe.commit(at, STAMP));
        wqe.commit(offset_of!(ControlSegment, owner_and_opcode), OWNER);
    }
}

/// The send ring of a QP that never sends, with its slots and stride. It is the one that Linux gives it.
pub(crate) fn idle_ring(hca: &Hca) -> Result<(Mtt, u32, usize)> {
    const STRIDE: usize = 32;
    const SLOTS: u32 = (PAGE / STRIDE) as u32;
    let (memory, mtt) = hca.ring_memory(PAGE)?;
    invalidate(&mut WorkRing::<STRIDE>::new(memory, 0, SLOTS, STRIDE));
    Ok((mtt, SLOTS, STRIDE))
}
