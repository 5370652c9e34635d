//! The completion queue entry (CQE).

use zerocopy::big_endian::{U16, U32};

use crate::ids::Qpn;

layout! {
    /// Without the last byte, which holds the owner bit and [`Flags`].
    pub(super) struct Cqe[31] {
        /// The low 24 bits.
        0x00 => qpn: U32,
        0x04 => immediate: U32,
        /// The srqn of an XRC receive, the sender of a datagram, and otherwise reserved.
        0x08 => dword2: U32,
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

impl Cqe {
    #[inline(always)]
    pub(super) fn qpn(&self) -> Qpn {
        Qpn::from_word(self.qpn.get())
    }
}

const IS_SEND: u8 = 0x40;
const OPCODE_MASK: u8 = 0x1f;

pub(super) const RECEIVE: u8 = 0x01;
pub(super) const RECEIVE_IMMEDIATE: u8 = 0x02;
/// A send's CQE has the opcode of its WQE.
pub(super) const SEND: u8 = 0x0a;
pub(super) const SEND_IMMEDIATE: u8 = 0x0b;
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
