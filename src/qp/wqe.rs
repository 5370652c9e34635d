//! The bytes of a send work queue entry (WQE), and the order in which they must be written.
//!
//! The card prefetches, in blocks of 64 bytes, and may run a WQE before its doorbell. It takes a WQE's first
//! block as valid by the owner bit, and each later block by a first dword that is not all ones. So in every
//! block the first dword is written last.

use std::mem::offset_of;

use zerocopy::FromZeros;
use zerocopy::big_endian::{U32, U64};

use super::address::{AddressVector, EthernetAddress};
use super::request::Payload;
use super::{DatagramAddress, SendRequest, opcode};
use crate::addresses::Mac;
use crate::context::BlueFlame;
use crate::dma::{PAGE, WorkRing, Wqe};
use crate::mr::{Bind, Binding, RemoteAccess, Rights, Sge, WindowType};

layout! {
    /// Starts every WQE. Only BlueFlame needs the WQE's index and its QP. The size is in units of 16 bytes.
    pub(crate) struct ControlSegment[16] {
        0x00 => U32 { owner[31], wqe_index[23:8], opcode[7:0] },
        0x04 => U32 { qpn[31:8], fence[6], size[5:0] },
        0x08 => U32 { remote_srqn[31:8], flags[7:0] },
        0x0c => immediate: U32,
    }
}

const OWNER_WORD: usize = 0x00;
const SIZE_WORD: usize = 0x04;
const FLAGS_WORD: usize = 0x08;

bitflags::bitflags! {
    struct SendFlags: u8 {
        const SOLICITED = 1 << 1;
        /// It takes both bits.
        const SIGNALED = 3 << 2;
        /// Later requests wait for this one.
        const STRONG_ORDER = 1 << 7;
    }
}

layout! {
    /// For an MLX QP, the control segment after its first dword.
    pub(crate) struct MlxSegment[12] {
        0x00 => U32 { priority[31:29] },
        0x04 => U32 { on_vl15[17], from_permissive_lid[16], service_level[11:8], omits_icrc[1], force_loopback[0] },
        0x08 => U32 { remote_lid[31:16] },
    }
}

impl MlxSegment {
    /// On Ethernet the destination's MAC takes the place of the LIDs, so that the card can see a frame for itself.
    pub(crate) fn to_mac(Mac([a, b, c, d, e, f]): Mac) -> Self {
        zerocopy::transmute!([0, 0, 0, 0, a, b, 0, 0, c, d, e, f])
    }
}

layout! {
    struct RemoteSegment[16] {
        0x00 => address: U64,
        0x08 => rkey: U32,
    }
}

layout! {
    struct AtomicSegment[16] {
        0x00 => swap_or_add: U64,
        0x08 => compare: U64,
    }
}

layout! {
    struct DatagramSegment[48] {
        0x00 => vector: AddressVector,
        0x20 => qpn: U32,
        0x24 => qkey: U32,
        0x28 => ethernet: EthernetAddress,
    }
}

layout! {
    struct RegisterSegment[48] {
        0x00 => U32 { rights[31:27] },
        0x04 => key: U32,
        0x08 => page_list: U64,
        0x10 => start: U64,
        0x18 => length: U64,
        0x24 => log_page_size: U32,
    }
}

layout! {
    struct BindSegment[32] {
        0x00 => U32 { atomic[31], remote_write[30], remote_read[29] },
        0x04 => U32 { is_type_2[31], is_zero_based[30] },
        0x08 => rkey: U32,
        0x0c => lkey: U32,
        0x10 => start: U64,
        0x18 => length: U64,
    }
}

layout! {
    struct InvalidateSegment[32] {
        0x08 => key: U32,
    }
}

pub(super) const BLOCK: usize = 64;
const UNIT: usize = 16;
const CONTROL: usize = size_of::<ControlSegment>();
const INLINE_HEADER: usize = 4;
/// What a connected QP's WQE may have before its data.
pub(super) const CONNECTED_OVERHEAD: usize = CONTROL + size_of::<RemoteSegment>();
/// The same for a datagram.
pub(super) const DATAGRAM_OVERHEAD: usize = CONTROL + size_of::<DatagramSegment>();

const STAMP: u32 = u32::MAX;

pub(super) type SendWqe<'a> = Wqe<'a, BLOCK>;

/// What a kind of QP adds to a request.
#[derive(Clone, Copy)]
pub(crate) enum Transport<'a> {
    /// `flags` go into the control segment.
    Reliable {
        flags: u32,
    },
    Unreliable,
    Datagram(DatagramAddress<'a>),
    Mlx {
        segment: MlxSegment,
        headers: &'a [u8],
    },
}

impl Transport<'_> {
    #[inline(always)]
    pub(super) fn can_carry(&self, code: u8) -> bool {
        match self {
            Self::Reliable { .. } => opcode::is_known(code),
            Self::Unreliable => {
                matches!(code, opcode::WRITE..=opcode::SEND_IMMEDIATE | opcode::BIND | opcode::INVALIDATE)
            }
            Self::Datagram(_) | Self::Mlx { .. } => {
                matches!(code, opcode::SEND | opcode::SEND_IMMEDIATE)
            }
        }
    }
}

/// Inline data needs a header in each block that it touches.
pub(super) fn max_inline(data_bytes: usize) -> usize {
    data_bytes.saturating_sub(INLINE_HEADER * data_bytes.div_ceil(BLOCK))
}

/// Writes a request that fits, and hands it to the card. The top bit of `lap` is the owner bit.
#[inline(always)]
pub(super) fn write(wqe: &mut SendWqe<'_>, request: &SendRequest<'_>, transport: &Transport<'_>, lap: u32) {
    let (mut at, mut word) = (CONTROL, request.word);
    let (mut flags, mut transport_flags, mut priority) = (SendFlags::empty(), 0, 0);
    flags.set(SendFlags::SIGNALED, request.signaled);
    flags.set(SendFlags::SOLICITED, request.solicited);
    match *transport {
        Transport::Reliable { flags } => transport_flags = flags,
        Transport::Unreliable => {}
        Transport::Datagram(DatagramAddress { handle, qpn, qkey }) => {
            wqe.put(at + offset_of!(DatagramSegment, vector), &handle.0);
            wqe.put(
                at + offset_of!(DatagramSegment, qpn),
                &U64::new(u64::from(qpn.get()) << 32 | u64::from(qkey)),
            );
            wqe.put(at + offset_of!(DatagramSegment, ethernet), &handle.1);
            at += size_of::<DatagramSegment>();
        }
        Transport::Mlx { segment, headers } => {
            let words: [U32; 3] = zerocopy::transmute!(segment);
            [priority, transport_flags, word] = words.map(U32::get);
            at = write_inline(wqe, at, headers).next_multiple_of(UNIT);
        }
    }
    if let Some(remote) = request.remote {
        wqe.put(at + offset_of!(RemoteSegment, address), &U64::new(remote.address));
        // With the reserved dword after it, where an earlier request may have left something.
        wqe.put(at + offset_of!(RemoteSegment, rkey), &U64::new(u64::from(remote.key) << 32));
        at += size_of::<RemoteSegment>();
    }
    let mut end = write_payload(wqe, at, &request.payload);
    if matches!(transport, Transport::Mlx { segment, .. } if !segment.omits_icrc()) {
        // A place for the card to put the invariant checksum.
        end = write_inline(wqe, end, &[0; 4]);
    }
    if matches!(request.payload, Payload::Register(_) | Payload::Bind(_) | Payload::Invalidate { .. }) {
        flags |= SendFlags::STRONG_ORDER;
    }
    let size =
        ControlSegment::SIZE.place(end.div_ceil(UNIT) as u32) | ControlSegment::FENCE.place(request.fenced);
    wqe.put(SIZE_WORD, &U32::new(priority | size));
    // With the immediate data after it.
    let flags = transport_flags | ControlSegment::FLAGS.place(flags.bits());
    wqe.put(FLAGS_WORD, &(u64::from(word.swap_bytes()) << 32 | u64::from(flags.swap_bytes())).to_le());
    wqe.commit(OWNER_WORD, lap & ControlSegment::OWNER.mask | ControlSegment::OPCODE.place(request.opcode));
}

/// Gives the offset after it.
#[inline(always)]
fn write_payload(wqe: &mut SendWqe<'_>, at: usize, payload: &Payload<'_>) -> usize {
    match *payload {
        Payload::Gather(buffers) => write_list(wqe, at, buffers, |buffer| buffer.0),
        Payload::Scatter(buffers) => write_list(wqe, at, buffers, |buffer| buffer.0),
        Payload::Inline(bytes) => write_inline(wqe, at, bytes),
        Payload::Atomic { swap_or_add, compare, old } => {
            wqe.put(at + offset_of!(AtomicSegment, swap_or_add), &U64::new(swap_or_add));
            wqe.put(at + offset_of!(AtomicSegment, compare), &U64::new(compare));
            write_list(wqe, at + size_of::<AtomicSegment>(), &[old], |buffer| buffer.0)
        }
        Payload::Register(&Binding { remote, len, access, page_list }) => {
            let segment = RegisterSegment {
                key: remote.key.into(),
                page_list: page_list.into(),
                start: remote.address.into(),
                length: len.into(),
                log_page_size: PAGE.ilog2().into(),
                ..RegisterSegment::new_zeroed().with_rights(Rights::from(access).bits())
            };
            wqe.put(at, &segment);
            at + size_of_val(&segment)
        }
        Payload::Bind(&Bind { kind, rkey, lkey, address, len, access, is_zero_based }) => {
            let segment = BindSegment {
                rkey: rkey.into(),
                lkey: lkey.into(),
                start: address.into(),
                length: len.into(),
                ..BindSegment::new_zeroed()
            }
            .with_atomic(access.contains(RemoteAccess::ATOMIC))
            .with_remote_write(access.contains(RemoteAccess::WRITE))
            .with_remote_read(access.contains(RemoteAccess::READ))
            .with_is_type_2(kind == WindowType::Two)
            .with_is_zero_based(is_zero_based);
            wqe.put(at, &segment);
            at + size_of_val(&segment)
        }
        Payload::Invalidate { key } => {
            wqe.put(at, &InvalidateSegment { key: key.into(), ..InvalidateSegment::new_zeroed() });
            at + size_of::<InvalidateSegment>()
        }
    }
}

/// Last to first, so that the segment that starts a block follows the rest of that block.
#[inline(always)]
fn write_list<T>(wqe: &mut SendWqe<'_>, start: usize, buffers: &[T], segment: impl Fn(&T) -> Sge) -> usize {
    for (index, buffer) in buffers.iter().enumerate().rev() {
        let at = start + index * Sge::BYTES;
        segment(buffer).write(wqe, at, at.is_multiple_of(BLOCK));
    }
    start + buffers.len() * Sge::BYTES
}

/// An inline segment may not cross into the next block, so each block gets one of its own.
#[inline(always)]
fn write_inline(wqe: &mut SendWqe<'_>, mut at: usize, mut bytes: &[u8]) -> usize {
    // Usually there is one, and with `at` known it needs no check.
    if (1..=BLOCK - at % BLOCK - INLINE_HEADER).contains(&bytes.len()) {
        wqe.put(at + INLINE_HEADER, bytes);
        wqe.commit(at, Sge::INLINE | bytes.len() as u32);
        return at + INLINE_HEADER + bytes.len();
    }
    while !bytes.is_empty() {
        let (piece, rest) = bytes.split_at(bytes.len().min(BLOCK - at % BLOCK - INLINE_HEADER));
        wqe.put(at + INLINE_HEADER, piece);
        wqe.commit(at, Sge::INLINE | piece.len() as u32);
        (at, bytes) = (at + INLINE_HEADER + piece.len(), rest);
    }
    at
}

#[inline(always)]
fn used_bytes(wqe: &SendWqe<'_>) -> usize {
    ControlSegment::SIZE.of(wqe.get::<U32>(SIZE_WORD).get()) as usize * UNIT
}

/// Pushes a posted WQE into the card, and says whether it fitted.
///
/// The register belongs to no QP and no slot, so the WQE must name both. As in rdma-core, the ring's copy does too.
#[inline(never)]
pub(super) fn push(wqe: &mut SendWqe<'_>, register: &mut BlueFlame, qpn_word: u32, index: u32) -> bool {
    let bytes = used_bytes(wqe).next_multiple_of(BLOCK);
    if !register.holds(bytes) {
        return false;
    }
    for (at, bits) in [(SIZE_WORD, qpn_word), (OWNER_WORD, ControlSegment::WQE_INDEX.place(index as u16))] {
        wqe.commit(at, wqe.get::<U32>(at).get() | bits);
    }
    register.write(bytes, |at| wqe.get(at));
    true
}

/// Makes the later blocks of a used WQE invalid again, before the card can prefetch them.
#[inline(always)]
pub(super) fn stamp(wqe: &mut SendWqe<'_>) {
    let used = used_bytes(wqe);
    let mut at = BLOCK;
    while at < used {
        wqe.commit(at, STAMP);
        at += BLOCK;
    }
}

/// A slot that the card takes as not yet posted, for a ring that is never used.
pub(crate) fn unused_slot() -> [u8; 32] {
    let control = ControlSegment::new_zeroed().with_owner(true);
    zerocopy::transmute!([control, ControlSegment::new_zeroed()])
}

/// Makes every slot look like a leftover of the lap before the first. Needed before each RST2INIT_QP.
pub(super) fn invalidate<const MIN: usize>(ring: &mut WorkRing<MIN>) {
    let mut slots = ring.wqes();
    let stride = slots.stride();
    for index in 0..slots.count() {
        let mut wqe = slots.get(index);
        wqe.put(SIZE_WORD, &U32::new(0));
        (BLOCK..stride).step_by(BLOCK).for_each(|at| wqe.commit(at, STAMP));
        wqe.commit(OWNER_WORD, ControlSegment::OWNER.mask);
    }
}
