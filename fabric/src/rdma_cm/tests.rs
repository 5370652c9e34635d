//! Programs' commands on a modelled port, with the datagrams handed back by the test. Stock programs are in `tools/tests/`.

use std::net::SocketAddr;
use std::time::Duration;

use mlx4_vfio::{Device, Mad, OpenOptions};
use proptest::prelude::*;
use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::abi::{self, ConnParam, Event, command::*, event, port_space};
use super::core::Core;
use super::network::Network;
use crate::channel::Outcome;
use crate::cm::message::reason;

const SERVER: u64 = 1;
const CLIENT: u64 = 2;
const ADDRESS: &str = "127.0.0.1:7471";

fn device() -> Device {
    let device = OpenOptions::new().management(true).open(&"model".parse().unwrap()).unwrap();
    device.port(1).unwrap().activate(1, Duration::from_secs(60)).unwrap();
    device
}

fn sockaddr(text: &str) -> abi::Sockaddr {
    Some(text.parse::<SocketAddr>().unwrap()).into()
}

fn param(qp_num: u32) -> ConnParam {
    ConnParam { qp_num, valid: 1, private_data: [7; _], private_data_len: 3, ..ConnParam::new_zeroed() }
}

struct Host(Core);

impl Host {
    fn new(device: &Device) -> Self {
        Self(Core::new(Network::new(device, 1, &[]).unwrap()))
    }

    /// Delivers each datagram that `damage` leaves.
    fn settle_with(&mut self, mut damage: impl FnMut(&mut Mad)) {
        self.0.tick();
        while let Some(mut mad) = self.0.context.outbox.pop_front() {
            damage(&mut mad);
            self.0.receive(&mad);
            self.0.tick();
        }
    }

    fn write(&mut self, channel: u64, command: u32, body: impl IntoBytes + Immutable) -> Outcome<Vec<u8>> {
        self.0.execute(channel, None, &[[command, 0].as_bytes(), body.as_bytes()].concat())
    }

    fn create(&mut self, channel: u64, space: u16) -> u32 {
        let id = self.write(channel, CREATE_ID, abi::CreateId { uid: 1, space, ..FromZeros::new_zeroed() });
        u32::read_from_bytes(&id.unwrap()).unwrap()
    }

    fn bind(&mut self, id: u32, address: &str) -> Outcome {
        self.write(SERVER, BIND_IP, abi::BindIp { id, address: sockaddr(address), _response: 0 }).map(drop)
    }

    fn listen(&mut self, space: u16, backlog: u32) -> u32 {
        let id = self.create(SERVER, space);
        self.bind(id, ADDRESS).and_then(|()| self.write(SERVER, LISTEN, [id, backlog])).unwrap();
        id
    }

    fn events(&mut self, channel: u64) -> Vec<Event> {
        self.settle_with(|_| {});
        std::iter::from_fn(|| self.0.take_event(channel).ok()).collect()
    }

    fn outcomes(&mut self, channel: u64) -> Vec<(u32, i32)> {
        self.events(channel).iter().map(|event| (event.kind, event.status)).collect()
    }

    fn connect(&mut self, space: u16, qpn: u32) -> u32 {
        let id = self.create(CLIENT, space);
        let request = abi::ResolveIp { id, destination: sockaddr(ADDRESS), ..FromZeros::new_zeroed() };
        self.write(CLIENT, RESOLVE_IP, request).unwrap();
        self.0.tick();
        self.write(CLIENT, RESOLVE_ROUTE, [id, 0]).unwrap();
        let news = self.0.withdraw(CLIENT, |waiting| waiting.owner == id);
        assert!(
            news.iter().map(|waiting| waiting.event.kind).eq([event::ADDR_RESOLVED, event::ROUTE_RESOLVED])
        );
        self.write(CLIENT, CONNECT, abi::Connect { param: param(qpn), id, _reserved: 0 }).unwrap();
        id
    }

    fn accept(&mut self, channel: u64, id: u32, param: ConnParam) {
        self.write(channel, ACCEPT, abi::Accept { uid: 2, param, id, _reserved: 0 }).unwrap();
    }

    /// Lets every timer run out, and checks that nothing is left.
    fn end(mut self) {
        [SERVER, CLIENT].into_iter().for_each(|channel| self.0.close(channel));
        for _ in 0..40 {
            self.0.context.now += Duration::from_secs(60);
            self.settle_with(|_| {});
        }
        assert!(
            self.0.ids.is_empty() && self.0.table.exchanges.is_empty() && self.0.table.backlogs.is_empty()
        );
    }
}

#[test]
fn a_program_that_ends_is_disconnected_and_its_port_is_free() {
    let device = device();
    let mut host = Host::new(&device);
    host.listen(port_space::TCP, 0);
    let client = host.connect(port_space::TCP, 0x100);
    let [request] = host.events(SERVER)[..] else { panic!() };
    let offered = ConnParam::read_from_prefix(&request.param).unwrap().0;
    assert_eq!(
        (request.kind, offered.qp_num, &offered.data()[..4]),
        (event::CONNECT_REQUEST, 0x100, &[7, 7, 7, 0][..])
    );
    host.accept(SERVER, request.id, param(0x200));
    assert_eq!(host.outcomes(CLIENT), [(event::CONNECT_RESPONSE, 0)]);
    host.accept(CLIENT, client, ConnParam::new_zeroed());
    assert_eq!(host.outcomes(SERVER), [(event::ESTABLISHED, 0)]);
    assert_eq!(host.write(SERVER, DISCONNECT, client), Err(Errno::INVAL), "it is another channel's");

    let rival = host.create(SERVER, port_space::TCP);
    assert_eq!(
        [ADDRESS, "0.0.0.0:7471"].map(|address| host.bind(rival, address)),
        [Errno::ADDRINUSE, Errno::ADDRNOTAVAIL].map(Err)
    );
    host.0.close(SERVER);
    assert_eq!(host.outcomes(CLIENT), [(event::DISCONNECTED, 0)]);
    host.0.context.now += Duration::from_secs(1);
    assert_eq!(host.outcomes(CLIENT), [(event::TIMEWAIT_EXIT, 0)]);
    host.listen(port_space::TCP, 0);
    host.end();
}

#[test]
fn a_request_is_rejected_with_no_listener_a_full_backlog_or_a_listener_that_ends() {
    let device = device();
    let (mut host, rejected) = (Host::new(&device), |reason: u16| [(event::REJECTED, reason.into())]);
    host.connect(port_space::TCP, 0x100);
    assert_eq!(host.outcomes(CLIENT), rejected(reason::UNKNOWN_SERVICE));
    host.connect(port_space::UDP, 0);
    assert_eq!(host.outcomes(CLIENT), [(event::UNREACHABLE, 1)]);

    let listener = host.listen(port_space::TCP, 1);
    [0x101, 0x102].into_iter().for_each(|qpn| _ = host.connect(port_space::TCP, qpn));
    assert_eq!(host.outcomes(CLIENT), rejected(reason::NO_RESOURCES));
    assert_eq!(host.0.destroy(listener), 0);
    assert_eq!(host.outcomes(CLIENT), rejected(reason::DECLINED));
    host.end();
}

#[test]
fn another_host_cannot_reach_a_listener_on_loopback() {
    let device = device();
    let mut host = Host::new(&device);
    for space in [port_space::TCP, port_space::UDP] {
        host.listen(space, 0);
        host.connect(space, 0x100);
        host.settle_with(|mad| mad.lid = 9);
        assert!(host.events(SERVER).is_empty());
    }
    host.end();
}

#[test]
fn nonsense_from_programs_and_the_wire_leaves_nothing_behind() {
    let device = device();
    // Small words are commands' states, options and families, and the rest of a body is mostly zeroes.
    let word = prop_oneof![4 => Just(0_u32), 2 => 0..12_u32, 1 => any::<u32>()];
    let step = (0..=MIGRATE_ID, prop::collection::vec(word, 0..80), any::<[usize; 2]>(), any::<u8>());
    proptest!(crate::seeded(), |(steps in prop::collection::vec(step, 30))| {
        let mut host = Host::new(&device);
        for space in [port_space::TCP, port_space::UDP] {
            host.listen(space, 0);
            host.connect(space, 0x100);
        }
        for (command, mut body, [which, place], flip) in steps {
            if let Some((&number, id)) = host.0.ids.iter().cycle().nth(which % 8) {
                // Where each command has its id.
                [0, 2, 9, 11, 14, 68, 70].into_iter().filter(|&at| at == 0 || at % 3 != place % 3).for_each(|at| {
                    body.get_mut(at).into_iter().for_each(|word| *word = number);
                });
                let _ = host.0.execute(id.channel, Some(SERVER), &[[command, 0].as_bytes(), body.as_bytes()].concat());
            }
            host.settle_with(|mad| mad.bytes[place % 256] ^= flip);
        }
        host.end();
    });
}
