//! What a global route implies on Ethernet.

use std::net::IpAddr;
use std::time::Duration;

use crate::addresses::{Gid, GlobalRoute, Mac, RoceVersion};
use crate::context::Context;
use crate::error::{Error, Result, check_range};

/// The Ethernet header that a route needs.
pub(crate) struct Hop {
    pub(crate) mac: Mac,
    pub(crate) source: Gid,
    pub(crate) version: RoceVersion,
    /// With its index in the port's table.
    pub(crate) vlan: Option<(u16, u8)>,
    pub(crate) priority: u8,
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
    let is_ipv4 = |gid| IpAddr::from(gid).is_ipv4();
    if source.version == RoceVersion::V2 && is_ipv4(source.gid) != is_ipv4(gid) {
        return Err(problem(format!("cannot reach {gid} from {}: only one is IPv4", source.gid)));
    }
    let own = tables.gids.iter().flatten().any(|own| own.gid == gid).then_some(ethernet.mac);
    let ask = || {
        /// Three questions, as in Linux.
        const PATIENCE: Duration = Duration::from_secs(3);
        let found = device.platform.wait(PATIENCE, || device.owner.neighbour(port, source_index, gid))?;
        found.ok_or_else(|| {
            let address = IpAddr::from(gid);
            problem(format!("needs the MAC of {address}, and no host on its link has answered for it; check the address, or give a router's MAC"))
        })
    };
    Ok(Some(Hop {
        mac: own.or(mac).or(gid.mac()).map_or_else(ask, Ok)?,
        source: source.gid,
        version: source.version,
        vlan: source.vlan.zip(tables.vlan_index(source.vlan).map(|index| index as u8)),
        priority: check_range("a service level on Ethernet", service_level, 0..=7)?,
    }))
}
