//! What the card holds, and how to ask it about each. Only a [`Snapshot`](super::Snapshot) reads this.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use zerocopy::IntoBytes;

use crate::cmd::Command;
use crate::cmd::opcode::*;
use crate::mad::{CommonHeader, GET, LID_ROUTED, PERFORMANCE, WITHOUT_KEY_CHECKS};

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
        const PORT_INFO: u16 = 0x15;
        const PORT_COUNTERS: u16 = 0x12;
        /// In the data of PortCounters.
        const PORT_SELECT: usize = 0x41;
        let plain = |opcode, bytes| (Command::new(opcode, number), Vec::new(), bytes);
        let get = |header: CommonHeader, port_select: u8| {
            let mut mad = header.as_bytes().to_vec();
            mad.resize(256, 0);
            mad[PORT_SELECT] = port_select;
            (Command::new(MAD_IFC, number).op_modifier(WITHOUT_KEY_CHECKS), mad, 256)
        };
        match self {
            Self::Eq => plain(QUERY_EQ, 0x40),
            Self::Cq => plain(QUERY_CQ, 0x40),
            Self::Srq => plain(QUERY_SRQ, 0x30),
            Self::Qp => plain(QUERY_QP, 0x100),
            Self::Mpt => plain(QUERY_MPT, 0x40),
            Self::Port => plain(QUERY_PORT, 0x100),
            // The subnet class names the port in the modifier, and the performance class in the attribute.
            Self::PortInfo => get(CommonHeader::local(LID_ROUTED, GET, PORT_INFO, number), 0),
            Self::PortCounters => get(CommonHeader::local(PERFORMANCE, GET, PORT_COUNTERS, 0), number as u8),
            Self::Traffic => (Command::new(QUERY_IF_STAT, number - 1), Vec::new(), 0x30),
            Self::TransportCounters => (Command::new(DIAG_RPRT, 0).op_modifier(COUNTERS), Vec::new(), 0x200),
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

#[derive(Default)]
pub(crate) struct Inventory {
    /// With the bus addresses of its ring, which are empty if it has none.
    pub(crate) subjects: BTreeMap<(Subject, u32), Range<u64>>,
    pub(crate) tables: Vec<IcmTable>,
}
