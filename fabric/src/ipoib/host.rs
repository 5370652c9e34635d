//! What the kernel has configured on an interface.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;

use ipnet::IpNet;
use route_manager::RouteManager;
use tun_rs::SyncDevice;

use crate::tun;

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

impl Host for SyncDevice {
    fn read(&self, packet: &mut [u8]) -> io::Result<usize> {
        self.recv(packet)
    }

    fn write(&self, packet: &[u8]) -> io::Result<usize> {
        self.send(packet)
    }

    fn settings(&self) -> io::Result<Settings> {
        tun::in_namespace_of(self, || {
            const MAIN_TABLE: u8 = 254;
            let index = self.if_index()?;
            let all = RouteManager::new()?.list()?;
            let own =
                all.iter().filter(|route| (route.if_index(), route.table()) == (Some(index), MAIN_TABLE));
            let routes = own.filter_map(|route| {
                Some((IpNet::new(route.destination(), route.prefix()).ok()?, route.gateway()))
            });
            // Netlink has IPv4's groups only from Linux 6.14. A kernel without IPv6 or multicast lacks one of these.
            let tables = ["igmp", "igmp6"].map(|file| {
                std::fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap_or_default()
            });
            Ok(Settings {
                addresses: self.addresses()?,
                groups: parse_groups(index, &tables),
                routes: routes.collect(),
            })
        })
    }
}

fn parse_groups(index: u32, [igmp, igmp6]: &[String; 2]) -> Vec<IpAddr> {
    let is_ours =
        |line: &&str| !line.starts_with('\t') && line.split_whitespace().next() == Some(&index.to_string());
    // An interface's line is followed by an indented one for each of its groups, which is a word in the host's order.
    let ipv4 = igmp.lines().skip_while(|line| !is_ours(line)).skip(1).map_while(|line| {
        Some(
            u32::from_str_radix(line.strip_prefix('\t')?.split_whitespace().next()?, 16)
                .ok()?
                .to_ne_bytes()
                .into(),
        )
    });
    let ipv6 = igmp6.lines().filter(is_ours).filter_map(|line| {
        Some(u128::from_str_radix(line.split_whitespace().nth(2)?, 16).ok()?.to_be_bytes().into())
    });
    ipv4.chain(ipv6).collect()
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    fn address(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn the_kernels_tables_give_an_interfaces_groups() {
        let tables = [
            "Idx\tDevice    : Count Querier\n1\tlo        :     1      V3\n\t\t\t\t010000E0     1 0:0\t\t0\n2\tib0       :     1      V3\n\t\t\t\tFB0000E0     1 0:0\t\t0\n3\teth0      :     1      V3\n\t\t\t\t020000E0     1 0:0\t\t0\n".into(),
            format!("2    ib0             ff02{:028x}     1 0000000C 0\n", 1),
        ];
        assert_eq!(parse_groups(2, &tables), ["224.0.0.251", "ff02::1"].map(address));
    }

    #[test]
    fn the_longest_prefix_gives_the_next_hop() {
        let routes = [
            ("0.0.0.0/0", Some("10.0.0.254")),
            ("10.0.0.0/24", None),
            ("fd00::/64", None),
            ("::/0", Some("fe80::9")),
        ];
        let settings = Settings {
            routes: routes.map(|(net, via)| (net.parse().unwrap(), via.map(address))).into(),
            ..Settings::default()
        };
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
