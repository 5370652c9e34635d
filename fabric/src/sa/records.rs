//! The subnet administrator's records (InfiniBand, volume 1, section 15.2.5).

use std::time::Duration;

use mlx4_vfio::{
    AddressConfig, AddressHandle, Gid, GlobalRoute, LinkLayer, Mad, Mtu, Port, PortState, ProtectionDomain,
};

use super::DEFAULT_PKEY;
use crate::error::Result;
use crate::wire::{self, Bytes, Field, field};

pub(super) const CLASS: u8 = 0x03;
const GET: u8 = 0x01;
const SET: u8 = 0x02;
const DELETE: u8 = 0x15;
const PATH_RECORD: u16 = 0x35;
const MEMBER_RECORD: u16 = 0x38;

/// Which of the record's fields a request gives.
const COMPONENTS: Field = field(48, 0, 64);
/// Before an MTU or a rate.
pub(crate) const EXACTLY: u8 = 2;

/// A field of the record, and its bit among the components.
#[derive(Clone, Copy)]
struct Component(Field, u32);

const fn component(number: u32, byte: usize, bit: usize, width: usize) -> Component {
    Component(field(56 + byte, bit, width), number)
}

impl Component {
    fn give(self, bytes: &mut Bytes, value: impl Into<u128>) {
        self.0.set(bytes, value);
        COMPONENTS.set(bytes, 1_u64 << self.1);
    }
}

mod path {
    use super::{Component, component};
    pub const DESTINATION: Component = component(2, 8, 0, 128);
    pub const SOURCE: Component = component(3, 24, 0, 128);
    pub const DESTINATION_LID: Component = component(4, 40, 0, 16);
    pub const SOURCE_LID: Component = component(5, 42, 0, 16);
    pub const FLOW_LABEL: Component = component(8, 44, 4, 20);
    pub const HOP_LIMIT: Component = component(9, 47, 0, 8);
    pub const TRAFFIC_CLASS: Component = component(10, 48, 0, 8);
    pub const REVERSIBLE: Component = component(11, 49, 0, 1);
    pub const COUNT: Component = component(12, 49, 1, 7);
    pub const PKEY: Component = component(13, 50, 0, 16);
    pub const SERVICE_LEVEL: Component = component(15, 53, 4, 4);
    pub const MTU: Component = component(17, 54, 2, 6);
    pub const RATE: Component = component(19, 55, 2, 6);
    pub const PACKET_LIFE: Component = component(21, 56, 2, 6);
}

mod member {
    use super::{Component, component};
    pub const GROUP: Component = component(0, 0, 0, 128);
    pub const PORT: Component = component(1, 16, 0, 128);
    pub const QKEY: Component = component(2, 32, 0, 32);
    pub const LID: Component = component(3, 36, 0, 16);
    pub const MTU_SELECTOR: Component = component(4, 38, 0, 2);
    pub const MTU: Component = component(5, 38, 2, 6);
    pub const TRAFFIC_CLASS: Component = component(6, 39, 0, 8);
    pub const PKEY: Component = component(7, 40, 0, 16);
    pub const RATE_SELECTOR: Component = component(8, 42, 0, 2);
    pub const RATE: Component = component(9, 42, 2, 6);
    pub const SERVICE_LEVEL: Component = component(12, 44, 0, 4);
    pub const FLOW_LABEL: Component = component(13, 44, 4, 20);
    pub const HOP_LIMIT: Component = component(14, 47, 0, 8);
    pub const ROLE: Component = component(16, 48, 4, 4);
}

fn number(gid: Gid) -> u128 {
    u128::from_be_bytes(gid.0)
}

/// The way between two ports, which also serves in reverse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathRecord {
    /// The far port.
    pub destination: Gid,
    /// Ours.
    pub source: Gid,
    /// The place of that in the port's table, which on Ethernet decides the version and the VLAN.
    pub source_index: u8,
    /// The far port's LID, or its router's.
    pub destination_lid: u16,
    /// Ours.
    pub source_lid: u16,
    /// For the GRH.
    pub flow_label: u32,
    /// For the GRH. Above 0 the path needs one, and above 1 it leaves the subnet.
    pub hop_limit: u8,
    /// For the GRH.
    pub traffic_class: u8,
    /// The partition.
    pub pkey: u16,
    /// The service level.
    pub service_level: u8,
    /// The largest packet that every link carries.
    pub mtu: Mtu,
    /// InfiniBand's code for the speed of the slowest link.
    pub rate: u8,
    /// The longest that a packet is on its way: 4.096 µs times 2 to this power.
    pub packet_life: u8,
}

impl PathRecord {
    /// The path that needs no administrator: on Ethernet to any `destination`, and on InfiniBand to the port itself.
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) unless the port is ACTIVE and has a GID at `source_index`.
    pub fn direct(port: &Port, source_index: u8, destination: Gid) -> Result<Self> {
        let info = port.wait_for(PortState::Active, Duration::ZERO)?;
        // IP's usual limit, and about a quarter of a second.
        let (hop_limit, packet_life) = if info.link_layer == LinkLayer::Ethernet { (64, 16) } else { (0, 0) };
        Ok(Self {
            destination,
            source: port.gid(source_index)?,
            source_index,
            destination_lid: info.lid,
            source_lid: info.lid,
            flow_label: 0,
            hop_limit,
            traffic_class: 0,
            pkey: DEFAULT_PKEY,
            service_level: 0,
            mtu: info.active_mtu,
            rate: 0,
            packet_life,
        })
    }

    /// The way back to a datagram's sender. Without a GRH, its GID is not known.
    pub(crate) fn back(port: &Port, mad: &Mad) -> Result<Self> {
        let route = mad.global_route.unwrap_or(GlobalRoute::to(Gid::default()).hop_limit(0));
        let direct = Self::direct(port, route.source_index, route.gid)?;
        Ok(Self {
            destination_lid: mad.lid,
            source_lid: direct.source_lid | u16::from(mad.path_bits),
            service_level: mad.service_level,
            hop_limit: route.hop_limit,
            ..direct
        })
    }

    /// An empty datagram of `class`, for the port at its end.
    pub(crate) fn datagram(&self, port: &Port, class: u8) -> Result<Mad> {
        let mad =
            Mad::to(self.destination_lid, wire::header(class, 0, 0, 0)).service_level(self.service_level);
        Ok(mad
            .pkey_index(port.find_pkey(self.pkey)?)
            .path_bits(self.path_bits(port)?)
            .global_route(self.global_route()))
    }

    pub(super) fn request(source: Gid, destination: Gid, pkey: u16) -> Bytes {
        let mut bytes = wire::header(CLASS, GET, PATH_RECORD, 0);
        path::SOURCE.give(&mut bytes, number(source));
        path::DESTINATION.give(&mut bytes, number(destination));
        path::PKEY.give(&mut bytes, pkey);
        path::REVERSIBLE.give(&mut bytes, true);
        path::COUNT.give(&mut bytes, 1_u8);
        bytes
    }

    pub(super) fn parse(bytes: &Bytes) -> Option<Self> {
        Some(Self {
            destination: path::DESTINATION.0.gid(bytes),
            source: path::SOURCE.0.gid(bytes),
            source_index: 0,
            destination_lid: Some(path::DESTINATION_LID.0.get(bytes))
                .filter(|lid| (1..FIRST_GROUP_LID).contains(lid))?,
            source_lid: path::SOURCE_LID.0.get(bytes),
            flow_label: path::FLOW_LABEL.0.get(bytes),
            hop_limit: path::HOP_LIMIT.0.get(bytes),
            traffic_class: path::TRAFFIC_CLASS.0.get(bytes),
            pkey: path::PKEY.0.get(bytes),
            service_level: path::SERVICE_LEVEL.0.get(bytes),
            mtu: path::MTU.0.mtu(bytes)?,
            rate: path::RATE.0.get(bytes),
            packet_life: path::PACKET_LIFE.0.get(bytes),
        })
    }

    /// The GRH of its packets, if they need one.
    pub fn global_route(&self) -> Option<GlobalRoute> {
        let route =
            GlobalRoute::to(self.destination).hop_limit(self.hop_limit).traffic_class(self.traffic_class);
        (self.hop_limit > 0).then(|| route.flow_label(self.flow_label).source_index(self.source_index))
    }

    /// Which of the port's LIDs it starts from.
    pub(crate) fn path_bits(&self, port: &Port) -> Result<u8> {
        Ok((self.source_lid % (1 << port.query()?.lmc)) as u8)
    }

    /// The same way for datagrams.
    ///
    /// # Errors
    /// Those of [`AddressHandle::new`].
    pub fn address(&self, pd: &ProtectionDomain, port: u8) -> Result<AddressHandle> {
        Ok(AddressHandle::new(
            pd,
            AddressConfig::to(self.destination_lid)
                .port(port)
                .service_level(self.service_level)
                .static_rate(self.rate)
                .global_route(self.global_route()),
        )?)
    }
}

const FIRST_GROUP_LID: u16 = 0xc000;

/// What a port does in a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// It sends and receives, and keeps the group in being.
    Full = 1,
    /// It sends and receives for as long as the group has full members.
    Guest = 2,
    /// It only sends, for as long as the group has full members.
    Sender = 4,
}

/// A multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupRecord {
    /// Its name.
    pub gid: Gid,
    /// Its LID, which may change when the manager restarts.
    pub lid: u16,
    /// The key of its datagrams.
    pub qkey: u32,
    /// Its partition.
    pub pkey: u16,
    /// Its largest packet.
    pub mtu: Mtu,
    /// InfiniBand's code for its speed.
    pub rate: u8,
    /// Its service level.
    pub service_level: u8,
    /// For the GRH.
    pub traffic_class: u8,
    /// For the GRH.
    pub flow_label: u32,
    /// For the GRH.
    pub hop_limit: u8,
}

impl GroupRecord {
    pub(super) fn parse(bytes: &Bytes) -> Option<Self> {
        Some(Self {
            gid: member::GROUP.0.gid(bytes),
            lid: Some(member::LID.0.get(bytes)).filter(|lid| (FIRST_GROUP_LID..u16::MAX).contains(lid))?,
            qkey: member::QKEY.0.get(bytes),
            pkey: member::PKEY.0.get(bytes),
            mtu: member::MTU.0.mtu(bytes)?,
            rate: member::RATE.0.get(bytes),
            service_level: member::SERVICE_LEVEL.0.get(bytes),
            traffic_class: member::TRAFFIC_CLASS.0.get(bytes),
            flow_label: member::FLOW_LABEL.0.get(bytes),
            hop_limit: member::HOP_LIMIT.0.get(bytes),
        })
    }

    pub(crate) fn global_route(&self) -> GlobalRoute {
        GlobalRoute::to(self.gid)
            .hop_limit(self.hop_limit)
            .traffic_class(self.traffic_class)
            .flow_label(self.flow_label)
    }

    /// The way to its members, whose QP is [`Qpn::MULTICAST`](mlx4_vfio::Qpn::MULTICAST).
    ///
    /// # Errors
    /// Those of [`AddressHandle::new`].
    pub fn address(&self, pd: &ProtectionDomain, port: u8) -> Result<AddressHandle> {
        let way =
            AddressConfig::to(self.lid).port(port).service_level(self.service_level).static_rate(self.rate);
        Ok(AddressHandle::new(pd, way.global_route(self.global_route()))?)
    }
}

/// What to ask of a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Join {
    pub(super) gid: Gid,
    pub(super) role: Role,
    pkey: u16,
    qkey: Option<u32>,
    pattern: Option<GroupRecord>,
}

impl Join {
    /// Full membership of a group that exists.
    pub fn new(gid: Gid, pkey: u16) -> Self {
        Self { gid, role: Role::Full, pkey, qkey: None, pattern: None }
    }

    /// Sets what the port does in the group.
    #[must_use]
    pub fn role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// Creates the group if need be, with this key and the administrator's choice of MTU and rate.
    #[must_use]
    pub fn or_create(self, qkey: u32) -> Self {
        Self { qkey: Some(qkey), ..self }
    }

    /// Creates the group if need be, with the settings of another.
    #[must_use]
    pub fn or_create_like(self, pattern: GroupRecord) -> Self {
        Self { pattern: Some(pattern), ..self.or_create(pattern.qkey) }
    }

    fn identify(&self, method: u8, port: Gid) -> Bytes {
        let mut bytes = wire::header(CLASS, method, MEMBER_RECORD, 0);
        member::GROUP.give(&mut bytes, number(self.gid));
        member::PORT.give(&mut bytes, number(port));
        member::ROLE.give(&mut bytes, self.role as u8);
        bytes
    }

    pub(super) fn request(&self, port: Gid) -> Bytes {
        let mut bytes = self.identify(SET, port);
        member::PKEY.give(&mut bytes, self.pkey);
        if let Some(qkey) = self.qkey {
            member::QKEY.give(&mut bytes, qkey);
            member::SERVICE_LEVEL.give(&mut bytes, self.pattern.map_or(0, |like| like.service_level));
            member::TRAFFIC_CLASS.give(&mut bytes, self.pattern.map_or(0, |like| like.traffic_class));
            member::FLOW_LABEL.give(&mut bytes, self.pattern.map_or(0, |like| like.flow_label));
        }
        if let Some(GroupRecord { mtu, rate, hop_limit, .. }) = self.pattern {
            use member::{HOP_LIMIT, MTU, MTU_SELECTOR, RATE, RATE_SELECTOR};
            for (component, value) in [
                (MTU_SELECTOR, EXACTLY),
                (MTU, mtu.code()),
                (RATE_SELECTOR, EXACTLY),
                (RATE, rate),
                (HOP_LIMIT, hop_limit),
            ] {
                component.give(&mut bytes, value);
            }
        }
        bytes
    }

    pub(super) fn farewell(&self, port: Gid) -> Bytes {
        self.identify(DELETE, port)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_record_is_refused_or_has_a_usable_lid(bytes: [u8; 256], mtu in 0..8_u8) {
            let mut bytes = bytes;
            (bytes[56 + 54], bytes[56 + 38]) = (mtu, mtu);
            let (path, group) = (PathRecord::parse(&bytes), GroupRecord::parse(&bytes));
            prop_assert!(path.is_none_or(|path| path.mtu.code() == mtu && (1..0xc000).contains(&path.destination_lid)));
            prop_assert!(group.is_none_or(|group| group.mtu.code() == mtu && group.lid >= 0xc000));
        }
    }
}
