//! The completion queue entry (CQE).

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromZeros, transmute, transmute_ref};

use crate::bits::{Bits, bits};
use crate::dma::{EntryRing, EntryRun, Pattern};
use crate::error::{Syndrome, WorkError};
use crate::ids::Qpn;
use crate::qp::opcode;
use crate::wq::CqeBytes;

layout! {
    /// Without the last dword, whose last byte holds the owner bit and [`Flags`].
    struct Cqe[28] {
        0x00 => U32 { qpn[23:0] },
        /// Or the invalidated key, or for a datagram the P_Key index.
        0x04 => immediate: U32,
        /// Linux's `g_mlpath_rqpn`. An XRC receive has its srqn where a datagram has its sender. Otherwise it is reserved.
        0x08 => U32 { has_grh[31], path_bits[30:24], rqpn_or_srqn[23:0] },
        /// Only for a datagram.
        0x0c => U16 { service_level[15:12] },
        0x0e => source_lid: U16,
        /// Not valid after an error.
        0x14 => byte_count: U32,
        /// A send queue's running count, or the slot of an SRQ.
        0x18 => wqe_index: U16,
        /// Only after an error.
        0x1a => vendor_syndrome: u8,
        /// Only after an error.
        0x1b => syndrome: u8,
    }
}

/// A CQE's words in registers, still in the card's byte order. Those that are not used are never loaded or swapped.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Entry {
    immediate: u32,
    level_and_lid: [u16; 2],
    syndromes: [u8; 2],
    wqe_index: u16,
    qpn: u32,
    sender: u32,
    byte_count: u32,
    pub(super) flags: Flags,
}

impl Entry {
    /// The entry at `index`, if the card has written it.
    #[inline(always)]
    pub(super) fn read(ring: &EntryRing, index: u32) -> Option<Self> {
        ring.get::<Cqe>(index).map(|(cqe, last)| Self::new(cqe, last))
    }

    #[inline(always)]
    pub(super) fn next_of(run: &EntryRun<'_>) -> Option<Self> {
        run.get::<Cqe>().map(|(cqe, last)| Self::new(cqe, last))
    }

    #[inline(always)]
    pub(super) fn parse(bytes: &CqeBytes) -> Self {
        let [fields @ .., a, b, c, d] = bytes;
        Self::new(transmute_ref!(fields), u32::from_le_bytes([*a, *b, *c, *d]))
    }

    #[inline(always)]
    fn new(cqe: &Cqe, last: u32) -> Self {
        Self {
            immediate: transmute!(cqe.immediate),
            level_and_lid: [transmute!(cqe._word_0x0c), transmute!(cqe.source_lid)],
            syndromes: [cqe.vendor_syndrome, cqe.syndrome],
            wqe_index: transmute!(cqe.wqe_index),
            qpn: transmute!(cqe._word_0x00),
            sender: transmute!(cqe._word_0x08),
            byte_count: transmute!(cqe.byte_count),
            flags: Flags(last),
        }
    }

    #[inline(always)]
    pub(super) fn qpn(self) -> Qpn {
        Qpn::from_word(Cqe::QPN.of(u32::from_be(self.qpn)))
    }

    #[inline(always)]
    pub(super) fn immediate(self) -> u32 {
        u32::from_be(self.immediate)
    }

    #[inline(always)]
    pub(super) fn rqpn_or_srqn(self) -> u32 {
        Cqe::RQPN_OR_SRQN.of(u32::from_be(self.sender))
    }

    #[inline(always)]
    pub(super) fn has_grh(self) -> bool {
        Cqe::HAS_GRH.of(u32::from_be(self.sender)) != 0
    }

    #[inline(always)]
    pub(super) fn path_bits(self) -> u8 {
        Cqe::PATH_BITS.of(u32::from_be(self.sender)) as u8
    }

    /// Its upper 32 bits take the place of the service level and the LID. As in Linux, they lag when the rest is zero.
    #[inline(always)]
    pub(super) fn timestamp(self) -> u64 {
        let (high, low) =
            (U32::get(transmute!(self.level_and_lid)), (TIMESTAMP_LOW.of(self.flags.0) as u16).swap_bytes());
        u64::from(high.wrapping_add((low == 0).into())) << 16 | u64::from(low)
    }

    #[inline(always)]
    pub(super) fn service_level(self) -> u8 {
        Cqe::SERVICE_LEVEL.of(u16::from_be(self.level_and_lid[0]).into()) as u8
    }

    #[inline(always)]
    pub(super) fn source_lid(self) -> u16 {
        u16::from_be(self.level_and_lid[1])
    }

    #[inline(always)]
    pub(super) fn byte_count(self) -> u32 {
        u32::from_be(self.byte_count)
    }

    #[inline(always)]
    pub(super) fn wqe_index(self) -> u16 {
        u16::from_be(self.wqe_index)
    }

    #[inline(always)]
    pub(super) fn error(self) -> WorkError {
        let [vendor_syndrome, syndrome] = self.syndromes;
        WorkError { syndrome: Syndrome::from_code(syndrome), vendor_syndrome }
    }
}

/// What the card would write for a request that it flushes.
pub(super) fn flushed(qpn: u32, is_send: bool, wqe_index: u16) -> CqeBytes {
    const FLUSHED: u8 = 0x05;
    let cqe = Cqe { wqe_index: wqe_index.into(), syndrome: FLUSHED, ..Cqe::new_zeroed().with_qpn(qpn) };
    let mut bytes = [0; _];
    let [fields @ .., _, _, _, flags]: &mut CqeBytes = &mut bytes;
    [.., *flags] = (IS_SEND.place(is_send) | OPCODE.place(ERROR)).to_le_bytes();
    *fields = transmute!(cqe);
    bytes
}

// A send queue's entry has the opcode of its WQE instead.
pub(super) const RECEIVE_WRITE: u8 = 0x00;
pub(super) const RECEIVE: u8 = 0x01;
pub(super) const RECEIVE_IMMEDIATE: u8 = 0x02;
pub(super) const RECEIVE_INVALIDATE: u8 = 0x03;
pub(super) const RESIZE_MARKER: u8 = 0x16;
pub(super) const ERROR: u8 = 0x1e;

// In the last dword, read as little-endian. The owner bit is above them.
const IS_SEND: Bits = bits(30, 30);
const OPCODE: Bits = bits(28, 24);
const TIMESTAMP_LOW: Bits = bits(23, 8);

/// A CQE's last dword.
#[derive(Clone, Copy)]
pub(super) struct Flags(pub(super) u32);

impl Flags {
    #[inline(always)]
    pub(super) fn is_send(self) -> bool {
        IS_SEND.of(self.0) != 0
    }

    #[inline(always)]
    pub(super) fn opcode(self) -> u8 {
        OPCODE.of(self.0) as u8
    }

    #[inline(always)]
    pub(super) fn is_good_receive(self) -> bool {
        GOOD_RECEIVE.fits(self.0)
    }
}

const OPCODE_1: u32 = 1 << OPCODE.mask.trailing_zeros();

/// The common case, in one test.
pub(super) const GOOD_RECEIVE: Pattern = {
    assert!(RECEIVE_IMMEDIATE == RECEIVE + 1);
    Pattern::new(RECEIVE as u32 * OPCODE_1, IS_SEND.mask | OPCODE.mask & !OPCODE_1)
};

pub(super) const GOOD_SEND_OR_WRITE: Pattern = {
    assert!(opcode::WRITE.is_multiple_of(4) && opcode::SEND_IMMEDIATE == opcode::WRITE + 3);
    Pattern::new(
        IS_SEND.mask | (opcode::WRITE as u32 * OPCODE_1),
        IS_SEND.mask | OPCODE.mask & !(3 * OPCODE_1),
    )
};
