//! The mailbox of INIT_HCA: where the tables are, and the settings that hold for the whole adapter.

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32, U64};

use super::CqeSize;
use crate::cmd::{Capabilities, Features};
use crate::icm::{Layout, Table};

layout! {
    /// A table's ICM address. Tables are aligned, so some keep log2 of their entries in its low byte.
    pub(super) struct InitHca[0x200] {
        0x000 => version: u8,
        0x00e => cache_line: u8,
        0x014 => flags: U32,
        0x018 => event_flags: U32,
        0x030 => qpc: U64,
        0x048 => srqc: U64,
        0x050 => cqc: U64,
        0x058 => entry_sizes: U32,
        0x060 => altc: U64,
        0x070 => auxc: U64,
        0x080 => eqc: U64,
        0x08a => system_eqs: U16,
        /// The low byte is log2 of the reads for each QP.
        0x090 => rdmarc: U64,
        0x0c0 => multicast: U64,
        0x0d3 => log_multicast_entry_bytes: u8,
        0x0d7 => log_multicast_hash_entries: u8,
        0x0d8 => steering: u8,
        0x0db => log_multicast_entries: u8,
        0x0f0 => dmpt: U64,
        0x0f8 => memory_windows: u8,
        0x0fb => log_mpts: u8,
        0x100 => mtt: U64,
        0x108 => cmpt: U64,
        0x12a => log_uars: u8,
    }
}

const VERSION: u8 = 2;
/// Log2 of 64 bytes in units of 16, in bits 7:5, and a bit that says so.
const CACHE_LINE_64: u8 = 2 << 5 | 1 << 4;
const CHECK_UD_PORT: u32 = 1 << 0;
const IPOIB_CHECKSUM: u32 = 1 << 3;
const COUNTERS: u32 = 1 << 4;
const RSS_IP_FRAGMENTS: u32 = 1 << 13;
const RECOVERABLE_ERROR_EVENT: u32 = 1 << 31;
const EQE_64: u32 = 1 << 29;
const CQE_64: u32 = 1 << 30;
/// In place of log2 of the EQs: see `system_eqs`.
const USE_SYSTEM_EQS: u64 = 0x1f;
const UNICAST_STEERING: u8 = 1 << 3;
const ENABLE_WINDOWS: u8 = 0x80;

fn when<T: Default>(condition: bool, bits: T) -> T {
    if condition { bits } else { T::default() }
}

impl InitHca {
    /// Turns on what Linux turns on, used or not: those are the settings that cards are known to run with.
    pub(super) fn new(layout: &Layout, caps: &Capabilities, cqe_size: CqeSize) -> Self {
        let has = |features| caps.features.contains(features);
        let log = |table: Table| table.entries.ilog2() as u8;
        let sized = |table: Table| U64::new(table.base | u64::from(log(table)));
        let flags = CHECK_UD_PORT
            | when(has(Features::IPOIB_CHECKSUM), IPOIB_CHECKSUM)
            | when(has(Features::COUNTERS), COUNTERS)
            | when(has(Features::RSS_IP_FRAGMENTS), RSS_IP_FRAGMENTS);
        Self {
            version: VERSION,
            cache_line: CACHE_LINE_64,
            flags: flags.into(),
            event_flags: when(caps.recoverable_error_event, RECOVERABLE_ERROR_EVENT).into(),
            qpc: sized(layout.qpc),
            srqc: sized(layout.srqc),
            cqc: sized(layout.cqc),
            entry_sizes: (when(has(Features::EQE_64), EQE_64) | when(cqe_size == CqeSize::Bytes64, CQE_64))
                .into(),
            altc: layout.altc.base.into(),
            auxc: layout.auxc.base.into(),
            eqc: if caps.system_eqs == 0 {
                sized(layout.eqc)
            } else {
                (layout.eqc.base | USE_SYSTEM_EQS).into()
            },
            system_eqs: (caps.system_eqs as u16).into(),
            rdmarc: (layout.rdmarc.base | u64::from(layout.reads_per_qp.ilog2())).into(),
            multicast: layout.multicast.base.into(),
            log_multicast_entry_bytes: layout.multicast.entry_bytes.ilog2() as u8,
            // Half of the table is hash buckets, and half is their chains.
            log_multicast_hash_entries: log(layout.multicast) - 1,
            steering: when(caps.steers_frames(), UNICAST_STEERING),
            log_multicast_entries: log(layout.multicast),
            dmpt: layout.dmpt.base.into(),
            memory_windows: when(has(Features::MEMORY_WINDOWS) || caps.type_2_windows, ENABLE_WINDOWS),
            log_mpts: log(layout.dmpt),
            mtt: layout.mtt.base.into(),
            cmpt: layout.cmpt[0].base.into(),
            log_uars: caps.uars.ilog2() as u8,
            ..Self::new_zeroed()
        }
    }
}
