//! Two interfaces on the two cabled ports of a modelled card, with sockets for hosts.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use etherparse::{IcmpEchoHeader, Icmpv4Type, Icmpv6Type, PacketBuilder, SlicedPacket, TransportSlice};
use mlx4_vfio::model::Card;
use mlx4_vfio::{Device, Locator, OpenOptions, PortState};

use super::host::{Host, Settings};
use super::{Config, Interface, Link};
use crate::cm::ConnectionManager;
use crate::sa::SubnetAdmin;

const TIMEOUT: Duration = Duration::from_secs(30);
const GROUP: &str = "239.1.2.3";

struct Socket(UnixDatagram, Settings);

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Host for Socket {
    fn read(&self, packet: &mut [u8]) -> io::Result<usize> {
        self.0.recv(packet)
    }

    fn write(&self, packet: &[u8]) -> io::Result<usize> {
        self.0.send(packet)
    }

    fn settings(&self) -> io::Result<Settings> {
        Ok(self.1.clone())
    }
}

struct End {
    interface: Interface,
    host: UnixDatagram,
    addresses: [IpAddr; 2],
}

impl End {
    /// With `idle_time`, it is in connected mode.
    fn new(device: &Device, port: u8, idle_time: Option<Duration>) -> Self {
        device.port(port).unwrap().wait_for(PortState::Active, TIMEOUT).unwrap();
        let mut config = Config::new("test");
        if let Some(time) = idle_time {
            config = config.connected(&ConnectionManager::new(device, port).unwrap()).idle_time(time);
        }
        let link = Link::new(device, &SubnetAdmin::new(device, port).unwrap(), &config).unwrap();
        let addresses = [format!("10.0.0.{port}"), format!("fd00::{port}")].map(|text| text.parse().unwrap());
        let settings = Settings {
            addresses: addresses.into(),
            groups: vec![GROUP.parse().unwrap()],
            routes: Vec::new(),
        };
        let (host, inner) = UnixDatagram::pair().unwrap();
        inner.set_nonblocking(true).unwrap();
        host.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self {
            interface: Interface::run("test".into(), link, Socket(inner, settings)).unwrap(),
            host,
            addresses,
        }
    }

    fn send(&self, to: IpAddr, len: usize) -> Vec<u8> {
        let (mut packet, echo) = (Vec::new(), IcmpEchoHeader { id: 1, seq: 2 });
        let payload = |headers| (0..len - headers).map(|at| (at % 251) as u8).collect::<Vec<_>>();
        match (self.addresses, to) {
            ([IpAddr::V4(from), _], IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 9)
                .icmpv4(Icmpv4Type::EchoRequest(echo))
                .write(&mut packet, &payload(28)),
            ([_, IpAddr::V6(from)], IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), 9)
                .icmpv6(Icmpv6Type::EchoRequest(echo))
                .write(&mut packet, &payload(48)),
            _ => unreachable!(),
        }
        .unwrap();
        self.host.send(&packet).map(|_| packet).unwrap()
    }

    fn receive(&self) -> Vec<u8> {
        let mut packet = vec![0; 1 << 16];
        let len = self.host.recv(&mut packet).unwrap();
        packet[..len].to_vec()
    }

    #[track_caller]
    fn reaches(&self, other: &End, len: usize) {
        for to in other.addresses {
            assert!(self.send(to, len) == other.receive(), "{len} bytes to {to}");
        }
    }
}

#[track_caller]
fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT);
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn on_two_ports(modes: [Option<Duration>; 2], test: impl FnOnce(&Device, &Card, &End, &End)) {
    let locator: Locator = "model:manager=on".parse().unwrap();
    let (device, card) =
        (OpenOptions::new().management(true).open(&locator).unwrap(), locator.model().unwrap());
    let ends = [End::new(&device, 1, modes[0]), End::new(&device, 2, modes[1])];
    test(&device, card, &ends[0], &ends[1]);
    ends.iter().for_each(|end| end.interface.check().unwrap());
    drop(ends);
    device.close().unwrap();
    assert_eq!(card.violations(), []);
}

#[test]
fn datagrams_reach_a_neighbour_and_a_group_but_not_their_sender() {
    on_two_ports([None; 2], |_, _, one, other| {
        assert_eq!(one.interface.mtu(), 2044);
        one.reaches(other, 2044);
        for to in [GROUP, "255.255.255.255"] {
            assert_eq!(one.send(to.parse().unwrap(), 100), other.receive());
        }
        other.reaches(one, 48);
        assert_eq!(one.interface.counters().dropped + other.interface.counters().dropped, 0);
    });
}

#[test]
fn groups_are_joined_again_after_a_flap_and_a_restart() {
    on_two_ports([None; 2], |device, card, one, other| {
        // Each is in the broadcast group, the host's, and its solicited-node group.
        eventually(|| card.census().memberships == 6);
        card.inject("flap=1".parse().unwrap());
        card.inject("restart=manager".parse().unwrap());
        (1..=2).for_each(|port| _ = device.port(port).unwrap().wait_for(PortState::Active, TIMEOUT).unwrap());
        eventually(|| card.census().memberships == 6);
        one.reaches(other, 1000);
    });
}

#[test]
fn connections_carry_the_largest_packets_and_are_reaped_with_every_buffer() {
    // A packet that is on its way when its connection is reaped is lost, so no stall of a busy host may be that long.
    on_two_ports([Some(TIMEOUT), Some(Duration::from_secs(2))], |device, _, one, other| {
        let idle = device.usage().qps;
        // In all, more packets than the SRQ has buffers.
        for _ in 0..4 {
            (0..10).for_each(|_| one.reaches(other, 65520));
            eventually(|| device.usage().qps == idle);
        }
        eventually(|| {
            other.interface.counters().received_connected == 80 && other.interface.counters().connections == 0
        });
    });
}

#[test]
fn the_host_is_told_what_fits_a_peer_without_connections() {
    on_two_ports([Some(TIMEOUT), None], |_, _, one, other| {
        one.reaches(other, 2044);
        for to in other.addresses {
            one.send(to, 2045);
            let header = match SlicedPacket::from_ip(&one.receive()).unwrap().transport {
                Some(TransportSlice::Icmpv4(icmp)) => (icmp.type_u8(), icmp.code_u8(), icmp.bytes5to8()),
                Some(TransportSlice::Icmpv6(icmp)) => (icmp.type_u8(), icmp.code_u8(), icmp.bytes5to8()),
                other => panic!("{other:?}"),
            };
            let (kind, code) = if to.is_ipv4() { (3, 4) } else { (2, 0) };
            assert_eq!(header, (kind, code, 2044_u32.to_be_bytes()));
        }
    });
}

#[test]
fn packets_for_nobody_are_dropped_and_hold_up_no_other() {
    on_two_ports([None; 2], |_, _, one, other| {
        // Few addresses, since a flood of questions could fill the other end's queue, where any datagram may be lost.
        (0..600).for_each(|nth| drop(one.send([10, 1, 0, (nth % 6) as u8].into(), 64)));
        one.host.send(b"no IP at all").unwrap();
        one.reaches(other, 64);
        eventually(|| one.interface.counters().dropped >= 600 - 256);
    });
}
