//! QP0 and QP1 in the user's hands, and copies of the device's events. These need the model's two cabled ports.

use std::os::fd::AsFd;
use std::time::Duration;

use mlx4_vfio::*;

use crate::rig::*;

const PERFORMANCE: u8 = 0x04;
const VENDOR: u8 = 0x30;
const GET: u8 = 0x01;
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
