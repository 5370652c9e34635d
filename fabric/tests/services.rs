//! The subnet administrator's client and the connection manager, between the two cabled ports of a modelled card.

use std::time::{Duration, Instant};

use mlx4_fabric::cm::{Call, ConnectionManager, State, Transport};
use mlx4_fabric::ipoib::{Config, Interface};
use mlx4_fabric::sa::{DEFAULT_PKEY, Join, PathRecord, Role, SubnetAdmin};
use mlx4_fabric::{Error, Result};
use mlx4_vfio::model::Card;
use mlx4_vfio::*;

const TIMEOUT: Duration = Duration::from_secs(60);
const SERVICE: u64 = 0x1122_3344_5566_7788;
const GROUP: Gid = Gid([0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7]);

struct Fabric<'a> {
    device: &'a Device,
    card: &'a Card,
    admin: SubnetAdmin,
    client: ConnectionManager,
    server: ConnectionManager,
    /// From port 1 to port 2.
    path: PathRecord,
    pd: ProtectionDomain,
    cq: CompletionQueue,
}

impl Fabric<'_> {
    fn rc(&self) -> RcQp {
        RcQp::new(&self.pd, &self.cq, Receives::own(&self.cq, 1), SendQueueConfig::new(1)).unwrap()
    }

    fn next(&mut self) -> Completion {
        self.cq.wait(TIMEOUT).unwrap().inspect(|completion| completion.status().unwrap()).unwrap()
    }

    #[track_caller]
    fn await_memberships(&self, count: usize) {
        let start = Instant::now();
        while self.card.census().memberships != count {
            assert!(start.elapsed() < TIMEOUT);
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn on(model: &str, test: impl FnOnce(&mut Fabric<'_>)) {
    let locator: Locator = format!("model:manager=on,{model}").parse().unwrap();
    let (device, card) =
        (OpenOptions::new().management(true).open(&locator).unwrap(), locator.model().unwrap());
    let [_, far] = [1, 2].map(|port| {
        device
            .port(port)
            .inspect(|port| _ = port.wait_for(PortState::Active, TIMEOUT).unwrap())
            .unwrap()
            .gid(0)
            .unwrap()
    });
    let [client, server] = [1, 2].map(|port| ConnectionManager::new(&device, port).unwrap());
    let admin = SubnetAdmin::new(&device, 1).unwrap();
    let (pd, cq) = (device.protection_domain().unwrap(), device.completion_queue(63).unwrap());
    test(&mut Fabric {
        device: &device,
        card,
        path: admin.path(far, DEFAULT_PKEY).unwrap(),
        admin,
        client,
        server,
        pd,
        cq,
    });
    device.close().unwrap();
    assert_eq!(card.violations(), []);
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, text: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(text), "{message:?} lacks {text:?}");
}

#[test]
fn a_path_has_both_lids_and_there_is_none_to_a_stranger() {
    on("", |fabric| {
        let lids = [1, 2].map(|port| fabric.device.port(port).unwrap().query().unwrap().lid);
        assert_eq!(
            ([fabric.path.source_lid, fabric.path.destination_lid], fabric.path.mtu),
            (lids, Mtu::Bytes2048)
        );
        assert_fails(fabric.admin.path(Gid([9; 16]), DEFAULT_PKEY), "knows of no such thing");
        assert_fails(fabric.admin.path(fabric.path.destination, 0x8123), "status 0x0300");
        assert_fails(SubnetAdmin::new(fabric.device, 1), "already has an owner");
    });
}

#[test]
fn a_lost_request_is_repeated_and_silence_ends_in_an_error() {
    on("", |fabric| {
        fabric.card.inject("loss=100".parse().unwrap());
        assert_fails(fabric.admin.path(fabric.path.destination, DEFAULT_PKEY), "that a subnet manager runs");
        let before = fabric.card.census().packets;
        let query = fabric.admin.start_path(fabric.path.destination, DEFAULT_PKEY).unwrap();
        while fabric.card.census().packets == before {
            assert_eq!(query.wait(Duration::from_millis(1)).unwrap(), None);
        }
        fabric.card.inject("loss=0".parse().unwrap());
        assert_eq!(query.wait(TIMEOUT).unwrap(), Some(fabric.path));
    });
}

#[test]
fn a_membership_outlasts_the_manager_and_ends_with_its_last_holder() {
    on("", |fabric| {
        let (admin, join) = (&fabric.admin, Join::new(GROUP, DEFAULT_PKEY));
        assert_fails(admin.join(join), "does not exist");
        assert_fails(admin.join(Join::new(fabric.path.source, DEFAULT_PKEY)), "not a multicast GID");
        let (first, record) = admin.join(join.or_create(77)).unwrap();
        assert_eq!((record.gid, record.qkey), (GROUP, 77));
        assert_fails(admin.join(join.role(Role::Sender).or_create(78)), "does not fit");
        let (second, _) = admin.join(join).unwrap();

        let epoch = admin.epoch();
        fabric.card.inject("restart=manager".parse().unwrap());
        fabric.await_memberships(1);
        drop(first);
        assert_eq!(admin.path(fabric.path.destination, DEFAULT_PKEY).unwrap(), fabric.path);
        assert!(admin.epoch() > epoch && second.wait(TIMEOUT).unwrap().unwrap().lid != record.lid);
        assert_eq!(fabric.card.census().memberships, 1);
        drop(second);
        fabric.await_memberships(0);
    });
}

#[test]
fn rc_connects_carries_disconnects_and_connects_again() {
    on("card=cx2", |fabric| {
        let (listener, mut active, mut passive) =
            (fabric.server.listen(SERVICE).unwrap(), fabric.rc(), fabric.rc());
        assert_fails(fabric.server.listen(SERVICE), "already has a listener");
        let word = Region::with_access(&fabric.pd, 16, RemoteAccess::READ).unwrap();
        for round in 0..2 {
            let (wishes, data) = (QpAttributes::default().reads_outstanding(8), [round; 92]);
            let mut attempt = fabric
                .client
                .start(&active, Call::new(fabric.path, SERVICE).wishes(wishes).private_data(&data))
                .unwrap();
            let request = listener.next_request(TIMEOUT).unwrap().unwrap();
            assert_eq!(
                (request.transport(), request.private_data(), request.path().destination),
                (Transport::Rc, &data[..], fabric.path.source)
            );
            request.acknowledge().unwrap();
            let served = QpAttributes::default().reads_served(3).remote_access(RemoteAccess::READ);
            let accepted = request.accept(&mut passive, &served, &[7; 196]).unwrap();
            assert_fails(attempt.finish(&mut fabric.rc(), TIMEOUT), "was made for QP");
            let connection = attempt.finish(&mut active, TIMEOUT).unwrap().unwrap();
            accepted.wait_established(TIMEOUT).unwrap();
            assert_eq!(
                (connection.private_data(), active.query().unwrap().attributes.reads_outstanding),
                (&[7; 196][..], 2)
            );

            active.post(SendRequest::read(5, word.remote(), &[word.destination(8, 8).unwrap()])).unwrap();
            assert_eq!(fabric.next().token(), 5);
            let [one, other] = if round == 0 { [&connection, &accepted] } else { [&accepted, &connection] };
            one.disconnect();
            assert!(
                other.wait_for(State::TimeWait, TIMEOUT).unwrap() >= State::TimeWait
                    && one.wait_for(State::TimeWait, TIMEOUT).unwrap() >= State::TimeWait
            );
            [&mut active, &mut passive].into_iter().for_each(|qp| qp.reset().unwrap());
        }
    });
}

#[test]
fn xrc_connects_an_initiator_to_a_target() {
    on("", |fabric| {
        let (listener, domain) =
            (fabric.server.listen(SERVICE).unwrap(), fabric.device.xrc_domain().unwrap());
        let srq = domain.owned_srq(&fabric.pd, &fabric.cq, OwnedSrqConfig::new(1, 8)).unwrap();
        let mut initiator = XrcInitiator::new(&fabric.pd, &fabric.cq, SendQueueConfig::new(1)).unwrap();
        let (mut target, call) = (XrcTarget::new(&domain).unwrap(), Call::new(fabric.path, SERVICE));

        let mut attempt = fabric.client.start(&initiator, call).unwrap();
        assert_fails(
            listener.next_request(TIMEOUT).unwrap().unwrap().accept(
                &mut fabric.rc(),
                &QpAttributes::default(),
                &[],
            ),
            "asks for Xrc",
        );
        assert_fails(attempt.finish(&mut initiator, TIMEOUT), "another transport");

        let mut attempt = fabric.client.start(&initiator, call).unwrap();
        let accepted = listener
            .next_request(TIMEOUT)
            .unwrap()
            .unwrap()
            .accept(&mut target, &QpAttributes::default(), &[])
            .unwrap();
        let connection = attempt.finish(&mut initiator, TIMEOUT).unwrap();
        initiator.post(srq.number(), SendRequest::inline(0, b"routed").signaled(false)).unwrap();
        assert_eq!(srq.payload(&fabric.next().into_ticket().unwrap()).unwrap(), b"routed");
        drop(connection);
        assert_eq!(accepted.wait_for(State::Closed, TIMEOUT).unwrap(), State::Closed);
    });
}

#[test]
fn a_paths_rate_and_grh_reach_both_qps() {
    on("", |fabric| {
        /// 2.5 Gb/s, which every card can keep to.
        const SDR: u8 = 2;
        let (listener, [mut near, mut far], mut path) =
            (fabric.server.listen(SERVICE).unwrap(), [fabric.rc(), fabric.rc()], fabric.path);
        (path.rate, path.hop_limit) = (SDR, 1);
        let mut attempt = fabric.client.start(&near, Call::new(path, SERVICE)).unwrap();
        let _accepted = listener
            .next_request(TIMEOUT)
            .unwrap()
            .unwrap()
            .accept(&mut far, &QpAttributes::default(), &[])
            .unwrap();
        let _connected = attempt.finish(&mut near, TIMEOUT).unwrap().unwrap();
        for (qp, peer) in [(&mut near, path.destination), (&mut far, path.source)] {
            let QpAttributes { static_rate, global_route, .. } = qp.query().unwrap().attributes;
            assert_eq!((static_rate, global_route.map(|route| route.gid)), (SDR, Some(peer)));
        }
    });
}

#[test]
fn a_datagram_service_is_looked_up_while_it_has_a_listener() {
    on("", |fabric| {
        let (listener, qpn) = (fabric.server.listen(SERVICE).unwrap(), Qpn::new(0x123).unwrap());
        let look_up = || fabric.client.look_up(Call::new(fabric.path, SERVICE), TIMEOUT);
        std::thread::scope(|scope| {
            let answer = scope.spawn(|| listener.answer_lookup(qpn, 7, TIMEOUT).unwrap().unwrap());
            assert_eq!(look_up().unwrap(), (qpn, 7));
            assert_eq!(answer.join().unwrap().destination_lid, fabric.path.source_lid);
        });
        drop(listener);
        assert_fails(look_up(), "nothing listens for that service");
    });
}

#[test]
fn ethernet_connects_by_each_kind_of_gid_with_no_mac_given() {
    use RoceVersion::{V1, V2};
    let locator: Locator = "model:link=eth".parse().unwrap();
    let device = OpenOptions::new().management(true).open(&locator).unwrap();
    let (pd, mut cq) = (device.protection_domain().unwrap(), device.completion_queue(16).unwrap());
    let [client, server] = [1, 2].map(|port| ConnectionManager::new(&device, port).unwrap());
    let listener = server.listen(SERVICE).unwrap();
    for (subnet, version, vlan) in [("10.0.0.", V1, None), ("10.0.0.", V2, None), ("fd00::", V2, Some(7))] {
        let [(index, _), (_, gid)] = [client.port(), server.port()].map(|port| {
            port.wait_for(PortState::Active, TIMEOUT).unwrap();
            let mut address = RoceAddress::new(
                format!("{subnet}{}", port.number()).parse::<std::net::IpAddr>().unwrap().into(),
                version,
            );
            address.vlan = vlan;
            (port.add_gid(address).unwrap(), address.gid)
        });
        let [mut near, mut far] =
            [0, 1].map(|_| RcQp::new(&pd, &cq, Receives::own(&cq, 1), SendQueueConfig::new(1)).unwrap());
        let mut attempt = client
            .start(&near, Call::new(PathRecord::direct(client.port(), index, gid).unwrap(), SERVICE))
            .unwrap();
        let _accepted = listener
            .next_request(TIMEOUT)
            .unwrap()
            .unwrap()
            .accept(&mut far, &QpAttributes::default(), &[])
            .unwrap();
        let _connected = attempt.finish(&mut near, TIMEOUT).unwrap().unwrap();
        far.post_receive(0, &[]).unwrap();
        near.post(SendRequest::inline(0, &[])).unwrap();
        (0..2).for_each(|_| cq.wait(TIMEOUT).unwrap().unwrap().status().unwrap());
    }
    assert_eq!(locator.model().unwrap().violations(), []);
}

#[test]
fn a_rejection_carries_its_reason_and_its_data() {
    on("", |fabric| {
        let (mut qp, call) = (fabric.rc(), Call::new(fabric.path, SERVICE));
        assert_fails(fabric.client.connect(&mut qp, call, TIMEOUT), "nothing listens");
        assert_fails(
            fabric.client.connect(&mut qp, call.private_data(&[0; 93]), TIMEOUT),
            "92 bytes of private data, not 93",
        );

        let listener = fabric.server.listen(SERVICE).unwrap();
        let mut attempt = fabric.client.start(&qp, call).unwrap();
        listener.next_request(TIMEOUT).unwrap().unwrap().reject(b"full").unwrap();
        let outcome = attempt.finish(&mut qp, TIMEOUT);
        assert!(
            matches!(&outcome, Err(Error::Rejected { reason: 28, private_data, .. }) if private_data.starts_with(b"full")),
            "{outcome:?}"
        );

        // The client gives up while the server decides.
        let attempt = fabric.client.start(&qp, call).unwrap();
        let request = listener.next_request(TIMEOUT).unwrap().unwrap();
        drop(attempt);
        let accepted = request.accept(&mut fabric.rc(), &QpAttributes::default(), &[]);
        assert_fails(
            accepted.and_then(|connection| connection.wait_established(TIMEOUT)),
            "given up waiting",
        );
    });
}

#[test]
fn an_interface_that_cannot_be_is_refused_before_the_host_is_touched() {
    on("", |fabric| {
        let start = |config| Interface::start(fabric.device, &fabric.admin, config);
        assert_fails(start(Config::new("sixteen-letters-")), "1 to 15 bytes");
        assert_fails(start(Config::new("ib0").pkey(0x123)), "not in partition 0x8123");
    });
}

#[test]
fn a_crash_ends_every_wait_with_the_firmwares_words() {
    let locator: Locator = "model:manager=on".parse().unwrap();
    let device = OpenOptions::new().management(true).open(&locator).unwrap();
    let port = device.port(1).inspect(|port| _ = port.wait_for(PortState::Active, TIMEOUT).unwrap()).unwrap();
    let listener = ConnectionManager::new(&device, 1).unwrap().listen(7).unwrap();
    let (admin, card) = (SubnetAdmin::new(&device, 1).unwrap(), locator.model().unwrap());
    card.inject("loss=100".parse().unwrap());
    let query = admin.start_path(port.gid(0).unwrap(), 0xffff).unwrap();
    card.inject("fatal=now".parse().unwrap());
    for error in [listener.next_request(TIMEOUT).unwrap_err(), query.wait(TIMEOUT).unwrap_err()] {
        assert!(error.to_string().contains("the firmware reports a fatal error"), "{error}");
    }
}
