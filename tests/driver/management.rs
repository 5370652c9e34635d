//! QP0 and QP1 in the user's hands, and copies of the device's events. These need the model's two cabled ports.

use std::os::fd::AsFd;
use std::time::Duration;

use mlx4_vfio::*;

use crate::rig::*;

const PERFORMANCE: u8 = 0x04;
const VENDOR: u8 = 0x30;
const GET: u8 = 0x01;
const SET: u8 = 0x02;
const GET_RESPONSE: u8 = 0x81;

fn get(class: u8, attribute: u8) -> [u8; 256] {
    let mut bytes = [0; 256];
    bytes[..4].copy_from_slice(&[1, class, 1, GET]);
    bytes[17] = attribute;
    bytes
}

/// Port 1 has LID 1, and port 2 LID 2.
fn managed() -> Rig {
    let rig = Rig::on("model".parse().unwrap(), OpenOptions::new().management(true));
    rig.device().port(2).unwrap().activate(2, TIMEOUT).unwrap();
    rig
}

#[test]
fn a_class_gets_its_datagrams_while_it_has_an_owner() {
    let rig = managed();
    let [asker, owner] = [1, 2].map(|port| rig.device().management_class(port, VENDOR).unwrap());
    asker.send(&Mad::to(2, get(VENDOR, 9)).service_level(3)).unwrap();
    let request = owner.receive(TIMEOUT).unwrap().unwrap();
    assert_eq!(request, Mad::to(1, get(VENDOR, 9)).service_level(3));
    assert!(!is_readable(owner.as_fd()) && owner.receive(Duration::ZERO).unwrap().is_none());
    assert_fails(asker.send(&Mad::to(2, get(PERFORMANCE, 9))), "of class 0x04");
    assert_fails(asker.send(&request.service_level(16)), "a service level");

    drop(owner);
    asker.send(&Mad::to(2, get(VENDOR, 9))).unwrap();
    assert_eq!(
        asker.receive(TIMEOUT).unwrap().unwrap().bytes[3..6],
        [GET_RESPONSE, 0, 0x0c],
        "not supported"
    );
}

#[test]
fn the_firmware_answers_on_both_qps_whoever_owns_the_class() {
    let rig = managed();
    for (class, attribute) in [(0x01, 0x15), (PERFORMANCE, 0x12)] {
        let [asker, owner] = [1, 2].map(|port| rig.device().management_class(port, class).unwrap());
        asker.send(&Mad::to(2, get(class, attribute))).unwrap();
        assert_eq!(asker.receive(TIMEOUT).unwrap().unwrap().bytes[3..6], [GET_RESPONSE, 0, 0]);
        assert!(owner.receive(Duration::ZERO).unwrap().is_none());
    }
}

#[test]
fn a_datagram_with_a_grh_is_answered_with_one() {
    let rig = managed();
    let [near, far] = [1, 2].map(|port| rig.device().port(port).unwrap().gid(0).unwrap());
    let asker = rig.device().management_class(1, PERFORMANCE).unwrap();
    let route = |gid| GlobalRoute::to(gid).traffic_class(0x68).flow_label(0x12345);
    asker.send(&Mad::to(2, get(PERFORMANCE, 0x12)).global_route(route(far))).unwrap();
    assert_eq!(asker.receive(TIMEOUT).unwrap().unwrap().global_route, Some(route(far).hop_limit(255)));
    asker.send(&Mad::to(2, get(PERFORMANCE, 0x12)).global_route(route(near))).unwrap();
    assert_eq!(asker.receive(Duration::from_millis(20)).unwrap(), None, "that port does not have this GID");
}

#[test]
fn qp1_follows_the_managers_lanes_and_path_bits() {
    const DATA: usize = 64;
    let rig = managed();
    let manager = rig.device().management_port(1).unwrap();
    // Changes an attribute of the port itself, by a directed route of no hops.
    let change = |attribute, edit: &dyn Fn(&mut [u8])| {
        let mut bytes = get(0x81, attribute);
        bytes[0x20..0x24].fill(0xff);
        for method in [GET, SET] {
            (bytes[3], bytes[4]) = (method, 0);
            edit(&mut bytes[DATA..]);
            manager.send(&Mad::to(0xffff, bytes)).unwrap();
            bytes = manager.receive(TIMEOUT).unwrap().unwrap().bytes;
            assert_eq!(bytes[3..6], [GET_RESPONSE, 0x80, 0]);
        }
    };
    change(0x17, &|lanes| lanes[..2].copy_from_slice(&[0x00, 0xf3]));
    // LIDs 4 to 7, with no change of state.
    change(0x15, &|port| (port[0x11], port[0x20], port[0x21], port[0x22]) = (4, 0, 0, 2));
    let lanes = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let seen = lanes.clone();
    rig.card().tap(Some(Box::new(move |sent| seen.lock().unwrap().push(sent.bytes[0] >> 4))));

    let [asker, owner] = [1, 2].map(|port| rig.device().management_class(port, VENDOR).unwrap());
    assert_fails(
        asker.send(&Mad::to(2, get(VENDOR, 9)).service_level(2)),
        "carries nothing at service level 2",
    );
    asker.send(&Mad::to(2, get(VENDOR, 9)).service_level(3).path_bits(2)).unwrap();
    let request = owner.receive(TIMEOUT).unwrap().unwrap();
    assert_eq!((request.lid, &lanes.lock().unwrap()[..]), (6, &[3][..]));
    owner.send(&request.reply(get(VENDOR, 9))).unwrap();
    assert_eq!(asker.receive(TIMEOUT).unwrap().unwrap().path_bits, 2);
}

#[test]
fn a_port_shows_its_manager_for_as_long_as_that_has_it() {
    let rig = managed();
    let (port, mut manager) = (rig.device().port(1).unwrap(), rig.device().management_port(1).unwrap());
    manager.set_is_manager(true).unwrap();
    assert!(port.query().unwrap().is_manager());
    assert_fails(port.activate(9, TIMEOUT), "from the subnet manager");
    assert_fails(rig.device().management_port(1), "already has a reader");
    drop(manager);
    assert!(!port.query().unwrap().is_manager());
}

#[test]
fn management_must_be_asked_for_and_needs_infiniband() {
    assert_fails(Rig::model("").device().management_class(1, VENDOR), "open the device with management");
    let rig = Rig::on("model:port2=eth".parse().unwrap(), OpenOptions::new().management(true));
    assert_fails(rig.device().management_class(2, VENDOR), "port 2 is Ethernet");
}

#[test]
fn each_stream_gets_every_event() {
    let rig = Rig::model("");
    let streams = [0, 1].map(|_| rig.device().event_stream().unwrap());
    rig.card().inject("flap=1".parse().unwrap());
    rig.expect_event(Event::PortDown(1));
    for stream in streams {
        assert!(is_readable(stream.as_fd()));
        assert!(std::iter::from_fn(|| stream.next_event()).collect::<Vec<_>>().contains(&Event::PortDown(1)));
        assert!(!is_readable(stream.as_fd()));
    }
}
