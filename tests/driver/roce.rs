//! Ethernet ports: choosing them, their GIDs, and both versions of RoCE. These need the model's two cabled ports.

use std::net::IpAddr;

use mlx4_vfio::*;

use crate::rig::*;

const QKEY: u32 = 5;

fn gid(text: &str) -> Gid {
    text.parse::<IpAddr>().unwrap().into()
}

fn ports(rig: &Rig) -> [Port; 2] {
    [1, 2].map(|number| {
        rig.device()
            .port(number)
            .inspect(|port| _ = port.wait_for(PortState::Active, TIMEOUT).unwrap())
            .unwrap()
    })
}

/// Sends 3000 bytes over XRC from port 1 to port 2. Each route is that port's way to the other.
fn deliver(rig: &Rig, [there, back]: [GlobalRoute; 2]) -> Result<(), Syndrome> {
    let (domain, mut cq, message) = (rig.domain(), rig.cq(1), rig.region(3000));
    let srq = domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(1, 3000)).unwrap();
    let mut link = rig.unconnected_link(&domain, SendQueueConfig::new(1));
    let to = |port, route, qpn| {
        QpAttributes::default().port(port).global_route(route).remote_qpn(qpn).service_level(5)
    };
    link.target.connect(&to(2, back, link.initiator.number())).unwrap();
    link.initiator.connect(&to(1, there.traffic_class(0x68), link.target.number())).unwrap();
    let QpAttributes { remote_lid, service_level, global_route, .. } =
        link.initiator.query().unwrap().attributes;
    assert_eq!(
        (remote_lid, service_level, global_route.map(|route| (route.gid, route.traffic_class))),
        (None, 5, Some((there.gid, 0x68)))
    );
    link.run(srq.number(), SendRequest::gather(0, &[message.source(0, 3000).unwrap()]))?;
    assert_eq!(rig.next(&mut cq).byte_count(), 3000);
    Ok(())
}

/// Gives each port its address, and the way to the other's.
fn routes(rig: &Rig, addresses: [RoceAddress; 2]) -> [GlobalRoute; 2] {
    let ports = ports(rig);
    [0, 1].map(|end| {
        let (index, mac) =
            (ports[end].add_gid(addresses[end]).unwrap(), ports[1 - end].query().unwrap().mac.unwrap());
        GlobalRoute::to(addresses[1 - end].gid).source_index(index).mac(mac)
    })
}

#[test]
fn a_port_speaks_what_is_asked_or_else_what_it_senses() {
    use LinkLayer::{Ethernet, InfiniBand};
    for (model, wish, expected, state) in [
        ("link=eth", None, Ethernet, PortState::Active),
        ("port1=vpi", None, InfiniBand, PortState::Init),
        ("port1=vpi", Some(Ethernet), Ethernet, PortState::Down),
        ("link=eth", Some(InfiniBand), InfiniBand, PortState::Down),
    ] {
        let options = wish.into_iter().fold(OpenOptions::new(), |options, wish| options.link_layer(1, wish));
        let device = options.open(&stepped(model)).unwrap();
        device.sleep(TIMEOUT);
        let info = device.port(1).unwrap().query().unwrap();
        assert_eq!(
            (info.link_layer, info.state, info.mac.is_some()),
            (expected, state, expected == Ethernet),
            "{model}"
        );
    }
    let refused = OpenOptions::new().link_layer(1, Ethernet).open(&stepped("port2=eth"));
    assert_fails(refused, "port 1 can only do InfiniBand; use port 2");
}

#[test]
fn the_mtu_of_roce_follows_that_of_ethernet() {
    let open = |mtu| OpenOptions::new().ethernet_mtu(mtu).open(&stepped("link=eth"));
    for (ethernet, roce) in [(352, 256), (1119, 512), (1120, 1024), (4192, 4096), (9900, 4096)] {
        assert_eq!(open(ethernet).unwrap().port(1).unwrap().query().unwrap().active_mtu.bytes(), roce);
    }
    assert_fails(open(9901), "an Ethernet MTU must be from 352 to 9900");
}

#[test]
fn link_local_addresses_need_no_set_up() {
    for (card, versions) in [("cx3pro", 2), ("cx3", 1), ("cx2", 1)] {
        let rig = Rig::model(&format!("link=eth,card={card}"));
        let ports = ports(&rig);
        for index in 0..versions {
            let to = |port: &Port| GlobalRoute::to(port.gid(index).unwrap()).source_index(index);
            deliver(&rig, [to(&ports[1]), to(&ports[0])]).unwrap();
        }
        assert_fails(ports[0].gid(versions), "has no GID at index");
        assert_eq!(ports[0].gid(0).unwrap().mac(), ports[0].query().unwrap().mac);
        assert_eq!(
            ports[0].add_gid(RoceAddress::new(gid("10.0.0.1"), RoceVersion::V2)).is_ok(),
            versions == 2
        );
    }
}

#[test]
fn a_packet_arrives_only_with_the_right_version_vlan_and_mac() {
    use RoceVersion::{V1, V2};
    let rig = Rig::model("link=eth");
    let addresses =
        |net: &str, version| [1, 2].map(|host| RoceAddress::new(gid(&format!("{net}{host}")), version));
    for pair in [
        addresses("10.0.0.", V1),
        addresses("10.0.0.", V2),
        addresses("fd00::", V2).map(|address| address.vlan(7)),
    ] {
        deliver(&rig, routes(&rig, pair)).unwrap();
    }
    let [[one, other], [_, of_version_1]] = [V2, V1].map(|version| addresses("10.0.1.", version));
    let ([there, back], lost) = (routes(&rig, addresses("10.0.0.", V2)), Err(Syndrome::RetriesExceeded));
    assert_eq!(deliver(&rig, routes(&rig, [one, of_version_1])), lost);
    assert_eq!(deliver(&rig, routes(&rig, [one.vlan(8), other.vlan(9)])), lost);
    assert_eq!(deliver(&rig, [there.mac(Mac([2; 6])), back]), lost);
}

#[test]
fn a_datagram_names_its_sender_in_either_kind_of_header() {
    let rig = Rig::model("link=eth");
    let (mut cq, sends) = (rig.cq(7), rig.cq(7));
    let mut srq = OwnedSrq::new(rig.pd(), &cq, OwnedSrqConfig::new(1, 64)).unwrap();
    let [mut from, mut to] = [1, 2].map(|port| {
        let mut qp = UdQp::new(rig.pd(), &sends, &srq, SendQueueConfig::new(3)).unwrap();
        qp.connect(&QpAttributes::default().port(port).qkey(QKEY)).map(|()| qp).unwrap()
    });
    to.attach(gid("ff0e::1")).unwrap();
    for (source, destination) in [("10.0.0.1", "10.0.0.2"), ("fd00::1", "fd00::2"), ("fd00::1", "ff0e::1")] {
        let addresses =
            [source, destination].map(|text| RoceAddress::new(gid(text), RoceVersion::V2).vlan(3));
        let (route, qpn) = match addresses[1].gid {
            group if group.is_multicast() => (GlobalRoute::to(group).source_index(3), Qpn::MULTICAST),
            _ => (routes(&rig, addresses)[0], to.number()),
        };
        let way =
            AddressHandle::new(rig.pd(), AddressConfig::to(0).global_route(route.hop_limit(9))).unwrap();
        from.post(way.qp(qpn, QKEY), SendRequest::inline(0, b"hello").signaled(false)).unwrap();
        let ticket = rig.next(&mut cq).into_ticket().unwrap();
        let buffer = srq.payload(&ticket).unwrap();
        let header = Grh::parse(buffer).unwrap();
        assert_eq!(
            ([header.source, header.destination], header.hop_limit),
            (addresses.map(|address| address.gid), 9)
        );
        assert_eq!(&buffer[Grh::BYTES..], b"hello");
        srq.repost(ticket).unwrap();
    }
}

#[test]
fn a_peers_mac_is_found_by_arp_and_by_neighbour_discovery() {
    let rig = Rig::model("link=eth");
    for (own, other, vlan) in
        [("10.0.0.1", "10.0.0.2", None), ("fd00::1", "fd00::2", None), ("10.0.7.1", "10.0.7.2", Some(7))]
    {
        let mut addresses = [own, other].map(|text| RoceAddress::new(gid(text), RoceVersion::V2));
        addresses.iter_mut().for_each(|address| address.vlan = vlan);
        let mut routes = routes(&rig, addresses);
        routes.iter_mut().for_each(|route| route.mac = None);
        assert_eq!(deliver(&rig, routes), Ok(()));
    }
    let [near, far] = ports(&rig);
    let address = RoceAddress::new(gid("10.0.0.3"), RoceVersion::V2);
    far.remove_gid(far.add_gid(address).unwrap()).unwrap();
    far.add_gid(address.vlan(7)).unwrap();
    let way = AddressConfig::to(0).global_route(GlobalRoute::to(address.gid).source_index(2));
    assert_fails(AddressHandle::new(rig.pd(), way), "no host on its link has answered");
    assert_fails(near.neighbour(2, gid("224.0.0.1")), "no host has the address");
}

#[test]
fn other_frames_go_to_their_one_reader() {
    let rig = Rig::model("link=eth");
    let [near, far] = ports(&rig).map(|port| rig.device().frames(port.number()).unwrap());
    let frame = |to: [u8; 6], len| [&to[..], &[2; 6], &[0x88, 0xb5], &vec![9; len]].concat();
    let own = rig.device().port(2).unwrap().query().unwrap().mac.unwrap().0;
    near.send(&frame([2; 6], 46)).unwrap();
    for frame in [frame(own, 1500), frame([0xff; 6], 46)] {
        near.send(&frame).unwrap();
        assert_eq!(far.receive(TIMEOUT).unwrap(), Some(frame));
    }
    assert_fails(near.send(&frame(own, 1509)), "a frame's length");
    assert_fails(rig.device().frames(2), "already has a reader");
    assert_fails(Rig::model("").device().frames(1), "is not Ethernet");
}

#[test]
fn what_ethernet_cannot_do_is_named() {
    let rig = Rig::model("link=eth");
    let [port, _] = ports(&rig);
    let way = |route| AddressHandle::new(rig.pd(), AddressConfig::to(1).global_route(route));
    let address = RoceAddress::new(gid("10.0.0.1"), RoceVersion::V2);
    assert_fails(way(None), "need a global route");
    assert_fails(way(Some(GlobalRoute::to(gid("fd00::2")))), "needs the MAC of fd00::2");
    assert_fails(way(Some(GlobalRoute::to(address.gid).source_index(1))), "only one is IPv4");
    assert_fails(way(Some(GlobalRoute::to(address.gid).source_index(2))), "no GID at index 2");
    assert_fails(port.activate(1, TIMEOUT), "speaks Ethernet");
    assert_fails(port.add_gid(address.vlan(4095)), "a VLAN must be from 1 to 4094");
    assert_fails(
        port.add_gid(RoceAddress::new(gid("224.0.0.1"), RoceVersion::V1)),
        "cannot be a port's address",
    );
    assert_fails("00:02:c9:0a:0b".parse::<Mac>(), "six pairs");

    (1..=126).for_each(|vlan| assert_eq!(port.add_gid(address.vlan(vlan)).unwrap(), vlan as u8 + 1));
    assert_fails(port.add_gid(address), "out of GIDs");
    port.remove_gid(9).unwrap();
    // A VLAN's entry goes with the last GID that has it.
    for vlan in 127..400 {
        port.remove_gid(port.add_gid(address.vlan(vlan)).unwrap()).unwrap();
    }
    port.add_gid(address.vlan(127)).unwrap();
    port.remove_gid(0).unwrap();
    assert_fails(port.add_gid(address.vlan(128)), "out of VLANs");
    assert_eq!(port.add_gid(address).and_then(|index| port.roce_address(index)).unwrap(), address);
    drop(Registrar::new(rig.pd(), &port).unwrap());
}
