//! RDMA over Converged Ethernet (RoCE): a port's settings, and its MAC, VLAN and GID tables.
//!
//! Linux splits this between `mlx4_en` and `mlx4_ib`. Nothing shows that a card runs with less, so this does all
//! that the two do, apart from creating queues for ordinary frames.

use std::net::IpAddr;

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32, U64};

use super::{Mtu, Port};
use crate::addresses::{Mac, RoceAddress, RoceVersion};
use crate::cmd::opcode::{CONFIG_DEV, SET_PORT};
use crate::cmd::{Capabilities, Command, Features};
use crate::error::{Error, Result, check_range};
use crate::hca::{EthernetPort, Hca, Tables};
use crate::icm::Kind;
use crate::ids::Qpn;
use crate::sync::lock;

layout! {
    struct General[0x24] {
        /// Which of the others to set.
        0x02 => changes: U16,
        0x04 => roce_mode: u8,
        /// Of a whole frame.
        0x06 => mtu: U16,
        0x08 => send_pause: u8,
        0x0c => receive_pause: u8,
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
        0x00 => changes: U32,
        0x16 => roce_udp_port: U16,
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

const CHANGE_MTU_AND_PAUSES: u16 = 0b111;
const CHANGE_ROCE_MODE: u16 = 1 << 4;
const CHANGE_USER_MTU: u16 = 1 << 13;
const CHANGE_UDP_PORT: u32 = 1 << 3;
const BOTH_VERSIONS: u8 = 2 << 4;
/// RoCE copes badly with loss, so the port sends and obeys pause frames.
const PAUSE: u8 = 1 << 7;
const ROCE_UDP_PORT: u16 = 4791;
const VALID_MAC: u64 = 1 << 63;
const VALID_VLAN: u32 = 1 << 31;
/// The header, two tags and the checksum.
const FRAME_OVERHEAD: u16 = 14 + 2 * 4 + 4;
/// The most that precedes and follows a payload in an IP packet: an XRC atomic's headers, over IPv6.
const ROCE_OVERHEAD: u16 = 96;

pub(super) fn has_roce(caps: &Capabilities) -> bool {
    caps.features.contains(Features::ROCE) && caps.steers_frames()
}

fn full(what: &'static str) -> Error {
    Error::Exhausted { what, fix: "a port has 128 GIDs and 126 VLANs" }
}

/// The largest that fits in a frame.
pub(super) fn active_mtu(port: &EthernetPort) -> Mtu {
    Mtu::from_code(((port.mtu - ROCE_OVERHEAD) / 128).ilog2() as u8)
}

impl Port {
    fn set(&self, part: Part, mailbox: &(impl zerocopy::IntoBytes + zerocopy::Immutable)) -> Result<()> {
        const ETHERNET: u8 = 1;
        let command = Command::new(SET_PORT, (part as u32) << 8 | u32::from(self.number));
        self.hca.firmware.send(command.variant(ETHERNET), mailbox)
    }

    /// Makes the port Ethernet, with its link-local GID at index 0 for version 1, and at index 1 for version 2.
    pub(super) fn configure_ethernet(&self, mac: Mac, mtu: u16, max_mtu: u16) -> Result<()> {
        let Hca { firmware, caps, pools, multicast, .. } = &*self.hca;
        let mtu = check_range(
            "an Ethernet MTU",
            mtu,
            256 + ROCE_OVERHEAD..=max_mtu.min(u16::MAX - FRAME_OVERHEAD),
        )?;
        let mut general = General {
            changes: CHANGE_MTU_AND_PAUSES.into(),
            mtu: (mtu + FRAME_OVERHEAD).into(),
            send_pause: PAUSE,
            receive_pause: PAUSE,
            ..General::new_zeroed()
        };
        if caps.roce_v2 {
            (general.changes, general.roce_mode) = (general.changes | CHANGE_ROCE_MODE, BOTH_VERSIONS);
            let (changes, roce_udp_port) = (CHANGE_UDP_PORT.into(), ROCE_UDP_PORT.into());
            firmware.send(
                Command::new(CONFIG_DEV, 0),
                &ConfigDev { changes, roce_udp_port, ..ConfigDev::new_zeroed() },
            )?;
        }
        self.set(Part::General, &general)?;
        self.set(
            Part::General,
            &General { changes: CHANGE_USER_MTU.into(), user_mtu: mtu.into(), ..General::new_zeroed() },
        )?;
        // A table is always written whole. The rest of a mailbox is zero.
        self.set(
            Part::Macs,
            &U64::new(VALID_MAC | mac.0.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))),
        )?;

        let sink = self.hca.backed_number(&pools.qps, Kind::Qp)?;
        multicast.steer(firmware, self.number, mac, Qpn::from_word(sink.get()))?;
        self.hca
            .set_ethernet(self.number, EthernetPort { mac, mtu, tables: Tables::EMPTY.into(), _sink: sink });
        let versions = [RoceVersion::V1, RoceVersion::V2].into_iter().take(1 + usize::from(caps.roce_v2));
        versions
            .map(|version| RoceAddress::new(mac.link_local(), version))
            .try_for_each(|address| self.add_gid(address).map(drop))
    }

    pub(super) fn ethernet(&self) -> Result<&EthernetPort> {
        self.hca.ethernet(self.number).ok_or_else(|| self.problem("does not run RoCE"))
    }

    /// Gives an Ethernet port another address, and says at which index of its GID table that is.
    ///
    /// The port answers neither ARP nor neighbour discovery. So a Linux peer needs a permanent neighbour entry
    /// with the port's [MAC](crate::PortInfo::mac), unless it only connects to a link-local address of version 1.
    ///
    /// # Errors
    /// [`Port`](Error::Port) if the port is not Ethernet or lacks the version, [`Invalid`](Error::Invalid) for a GID
    /// that is zero or multicast, [`OutOfRange`](Error::OutOfRange) for a bad VLAN, [`Exhausted`](Error::Exhausted),
    /// or a failed command.
    pub fn add_gid(&self, address: RoceAddress) -> Result<u8> {
        let RoceAddress { gid, version, vlan } = address;
        let mut tables = lock(&self.ethernet()?.tables);
        if version == RoceVersion::V2 && !self.hca.caps.roce_v2 {
            return Err(self.problem("has only version 1 of RoCE; version 2 needs a ConnectX-3 Pro"));
        } else if IpAddr::from(gid).is_multicast() || IpAddr::from(gid).is_unspecified() {
            return Err(Error::Invalid(format!("{gid} cannot be a port's address")));
        } else if let Some(index) = tables.gids.iter().position(|&entry| entry == Some(address)) {
            return Ok(index as u8);
        }
        let index = tables.gids.iter().position(Option::is_none).ok_or_else(|| full("GIDs"))?;
        self.write_vlans(&mut tables, vlan)?;
        self.write_gid(&mut tables, index, Some(address)).map(|()| index as u8)
    }

    /// Undoes [`Port::add_gid`]. No QP or address handle may still use the index.
    ///
    /// # Errors
    /// [`Port`](Error::Port) if there is no such address, or a failed command.
    pub fn remove_gid(&self, index: u8) -> Result<()> {
        self.roce_address(index)?;
        let mut tables = lock(&self.ethernet()?.tables);
        self.write_gid(&mut tables, index.into(), None)?;
        self.write_vlans(&mut tables, None)
    }

    /// The entry at `index` of an Ethernet port's GID table.
    ///
    /// # Errors
    /// [`Port`](Error::Port) if the port is not Ethernet, or the entry is empty.
    pub fn roce_address(&self, index: u8) -> Result<RoceAddress> {
        let entry = lock(&self.ethernet()?.tables).gids.get(usize::from(index)).copied().flatten();
        entry.ok_or_else(|| self.problem(format!("has no GID at index {index}")))
    }

    /// Leaves the VLANs that GIDs have in the table, and `wanted`.
    fn write_vlans(&self, tables: &mut Tables, wanted: Option<u16>) -> Result<()> {
        let is_needed = |id| wanted == id || tables.gids.iter().flatten().any(|address| address.vlan == id);
        let mut new = Tables { vlans: tables.vlans.map(|id| id.filter(|_| is_needed(id))), ..*tables };
        if let Some(id) = wanted.filter(|_| new.vlan_index(wanted).is_none()) {
            new.vlans[new.vlan_index(None).ok_or_else(|| full("VLANs"))?] =
                Some(check_range("a VLAN", id, 1..=4094)?);
        }
        if new.vlans != tables.vlans {
            self.set(
                Part::Vlans,
                &new.vlans.map(|id| U32::new(id.map_or(0, |id| VALID_VLAN | u32::from(id)))),
            )?;
            tables.vlans = new.vlans;
        }
        Ok(())
    }

    fn write_gid(&self, tables: &mut Tables, index: usize, address: Option<RoceAddress>) -> Result<()> {
        let mut gids = tables.gids;
        gids[index] = address;
        let entries = gids.map(|address| {
            let Some(RoceAddress { gid, version, .. }) = address else { return GidEntry::new_zeroed() };
            let over_udp = version == RoceVersion::V2;
            let is_ipv6 = (over_udp && IpAddr::from(gid).is_ipv6()).into();
            GidEntry { gid: gid.0, is_ipv6, version: if over_udp { 2 } else { 0 }, ..GidEntry::new_zeroed() }
        });
        match self.hca.caps.roce_v2 {
            true => self.set(Part::GidsWithVersions, &entries),
            false => self.set(Part::Gids, &entries.map(|entry| entry.gid)),
        }
        .map(|()| tables.gids = gids)
    }
}
