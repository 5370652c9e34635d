//! The port's IP addresses, and how an address becomes a GID and a path.

use std::net::IpAddr;

use ipnet::IpNet;
use mlx4_vfio::{Device, Gid, GlobalRoute, LinkLayer, ManagementClass, Port, RoceAddress, RoceVersion};
use rustix::io::Errno;

use super::abi::AhAttr;
use crate::channel::Outcome;
use crate::cm::message::CLASS;
use crate::error::{Error, Result};
use crate::ethernet;
use crate::ipoib::{Config, Interface, Joining};
use crate::sa::{GroupRecord, PathRecord, SubnetAdmin};

/// An errno says little, so the cause goes to the log.
pub(super) fn errno(error: impl Into<Error>) -> Errno {
    let error = error.into();
    log::info!("rdma_cm: {error}");
    match error {
        Error::Driver(mlx4_vfio::Error::Port { .. }) | Error::Refused { .. } => Errno::INVAL,
        Error::Driver(error) => Errno::from_raw_os_error(error.kind().errno()),
        Error::Timeout { .. } => Errno::TIMEDOUT,
        _ => Errno::NOMEM,
    }
}

pub(super) struct Network {
    pub(super) port: Port,
    pub(super) guid: u64,
    pub(super) class: ManagementClass,
    addresses: Vec<IpNet>,
    /// On Ethernet, the port's GID table.
    gids: Option<Vec<(u8, RoceAddress)>>,
    tap: Option<ethernet::Interface>,
    /// On InfiniBand it exists with an address, which is when there may be other hosts.
    admin: Option<SubnetAdmin>,
    joining: Option<Joining>,
    interface: Option<Interface>,
}

impl Network {
    pub(super) fn new(device: &Device, number: u8, addresses: &[IpNet]) -> Result<Self> {
        let (port, guid, class) =
            (device.port(number)?, device.identity().node_guid, device.management_class(number, CLASS)?);
        let (gids, tap, admin, joining, interface) = Default::default();
        let mut network =
            Self { port, guid, class, addresses: addresses.into(), gids, tap, admin, joining, interface };
        if network.port.link_layer() == LinkLayer::Ethernet {
            network.gids = Some(
                (0..=127).filter_map(|index| Some((index, network.port.roce_address(index).ok()?))).collect(),
            );
            let subnets: Vec<_> =
                addresses.iter().copied().filter(|net| net.prefix_len() < net.max_prefix_len()).collect();
            if let Some(first) = subnets.first() {
                let vlan = network.port.roce_address(network.gid_index(first.addr()))?.vlan;
                network.tap = Some(ethernet::Interface::start(device, number, &subnets, vlan)?);
            }
        } else if !addresses.is_empty() {
            let config =
                addresses.iter().fold(Config::new("ib%d"), |config, &address| config.address(address));
            network.joining =
                Some(Joining::new(network.admin.insert(SubnetAdmin::new(device, number)?), config)?);
        }
        Ok(network)
    }

    /// Its name and its link address, once it carries packets.
    pub(super) fn interface(&self) -> Option<(&str, String)> {
        let tap = || Some((&*self.tap.as_ref()?.name, self.port.query().ok()?.mac?.to_string()));
        self.interface
            .as_ref()
            .map(|interface| (interface.name(), interface.link_address().to_string()))
            .or_else(tap)
    }

    /// Starts the interface once the port is in the broadcast group.
    pub(super) fn tend(&mut self, device: &Device) -> Result<()> {
        if let Some(joining) = self.joining.take_if(|joining| joining.is_ready().unwrap_or(false)) {
            self.interface = Some(joining.finish(device)?);
        }
        self.interface.iter().try_for_each(Interface::check)
    }

    pub(super) fn is_ethernet(&self) -> bool {
        self.gids.is_some()
    }

    /// The entry with the newest version of RoCE for one of our addresses. Loopback uses the first GID.
    fn gid_index(&self, address: IpAddr) -> u8 {
        let gids = self.gids.as_deref().unwrap_or_default();
        let newest = |gid| gids.iter().rfind(|(_, own)| own.gid == gid).map(|&(index, _)| index);
        newest(address.into()).unwrap_or(0)
    }

    /// The GID that packets from `address` carry.
    pub(super) fn gid_of(&self, address: IpAddr) -> Outcome<Gid> {
        self.port.gid(self.gid_index(address)).map_err(errno)
    }

    /// Whether the other end of `path` is this port.
    pub(super) fn is_here(&self, path: &PathRecord) -> bool {
        match &self.gids {
            Some(gids) => gids.iter().any(|(_, own)| own.gid == path.destination),
            None => self.port.query().is_ok_and(|port| port.lid == path.destination_lid),
        }
    }

    pub(super) fn admin(&self) -> Outcome<&SubnetAdmin> {
        self.admin.as_ref().ok_or(Errno::NETUNREACH)
    }

    pub(super) fn broadcast_group(&self) -> Outcome<GroupRecord> {
        self.interface.as_ref().map(Interface::broadcast_group).ok_or(Errno::ADDRNOTAVAIL)
    }

    pub(super) fn has(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|net| net.addr() == address)
    }

    pub(super) fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.has(address)
    }

    /// Whether binding to `address` names the card. Linux ties loopback to none. We do while there is no other address,
    /// since libfabric finds a card only that way, and would otherwise give 127.0.0.1 to other hosts.
    pub(super) fn names_card(&self, address: IpAddr) -> bool {
        self.has(address) || address.is_loopback() && self.addresses.is_empty()
    }

    /// Our address on the way to `destination`.
    pub(super) fn source_for(&self, destination: IpAddr) -> Option<IpAddr> {
        let own = self.addresses.iter().filter(|net| net.addr().is_ipv4() == destination.is_ipv4());
        let near = own.clone().find(|net| net.contains(&destination)).or(own.clone().next());
        if self.is_local(destination) { Some(destination) } else { near.map(IpNet::addr) }
    }

    /// The port that has `destination`, once that is known.
    pub(super) fn find(&self, source: IpAddr, destination: IpAddr) -> Outcome<Option<Gid>> {
        if self.is_local(destination) || destination.is_multicast() {
            return self.gid_of(source).map(Some);
        } else if self.is_ethernet() {
            let mac = self.port.neighbour(self.gid_index(source), destination.into()).map_err(errno)?;
            return Ok(mac.map(|_| destination.into()));
        }
        Ok(self.interface.as_ref().and_then(|interface| interface.find_neighbour(source, destination)))
    }

    /// The path from `source` to `peer`, unless only an administrator knows it.
    pub(super) fn direct_path(&self, source: IpAddr, peer: Gid) -> Outcome<Option<PathRecord>> {
        let is_direct = self.is_ethernet() || peer == self.gid_of(source)?;
        is_direct
            .then(|| PathRecord::direct(&self.port, self.gid_index(source), peer).or(Err(Errno::NETDOWN)))
            .transpose()
    }

    /// The way to a group on Ethernet, which nobody has to join. It is of version 1, since version 2 needs IGMP.
    pub(super) fn ethernet_group(&self, source: IpAddr, group: IpAddr) -> Outcome<AhAttr> {
        const GLOBAL_SCOPE: [u8; 2] = [0xff, 0x0e];
        let (mut gid, own) = (Gid::from(group), RoceAddress::new(self.gid_of(source)?, RoceVersion::V1));
        if group.is_ipv4() {
            gid.0[..2].copy_from_slice(&GLOBAL_SCOPE);
        }
        let found = self
            .gids
            .iter()
            .flatten()
            .rfind(|(_, other)| (other.gid, other.version) == (own.gid, own.version));
        let route = GlobalRoute::to(gid).source_index(found.ok_or(Errno::ADDRNOTAVAIL)?.0);
        Ok(AhAttr::new(self.port.number(), 0, 0, 0, Some(route)))
    }

    pub(super) fn pkey_index(&self, pkey: u16) -> Outcome<u8> {
        self.port.find_pkey(pkey).map_err(errno)
    }

    pub(super) fn ah_attr(&self, path: &PathRecord) -> Outcome<AhAttr> {
        let way = AhAttr::new(
            self.port.number(),
            path.destination_lid,
            path.service_level,
            path.rate,
            path.global_route(),
        );
        Ok(AhAttr { src_path_bits: path.path_bits(&self.port).map_err(errno)?, ..way })
    }
}
