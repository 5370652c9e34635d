//! IP over InfiniBand (IPoIB): a TUN interface that talks to Linux's `ib_ipoib`, for IPv4 and IPv6.
//!
//! An interface has its own PD, CQ and copy of the device's events, so it can run beside any other queues. It keeps up
//! to 4096 neighbours and as many paths, 128 groups, and 128 connections in each direction. Up to 256 packets wait
//! for one of those, for 3 s.
//!
//! It reads the host's addresses, groups and main routing table about once a second, in whichever network namespace
//! has the interface.

mod address;
mod buffers;
mod connected;
mod datagrams;
mod engine;
mod fabric;
mod host;
mod packet;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use address::LinkAddress;
pub(crate) use address::group_of;
use engine::Link;
use host::Host;
pub use ipnet::IpNet;
use mlx4_vfio::{Device, Gid};
use tun_rs::SyncDevice;

use crate::cm::ConnectionManager;
use crate::error::{Error, Result};
use crate::sa::{DEFAULT_PKEY, GroupRecord, Join, Membership, SubnetAdmin};
use crate::service::{Worker, lock};
use crate::tun;

/// What an [`Interface`] is to be.
#[derive(Clone, Debug)]
pub struct Config {
    name: String,
    addresses: Vec<IpNet>,
    pkey: u16,
    manager: Option<ConnectionManager>,
    idle_time: Duration,
}

impl Config {
    /// In datagram mode, in the default partition. The kernel replaces a `%d` in `name` with a free number.
    pub fn new(name: &str) -> Self {
        let idle_time = Duration::from_secs(512);
        Self { name: name.into(), addresses: Vec::new(), pkey: DEFAULT_PKEY, manager: None, idle_time }
    }

    /// Adds an address. The host can add more at any time.
    #[must_use]
    pub fn address(mut self, address: IpNet) -> Self {
        self.addresses.push(address);
        self
    }

    /// Sets the partition. The subnet manager must have made a broadcast group for it.
    #[must_use]
    pub fn pkey(self, pkey: u16) -> Self {
        const FULL_MEMBER: u16 = 1 << 15;
        Self { pkey: pkey | FULL_MEMBER, ..self }
    }

    /// Turns on connected mode, with the manager of the same port. The MTU is then 65520. For a peer that takes
    /// only datagrams, the host is told a smaller one by ICMP. Its buffers take 8 MiB of locked memory.
    #[must_use]
    pub fn connected(self, manager: &ConnectionManager) -> Self {
        Self { manager: Some(manager.clone()), ..self }
    }

    /// Sets how long a connection may carry nothing before it is ended. The default is Linux's 512 s.
    #[must_use]
    pub fn idle_time(self, idle_time: Duration) -> Self {
        Self { idle_time, ..self }
    }

    fn broadcast_join(&self) -> Join {
        Join::new(group_of(Ipv4Addr::BROADCAST.into(), self.pkey), self.pkey)
    }
}

/// What an [`Interface`] has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Packets given to the card, with those that find neighbours.
    pub sent: u64,
    /// Those of them that went over a connection.
    pub sent_connected: u64,
    /// Packets given to the host.
    pub received: u64,
    /// Those of them that came over a connection.
    pub received_connected: u64,
    /// Packets in either direction that were malformed, too long, or without a way.
    pub dropped: u64,
    /// Connections that exist now, in both directions.
    pub connections: usize,
}

/// An interface that the host has, and that waits for its port to get into the broadcast group. As in Linux, the join is
/// tried until it succeeds. The process may give up its privileges meanwhile.
pub struct Joining {
    admin: SubnetAdmin,
    config: Config,
    membership: Membership,
    tun: SyncDevice,
    name: String,
}

impl Joining {
    /// That of a broadcast group with the usual 2 KiB.
    const DATAGRAM_MTU: u16 = 2044;

    /// Creates the interface, and starts to join on `admin`'s port, which need not be ACTIVE yet.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) for a bad name, [`Driver`](Error::Driver) if the port is not in the partition, and
    /// [`Io`](Error::Io) without the right to create interfaces.
    pub fn new(admin: &SubnetAdmin, config: Config) -> Result<Self> {
        admin.port().find_pkey(config.pkey)?;
        let mtu = config.manager.as_ref().map_or(Self::DATAGRAM_MTU, |_| connected::MTU);
        let (tun, name) = tun::create(&config.name, mtu, &config.addresses, None)?;
        Ok(Self {
            admin: admin.clone(),
            membership: admin.start_join(config.broadcast_join())?,
            config,
            tun,
            name,
        })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the port is in the group.
    ///
    /// # Errors
    /// Why the last try failed, as for [`Membership::wait`]. Another follows.
    pub fn is_ready(&self) -> Result<bool> {
        self.membership.wait(Duration::ZERO).map(|group| group.is_some())
    }

    /// Lets it carry packets. Unless it [is ready](Joining::is_ready), this waits for the outcome of one try.
    ///
    /// # Errors
    /// Those of [`SubnetAdmin::join`], and [`Driver`](Error::Driver) if the queues cannot be made.
    pub fn finish(self, device: &Device) -> Result<Interface> {
        let link = Link::new(device, &self.admin, &self.config)?;
        if self.config.manager.is_none() && link.mtu() != Self::DATAGRAM_MTU {
            let failed = |error| log::warn!("{} cannot get the MTU {}: {error}", self.name, link.mtu());
            self.tun.set_mtu(link.mtu()).unwrap_or_else(failed);
        }
        Interface::run(self.name, link, self.tun)
    }
}

impl fmt::Debug for Joining {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Joining").field("name", &self.name).finish_non_exhaustive()
    }
}

/// By source and destination: the port that has been found, and when it was last wanted.
type Searches = HashMap<(IpAddr, IpAddr), (Option<Gid>, Instant)>;

/// A network interface of the host, which goes when this is dropped.
pub struct Interface {
    name: String,
    mtu: u16,
    link_address: LinkAddress,
    /// With why the thread has ended, if it has.
    status: Arc<Mutex<(Counters, Option<String>)>>,
    broadcast_group: GroupRecord,
    searches: Arc<Mutex<Searches>>,
    _worker: Worker,
}

impl Interface {
    /// Joins the partition's broadcast group on `admin`'s port, which must be ACTIVE, and creates the interface.
    ///
    /// # Errors
    /// Those of [`Joining::new`] and [`Joining::finish`].
    pub fn start(device: &Device, admin: &SubnetAdmin, config: Config) -> Result<Self> {
        Joining::new(admin, config)?.finish(device)
    }

    fn run(name: String, mut link: Link, host: impl Host) -> Result<Self> {
        let (status, mut scratch) = (Arc::new(Mutex::default()), vec![0; connected::FRAME]);
        let (mtu, link_address, shared) = (link.mtu(), link.own, Arc::clone(&status));
        let (broadcast_group, searches) = (link.broadcast_group(), Arc::new(Mutex::new(Searches::new())));
        let wanted = searches.clone();
        let worker = Worker::start("mlx4-ipoib", move || {
            const WANTED_FOR: Duration = Duration::from_secs(1);
            lock(&wanted).retain(|_, (_, since)| since.elapsed() < WANTED_FOR);
            let outcome = link.step(&host, &mut scratch).and_then(|()| {
                lock(&wanted).iter_mut().try_for_each(|(&(source, destination), (found, _))| {
                    link.find_port(&host, source, destination).map(|port| *found = port)
                })
            });
            *lock(&shared) = (link.counters, outcome.as_ref().err().map(ToString::to_string));
            outcome.is_ok()
        })?;
        Ok(Self { name, mtu, link_address, status, broadcast_group, searches, _worker: worker })
    }

    /// As it was at the start.
    pub(crate) fn broadcast_group(&self) -> GroupRecord {
        self.broadcast_group
    }

    /// The port that takes packets for `destination`. The search goes on for as long as this is asked again.
    pub(crate) fn find_neighbour(&self, source: IpAddr, destination: IpAddr) -> Option<Gid> {
        let (mut searches, now) = (lock(&self.searches), Instant::now());
        searches.entry((source, destination)).and_modify(|(_, since)| *since = now).or_insert((None, now)).0
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The longest IP packet that it takes.
    pub fn mtu(&self) -> u16 {
        self.mtu
    }

    /// How its neighbours know it.
    pub fn link_address(&self) -> LinkAddress {
        self.link_address
    }

    /// What it has done.
    pub fn counters(&self) -> Counters {
        lock(&self.status).0
    }

    /// Looks whether it still runs. A lost link or manager does not stop it.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid), with the cause, if the card has failed or the host has deleted the interface.
    pub fn check(&self) -> Result<()> {
        lock(&self.status)
            .1
            .as_ref()
            .map_or(Ok(()), |cause| Err(Error::Invalid(format!("{} has stopped: {cause}", self.name))))
    }
}

impl fmt::Debug for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Interface")
            .field("name", &self.name)
            .field("counters", &self.counters())
            .finish_non_exhaustive()
    }
}
