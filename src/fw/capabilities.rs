//! The card's features and limits: QUERY_DEV_CAP, and QUERY_FUNC's corrections to it.

use zerocopy::big_endian::{U16, U32, U64};

use crate::cmd::opcode::{QUERY_DEV_CAP, QUERY_FUNC};
use crate::cmd::{Command, Commands};
use crate::dma::PAGE;
use crate::error::{Error, Result};

layout! {
    /// A field named `log_` holds a base 2 logarithm.
    struct QueryDevCap[0x100] {
        0x10 => log_srq_entries: u8,
        0x11 => log_qp_entries: u8,
        0x12 => u8 { log_reserved_qps[3:0] },
        0x13 => log_qps: u8,
        0x14 => u8 { log_reserved_srqs[7:4] },
        0x15 => log_srqs: u8,
        0x19 => log_cq_entries: u8,
        0x1a => u8 { log_reserved_cqs[3:0] },
        0x1b => log_cqs: u8,
        0x1d => log_mpts: u8,
        0x1e => u8 { log_reserved_eqs[3:0] },
        0x1f => u8 { log_eqs[3:0] },
        0x20 => u8 { log_reserved_mtts[7:4] },
        0x22 => u8 { log_reserved_mpts[3:0] },
        0x26 => U16 { system_eqs[11:0] },
        0x29 => log_requester_reads: u8,
        0x2b => log_responder_reads: u8,
        0x35 => u8 { ack_delay[4:0] },
        0x37 => u8 { ports[3:0] },
        0x38 => log_message_bytes: u8,
        /// Bit `i` is set if a path's static rate can be `i`.
        0x3c => static_rates: U16,
        0x3e => u8 { timestamps[7] },
        0x40 => features: U64,
        0x48 => u8 { reserved_uars[7:4] },
        /// Of the size in MiB.
        0x49 => log_uar_area: u8,
        0x4b => log_smallest_page: u8,
        0x4c => u8 { blueflame[7] },
        0x4d => u8 { log_blueflame_bytes[4:0] },
        0x4e => u8 { log_blueflames_per_page[5:0] },
        0x51 => gather_entries: u8,
        0x52 => send_wqe_bytes: U16,
        0x55 => scatter_entries: u8,
        0x64 => u8 { reserved_pds[7:4] },
        0x65 => log_pds: u8,
        0x66 => u8 { reserved_xrc_domains[7:4] },
        0x67 => log_xrc_domains: u8,
        0x68 => counters: U32,
        0x70 => U32 { software_cq_init[23] },
        0x80 => rdmarc_bytes: U16,
        0x82 => qpc_bytes: U16,
        0x84 => auxc_bytes: U16,
        0x86 => altc_bytes: U16,
        0x88 => eqc_bytes: U16,
        0x8a => cqc_bytes: U16,
        0x8c => srqc_bytes: U16,
        0x8e => cmpt_bytes: U16,
        0x90 => mtt_bytes: U16,
        0x92 => dmpt_bytes: U16,
        0x94 => U32 {
            roce_v2[19],
            fast_registration[11],
            type_2b_windows[10],
            type_2_windows[9],
            remote_invalidation[7],
            local_invalidation[6],
        },
        0x9c => U32 { recoverable_error_event[7] },
        0xa0 => icm_bytes: U64,
        0xb3 => u8 { mad_demux[0] },
    }
}

layout! {
    struct QueryFunc[0x10] {
        0x04 => reserved_eqs: U16,
        0x06 => eqs: U16,
        0x0b => u8 { reserved_uars[3:0] },
    }
}

/// The slots that a send queue with the smallest WQEs leaves to the card's prefetching.
const MOST_SEND_HEADROOM: u32 = 33;
/// What the card adds to InfiniBand's code for a rate.
pub(crate) const STATIC_RATE_OFFSET: u8 = 5;

bitflags::bitflags! {
    /// What a card can do. It sets more bits than have names here.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Features: u64 {
        /// Reliable connections.
        const RC = 1 << 0;
        /// Unreliable connections.
        const UC = 1 << 1;
        /// Unreliable datagrams.
        const UD = 1 << 2;
        /// Extended reliable connections.
        const XRC = 1 << 3;
        /// Shared receive queues.
        const SRQ = 1 << 6;
        /// Checksums for IP over InfiniBand.
        const IPOIB_CHECKSUM = 1 << 7;
        /// Ports count packets with a bad P_Key.
        const BAD_PKEY_COUNTER = 1 << 8;
        /// Ports count datagrams with a bad Q_Key.
        const BAD_QKEY_COUNTER = 1 << 9;
        /// One port can be InfiniBand while the other is Ethernet.
        const MIXED_PORTS = 1 << 12;
        /// Memory windows.
        const MEMORY_WINDOWS = 1 << 16;
        /// Automatic path migration.
        const PATH_MIGRATION = 1 << 17;
        /// Atomic operations.
        const ATOMICS = 1 << 18;
        /// A datagram leaves only by its QP's port.
        const UD_PORT_CHECK = 1 << 20;
        /// RDMA over Ethernet.
        const ROCE = 1 << 30;
        /// Steering of unicast packets by a table.
        const UNICAST_STEERING = 1 << 41;
        /// Steering of multicast packets by a table.
        const MULTICAST_STEERING = 1 << 42;
        /// Traffic counters.
        const COUNTERS = 1 << 48;
        /// Receive-side scaling of IP fragments.
        const RSS_IP_FRAGMENTS = 1 << 52;
        /// A port can tell what its cable speaks.
        const PORT_SENSING = 1 << 55;
        /// An event for each change that a subnet manager makes.
        const PORT_MANAGEMENT_EVENTS = 1 << 59;
        /// Event queue entries of 64 bytes.
        const EQE_64 = 1 << 61;
        /// Completion queue entries of 64 bytes.
        const CQE_64 = 1 << 62;
    }
}

/// How many of each object, from number 0, the firmware keeps for itself.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Reserved {
    pub(crate) qps: u32,
    pub(crate) srqs: u32,
    pub(crate) cqs: u32,
    pub(crate) eqs: u32,
    pub(crate) mpts: u32,
    pub(crate) mtts: u32,
    pub(crate) uars: u32,
    pub(crate) pds: u32,
    pub(crate) xrc_domains: u32,
}

/// The bytes that one entry of each context table takes.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct EntrySizes {
    pub(crate) qpc: u16,
    pub(crate) auxc: u16,
    pub(crate) altc: u16,
    pub(crate) rdmarc: u16,
    pub(crate) srqc: u16,
    pub(crate) cqc: u16,
    pub(crate) eqc: u16,
    pub(crate) dmpt: u16,
    pub(crate) cmpt: u16,
    pub(crate) mtt: u16,
}

/// The size of a BlueFlame register, and how many a page has.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct BlueFlameShape {
    pub(crate) bytes: u32,
    pub(crate) per_page: u32,
}

/// What a card says it can do at most. The [`Profile`](crate::Profile) decides how much of it is set up.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
#[doc(alias("ibv_device_attr", "dev_cap"))]
pub struct Capabilities {
    /// Its features.
    #[serde(with = "feature_bits")]
    pub features: Features,
    /// Its ports, which count from 1.
    pub ports: u8,
    /// Queue pairs, with the firmware's own.
    pub max_qps: u32,
    /// Shared receive queues, with the firmware's own.
    pub max_srqs: u32,
    /// Completion queues, with the firmware's own.
    pub max_cqs: u32,
    /// Memory regions, with the firmware's own.
    pub max_regions: u32,
    /// Protection domains, with the firmware's own.
    pub max_pds: u32,
    /// XRC domains, with the firmware's own.
    pub max_xrc_domains: u32,
    /// Requests in one send queue.
    pub max_send_depth: u32,
    /// Receives in one SRQ.
    pub max_srq_depth: u32,
    /// Completions in one CQ.
    pub max_cq_capacity: u32,
    /// Buffers in one request. An SRQ takes one fewer.
    #[doc(alias = "max_sge")]
    pub max_buffers: u32,
    /// Bytes in one message.
    pub max_message_bytes: u32,
    /// Reads and atomics that one QP may have outstanding.
    #[doc(alias = "max_qp_init_rd_atom")]
    pub max_requester_reads: u32,
    /// Reads and atomics that one QP may be serving.
    #[doc(alias = "max_qp_rd_atom")]
    pub max_responder_reads: u32,
    /// How long it may take to acknowledge: 4.096 µs times 2 to this power.
    #[doc(alias = "local_ca_ack_delay")]
    pub ack_delay: u8,
    /// The smallest page that it can translate. The driver's are never below 4 KiB.
    pub min_page_size: u32,
    /// Whether it has [fast regions](crate::FastRegion).
    pub fast_registration: bool,
    /// Whether it has [windows](crate::MemoryWindow) of type 2. [`Features::MEMORY_WINDOWS`] is for type 1.
    pub type_2_windows: bool,
    /// Whether those are of type 2B, whose QP can be destroyed while they are bound.
    pub type_2b_windows: bool,
    /// Whether it has a [clock](crate::Device::clock), and can put the time into completions.
    pub timestamps: bool,
    pub(crate) static_rates: u16,
    pub(crate) reserved: Reserved,
    pub(crate) entry_bytes: EntrySizes,
    pub(crate) max_send_wqe_bytes: usize,
    pub(crate) max_icm_bytes: u64,
    pub(crate) max_eqs: u32,
    /// If not zero, the EQ table has this many entries, shared by all of the card's functions.
    pub(crate) system_eqs: u32,
    pub(crate) uars: u32,
    pub(crate) blueflame: Option<BlueFlameShape>,
    pub(crate) counters: u32,
    pub(crate) software_cq_init: bool,
    pub(crate) roce_v2: bool,
    pub(crate) mad_demux: bool,
    pub(crate) recoverable_error_event: bool,
}

mod feature_bits {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::Features;

    pub(super) fn serialize<S: Serializer>(features: &Features, into: S) -> Result<S::Ok, S::Error> {
        into.serialize_u64(features.bits())
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Features, D::Error> {
        u64::deserialize(from).map(Features::from_bits_retain)
    }
}

impl Capabilities {
    /// The first free XRC domain, which plain SRQs get and no target does. The domain is all that the card checks, so a
    /// target with this number would let its peer use up their buffers.
    pub(crate) fn plain_srq_xrcd(&self) -> u32 {
        self.reserved.xrc_domains
    }

    /// The card's code for InfiniBand's `rate`. As in Linux, a rate that it lacks becomes the next code down that it has.
    pub(crate) fn static_rate(&self, rate: u8) -> u8 {
        const SDR: u8 = 2 + STATIC_RATE_OFFSET;
        let code = if rate == 0 { 0 } else { rate.saturating_add(STATIC_RATE_OFFSET).min(15) };
        (0..=code).rfind(|&code| code <= SDR || self.static_rates >> code & 1 != 0).unwrap_or(0)
    }

    pub(crate) fn has_roce(&self) -> bool {
        self.features.contains(Features::ROCE) && self.steers_frames()
    }

    /// Whether each port can have a traffic counter of its own.
    pub(crate) fn counts_ports(&self) -> bool {
        self.features.contains(Features::COUNTERS) && self.counters > self.ports.into()
    }

    /// Whether the multicast table also says where Ethernet frames go.
    pub(crate) fn steers_frames(&self) -> bool {
        self.features.contains(Features::UNICAST_STEERING | Features::MULTICAST_STEERING)
    }

    /// The firmware must be running.
    pub(crate) fn query(commands: &impl Commands) -> Result<Self> {
        Self::decode(&commands.query(Command::new(QUERY_DEV_CAP, 0))?)
    }

    fn decode(raw: &QueryDevCap) -> Result<Self> {
        // Counts are capped at what the fields that carry them can hold.
        let count = |log: u8, widest: u8| 1u32 << (log & 0x1f).min(widest);
        let system_eqs = u32::from(raw.system_eqs());
        let uars = u32::from(raw.reserved_uars());
        // A reserved UAR page takes its four EQ doorbells with it.
        let eqs_behind_uars = if system_eqs == 0 { 4 * uars } else { 0 };
        let capabilities = Self {
            features: Features::from_bits_retain(raw.features.get()),
            ports: raw.ports(),
            max_qps: count(raw.log_qps, 24),
            max_srqs: count(raw.log_srqs, 24),
            max_cqs: count(raw.log_cqs, 24),
            max_regions: count(raw.log_mpts, 24),
            max_pds: count(raw.log_pds, 17),
            max_xrc_domains: count(raw.log_xrc_domains, 16),
            // No ring can be filled to its last slot.
            max_send_depth: count(raw.log_qp_entries, 15).saturating_sub(MOST_SEND_HEADROOM),
            max_srq_depth: count(raw.log_srq_entries, 15) - 1,
            max_cq_capacity: count(raw.log_cq_entries, 22) - 1,
            max_buffers: raw.gather_entries.min(raw.scatter_entries).into(),
            max_message_bytes: count(raw.log_message_bytes, 31),
            max_requester_reads: count(raw.log_requester_reads, 7),
            max_responder_reads: count(raw.log_responder_reads, 7),
            reserved: Reserved {
                qps: 1 << raw.log_reserved_qps(),
                srqs: 1 << raw.log_reserved_srqs(),
                cqs: 1 << raw.log_reserved_cqs(),
                eqs: eqs_behind_uars.max(1 << raw.log_reserved_eqs()),
                mpts: 1 << raw.log_reserved_mpts(),
                mtts: 1 << raw.log_reserved_mtts(),
                uars,
                pds: raw.reserved_pds().into(),
                xrc_domains: raw.reserved_xrc_domains().into(),
            },
            entry_bytes: EntrySizes {
                qpc: raw.qpc_bytes.get(),
                auxc: raw.auxc_bytes.get(),
                altc: raw.altc_bytes.get(),
                rdmarc: raw.rdmarc_bytes.get(),
                srqc: raw.srqc_bytes.get(),
                cqc: raw.cqc_bytes.get(),
                eqc: raw.eqc_bytes.get(),
                dmpt: raw.dmpt_bytes.get(),
                cmpt: raw.cmpt_bytes.get(),
                mtt: raw.mtt_bytes.get(),
            },
            max_send_wqe_bytes: raw.send_wqe_bytes.get().into(),
            max_icm_bytes: raw.icm_bytes.get(),
            max_eqs: 1 << raw.log_eqs(),
            system_eqs,
            uars: count(raw.log_uar_area, 11) * ((1 << 20) / PAGE as u32),
            blueflame: raw.blueflame().then(|| {
                let bytes = count(raw.log_blueflame_bytes(), 12);
                // Old firmware claims more than fit in a page.
                BlueFlameShape {
                    bytes,
                    per_page: count(raw.log_blueflames_per_page(), 12).min(PAGE as u32 / bytes),
                }
            }),
            counters: raw.counters.get(),
            software_cq_init: raw.software_cq_init(),
            ack_delay: raw.ack_delay(),
            min_page_size: count(raw.log_smallest_page, 31),
            timestamps: raw.timestamps(),
            static_rates: raw.static_rates.get(),
            type_2_windows: raw.type_2_windows(),
            type_2b_windows: raw.type_2b_windows(),
            fast_registration: raw.fast_registration()
                && raw.local_invalidation()
                && raw.remote_invalidation(),
            roce_v2: raw.roce_v2(),
            mad_demux: raw.mad_demux(),
            recoverable_error_event: raw.recoverable_error_event(),
        };

        let EntrySizes { qpc, auxc, altc, rdmarc, srqc, cqc, eqc, dmpt, cmpt, mtt } =
            capabilities.entry_bytes;
        let sizes = [qpc, auxc, altc, rdmarc, srqc, cqc, eqc, dmpt, cmpt];
        let oddity = if !(1..=2).contains(&capabilities.ports) {
            format!("{} ports", capabilities.ports)
        } else if u32::from(raw.log_smallest_page) > PAGE.ilog2() {
            "pages larger than 4 KiB".into()
        } else if mtt != 8 || !sizes.iter().all(|size| size.is_power_of_two() && *size <= 1024) {
            format!("context sizes of {:?}", capabilities.entry_bytes)
        } else {
            return Ok(capabilities);
        };
        Err(Error::Unsupported(format!("the card reports {oddity}, which no known mlx4 card does")))
    }

    /// With system EQs, only a running adapter can say which EQs and UARs are this function's.
    pub(crate) fn correct_after_init(&mut self, commands: &impl Commands) -> Result<()> {
        if self.system_eqs != 0 {
            let reply: QueryFunc = commands.query(Command::new(QUERY_FUNC, 0))?;
            self.max_eqs = reply.eqs.get().into();
            self.reserved.eqs = reply.reserved_eqs.get().into();
            self.reserved.uars = reply.reserved_uars().into();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::{FromBytes, IntoBytes};

    use super::*;

    /// The reply of a ConnectX-3 Pro with firmware 2.42.5000, from offset 0x10, as the ConnectX3-macOS
    /// project published it.
    const REAL: [u32; 37] = [
        0x0e0e0618, 0x60180508, 0x08160718, 0x16180309, 0x60400823, 0x00000400, 0x00070007, 0x0011381f,
        0x00010000, 0x802f0102, 0x1e00007f, 0x00008000, 0xeeff1f9d, 0xf677fbef, 0x20020009, 0x80090310,
        0x003e03f0, 0x00200200, 0x00000000, 0x0c030000, 0x00094017, 0x40114010, 0x00000100, 0x00000080,
        0xb5fd0000, 0xfd00e0f4, 0x3000ff01, 0x00000000, 0x00200100, 0x00010040, 0x00800080, 0x00800040,
        0x00080040, 0x3d5b8ec2, 0x00008000, 0x5e5ffff7, 0x00100000,
    ];

    fn real_reply() -> [u8; 0x100] {
        let mut bytes = [0; 0x100];
        bytes[0x10..0xa4].copy_from_slice(REAL.map(u32::to_be).as_bytes());
        bytes
    }

    #[test]
    fn a_real_cards_reply_gives_its_published_limits() {
        let caps = Capabilities::decode(&QueryDevCap::read_from_bytes(&real_reply()).unwrap()).unwrap();
        let Reserved { qps, srqs, cqs, eqs, mpts, mtts, uars, pds, xrc_domains } = caps.reserved;
        assert_eq!(
            [qps, srqs, cqs, eqs, mpts, mtts, uars, pds, xrc_domains],
            [64, 64, 128, 8, 256, 64, 2, 4, 4]
        );
        assert_eq!(
            [caps.max_send_depth, caps.max_srq_depth, caps.max_cq_capacity],
            [16351, 16383, 4_194_303]
        );
        assert_eq!(
            [caps.system_eqs, caps.uars, caps.max_pds, caps.max_xrc_domains],
            [1024, 1024, 131_072, 65536]
        );
        assert_eq!((caps.ports, caps.max_icm_bytes, caps.max_send_wqe_bytes), (2, 1 << 52, 1008));
        assert!(caps.features.contains(Features::XRC | Features::CQE_64) && caps.software_cq_init);
    }

    #[test]
    fn a_reply_of_zeroes_or_ones_is_refused() {
        for byte in [0, 0xff] {
            assert!(Capabilities::decode(&QueryDevCap::read_from_bytes(&[byte; 0x100]).unwrap()).is_err());
        }
    }
}
