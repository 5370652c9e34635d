//! What crosses a link. A packet keeps its headers as fields rather than as bytes.

use crate::layout::mad::{grh, lrh};

/// PSNs, QP numbers and queue indices have 24 bits.
pub(crate) const MASK_24: u32 = 0xff_ffff;
pub(crate) const PERMISSIVE_LID: u16 = 0xffff;
pub(crate) const FIRST_MULTICAST_LID: u16 = 0xc000;

/// Where a packet goes: its route headers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Route {
    /// The index of the port that it leaves by, and then of the one that it arrives at.
    pub port: usize,
    pub force_loopback: bool,
    /// It travels on VL 15, which needs a link but no active port.
    pub management: bool,
    pub sl: u8,
    pub source_lid: u16,
    pub destination_lid: u16,
    pub grh: Option<Box<[u8; grh::SIZE]>>,
}

impl Route {
    pub fn is_multicast(&self) -> bool {
        (FIRST_MULTICAST_LID..PERMISSIVE_LID).contains(&self.destination_lid)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Packet {
    pub route: Route,
    pub service: u8,
    pub pkey: u16,
    pub qpn: u32,
    pub psn: u32,
    pub solicited: bool,
    pub body: Body,
    pub payload: Vec<u8>,
}

impl Packet {
    /// Its length with the headers that every packet has, and the ICRC.
    pub fn wire_bytes(&self) -> u64 {
        let grh = if self.route.grh.is_some() { grh::SIZE } else { 0 };
        (lrh::SIZE + grh + 12 + self.payload.len().next_multiple_of(4) + 4) as u64
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Body {
    Request(Request),
    /// With the number of messages that the responder has finished.
    Response(Response, u32),
    Datagram {
        qkey: u32,
        source_qpn: u32,
        trailer: Trailer,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub operation: Operation,
    pub first: bool,
    pub last: bool,
    pub wants_ack: bool,
    /// The SRQ that an XRC request is for.
    pub srqn: u32,
    pub trailer: Trailer,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    Send,
    Write(Remote),
    Read(Remote),
    Atomic(Remote, Atomic),
}

/// Memory at the responder.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Remote {
    pub address: u64,
    pub rkey: u32,
    pub len: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Atomic {
    CompareSwap {
        compare: u64,
        compare_mask: u64,
        swap: u64,
        swap_mask: u64,
    },
    /// No carry leaves a bit that is set in `boundaries`.
    FetchAdd {
        add: u64,
        boundaries: u64,
    },
}

impl Atomic {
    pub fn apply(self, old: u64) -> u64 {
        match self {
            Atomic::CompareSwap { compare, compare_mask, swap, swap_mask } => {
                if (old ^ compare) & compare_mask == 0 { old & !swap_mask | swap & swap_mask } else { old }
            }
            Atomic::FetchAdd { add, boundaries } => {
                (old & !boundaries).wrapping_add(add & !boundaries) ^ (old ^ add) & boundaries
            }
        }
    }
}

/// What the last packet of a message carries besides data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trailer {
    None,
    Immediate(u32),
    Invalidate(u32),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Response {
    Ack,
    /// No receive was posted; the value is the coded time to wait.
    NotReady(u8),
    OutOfSequence,
    /// A fatal NAK, as the syndrome that the requester reports.
    Refused(u8),
    /// One packet of a read's data.
    Data {
        first: bool,
        last: bool,
    },
    /// An atomic operation's old value, in the host's byte order.
    Old,
}
