//! The flags for a port that speaks Ethernet, and the GIDs that they give it.

use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use clap::value_parser;
use mlx4_fabric::ipoib::IpNet;
use mlx4_vfio::{Error, Gid, LinkLayer, Port, RoceAddress, RoceVersion};
use serde::Serialize;

#[derive(Clone, Default, PartialEq, clap::Args)]
pub struct RoceArgs {
    /// On Ethernet, add GIDs 2 and 3, for versions 1 and 2, with this IP address. `share` and `run` give it to librdmacm,
    /// and with a prefix make an interface for it, which needs root. InfiniBand needs the prefix
    #[arg(long, value_name = "IP[/PREFIX]", value_parser = parse_address)]
    address: Option<IpNet>,
    /// On Ethernet, add GIDs 2 and 3 on this VLAN. They are link-local without --address
    #[arg(long, value_name = "ID", value_parser = value_parser!(u16).range(1..=4094))]
    vlan: Option<u16>,
}

fn parse_address(text: &str) -> Result<IpNet, &'static str> {
    let parsed = text.parse::<IpAddr>().map(IpNet::from).or_else(|_| text.parse());
    parsed.or(Err("give an IP address, such as 10.0.0.1 or 10.0.0.1/24"))
}

/// How a port's packets look on Ethernet.
#[derive(Clone, Serialize)]
pub struct Roce {
    pub mac: String,
    pub roce_version: u8,
    pub vlan: Option<u16>,
}

impl RoceArgs {
    pub fn address(&self) -> Option<IpNet> {
        self.address
    }

    /// The address, for an IPoIB interface.
    pub fn subnet(&self) -> Result<Option<IpNet>> {
        ensure!(self.vlan.is_none(), "--vlan is for Ethernet, and the port is InfiniBand");
        if let Some(net) = self.address.filter(|net| net.prefix_len() == net.max_prefix_len()) {
            let usual = if net.addr().is_ipv4() { 24 } else { 64 };
            bail!("on InfiniBand, --address needs its subnet's prefix, as in {}/{usual}", net.addr());
        }
        Ok(self.address)
    }

    /// Gives the index of the GID to use unless the user names one.
    pub fn add_gids(&self, port: &Port) -> Result<Option<u8>> {
        let adds = self.address.is_some() || self.vlan.is_some();
        if port.link_layer() != LinkLayer::Ethernet {
            let number = port.number();
            ensure!(!adds, "--address and --vlan are for Ethernet, and port {number} is InfiniBand");
            return Ok(None);
        } else if !adds {
            return Ok(Some(0));
        }
        let gid = self.address.map_or_else(|| port.gid(0), |address| Ok(Gid::from(address.addr())))?;
        let add = |version| {
            let mut address = RoceAddress::new(gid, version);
            address.vlan = self.vlan;
            port.add_gid(address)
        };
        let first = add(RoceVersion::V1)?;
        match add(RoceVersion::V2) {
            // The card has only version 1.
            Ok(_) | Err(Error::Port { .. }) => Ok(Some(first)),
            Err(error) => Err(error.into()),
        }
    }
}

/// The index of version 2 of the GID at `index`, if the port has that.
pub fn newest(port: &Port, index: u8) -> u8 {
    let is_its_twin = |next: RoceAddress| {
        next.version == RoceVersion::V2 && port.gid(index).is_ok_and(|gid| gid == next.gid)
    };
    index + u8::from(port.roce_address(index + 1).is_ok_and(is_its_twin))
}

pub fn describe(port: &Port, index: u8) -> Result<Option<Roce>> {
    let Some(mac) = port.query()?.mac else { return Ok(None) };
    let RoceAddress { version, vlan, .. } = port.roce_address(index)?;
    Ok(Some(Roce { mac: mac.to_string(), roce_version: version as u8, vlan }))
}
