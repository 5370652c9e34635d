//! The port's IP addresses, and how an address becomes a GID and a path.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use mlx4_vfio::{Device, Gid, Mad, Port, PortState};
use rustix::io::Errno;

use super::abi::{AhAttr, Outcome};
use crate::cm::message::CLASS;
use crate::error::{Error, Result};
use crate::ipoib::{Config, Interface, Nascent};
use crate::sa::{DEFAULT_PKEY, GroupRecord, PathRecord, SubnetAdmin};
use crate::wire;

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
    addresses: Vec<IpNet>,
    /// It exists with an address, which is when there may be other hosts.
    admin: Option<SubnetAdmin>,
    nascent: Option<Nascent>,
    interface: Option<Interface>,
}

impl Network {
    pub(super) fn new(device: &Device, port: u8, addresses: &[IpNet]) -> Result<Self> {
        let admin = (!addresses.is_empty()).then(|| SubnetAdmin::new(device, port)).transpose()?;
        let config = addresses.iter().fold(Config::new("ib%d"), |config, &address| config.address(address));
        let nascent = admin.as_ref().map(|admin| Nascent::new(admin, config)).transpose()?;
        let (port, guid) = (device.port(port)?, device.identity().node_guid);
        Ok(Self { port, guid, addresses: addresses.into(), admin, nascent, interface: None })
    }

    pub(super) fn interface(&self) -> Option<&Interface> {
        self.interface.as_ref()
    }

    /// Starts the interface once the port is in the broadcast group.
    pub(super) fn tend(&mut self, device: &Device) -> Result<()> {
        if let Some(nascent) = self.nascent.take_if(|nascent| nascent.is_ready()) {
            self.interface = Some(nascent.start(device)?);
        }
        self.interface.iter().try_for_each(Interface::check)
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
            return self.port.gid(0).map(Some).map_err(errno);
        }
        Ok(self.interface.as_ref().and_then(|interface| interface.find_neighbour(source, destination)))
    }

    /// To this port or the one at `lid`, with no word from an administrator.
    pub(super) fn direct_path(&self, destination: Gid, lid: Option<u16>) -> Outcome<PathRecord> {
        let info = self.port.wait_for(PortState::Active, Duration::ZERO).or(Err(Errno::NETDOWN))?;
        Ok(PathRecord {
            destination,
            source: self.port.gid(0).map_err(errno)?,
            destination_lid: lid.unwrap_or(info.lid),
            source_lid: info.lid,
            flow_label: 0,
            hop_limit: 0,
            traffic_class: 0,
            pkey: DEFAULT_PKEY,
            service_level: 0,
            mtu: info.active_mtu,
            rate: 0,
            packet_life: 0,
        })
    }

    pub(super) fn pkey_index(&self, pkey: u16) -> Outcome<u8> {
        self.port.find_pkey(pkey).map_err(errno)
    }

    /// An empty datagram for the connection manager at the end of `path`.
    pub(super) fn peer(&self, path: &PathRecord) -> Outcome<Mad> {
        let peer = Mad::to(path.destination_lid, wire::header(CLASS, 0, 0, 0));
        Ok(peer.service_level(path.service_level).pkey_index(self.pkey_index(path.pkey)?))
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
