//! What a port says about itself.

use std::fmt;

use super::{DEFAULT_PKEY, Port};
use crate::addresses::{Gid, Mac, RoceAddress, RoceVersion};
use crate::error::{Error, Result, check_range};
use crate::fw::QueryPort;
use crate::fw::smp::{Attribute, ExtendedPortInfo, Guids, IS_SM, NodeInfo, PKeys, PortAttribute};
use crate::link::{LinkLayer, Mtu};
use crate::owner::EthernetPort;

/// How far a port is from carrying traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// It has no link.
    Down = 1,
    /// It has a link, and waits for a subnet manager.
    Init,
    /// It is configured, and receives.
    Armed,
    /// It also sends.
    Active,
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

/// What a port's transceiver is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PhysicalState {
    /// It waits for the other end to call.
    Sleep,
    /// It calls, and nothing answers: no cable, or nothing at its end.
    Polling,
    /// It is switched off.
    Disabled,
    /// It is agreeing on width and speed.
    Training,
    /// The link is up.
    LinkUp,
    /// The link is recovering from errors.
    Recovering,
    /// Any other of InfiniBand's codes.
    Other(u8),
}

impl PhysicalState {
    const NAMED: [Self; 6] =
        [Self::Sleep, Self::Polling, Self::Disabled, Self::Training, Self::LinkUp, Self::Recovering];

    /// InfiniBand's number for it.
    pub fn code(self) -> u8 {
        match self {
            Self::Other(code) => code,
            _ => {
                (1..).zip(Self::NAMED).find_map(|(code, state)| (state == self).then_some(code)).unwrap_or(0)
            }
        }
    }

    fn from_code(code: u8) -> Self {
        Self::NAMED.get(usize::from(code).wrapping_sub(1)).copied().unwrap_or(Self::Other(code))
    }
}

/// A port at one moment.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[doc(alias = "ibv_port_attr")]
pub struct PortInfo {
    /// What it speaks.
    pub link_layer: LinkLayer,
    /// Whether it could speak InfiniBand.
    pub can_infiniband: bool,
    /// Whether it could speak Ethernet.
    pub can_ethernet: bool,
    /// How far it is from carrying traffic.
    pub state: PortState,
    /// What its transceiver is doing.
    pub physical_state: PhysicalState,
    /// Its address on the subnet, or 0.
    pub lid: u16,
    /// How many low bits of the LID choose a path.
    pub lmc: u8,
    /// The address of its subnet manager, or 0.
    pub manager_lid: u16,
    /// The service level for packets to its subnet manager.
    pub manager_service_level: u8,
    /// Its MAC, if it speaks Ethernet.
    pub mac: Option<Mac>,
    /// Its GUID.
    pub guid: u64,
    /// The upper half of its GID.
    pub subnet_prefix: u64,
    /// The largest MTU that it can use.
    pub max_mtu: Mtu,
    /// The largest MTU that its link is set to.
    pub active_mtu: Mtu,
    /// InfiniBand's capability mask.
    pub capability_mask: u32,
    /// The link's lanes.
    pub width: u8,
    /// The signalling rate of one lane, in Gb/s.
    pub lane_gbps: f32,
    /// Whether lanes of 10 Gb/s have the denser coding of FDR10, and not QDR's.
    pub is_fdr10: bool,
    /// The size of its GID table.
    pub gid_table_len: u16,
    /// The size of its P_Key table.
    pub pkey_table_len: u16,
    /// InfiniBand's code for how many virtual lanes it can have.
    pub max_vl_num: u8,
    /// The longest that a packet lives on the subnet: 4.096 µs times 2 to this power.
    pub subnet_timeout: u8,
    /// What its subnet manager has answered about keeping its set-up.
    pub init_type_reply: u8,
    /// The packets that it has dropped for their P_Key.
    pub bad_pkeys: u16,
    /// The datagrams that it has dropped for their Q_Key.
    pub bad_qkeys: u16,
}

impl PortInfo {
    /// Whether a subnet manager runs on this port itself.
    #[doc(alias = "IsSM")]
    pub fn is_manager(&self) -> bool {
        self.capability_mask & IS_SM != 0
    }
}

const EXTENDED_SPEEDS: u32 = 1 << 14;
/// The most GIDs or P_Keys that a context can choose from.
const TABLE_LEN: u8 = 128;

impl PortAttribute {
    pub(super) fn state(&self) -> PortState {
        match self.port_state() {
            2 => PortState::Init,
            3 => PortState::Armed,
            4 | 5 => PortState::Active,
            _ => PortState::Down,
        }
    }

    fn lane_gbps(&self) -> f32 {
        let extended = if self.capabilities.get() & EXTENDED_SPEEDS == 0 { 0 } else { self.extended_speed() };
        match (extended, self.speed()) {
            // The firmware reports a stale speed while the link is down.
            _ if self.state() == PortState::Down => 2.5,
            (1, _) => 14.0,
            (_, 4) => 10.0,
            (_, 2) => 5.0,
            _ => 2.5,
        }
    }
}

impl QueryPort {
    /// How many, and the rate of each.
    fn ethernet_lanes(&self) -> (u8, f32) {
        match self.ethernet_speed & 0x6f {
            0x20 => (4, 14.0),
            0x40 => (4, 10.0),
            0x08 => (2, 10.0),
            0x02 => (1, 1.0),
            0x04 => (1, 0.1),
            _ => (1, 10.0),
        }
    }
}

impl Port {
    /// The P_Key at `index` of the port's table.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] beyond the table, or a failed command.
    pub fn pkey(&self, index: u8) -> Result<u16> {
        let index = check_range("a P_Key index", index, 0..=TABLE_LEN - 1)?;
        Ok(PKeys::get(&*self.context, self.number, index / 32)?.keys[usize::from(index % 32)].get())
    }

    /// The port's whole P_Key table. Ethernet has only the default partition.
    ///
    /// # Errors
    /// If a command fails.
    pub fn pkeys(&self) -> Result<Vec<u16>> {
        if self.link_layer() == LinkLayer::Ethernet {
            return Ok(vec![DEFAULT_PKEY]);
        }
        let mut keys = Vec::new();
        for block in 0..TABLE_LEN / 32 {
            keys.extend(PKeys::get(&*self.context, self.number, block)?.keys.map(|key| key.get()));
        }
        Ok(keys)
    }

    /// The place of `pkey`'s partition in the port's table. Full membership is preferred to limited.
    ///
    /// # Errors
    /// [`Error::Port`] if the port is not in that partition, or a failed command.
    pub fn find_pkey(&self, pkey: u16) -> Result<u8> {
        const FULL_MEMBER: u16 = 1 << 15;
        let keys = self.pkeys()?;
        let place = |wanted| keys.iter().position(|&key| key == wanted && key & !FULL_MEMBER != 0);
        let absent =
            || self.problem(format!("is not in partition {pkey:#06x}; the subnet manager decides that"));
        place(pkey | FULL_MEMBER).or(place(pkey & !FULL_MEMBER)).map(|index| index as u8).ok_or_else(absent)
    }

    /// The GID at `index` of the port's table. The first is made from the port's own GUID or MAC.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] beyond the table, [`Error::Port`] for an empty entry, or a failed command.
    pub fn gid(&self, index: u8) -> Result<Gid> {
        let (commands, index) = (&*self.context, check_range("a GID index", index, 0..=TABLE_LEN - 1)?);
        if self.link_layer() == LinkLayer::Ethernet {
            return Ok(self.roce_address(index)?.gid);
        }
        let prefix = PortAttribute::get(commands, self.number, self.number)?.subnet_prefix.to_bytes();
        let guid = Guids::get(commands, self.number, index / 8)?.guids[usize::from(index % 8)];
        let empty = || self.problem(format!("has no GID at index {index}"));
        (guid != [0; 8]).then(|| Gid(zerocopy::transmute!([prefix, guid]))).ok_or_else(empty)
    }

    /// The first place of `gid` in the port's table. `version` counts only on Ethernet.
    pub(crate) fn find_gid(&self, gid: Gid, version: RoceVersion) -> Result<u8> {
        /// The subnet administrator's port also takes what is sent to this.
        const WELL_KNOWN_GUID: [u8; 8] = [2, 0, 0, 0, 0, 0, 0, 2];
        let absent = || Error::NotFound(format!("port {} does not have the GID {gid}", self.number));
        if self.link_layer() == LinkLayer::Ethernet {
            let is_it =
                |own: &Option<RoceAddress>| own.is_some_and(|own| (own.gid, own.version) == (gid, version));
            let index = self.context.owner.roce_tables(self.number)?.gids.iter().position(is_it);
            return index.map(|index| index as u8).ok_or_else(absent);
        } else if gid.0.ends_with(&WELL_KNOWN_GUID) {
            return Ok(0);
        }
        for block in 0..TABLE_LEN / 8 {
            let guids = Guids::get(&*self.context, self.number, block)?.guids;
            if let Some(place) = guids.iter().position(|guid| gid.0.ends_with(guid) && *guid != [0; _]) {
                return Ok(8 * block + place as u8);
            }
        }
        Err(absent())
    }

    /// Asks the card about the port.
    ///
    /// # Errors
    /// If a command fails.
    pub fn query(&self) -> Result<PortInfo> {
        let commands = &*self.context;
        let hardware = QueryPort::get(commands, self.number)?;
        let up = hardware.link_is_up();
        let (roce, (width, lane_gbps)) = (self.context.ethernet(self.number), hardware.ethernet_lanes());
        let ethernet = PortInfo {
            link_layer: LinkLayer::Ethernet,
            can_infiniband: hardware.can(LinkLayer::InfiniBand),
            can_ethernet: hardware.can(LinkLayer::Ethernet),
            state: if up { PortState::Active } else { PortState::Down },
            physical_state: if up { PhysicalState::LinkUp } else { PhysicalState::Disabled },
            lid: 0,
            lmc: 0,
            manager_lid: 0,
            manager_service_level: 0,
            mac: Some(Mac(hardware.mac)),
            guid: 0,
            subnet_prefix: 0,
            max_mtu: Mtu::Bytes4096,
            active_mtu: roce.map_or(Mtu::Bytes256, EthernetPort::active_mtu),
            capability_mask: 0,
            width,
            lane_gbps,
            is_fdr10: false,
            gid_table_len: (1 << hardware.log_gids()).min(TABLE_LEN.into()),
            pkey_table_len: 1,
            max_vl_num: 2,
            subnet_timeout: 0,
            init_type_reply: 0,
            bad_pkeys: 0,
            bad_qkeys: 0,
        };
        if roce.is_some() || !ethernet.can_infiniband {
            return Ok(ethernet);
        }
        let port = PortAttribute::get(commands, self.number, self.number)?;
        Ok(PortInfo {
            link_layer: LinkLayer::InfiniBand,
            state: port.state(),
            physical_state: PhysicalState::from_code(port.physical_state()),
            lid: port.lid.get(),
            lmc: port.lmc(),
            manager_lid: port.manager_lid.get(),
            manager_service_level: port.manager_service_level(),
            mac: None,
            guid: NodeInfo::get(commands, self.number, 0)?.port_guid.get(),
            subnet_prefix: port.subnet_prefix.get(),
            max_mtu: Mtu::from_code(port.max_mtu()),
            active_mtu: Mtu::from_code(port.mtu()),
            capability_mask: port.capabilities.get(),
            width: [1, 4, 8, 12, 2].get(port.width.trailing_zeros() as usize).copied().unwrap_or(0),
            lane_gbps: port.lane_gbps(),
            is_fdr10: port.lane_gbps() == 10.0
                && ExtendedPortInfo::find(commands, self.number)?.is_some_and(|port| port.is_fdr10()),
            pkey_table_len: (1 << hardware.log_pkeys()).min(TABLE_LEN.into()),
            max_vl_num: port.max_lanes(),
            subnet_timeout: port.subnet_timeout(),
            init_type_reply: port.init_type_reply(),
            bad_pkeys: port.bad_pkeys.get(),
            bad_qkeys: port.bad_qkeys.get(),
            ..ethernet
        })
    }
}
