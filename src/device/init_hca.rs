//! The mailbox of INIT_HCA: where the tables are, and the settings that hold for the whole adapter.

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32, U64};

use super::CqeSize;
use crate::dma::CACHE_LINE;
use crate::fw::{Capabilities, Features};
use crate::icm::{Layout, Table};

layout! {
    /// A table's ICM address. Tables are aligned, so some keep log2 of their entries in its low byte.
    pub(super) struct InitHca[0x200] {
        0x000 => version: u8,
        /// In units of 16 bytes.
        0x00e => u8 { log_cache_line[7:5], has_cache_line[4] },
        0x014 => U32 { rss_ip_fragments[13], counters[4], ipoib_checksum[3], check_ud_port[0] },
        0x018 => U32 { recoverable_error_event[31] },
        0x030 => qpc: U64,
        0x048 => srqc: U64,
        0x050 => cqc: U64,
        0x058 => U32 { cqe_64[30], eqe_64[29] },
        0x060 => altc: U64,
        0x070 => auxc: U64,
        0x080 => eqc: U64,
        0x08a => system_eqs: U16,
        /// The low byte is log2 of the reads for each QP.
        0x090 => rdmarc: U64,
        0x0c0 => multicast: U64,
        0x0d3 => log_multicast_entry_bytes: u8,
        0x0d7 => log_multicast_hash_entries: u8,
        0x0d8 => u8 { unicast_steering[3] },
        0x0db => log_multicast_entries: u8,
        0x0f0 => dmpt: U64,
        0x0f8 => u8 { memory_windows[7] },
        0x0fb => log_mpts: u8,
        0x100 => mtt: U64,
        0x108 => cmpt: U64,
        0x12a => log_uars: u8,
    }
}

const VERSION: u8 = 2;
/// In place of log2 of the EQs: see `system_eqs`.
const USE_SYSTEM_EQS: u64 = 0x1f;

impl InitHca {
    /// Turns on what Linux turns on, used or not: those are the settings that cards are known to run with.
    pub(super) fn new(layout: &Layout, caps: &Capabilities, cqe_size: CqeSize) -> Self {
        let has = |features| caps.features.contains(features);
        let log = |table: Table| table.entries.ilog2() as u8;
        let sized = |table: Table| U64::new(table.base | u64::from(log(table)));
        Self {
            version: VERSION,
            qpc: sized(layout.qpc),
            srqc: sized(layout.srqc),
            cqc: sized(layout.cqc),
            altc: layout.altc.base.into(),
            auxc: layout.auxc.base.into(),
            eqc: if caps.system_eqs == 0 {
                sized(layout.eqc)
            } else {
                (layout.eqc.base | USE_SYSTEM_EQS).into()
            },
            system_eqs: (caps.system_eqs as u16).into(),
            rdmarc: (layout.rdmarc.base | u64::from(layout.max_dest_rd_atomic.ilog2())).into(),
            multicast: layout.multicast.base.into(),
            log_multicast_entry_bytes: layout.multicast.entry_bytes.ilog2() as u8,
            // Half of the table is hash buckets, and half is their chains.
            log_multicast_hash_entries: log(layout.multicast) - 1,
            log_multicast_entries: log(layout.multicast),
            dmpt: layout.dmpt.base.into(),
            log_mpts: log(layout.dmpt),
            mtt: layout.mtt.base.into(),
            cmpt: layout.cmpt[0].base.into(),
            log_uars: caps.uars.ilog2() as u8,
            ..Self::new_zeroed()
        }
        .with_has_cache_line(true)
        .with_log_cache_line((CACHE_LINE / 16).ilog2())
        .with_check_ud_port(true)
        .with_ipoib_checksum(has(Features::IPOIB_CHECKSUM))
        .with_counters(has(Features::COUNTERS))
        .with_rss_ip_fragments(has(Features::RSS_IP_FRAGMENTS))
        .with_recoverable_error_event(caps.recoverable_error_event)
        .with_eqe_64(has(Features::EQE_64))
        .with_cqe_64(cqe_size == CqeSize::Bytes64)
        .with_unicast_steering(caps.steers_frames())
        .with_memory_windows(has(Features::MEMORY_WINDOWS) || caps.type_2_windows)
    }
}
