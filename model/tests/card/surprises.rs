//! What only some cards do, and faults that are given as options.

use std::sync::{Arc, Mutex};

use mlx4_model::layout::boot::{dev_cap, init_hca, op_request};
use mlx4_model::layout::context::{mcg, path};
use mlx4_model::layout::mad::{node_info, port_info, smp};
use mlx4_model::layout::queue::{cable_event, eqe, event, heat_event};
use mlx4_model::{Event, Options, Replay};

use crate::host::{HCR, Host, SEMAPHORE, build};
use crate::queues::of_path;

fn sense(host: &mut Host, port: u32) -> Result<u32, u8> {
    match host.immediate("SENSE_PORT", 0, port, 0) {
        0 => Ok(host.register(HCR + 0x10)),
        status => Err(status),
    }
}

#[test]
fn sensing_can_be_slow_or_fail() {
    let mut host = Host::new("link=eth,sense=300");
    host.start_firmware();
    host.run(1000);
    assert_eq!(sense(&mut host, 1), Ok(0));
    host.run(290);
    assert_eq!(sense(&mut host, 1), Ok(0));
    host.run(10);
    assert_eq!([sense(&mut host, 1), sense(&mut host, 2)], [Ok(2), Ok(0)]);
    host.card.inject("sense=fails".parse().unwrap());
    assert_eq!([sense(&mut host, 1), sense(&mut host, 1)], [Err(1); 2]);
}

#[test]
fn a_connectx_2_senses_without_saying_so() {
    for (card, reports) in [("cx2", 0), ("cx3", 1)] {
        let mut host = Host::new(&format!("link=eth,card={card}"));
        host.start_firmware();
        assert_eq!(dev_cap::FLAGS.get(&host.ok("QUERY_DEV_CAP", 0, &[])) >> 55 & 1, reports);
        assert_eq!(sense(&mut host, 1), Ok(2));
    }
}

#[test]
fn a_card_with_one_port_refuses_the_second() {
    let mut host = Host::new("ports=1");
    host.open();
    assert_eq!(dev_cap::PORTS.get(&host.ok("QUERY_DEV_CAP", 0, &[])), 1);
    let get = [smp::BASE_VERSION, smp::CLASS, smp::CLASS_VERSION, smp::METHOD].map(|field| (field, 1));
    let mad = host.ok("MAD_IFC", 1, &build(smp::SIZE, &[&get[..], &[(smp::ATTRIBUTE, 0x11)]].concat()));
    assert_eq!(node_info::PORTS.get(smp::DATA.bytes(&mad)), 1);
    for name in ["QUERY_PORT", "SENSE_PORT", "SET_PORT", "INIT_PORT", "MAD_IFC"] {
        assert_ne!(host.command(name, 0, 2, &[]), 0, "{name}");
        host.broke("object-number", None);
    }
    let (cq, qp) = (host.cq(&[]), host.qp_buffer());
    assert_eq!(host.modify("RST2INIT_QP", &qp, &cq, &[]), 0);
    assert_ne!(host.modify("INIT2RTR_QP", &qp, &cq, &[(of_path(path::PORT), 1)]), 0);
    host.broke("field-range", Some(&of_path(path::PORT).name()));
    host.ok("INIT_PORT", 1, &[]);
    host.run(20);
    assert_eq!(port_info::STATE.get(&host.port_info(1, &[]).1), 2);
}

#[test]
fn the_semaphore_reads_all_ones_until_the_card_is_awake() {
    let mut host = Host::new("wake=500");
    for _ in 0..2 {
        host.run(499);
        assert_eq!(host.register(SEMAPHORE), u32::MAX);
        host.run(1);
        assert_eq!([host.register(SEMAPHORE), host.register(SEMAPHORE)], [0, 1]);
        host.card.reset();
        host.restart();
    }
}

#[test]
fn a_prompt_card_falls_silent_as_its_reset_is_written() {
    let host = Host::new("silence=prompt");
    host.card.bar_write(0, 0xf0010, &1_u32.to_be_bytes());
    let mut vendor = [0; 2];
    host.card.config_read(0, &mut vendor);
    assert_eq!(vendor, [0xff; 2]);
}

#[test]
fn each_request_is_announced_read_and_acknowledged() {
    let mut host = Host::new("request=join,request=leave,request=unknown");
    host.open();
    assert_eq!((host.events(event::OP_REQUIRED).len(), host.card.census().requests_waiting), (3, 3));
    assert_ne!(host.immediate("GET_OP_REQ", 1, 0, 0), 0);
    host.broke("command-order", None);

    let join = host.ok("GET_OP_REQ", 0, &[]);
    assert_eq!([op_request::TYPE, op_request::REMOVE].map(|field| field.get(&join)), [0x26, 0]);
    assert!(!host.card.census().firmware_has_joined);
    let mut entry = build(0x24, &[(mcg::PROTOCOL, op_request::PROTOCOL.get(&join)), (mcg::MEMBER_COUNT, 1)]);
    entry[0x10..].copy_from_slice(&join[0x30..0x44]);
    assert_eq!(host.command("MGID_HASH", 1, 0, op_request::GID.bytes(&join)), 0);
    host.ok("WRITE_MCG", host.register(HCR + 0x10), &entry);
    assert!(host.card.census().firmware_has_joined);
    assert_eq!(host.immediate("GET_OP_REQ", 1, op_request::TOKEN.get32(&join) << 16, 0), 0);

    assert!(op_request::REMOVE.is_set(&host.ok("GET_OP_REQ", 0, &[])));
    assert_eq!(host.immediate("GET_OP_REQ", 1, 0, 0), 0);
    assert_ne!(op_request::TYPE.get(&host.ok("GET_OP_REQ", 0, &[])), 0x26);
    assert_eq!(host.immediate("GET_OP_REQ", 1, 22, 0), 0);
    let census = host.card.census();
    assert_eq!([census.requests_waiting, census.requests_done, census.requests_refused], [0, 2, 1]);
    assert_ne!(host.immediate("GET_OP_REQ", 0, 0, 0), 0);
    host.broke("command-order", None);
}

#[test]
fn a_replay_takes_a_request_that_it_saw_no_event_for() {
    let mut host = Host::new("request=join");
    let replay = Mutex::new(Replay::new(&Options::default()));
    let statuses = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&statuses);
    host.card.observe(Some(Box::new(move |event| {
        if let Event::Command { opcode, op_modifier, in_modifier, in_param, mailbox, .. } = *event {
            let verdict = replay.lock().unwrap().run(opcode, (op_modifier, in_modifier), in_param, mailbox);
            seen.lock().unwrap().push(verdict.status);
        }
    })));
    host.open();
    host.ok("GET_OP_REQ", 0, &[]);
    assert_eq!(host.immediate("GET_OP_REQ", 1, 0, 0), 0);
    assert_eq!(statuses.lock().unwrap().last_chunk(), Some(&[0, 0]));
}

#[test]
fn heat_and_cables_are_reported_to_a_driver_that_asks() {
    for (asks, subtypes) in [(0, &[][..]), (1, &[1, 2])] {
        let mut host = Host::new("overheat=now,bad-cable=2,unsupported-cable=now");
        host.start_firmware();
        host.map_icm();
        host.ok("INIT_HCA", 0, &Host::profile(&[(init_hca::RECOVERABLE_ERROR_EVENT, asks)]));
        host.create_eq();
        let [heat] = &host.events(event::FATAL_WARNING)[..] else { panic!("one warning is due") };
        assert!(heat_event::TEMPERATURE.get(heat) > heat_event::THRESHOLD.get(heat));
        let cables = host.events(event::RECOVERABLE_ERROR);
        assert_eq!(cables.iter().map(|entry| eqe::SUBTYPE.get(entry)).collect::<Vec<_>>(), subtypes);
        assert!(cables.first().is_none_or(|bad| cable_event::PORT.get(bad) == 2));
    }
}

#[test]
fn a_fatal_error_in_the_options_outlasts_the_first_reset() {
    let mut host = Host::new("fatal=now");
    host.card.reset();
    host.restart();
    host.start_firmware();
    host.map_icm();
    assert_eq!(host.register(0x1f020), 0);
    host.ok("INIT_HCA", 0, &Host::profile(&[]));
    assert_ne!(host.register(0x1f020), 0);
    host.card.reset();
    host.restart();
    host.open();
}

#[test]
fn a_flap_and_a_restart_in_the_options_wait_for_an_active_port() {
    let count = |options, kind, subtype| {
        let host = Host::active(options);
        host.run(20);
        host.events(kind).iter().filter(|entry| eqe::SUBTYPE.get(entry) == subtype).count()
    };
    assert_eq!(["", "flap=1"].map(|options| count(options, event::PORT_CHANGE, 1)), [0, 2]);
    assert_eq!(["", "restart=manager"].map(|options| count(options, event::MANAGEMENT_CHANGE, 0x15)), [2, 4]);
}

#[test]
fn a_fault_that_would_do_nothing_is_refused() {
    for (options, cause) in [
        ("restart=manager", "`manager=on`"),
        ("flap=1,cable=off", "`cable=on`"),
        ("ports=1,flap=2", "`ports=2`"),
        ("ports=1,bad-cable=2", "`ports=2`"),
        ("ports=1,port2=eth", "`ports=2`"),
        ("card=cx3,unsupported-cable=now", "`card=cx3pro`"),
        ("clock=virtual,doorbells=memory,loss=5", "`doorbells=mmio`"),
        ("map=1,map=2", "twice"),
        ("corrupt=cqe,corrupt=cqe@2", "twice"),
        ("fail=NOP,hang=NOP", "twice"),
    ] {
        let message = options.parse::<Options>().unwrap_err().to_string();
        assert!(message.contains(cause), "{options}: {message}");
    }
    for fault in ["msix=off", "reset=fails", "alloc=1"] {
        assert!(fault.parse::<Options>().unwrap().check_served(None).is_err());
        assert!(Options::default().check_served(fault.parse().ok()).is_err());
    }
    assert_eq!("map=1,corrupt=cqe,corrupt=eqe".parse::<Options>().unwrap().check_served(None), Ok(()));
}
