//! What the card holds, and how to ask it about each. Only a [`Snapshot`](super::Snapshot) reads this.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use super::Command;
use super::opcode::*;

/// Something that the card can be asked about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Subject {
    /// An event queue's context.
    Eq,
    /// A completion queue's context.
    Cq,
    /// A shared receive queue's context.
    Srq,
    /// A queue pair's context, in its mailbox.
    Qp,
    /// A region's entry, by its index.
    Mpt,
    /// QUERY_PORT's reply.
    Port,
    /// An InfiniBand port's PortInfo, in its management packet.
    PortInfo,
    /// An InfiniBand port's PortCounters, in its management packet.
    PortCounters,
    /// What a port's QPs have sent and received.
    Traffic,
    /// The error counters of the whole card's transport.
    TransportCounters,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Eq => "eq",
            Self::Cq => "cq",
            Self::Srq => "srq",
            Self::Qp => "qp",
            Self::Mpt => "mpt",
            Self::Port => "query-port",
            Self::PortInfo => "port-info",
            Self::PortCounters => "port-counters",
            Self::Traffic => "traffic",
            Self::TransportCounters => "transport-counters",
        })
    }
}

impl Subject {
    /// The command that asks, its input, and the size of its reply. The card caches contexts, so ICM would not tell.
    pub(super) fn query(self, number: u32) -> (Command, Vec<u8>, usize) {
        const COUNTERS: u8 = 2;
        const WITHOUT_KEY_CHECKS: u8 = 3;
        let plain = |opcode, bytes| (Command::new(opcode, number), Vec::new(), bytes);
        let get = |class: u8, attribute: u8, port_at: usize| {
            let mut mad = vec![0; 256];
            mad[..4].copy_from_slice(&[1, class, 1, 1]);
            (mad[0x11], mad[port_at]) = (attribute, number as u8);
            (Command::new(MAD_IFC, number).variant(WITHOUT_KEY_CHECKS), mad, 256)
        };
        match self {
            Self::Eq => plain(QUERY_EQ, 0x40),
            Self::Cq => plain(QUERY_CQ, 0x40),
            Self::Srq => plain(QUERY_SRQ, 0x30),
            Self::Qp => plain(QUERY_QP, 0x100),
            Self::Mpt => plain(QUERY_MPT, 0x40),
            Self::Port => plain(QUERY_PORT, 0x100),
            // The subnet class names the port in the modifier, and the performance class in the attribute.
            Self::PortInfo => get(0x01, 0x15, 0x17),
            Self::PortCounters => get(0x04, 0x12, 0x41),
            Self::Traffic => (Command::new(QUERY_IF_STAT, number - 1), Vec::new(), 0x30),
            Self::TransportCounters => (Command::new(DIAG_RPRT, 0).variant(COUNTERS), Vec::new(), 0x200),
        }
    }
}

/// One table of context memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct IcmTable {
    /// Its name, such as `QPC`.
    pub name: &'static str,
    /// Its ICM address.
    pub address: u64,
    /// How many entries it has.
    pub entries: u32,
    /// The size of each.
    pub entry_bytes: u64,
}

/// The addresses of a ring in this process. Empty if there is none.
pub(crate) type RingPlace = Range<usize>;

#[derive(Default)]
pub(crate) struct Roster {
    pub(crate) subjects: BTreeMap<(Subject, u32), RingPlace>,
    pub(crate) tables: Vec<IcmTable>,
}
