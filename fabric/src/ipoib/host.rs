//! The host's side of an interface: a TUN device, and what the kernel has configured on it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;

use ipnet::{IpNet, Ipv4Net};
use tun_rs::{DeviceBuilder, SyncDevice};

use crate::error::{Error, Result};

/// Neither call waits.
pub(super) trait Host: AsFd + Send + 'static {
    fn read(&self, packet: &mut [u8]) -> io::Result<usize>;
    fn write(&self, packet: &[u8]) -> io::Result<usize>;
    fn settings(&self) -> io::Result<Settings>;
}

/// What an Ethernet driver would be told by the kernel.
#[derive(Clone, Default)]
pub(super) struct Settings {
    pub(super) addresses: Vec<IpAddr>,
    pub(super) groups: Vec<IpAddr>,
    /// Each with its gateway, if it has one.
    pub(super) routes: Vec<(IpNet, Option<IpAddr>)>,
}

impl Settings {
    /// The neighbour that takes packets for `destination`, or the address of all.
    pub(super) fn next_hop(&self, destination: IpAddr) -> IpAddr {
        let matching = self.routes.iter().filter(|(net, _)| net.contains(&destination));
        match matching.min_by_key(|(net, _)| u8::MAX - net.prefix_len()) {
            _ if destination.is_multicast() || destination == Ipv4Addr::BROADCAST => destination,
            Some(&(_, Some(gateway))) => gateway,
            Some((IpNet::V4(net), None)) if net.prefix_len() < 31 && destination == net.broadcast() => {
                Ipv4Addr::BROADCAST.into()
            }
            _ => destination,
        }
    }
}

pub(super) struct Tun {
    device: SyncDevice,
}

impl Tun {
    /// Gives its name too, since the kernel fills in a `%d`.
    pub(super) fn create(name: &str, mtu: u16, addresses: &[IpNet]) -> Result<(Self, String)> {
        let create = || {
            let device = DeviceBuilder::new().name(name).mtu(mtu).build_sync()?;
            device.set_nonblocking(true)?;
            for address in addresses {
                match address {
                    IpNet::V4(net) => device.add_address_v4(net.addr(), net.prefix_len())?,
                    IpNet::V6(net) => device.add_address_v6(net.addr(), net.prefix_len())?,
                }
            }
            device.name().map(|name| (Self { device }, name))
        };
        create().map_err(Error::io(format!(
            "creating the interface {name}, which needs CAP_NET_ADMIN and /dev/net/tun,"
        )))
    }

    pub(super) fn set_mtu(&self, mtu: u16) -> Result<()> {
        self.device.set_mtu(mtu).map_err(Error::io(format!("setting the interface's MTU to {mtu}")))
    }
}

impl AsFd for Tun {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.device.as_fd()
    }
}

impl Host for Tun {
    fn read(&self, packet: &mut [u8]) -> io::Result<usize> {
        self.device.recv(packet)
    }

    fn write(&self, packet: &[u8]) -> io::Result<usize> {
        self.device.send(packet)
    }

    fn settings(&self) -> io::Result<Settings> {
        // A kernel without IPv6 or multicast lacks some of these.
        let table =
            |file| std::fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap_or_default();
        let tables = ["route", "ipv6_route", "igmp", "igmp6"].map(table);
        Ok(Settings { addresses: self.device.addresses()?, ..parse_tables(&self.device.name()?, &tables) })
    }
}

/// The kernel prints an IPv4 address as a word of the host's order.
fn ipv4(hex: &str) -> Option<Ipv4Addr> {
    Some(u32::from_str_radix(hex, 16).ok()?.to_ne_bytes().into())
}

fn ipv6(hex: &str) -> Option<IpAddr> {
    Some(Ipv6Addr::from_bits(u128::from_str_radix(hex, 16).ok()?).into())
}

fn parse_tables(name: &str, [route, ipv6_route, igmp, igmp6]: &[String; 4]) -> Settings {
    fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
        table.lines().map(|line| line.split_whitespace().collect())
    }
    let via = |gateway: IpAddr| Some(gateway).filter(|gateway| !gateway.is_unspecified());
    let routes = rows(route).filter_map(|row| match row[..] {
        [interface, to, gateway, _, _, _, _, mask, ..] if interface == name => {
            Some((Ipv4Net::with_netmask(ipv4(to)?, ipv4(mask)?).ok()?.into(), via(ipv4(gateway)?.into())))
        }
        _ => None,
    });
    let ipv6_routes = rows(ipv6_route).filter_map(|row| match row[..] {
        [to, prefix, _, _, gateway, .., interface] if interface == name => {
            Some((IpNet::new(ipv6(to)?, u8::from_str_radix(prefix, 16).ok()?).ok()?, via(ipv6(gateway)?)))
        }
        _ => None,
    });
    // An interface's line is followed by an indented one for each of its groups.
    let mut lines = igmp
        .lines()
        .skip_while(|line| line.split([' ', '\t', ':']).filter(|word| !word.is_empty()).nth(1) != Some(name));
    let groups =
        lines.by_ref().skip(1).map_while(|line| ipv4(line.strip_prefix('\t')?.split_whitespace().next()?));
    let ipv6_groups = rows(igmp6).filter(|row| row.get(1) == Some(&name)).filter_map(|row| ipv6(row.get(2)?));
    Settings {
        addresses: Vec::new(),
        groups: groups.map(IpAddr::V4).chain(ipv6_groups).collect(),
        routes: routes.chain(ipv6_routes).collect(),
    }
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_tables_give_next_hops_and_groups() {
        let (zero, net, gateway) = ("0".repeat(32), format!("fd{:030x}", 0), format!("fe80{:028x}", 9));
        let tables = [
            "Iface\tDestination\tGateway\nib0\t00000000\tFE00000A\t0003\t0\t0\t0\t00000000\t0\nib0\t0000000A\t00000000\t0001\t0\t0\t0\t00FFFFFF\t0\neth0\t0000A8C0\t00000000\t0001\t0\t0\t0\t0000FFFF\t0\n".into(),
            format!("{net} 40 {zero} 00 {zero} 00000100 1 0 1 ib0\n{zero} 00 {zero} 00 {gateway} 00000400 1 0 3 ib0\n"),
            "Idx\tDevice    : Count Querier\n1\tlo        :     1      V3\n\t\t\t\t010000E0     1 0:0\t\t0\n2\tib0       :     1      V3\n\t\t\t\tFB0000E0     1 0:0\t\t0\n3\teth0      :     1      V3\n\t\t\t\t020000E0     1 0:0\t\t0\n".into(),
            format!("2    ib0             ff02{:028x}     1 0000000C 0\n", 1),
        ];
        let (settings, address) =
            (parse_tables("ib0", &tables), |text: &str| text.parse::<IpAddr>().unwrap());
        assert_eq!(settings.groups, ["224.0.0.251", "ff02::1"].map(address));
        for [destination, hop] in [
            ["10.0.0.7", "10.0.0.7"],
            ["10.0.0.255", "255.255.255.255"],
            ["192.168.1.1", "10.0.0.254"],
            ["224.0.0.9", "224.0.0.9"],
            ["fd00::7", "fd00::7"],
            ["2001:db8::1", "fe80::9"],
        ] {
            assert_eq!(settings.next_hop(address(destination)), address(hop));
        }
    }
}
