//! From no link to ACTIVE.

use std::time::Duration;

use mlx4_vfio::inspect::Inspector;
use mlx4_vfio::*;

use crate::bring_up::assert_left_clean;
use crate::rig::{Rig, TIMEOUT, assert_fails, stepped};

/// Runs `test` on a card whose ports nobody has touched.
fn untouched(options: &str, test: impl FnOnce(&Device, &Port)) {
    let locator = stepped(options);
    let device = OpenOptions::new().open(&locator).unwrap();
    test(&device, &device.port(1).unwrap());
    device.close().unwrap();
    assert!(locator.model().unwrap().violations().is_empty());
}

#[test]
fn a_port_starts_down_stops_at_init_and_can_be_activated() {
    untouched("timing=real", |_, port| {
        assert_eq!(port.query().unwrap().state, PortState::Down);
        let trained = port.wait_for(PortState::Init, TIMEOUT).unwrap();
        assert_eq!(
            (trained.state, trained.physical_state, trained.lid),
            (PortState::Init, PhysicalState::LinkUp, 0)
        );
        assert_fails(
            port.wait_for(PortState::Active, TIMEOUT),
            "port 1 is still INIT after 30s; start a subnet manager",
        );

        let active = port.activate(0x123, TIMEOUT).unwrap();
        assert_eq!((active.state, active.lid, active.active_mtu), (PortState::Active, 0x123, Mtu::Bytes4096));
        assert_eq!((active.link_layer, active.width, active.lane_gbps), (LinkLayer::InfiniBand, 4, 14.0));
        assert_eq!(port.activate(0x123, Duration::ZERO).unwrap(), active);
    });
}

#[test]
fn a_port_without_a_cable_says_so() {
    untouched("cable=off", |device, port| {
        let start = device.now();
        assert_fails(port.activate(1, TIMEOUT), "port 1 has no link after 30s; check the cable");
        assert!(device.now() - start < TIMEOUT + Duration::from_secs(1));
        assert_eq!(port.query().unwrap().physical_state, PhysicalState::Polling);
    });
}

#[test]
fn a_managers_work_is_never_overridden() {
    untouched("manager=on", |_, port| {
        let managed = port.wait_for(PortState::Active, TIMEOUT).unwrap();
        assert_fails(port.activate(0x77, TIMEOUT), "from the subnet manager");
        assert_eq!(port.query().unwrap(), managed);
    });
}

#[test]
fn activation_succeeds_once_the_neighbour_is_armed() {
    untouched("activation=paired", |device, port| {
        assert_fails(port.activate(1, Duration::from_secs(1)), "the other end must be armed too");
        device.port(2).unwrap().activate(2, TIMEOUT).unwrap();
        assert_eq!(port.activate(1, TIMEOUT).unwrap().state, PortState::Active);
    });
}

#[test]
fn only_unicast_lids_are_taken() {
    let rig = Rig::new();
    for lid in [0, 0xc000, 0xffff] {
        assert_fails(rig.device().port(1).unwrap().activate(lid, TIMEOUT), "a LID must be from 1 to 49151");
    }
}

#[test]
fn a_link_flap_is_reported() {
    let rig = Rig::model("");
    rig.card().inject("flap=1".parse().unwrap());
    rig.expect_event(Event::PortDown(1));
    assert_eq!(rig.device().port(1).unwrap().activate(1, TIMEOUT).unwrap().state, PortState::Active);
}

/// What each port speaks, and how long choosing that took.
fn sensed(options: &str) -> ([LinkLayer; 2], Duration) {
    let locator = stepped(options);
    let device = OpenOptions::new().open(&locator).unwrap();
    let outcome = ([1, 2].map(|port| device.port(port).unwrap().link_layer()), device.stages()[7].1);
    device.close().unwrap();
    assert_left_clean(&locator);
    outcome
}

#[test]
fn sensing_is_tried_again_until_it_tells() {
    for options in ["sense=400", "fail=SENSE_PORT", "card=cx2"] {
        let (layers, time) = sensed(&format!("link=eth,{options}"));
        assert_eq!(layers, [LinkLayer::Ethernet; 2], "{options}");
        assert!(time < Duration::from_secs(1), "{options}: {time:?}");
    }
    assert_eq!(sensed("link=eth,port2=eth,sense=2900").0, [LinkLayer::Ethernet; 2]);
}

#[test]
fn a_port_that_senses_nothing_takes_the_firmwares_preference() {
    for options in ["sense=fails", "cable=off"] {
        let (layers, time) = sensed(&format!("port1=vpi,port2=vpi,{options}"));
        assert_eq!(layers, [LinkLayer::InfiniBand; 2], "{options}");
        assert_eq!(time.as_secs(), 3, "{options}");
    }
}

#[test]
fn a_card_with_one_port_works() {
    for (model, management) in [("", false), ("", true), ("link=eth", false), ("card=cx2", true)] {
        let inspector = Inspector::new();
        let options = OpenOptions::new().management(management).inspector(inspector.clone());
        let rig = Rig::on(stepped(&format!("ports=1,{model}")), options);
        assert_fails(rig.device().port(2), "a port number must be from 1 to 1");
        assert!(inspector.snapshot().unwrap().records.iter().all(|record| record.reply.is_ok()));
        let port = rig.device().port(1).unwrap();
        let (domain, mut cq) = (rig.domain(), rig.cq(1));
        let srq = rig.srq(&domain, &cq, 5..6);
        let mut link = rig.unconnected_link(&domain, SendQueueConfig::new(1));
        let route = GlobalRoute::to(port.gid(0).unwrap());
        link.target.connect(&rig.to(&link.initiator).global_route(route)).unwrap();
        link.initiator.connect(&rig.to(&link.target).global_route(route)).unwrap();
        link.send(srq.number(), &[]);
        assert_eq!(rig.tokens(&mut cq), [5]);
    }
}
