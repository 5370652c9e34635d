//! Where each context table lies in ICM space.

use std::cmp::Reverse;
use std::ops::Range;

use super::Profile;
use crate::dma::PAGE;
use crate::error::{Error, Result, check_range};
use crate::fw::{Capabilities, EntrySizes, Reserved};
use crate::snapshot::IcmTable;

/// The four cMPT arrays have this many entries each, whatever the profile.
const CMPT_ENTRIES: u64 = 1 << 24;
/// Bit 23 of a QPN marks an XRC target, so no QP's own number may have it.
const MAX_QPS: u32 = 1 << 23;
/// Linux leaves the 256 QPs after the firmware's to Ethernet steering, and starts at a power of two.
const STEERING_QPS: u32 = 256;
/// QP0 and QP1 of both ports, and four unused numbers.
const SPECIAL_QPS: u32 = 8;
/// The EQ table's size on a card without system EQs.
const EQS: u32 = 128;
/// A context's translation address is 40 bits, but Linux never goes beyond this.
const MAX_MTTS: u32 = 1 << 31;
const READS_PER_QP: u32 = 16;
/// MGID_HASH gives 16 bits, and half of the table is buckets.
const MAX_MULTICAST_GROUPS: u32 = 1 << 16;
const MULTICAST_ENTRY_BYTES: u16 = 1024;
/// Linux's whole asynchronous EQ. Here it is the room for the events of ports, commands and the card itself.
const OTHER_EVENTS: u32 = 512;
/// With entries of 64 bytes.
const EVENTS_PER_PAGE: u32 = PAGE as u32 / 64;

/// An object that has contexts. A cMPT entry describes the memory of a queue, as a dMPT entry does a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ContextKind {
    Qp,
    Srq,
    Cq,
    Eq,
    Mpt,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Table {
    pub(crate) base: u64,
    /// A power of two.
    pub(crate) entries: u32,
    pub(crate) entry_bytes: u64,
}

impl Table {
    fn new(entries: u32, entry_bytes: impl Into<u64>) -> Self {
        Self { base: 0, entries, entry_bytes: entry_bytes.into() }
    }

    pub(super) fn bytes(&self) -> u64 {
        (u64::from(self.entries) * self.entry_bytes).max(PAGE as u64)
    }

    pub(super) fn address(&self, index: u32) -> u64 {
        self.base + u64::from(index) * self.entry_bytes
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(crate) qpc: Table,
    pub(crate) auxc: Table,
    pub(crate) altc: Table,
    /// One entry holds all of a QP's incoming reads.
    pub(crate) rdmarc: Table,
    pub(crate) srqc: Table,
    pub(crate) cqc: Table,
    pub(crate) eqc: Table,
    pub(crate) dmpt: Table,
    pub(crate) mtt: Table,
    pub(crate) multicast: Table,
    /// The arrays for QPs, SRQs, CQs and EQs.
    pub(crate) cmpt: [Table; 4],
    pub(crate) max_dest_rd_atomic: u32,
    /// A power of two.
    pub(crate) async_eq_entries: u32,
    /// The number of port 1's QP0.
    pub(crate) special_qps: u32,
    /// The size of the whole space.
    pub(crate) bytes: u64,
}

impl Layout {
    /// The largest EQ that Linux makes, and so the largest known to work.
    pub(crate) const MAX_EQ_ENTRIES: u32 = 1 << 17;

    pub(crate) fn plan(profile: &Profile, caps: &Capabilities) -> Result<Self> {
        let EntrySizes { qpc, auxc, altc, rdmarc, srqc, cqc, eqc, dmpt, cmpt, mtt } = caps.entry_bytes;
        let Reserved { qps, srqs, cqs, mpts, mtts, .. } = caps.reserved;
        let size = |what, wanted: u32, reserved: u32, limit: u32| {
            check_range(what, wanted, 1..=limit.saturating_sub(reserved))
                .map(|n| (n + reserved).next_power_of_two())
        };
        let special_qps = (qps + STEERING_QPS + 1).next_power_of_two();
        let qps = size(
            "the profile's QP count",
            profile.qps,
            special_qps + SPECIAL_QPS,
            caps.max_qps.min(MAX_QPS),
        )?;
        let srqs = size("the profile's SRQ count", profile.srqs, srqs, caps.max_srqs)?;
        let cqs = size("the profile's CQ count", profile.cqs, cqs, caps.max_cqs)?;
        let mpts = size("the profile's region count", profile.regions, mpts, caps.max_regions)?;
        // With no command between, a QP can be established, fail and take its last receive. An SRQ can reach its
        // limit, and a CQ can overrun.
        let events = 3 * (qps - special_qps) + srqs + cqs + OTHER_EVENTS;
        let async_eq_entries = events.next_power_of_two().min(Self::MAX_EQ_ENTRIES);
        let mtts = mtts + async_eq_entries / EVENTS_PER_PAGE;
        let mtts = size("the profile's translation count", profile.translations, mtts, MAX_MTTS)?;
        let groups =
            size("the profile's multicast groups", profile.multicast_groups, 0, MAX_MULTICAST_GROUPS)?;
        let eqs =
            if caps.system_eqs == 0 { caps.max_eqs.min(EQS) } else { caps.system_eqs.next_power_of_two() };
        let max_dest_rd_atomic = READS_PER_QP.min(caps.max_responder_reads);

        let mut layout = Self {
            qpc: Table::new(qps, qpc),
            auxc: Table::new(qps, auxc),
            altc: Table::new(qps, altc),
            rdmarc: Table::new(qps, u32::from(rdmarc) * max_dest_rd_atomic),
            srqc: Table::new(srqs, srqc),
            cqc: Table::new(cqs, cqc),
            eqc: Table::new(eqs, eqc),
            dmpt: Table::new(mpts, dmpt),
            mtt: Table::new(mtts, mtt),
            multicast: Table::new(2 * groups.max(2), MULTICAST_ENTRY_BYTES),
            cmpt: [qps, srqs, cqs, eqs].map(|entries| Table::new(entries, cmpt)),
            max_dest_rd_atomic,
            async_eq_entries,
            special_qps,
            bytes: 0,
        };
        layout.place();
        if layout.bytes > caps.max_icm_bytes {
            let (bytes, max) = (layout.bytes, caps.max_icm_bytes);
            return Err(Error::OutOfRange {
                what: "the profile's context memory in bytes",
                value: bytes,
                min: 0,
                max,
            });
        }
        Ok(layout)
    }

    /// Each table must be aligned to its size, and the cMPT arrays count as one. Sizes are powers of two,
    /// so placing the largest first leaves no gap.
    fn place(&mut self) {
        let array_bytes = CMPT_ENTRIES * self.cmpt[0].entry_bytes;
        let [first_array, other_arrays @ ..] = &mut self.cmpt;
        let Self { qpc, auxc, altc, rdmarc, srqc, cqc, eqc, dmpt, mtt, multicast, .. } = self;
        let mut tables = vec![(4 * array_bytes, &mut *first_array)];
        tables
            .extend([qpc, rdmarc, altc, auxc, srqc, cqc, eqc, dmpt, mtt, multicast].map(|t| (t.bytes(), t)));
        tables.sort_by_key(|&(bytes, _)| Reverse(bytes));
        for (bytes, table) in tables {
            table.base = self.bytes;
            self.bytes += bytes;
        }
        for (array, index) in other_arrays.iter_mut().zip(1..) {
            array.base = first_array.base + index * array_bytes;
        }
    }

    pub(crate) fn describe(&self) -> Vec<IcmTable> {
        let [qp, srq, cq, eq] = self.cmpt;
        let mut tables = [
            ("cMPT of QPs", qp),
            ("cMPT of SRQs", srq),
            ("cMPT of CQs", cq),
            ("cMPT of EQs", eq),
            ("QPC", self.qpc),
            ("AUXC", self.auxc),
            ("ALTC", self.altc),
            ("RDMARC", self.rdmarc),
            ("SRQC", self.srqc),
            ("CQC", self.cqc),
            ("EQC", self.eqc),
            ("dMPT", self.dmpt),
            ("MTT", self.mtt),
            ("MCG", self.multicast),
        ]
        .map(|(name, Table { base, entries, entry_bytes })| IcmTable {
            name,
            address: base,
            entries,
            entry_bytes,
        });
        tables.sort_by_key(|table| table.address);
        tables.into()
    }

    /// Every table in which an object of this kind has an entry.
    pub(super) fn tables(&self, kind: ContextKind) -> Vec<Table> {
        let [qp, srq, cq, eq] = self.cmpt;
        match kind {
            ContextKind::Qp => vec![qp, self.qpc, self.auxc, self.altc, self.rdmarc],
            ContextKind::Srq => vec![srq, self.srqc],
            ContextKind::Cq => vec![cq, self.cqc],
            ContextKind::Eq => vec![eq, self.eqc],
            ContextKind::Mpt => vec![self.dmpt],
        }
    }

    /// The numbers of ordinary QPs.
    pub(crate) fn ordinary_qps(&self) -> Range<u32> {
        self.special_qps + SPECIAL_QPS..self.qpc.entries
    }
}
