//! What crosses a link. A packet keeps its headers as fields rather than as bytes.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::layout::ethernet::cqe_ethernet;
use crate::layout::mad::{grh, lrh};

/// PSNs, QP numbers and queue indices have 24 bits.
pub(crate) const MASK_24: u32 = 0xff_ffff;
pub(crate) const PERMISSIVE_LID: u16 = 0xffff;
pub(crate) const FIRST_MULTICAST_LID: u16 = 0xc000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gid(pub u128);

impl Gid {
    pub fn read(bytes: &[u8]) -> Gid {
        Gid(bytes.try_into().map_or(0, u128::from_be_bytes))
    }

    pub fn ipv4(self) -> Option<Ipv4Addr> {
        Ipv6Addr::from(self.0).to_ipv4_mapped()
    }
}

/// An Ethernet header, up to its type.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame {
    pub destination: u64,
    pub source: u64,
    /// A priority and a VLAN.
    pub tag: Option<u16>,
    /// The source and the destination, for version 2 of RoCE.
    pub udp_ports: Option<[u16; 2]>,
}

impl Frame {
    pub const BROADCAST: u64 = (1 << 48) - 1;
    pub const VLAN: u16 = 0xfff;
    pub const ETHERTYPE_VLAN: u16 = 0x8100;
    pub const ETHERTYPE_ROCE: u16 = 0x8915;
    pub const CHECKSUM_BYTES: usize = 4;

    /// Gives the rest too, which starts with the Ethertype.
    pub fn parse(bytes: &[u8]) -> Option<(Frame, &[u8])> {
        let number =
            |at, len| Some(bytes.get(at..at + len)?.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte)));
        let tag = if number(12, 2)? == u64::from(Frame::ETHERTYPE_VLAN) {
            Some(number(14, 2)? as u16)
        } else {
            None
        };
        let frame = Frame { destination: number(0, 6)?, source: number(6, 6)?, tag, udp_ports: None };
        Some((frame, &bytes[frame.header_bytes()..]))
    }

    fn header_bytes(&self) -> usize {
        if self.tag.is_some() { 16 } else { 12 }
    }

    pub fn is_multicast(&self) -> bool {
        self.destination >> 40 & 1 != 0
    }

    /// VLAN 0 only carries a priority.
    pub fn vlan(&self) -> Option<u16> {
        self.tag.map(|tag| tag & Frame::VLAN).filter(|&vlan| vlan != 0)
    }

    /// Notes the frame's source and tag in its completion.
    pub fn describe(&self, cqe: &mut [u8]) {
        const HAS_TAG: u8 = 1 << 5;
        cqe_ethernet::FLAGS.set(cqe, self.tag.map_or(0, |_| HAS_TAG));
        cqe_ethernet::TAG.set(cqe, self.tag.unwrap_or(0));
        cqe_ethernet::SOURCE_MAC.set(cqe, self.source);
    }
}

/// Where a packet goes: its route headers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Route {
    /// The index of the port that it leaves by, and then of the one that it arrives at.
    pub port: usize,
    pub force_loopback: bool,
    /// Its VL. That of any packet but a prebuilt one is taken as 0.
    pub lane: u8,
    pub sl: u8,
    pub source_lid: u16,
    pub destination_lid: u16,
    /// For version 2 of RoCE it is the IPv6 header, and stands for an IPv4 one too.
    pub grh: Option<Box<[u8; grh::SIZE]>>,
    /// On Ethernet, in place of the LIDs.
    pub frame: Option<Frame>,
}

impl Route {
    /// It travels on VL 15, which needs a link but no active port.
    pub fn is_management(&self) -> bool {
        self.lane == 15
    }
}

impl Route {
    pub fn is_multicast(&self) -> bool {
        self.frame.map_or((FIRST_MULTICAST_LID..PERMISSIVE_LID).contains(&self.destination_lid), |frame| {
            frame.is_multicast()
        })
    }

    /// The GRH, if it stands for an IPv4 header.
    pub fn ipv4(&self) -> Option<&[u8; grh::SIZE]> {
        let is_mapped =
            |header: &&[u8; grh::SIZE]| Gid::read(grh::SOURCE_GID.bytes(*header)).ipv4().is_some();
        self.frame?.udp_ports.and(self.grh.as_deref()).filter(is_mapped)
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
        let Route { grh, frame, .. } = &self.route;
        let link = frame.map_or(lrh::SIZE, |frame| frame.header_bytes() + Frame::CHECKSUM_BYTES);
        let network = grh.as_ref().map_or(0, |_| grh::SIZE);
        (link
            + match self.body {
                Body::Raw => self.payload.len(),
                _ => network + 12 + self.payload.len().next_multiple_of(4) + 4,
            }) as u64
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
    /// An Ethernet frame that is not RoCE. The payload starts with its Ethertype.
    Raw,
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
