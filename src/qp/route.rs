//! The global part of an address vector: GIDs, and on Ethernet what they imply.

use crate::addresses::{Gid, Mac, RoceVersion};
use crate::context::Context;
use crate::error::{Error, Result, check_range};

/// What puts a global route header (GRH) in a packet. Multicast needs one, and so does every packet on Ethernet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_global_route")]
pub struct GlobalRoute {
    /// The peer's GID, or a multicast group's.
    pub gid: Gid,
    /// The place of our own in the port's table.
    pub source_index: u8,
    /// How many routers the packet may pass.
    pub hop_limit: u8,
    /// IP's DSCP and ECN bits, or InfiniBand's traffic class.
    pub traffic_class: u8,
    /// 20 bits by which routers keep a flow on one way.
    pub flow_label: u32,
    /// On Ethernet, the peer's MAC or its router's.
    pub mac: Option<Mac>,
}

/// The Ethernet header that a route needs.
pub(crate) struct Hop {
    pub(crate) mac: Mac,
    pub(super) version: RoceVersion,
    /// With its index in the port's table.
    pub(crate) vlan: Option<(u16, u8)>,
    pub(super) priority: u8,
}

impl GlobalRoute {
    /// To `gid` on this subnet, from the port's first GID.
    pub fn to(gid: Gid) -> Self {
        Self { gid, source_index: 0, hop_limit: 1, traffic_class: 0, flow_label: 0, mac: None }
    }

    setters! {
        /// Sets the place of our own GID in the port's table.
        source_index: u8,
        /// Sets how many routers the packet may pass.
        hop_limit: u8,
        /// Sets the traffic class.
        traffic_class: u8,
        /// Sets the flow label.
        flow_label: u32,
        /// Sets the MAC. It is needed on Ethernet, unless the GID is the port's own or [implies](Gid::mac) one.
        mac: Mac,
    }

    pub(super) fn checked(self) -> Result<Self> {
        check_range("a flow label", self.flow_label, 0..=0xf_ffff)?;
        check_range("a GID index", self.source_index, 0..=127).map(|_| self)
    }
}

/// `None` on InfiniBand.
pub(crate) fn ethernet_hop(
    device: &Context,
    port: u8,
    route: Option<GlobalRoute>,
    service_level: u8,
) -> Result<Option<Hop>> {
    let Some(ethernet) = device.ethernet(port) else { return Ok(None) };
    let problem = |problem: String| Error::Port { port, problem };
    let GlobalRoute { gid, source_index, mac, .. } =
        route.ok_or_else(|| problem("is Ethernet, so its peers need a global route".into()))?.checked()?;
    let tables = device.owner.roce_tables(port)?;
    let source = tables.address(port, source_index)?;
    let is_ipv4 = |gid| std::net::IpAddr::from(gid).is_ipv4();
    if source.version == RoceVersion::V2 && is_ipv4(source.gid) != is_ipv4(gid) {
        return Err(problem(format!("cannot reach {gid} from {}: only one is IPv4", source.gid)));
    }
    let own = tables.gids.iter().flatten().any(|own| own.gid == gid).then_some(ethernet.mac);
    Ok(Some(Hop {
        mac: own
            .or(mac)
            .or(gid.mac())
            .ok_or_else(|| problem(format!("needs the MAC of {gid}, which is not link-local")))?,
        version: source.version,
        vlan: source.vlan.zip(tables.vlan_index(source.vlan).map(|index| index as u8)),
        priority: check_range("a service level on Ethernet", service_level, 0..=7)?,
    }))
}
