//! RDMA over Converged Ethernet (RoCE): a port's settings, and its MAC, VLAN and GID tables.
//!
//! Linux splits this between `mlx4_en` and `mlx4_ib`. Nothing shows that a card runs with less, so this does all
//! that the two do. The queues for ordinary frames are the agent's.

use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, OnceLock};

use serde::{Deserialize, Serialize};
use serde_big_array::BigArray;
use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32};

use super::Hca;
use crate::addresses::{Gid, Mac, RoceAddress, RoceVersion};
use crate::bits::{Bits, bits};
use crate::cmd::opcode::{CONFIG_DEV, SET_MCAST_FLTR, SET_PORT, SET_VLAN_FLTR};
use crate::cmd::{Command, Commands};
use crate::error::{Error, Result, check_range};
use crate::link::Mtu;
use crate::sync::lock;

layout! {
    struct General[0x24] {
        0x02 => U16 {
            changes_user_mtu[13],
            changes_roce_mode[4],
            changes_send_pause[2],
            changes_receive_pause[1],
            changes_mtu[0],
        },
        0x04 => u8 { roce_mode[6:4] },
        /// Of a whole frame.
        0x06 => mtu: U16,
        0x08 => u8 { send_pause[7] },
        0x0c => u8 { receive_pause[7] },
        0x1a => user_mtu: U16,
    }
}

layout! {
    /// On a card that has version 2.
    struct GidEntry[32] {
        0x00 => gid: [u8; 16],
        0x1a => is_ipv6: u8,
        /// Version 1 is coded as 0.
        0x1b => version: u8,
    }
}

layout! {
    struct ConfigDev[0x18] {
        0x00 => U32 { changes_roce_udp_port[3] },
        0x16 => roce_udp_port: U16,
    }
}

layout! {
    struct MacEntry[8] {
        0x00 => u8 { is_valid[7] },
        0x02 => mac: [u8; 6],
    }
}

layout! {
    struct VlanEntry[4] {
        0x00 => U32 { is_valid[31], id[11:0] },
    }
}

/// What SET_PORT sets.
#[derive(Clone, Copy)]
enum Part {
    General = 0x0,
    Macs = 0x2,
    Vlans = 0x3,
    Gids = 0x5,
    GidsWithVersions = 0xd,
}

/// In its input modifier, above the port.
const PART: Bits = bits(15, 8);
const BOTH_VERSIONS: u8 = 2;
pub(crate) const ROCE_UDP_PORT: u16 = 4791;
/// The header, two tags and the checksum.
const FRAME_OVERHEAD: u16 = 14 + 2 * 4 + 4;
/// The most that precedes and follows a payload in an IP packet: an XRC atomic's headers, over IPv6.
const ROCE_OVERHEAD: u16 = 96;

fn full(what: &'static str) -> Error {
    Error::Exhausted { what, fix: "a port has 128 GIDs and 126 VLANs" }
}

/// In each of a port's tables.
const ENTRIES: usize = 128;
/// The first two VLAN entries stand for "no tag" and "unknown tag".
const FIRST_VLAN: usize = 2;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct EthernetPort {
    /// The one entry of its MAC table, at index 0.
    pub(crate) mac: Mac,
    /// The longest IP packet.
    mtu: u16,
}

impl EthernetPort {
    pub(crate) fn mtu(self) -> u16 {
        self.mtu
    }

    pub(crate) fn longest_frame(self) -> usize {
        usize::from(self.mtu + FRAME_OVERHEAD)
    }

    /// The largest that fits in a frame.
    pub(crate) fn active_mtu(self) -> Mtu {
        Mtu::from_code((self.mtu.saturating_sub(ROCE_OVERHEAD) / 128).max(1).ilog2() as u8)
    }
}

/// What the driver has told a port. The card cannot be asked for its tables.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RoceTables {
    #[serde(with = "BigArray")]
    pub(crate) gids: [Option<RoceAddress>; ENTRIES],
    /// A QP names its VLAN by the index, so an entry keeps its place for as long as a GID has it.
    #[serde(with = "BigArray")]
    vlans: [Option<u16>; ENTRIES],
}

impl RoceTables {
    /// Where `vlan` is, or with `None` where there is room.
    pub(crate) fn vlan_index(&self, vlan: Option<u16>) -> Option<usize> {
        (FIRST_VLAN..ENTRIES).find(|&index| self.vlans[index] == vlan)
    }

    pub(super) fn gid_index(&self, address: RoceAddress) -> Option<u8> {
        self.gids.iter().position(|&entry| entry == Some(address)).map(|index| index as u8)
    }

    pub(crate) fn address(&self, port: u8, index: u8) -> Result<RoceAddress> {
        let entry = self.gids.get(usize::from(index)).copied().flatten();
        entry.ok_or_else(|| Error::Port { port, problem: format!("has no GID at index {index}") })
    }
}

pub(super) struct Roce {
    pub(super) port: EthernetPort,
    tables: Mutex<RoceTables>,
}

/// Whoever speaks ARP and neighbour discovery for the ports.
pub(crate) trait Resolver: Send + Sync {
    fn neighbour(&self, port: u8, source_index: u8, gid: Gid) -> Result<Option<Mac>>;

    /// The port's GID table has changed.
    fn follow_addresses(&self, port: u8) -> Result<()>;
}

impl Hca {
    fn set(
        &self,
        port: u8,
        part: Part,
        mailbox: &(impl zerocopy::IntoBytes + zerocopy::Immutable),
    ) -> Result<()> {
        const ETHERNET: u8 = 1;
        let command = Command::new(SET_PORT, PART.place(part as u32) | u32::from(port));
        self.firmware.send(command.op_modifier(ETHERNET), mailbox)
    }

    /// Makes the port Ethernet, with its link-local GID at index 0 for version 1, and at index 1 for version 2.
    pub(super) fn configure_ethernet(&self, port: u8, mac: Mac, mtu: u16, max_mtu: u16) -> Result<()> {
        let Self { firmware, caps, .. } = self;
        let mtu = check_range(
            "an Ethernet MTU",
            mtu,
            256 + ROCE_OVERHEAD..=max_mtu.min(u16::MAX - FRAME_OVERHEAD),
        )?;
        // RoCE copes badly with loss, so the port sends and obeys pause frames.
        let mut general = General { mtu: (mtu + FRAME_OVERHEAD).into(), ..General::new_zeroed() }
            .with_changes_mtu(true)
            .with_changes_send_pause(true)
            .with_send_pause(true)
            .with_changes_receive_pause(true)
            .with_receive_pause(true);
        if caps.roce_v2 {
            general = general.with_changes_roce_mode(true).with_roce_mode(BOTH_VERSIONS);
            let config = ConfigDev { roce_udp_port: ROCE_UDP_PORT.into(), ..ConfigDev::new_zeroed() };
            firmware.send(Command::new(CONFIG_DEV, 0), &config.with_changes_roce_udp_port(true))?;
        }
        self.set(port, Part::General, &general)?;
        self.set(
            port,
            Part::General,
            &General { user_mtu: mtu.into(), ..General::new_zeroed().with_changes_user_mtu(true) },
        )?;
        // A table is always written whole. The rest of a mailbox is zero.
        self.set(port, Part::Macs, &MacEntry { mac: mac.0, ..MacEntry::new_zeroed().with_is_valid(true) })?;

        // Steering alone then decides which groups' frames arrive.
        const DISABLE: u8 = 1;
        firmware.run(Command::new(SET_MCAST_FLTR, port.into()).op_modifier(DISABLE))?;

        let tables = Mutex::new(RoceTables { gids: [None; _], vlans: [None; _] });
        self.roce[usize::from(port - 1)].get_or_init(|| Roce { port: EthernetPort { mac, mtu }, tables });
        let versions = [RoceVersion::V1, RoceVersion::V2].into_iter().take(1 + usize::from(caps.roce_v2));
        versions
            .map(|version| RoceAddress::new(mac.link_local(), version))
            .try_for_each(|address| self.add_gid(port, address).map(drop))
    }

    fn tables(&self, port: u8) -> Result<MutexGuard<'_, RoceTables>> {
        let roce = self.roce.get(usize::from(port).wrapping_sub(1)).and_then(OnceLock::get);
        roce.map(|roce| lock(&roce.tables))
            .ok_or_else(|| Error::Port { port, problem: "does not run RoCE".into() })
    }

    pub(crate) fn resolver(&self, port: u8) -> Result<&dyn Resolver> {
        drop(self.tables(port)?);
        self.resolver
            .get()
            .map(|resolver| &**resolver)
            .ok_or_else(|| Error::Invalid("the ports have not started".into()))
    }

    pub(super) fn roce_tables(&self, port: u8) -> Result<RoceTables> {
        self.tables(port).map(|tables| tables.clone())
    }

    pub(super) fn add_gid(&self, port: u8, address: RoceAddress) -> Result<u8> {
        let RoceAddress { gid, version, vlan } = address;
        let mut tables = self.tables(port)?;
        if version == RoceVersion::V2 && !self.caps.roce_v2 {
            return Err(Error::Port {
                port,
                problem: "has only version 1 of RoCE; version 2 needs a ConnectX-3 Pro".into(),
            });
        } else if IpAddr::from(gid).is_multicast() || IpAddr::from(gid).is_unspecified() {
            return Err(Error::Invalid(format!("{gid} cannot be a port's address")));
        } else if let Some(index) = tables.gid_index(address) {
            return Ok(index);
        }
        let index = tables.gids.iter().position(Option::is_none).ok_or_else(|| full("GIDs"))?;
        self.write_vlans(port, &mut tables, vlan)?;
        self.write_gid(port, &mut tables, index, Some(address)).map(|()| index as u8)
    }

    pub(super) fn remove_gid(&self, port: u8, index: u8) -> Result<()> {
        let mut tables = self.tables(port)?;
        tables.address(port, index)?;
        self.write_gid(port, &mut tables, index.into(), None)?;
        self.write_vlans(port, &mut tables, None)
    }

    /// Leaves the VLANs that GIDs have in the table, and `wanted`.
    fn write_vlans(&self, port: u8, tables: &mut RoceTables, wanted: Option<u16>) -> Result<()> {
        let is_needed = |id| wanted == id || tables.gids.iter().flatten().any(|address| address.vlan == id);
        let mut new = RoceTables { vlans: tables.vlans.map(|id| id.filter(|_| is_needed(id))), ..*tables };
        if let Some(id) = wanted.filter(|_| new.vlan_index(wanted).is_none()) {
            new.vlans[new.vlan_index(None).ok_or_else(|| full("VLANs"))?] =
                Some(check_range("a VLAN", id, 1..=4094)?);
        }
        if new.vlans != tables.vlans {
            self.set(
                port,
                Part::Vlans,
                &new.vlans
                    .map(|id| VlanEntry::new_zeroed().with_is_valid(id.is_some()).with_id(id.unwrap_or(0))),
            )?;
            tables.vlans = new.vlans;
            // This is for frames that are not RoCE. It has a bit for each VLAN, and starts with the highest.
            let mut filter = [0_u8; 512];
            new.vlans
                .into_iter()
                .flatten()
                .chain([0])
                .for_each(|id| filter[511 - usize::from(id / 8)] |= 1 << (id % 8));
            self.firmware.send(Command::new(SET_VLAN_FLTR, port.into()), &filter)?;
        }
        Ok(())
    }

    fn write_gid(
        &self,
        port: u8,
        tables: &mut RoceTables,
        index: usize,
        address: Option<RoceAddress>,
    ) -> Result<()> {
        let mut gids = tables.gids;
        gids[index] = address;
        let entries = gids.map(|address| {
            let Some(RoceAddress { gid, version, .. }) = address else { return GidEntry::new_zeroed() };
            let over_udp = version == RoceVersion::V2;
            let is_ipv6 = (over_udp && IpAddr::from(gid).is_ipv6()).into();
            GidEntry { gid: gid.0, is_ipv6, version: if over_udp { 2 } else { 0 }, ..GidEntry::new_zeroed() }
        });
        match self.caps.roce_v2 {
            true => self.set(port, Part::GidsWithVersions, &entries),
            false => self.set(port, Part::Gids, &entries.map(|entry| entry.gid)),
        }
        .map(|()| tables.gids = gids)
    }
}
