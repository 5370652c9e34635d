//! The completion queue entry (CQE).

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromZeros, transmute};

use crate::dma::EntryRing;
use crate::ids::Qpn;
use crate::ledger::CqeBytes;

layout! {
    /// Without the last byte, which holds the owner bit and [`Flags`].
    struct Cqe[31] {
        /// The low 24 bits.
        0x00 => qpn: U32,
        /// Or the invalidated key, or for a datagram the P_Key index.
        0x04 => immediate: U32,
        /// The srqn of an XRC receive, the sender of a datagram, and otherwise reserved.
        0x08 => dword2: U32,
        /// Only for a datagram: the service level in bits 31:28, and the sender's LID in 15:0.
        0x0c => level_and_lid: U32,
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

/// A CQE's fields, in registers. Those that are not used are never loaded.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) flags: Flags,
    pub(super) qpn: Qpn,
    pub(super) immediate: u32,
    pub(super) dword2: u32,
    pub(super) level_and_lid: u32,
    pub(super) byte_count: u32,
    pub(super) slot: u16,
    pub(super) vendor_syndrome: u8,
    pub(super) syndrome: u8,
}

impl Entry {
    /// The entry at `index`, if the card has written it.
    #[inline(always)]
    pub(super) fn read(ring: &EntryRing, index: u32) -> Option<Self> {
        ring.get::<Cqe>(index).map(|(cqe, flags)| Self::new(cqe, flags))
    }

    pub(super) fn parse(&[cqe @ .., flags]: &CqeBytes) -> Self {
        Self::new(&transmute!(cqe), flags)
    }

    #[inline(always)]
    fn new(cqe: &Cqe, flags: u8) -> Self {
        Self {
            flags: Flags(flags),
            qpn: Qpn::from_word(cqe.qpn.get()),
            immediate: cqe.immediate.get(),
            dword2: cqe.dword2.get(),
            level_and_lid: cqe.level_and_lid.get(),
            byte_count: cqe.byte_count.get(),
            slot: cqe.wqe_index.get(),
            vendor_syndrome: cqe.vendor_syndrome,
            syndrome: cqe.syndrome,
        }
    }
}

/// What the card would write for a request that it flushes.
pub(super) fn flushed(qpn: u32, is_send: bool, wqe_index: u16) -> CqeBytes {
    const FLUSHED: u8 = 0x05;
    let cqe = Cqe { qpn: qpn.into(), wqe_index: wqe_index.into(), syndrome: FLUSHED, ..Cqe::new_zeroed() };
    let mut bytes = [if is_send { IS_SEND | ERROR } else { ERROR }; _];
    let [fields @ .., _flags]: &mut CqeBytes = &mut bytes;
    *fields = transmute!(cqe);
    bytes
}

const IS_SEND: u8 = 0x40;
const OPCODE_MASK: u8 = 0x1f;

// A send queue's entry has the opcode of its WQE instead.
pub(super) const RECEIVE_WRITE: u8 = 0x00;
pub(super) const RECEIVE: u8 = 0x01;
pub(super) const RECEIVE_IMMEDIATE: u8 = 0x02;
pub(super) const RECEIVE_INVALIDATE: u8 = 0x03;
pub(super) const RESIZE_MARKER: u8 = 0x16;
pub(super) const ERROR: u8 = 0x1e;

/// A CQE's last byte.
#[derive(Clone, Copy)]
pub(super) struct Flags(pub(super) u8);

impl Flags {
    #[inline(always)]
    pub(super) fn is_send(self) -> bool {
        self.0 & IS_SEND != 0
    }

    #[inline(always)]
    pub(super) fn opcode(self) -> u8 {
        self.0 & OPCODE_MASK
    }

    /// The common case, in one test.
    #[inline(always)]
    pub(super) fn is_good_receive(self) -> bool {
        const { assert!(RECEIVE_IMMEDIATE == RECEIVE + 1) };
        self.0.wrapping_sub(RECEIVE) & (IS_SEND | OPCODE_MASK) & !1 == 0
    }
}
