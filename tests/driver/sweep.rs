//! One whole run, with a fault at each of its steps in turn. `--nocapture` shows how many cases there are.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mlx4_vfio::*;

use crate::bring_up::assert_left_clean;
use crate::rig::{Owner, stepped};

const PATIENCE: Duration = Duration::from_secs(5);
/// The reset, one command's deadline, and the longest other wait.
const LONGEST_RUN: Duration = Duration::from_secs(90);
/// The model's options, and who does the work.
const SET_UPS: [(&str, Role); 4] = [
    ("card=cx3pro", Role::Alone),
    ("card=cx2", Role::Manager),
    ("link=eth", Role::Alone),
    ("card=cx3", Role::Client),
];

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Alone,
    /// Alone, with QP0 and QP1.
    Manager,
    Client,
}

fn next(cq: &mut CompletionQueue) -> Result<Completion> {
    let completion = cq.wait(PATIENCE)?.ok_or_else(|| Error::Invalid("nothing completed".into()))?;
    Ok(completion.status().map(|()| completion)?)
}

/// Makes, uses and drops every kind of object.
fn work(device: &Device) -> Result<()> {
    let (port, pd) = (device.port(1)?, device.protection_domain()?);
    let here = match port.link_layer() {
        LinkLayer::InfiniBand => QpAttributes::default().remote_lid(port.activate(1, PATIENCE)?.lid),
        _ => {
            port.wait_for(PortState::Active, PATIENCE)?;
            port.add_gid(RoceAddress::new(port.gid(0)?, RoceVersion::V2).vlan(5))?;
            QpAttributes::default().global_route(GlobalRoute::to(port.gid(0)?))
        }
    };
    let (mut cq, domain, region) =
        (device.completion_queue(15)?, device.xrc_domain()?, Region::new(&pd, 1 << 20)?);
    let mut owned = domain.owned_srq(&pd, &cq, OwnedSrqConfig::new(2, 8))?;
    let (mut target, mut initiator) =
        (XrcTarget::new(&domain)?, XrcInitiator::new(&pd, &cq, SendQueueConfig::new(2))?);
    target.connect(&here.remote_qpn(initiator.number()))?;
    initiator.connect(&here.remote_qpn(target.number()))?;
    owned.handle().arm_limit(2)?;
    initiator.post(owned.number(), SendRequest::inline(0, b"hello"))?;
    device.sleep(Duration::from_millis(1));
    cq.resize(63)?;
    cq.moderate(1, Duration::ZERO)?;
    for ticket in [next(&mut cq)?, next(&mut cq)?].into_iter().filter_map(Completion::into_ticket) {
        owned.payload(&ticket)?;
        owned.repost(ticket)?;
    }
    owned.handle().query()?;

    let mut srq = Srq::new(&pd, &cq, SrqConfig::new(2))?;
    let mut rc = RcQp::new(&pd, &cq, &srq, SendQueueConfig::new(2).fast_registration(true))?;
    rc.connect(&here.remote_qpn(rc.number()).remote_access(RemoteAccess::WRITE))?;
    let mut fast = FastRegion::new(&pd, 1)?;
    let place = rc.register(0, &mut fast, region.piece(0, 8, RemoteAccess::WRITE))?;
    srq.post(0, &[])?;
    rc.post(SendRequest::inline(0, &[1; 8]).write_to(place).immediate(1))?;
    (0..3).try_for_each(|_| next(&mut cq).map(drop))?;
    rc.query()?;
    rc.flush()?;
    rc.reset()?;

    let mut ud = UdQp::new(&pd, &cq, Receives::own(&cq, 1), SendQueueConfig::new(1))?;
    ud.connect(&QpAttributes::default().qkey(1))?;
    ud.attach(Gid([0xff; 16]))?;
    while device.next_event().is_some() {}
    Ok(())
}

/// Gives the card back, to which only an object that it would not let go of may still tie the client.
fn work_as_client(device: Device) -> (Result<()>, Device) {
    let owner = Owner::of(device);
    let outcome = (|| {
        owner.device.port(1)?.activate(1, PATIENCE)?;
        let client = Device::open(&owner.name())?;
        work(&client).and(client.close())
    })();
    let left = owner.server.status();
    assert!(left.clients.is_empty() && (left.objects > 0 || left.pinned_bytes == 0), "{left:?}");
    (outcome, owner.device)
}

/// Gives the first error, once the card has been seen to be clean.
fn run(locator: &Locator, options: OpenOptions, role: Role) -> Result<()> {
    let card = locator.model().unwrap();
    let (start, management) = (card.now(), role == Role::Manager);
    let outcome = options.management(management).open(locator).and_then(|device| {
        let (outcome, device) =
            if role == Role::Client { work_as_client(device) } else { (work(&device), device) };
        // An object's memory goes with its number, so the driver must still count all that the card has.
        let (held, kept) = (card.census(), device.usage());
        // QP0 and QP1 of each port have fixed numbers, which the driver does not count.
        let special_qps = if management { 4 } else { 0 };
        let pairs = [
            (held.qps, kept.qps + special_qps),
            (held.srqs, kept.srqs),
            (held.cqs, kept.cqs),
            (held.mpts, kept.regions),
        ];
        assert!(pairs.iter().all(|&(held, kept)| held <= kept as usize), "{held:?}, {kept:?}");
        outcome.and(device.close())
    });
    let (time, left) = (card.now() - start, card.census().dma_bytes);
    assert!(time < LONGEST_RUN && left == 0, "{time:?}, {left} bytes left: {outcome:?}");
    outcome
}

/// Also checks that no rule was broken, and that the card is good for another run.
fn run_with(fault: &str, (model, role): (&str, Role)) -> Result<()> {
    let locator = stepped(&format!("{model},{fault}"));
    let outcome = run(&locator, OpenOptions::new(), role);
    if outcome.is_err() {
        run(&locator, OpenOptions::new(), role).unwrap_or_else(|error| panic!("after {fault}: {error}"));
    }
    assert_left_clean(&locator);
    outcome
}

/// Each command of a run, as `NAME@NTH`.
fn commands((model, role): (&str, Role)) -> Vec<(&'static str, u32)> {
    let seen = Arc::new(Mutex::new((Vec::new(), HashMap::new())));
    let log = seen.clone();
    let options = OpenOptions::new().trace(move |event| {
        if let (trace::Event::Command { name, .. }, (all, counts)) = (event, &mut *log.lock().unwrap()) {
            all.push((*name, *counts.entry(*name).and_modify(|count| *count += 1).or_insert(1)));
        }
    });
    run(&stepped(model), options, role).unwrap();
    seen.lock().unwrap().0.clone()
}

#[test]
fn each_command_fails_and_hangs() {
    let (mut cases, mut survived) = (0, Vec::new());
    for set_up in SET_UPS {
        for ((name, nth), kind) in
            commands(set_up).into_iter().flat_map(|step| [(step, "fail"), (step, "hang")])
        {
            let fault = format!("{kind}={name}@{nth}");
            match run_with(&fault, set_up) {
                Ok(()) => survived.push(format!("{kind}={name}")),
                Err(error) => assert!(error.to_string().contains(name), "{fault}: {error}"),
            }
            cases += 1;
        }
    }
    println!("{cases} failed or hung commands, of which {} did not end the run", survived.len());
    // Linux carries on after these too.
    survived.sort();
    survived.dedup();
    assert_eq!(survived, ["fail=MOD_STAT_CFG", "fail=SENSE_PORT"]);
}

#[test]
fn each_dma_buffer_and_mapping_is_refused() {
    let mut cases = 0;
    for (set_up, kind) in SET_UPS.into_iter().flat_map(|set_up| [(set_up, "alloc"), (set_up, "map")]) {
        let mut nth = 1;
        while let Err(error) = run_with(&format!("{kind}={nth}"), set_up) {
            assert!(error.to_string().contains("for DMA failed"), "{kind}={nth}: {error}");
            (cases, nth) = (cases + 1, nth + 1);
        }
        // The run that passed has no such allocation: the fault is still waiting when a second one starts.
        let locator = stepped(&format!("{},{kind}={nth}", set_up.0));
        let [first, second] = [(); 2].map(|()| run(&locator, OpenOptions::new(), set_up.1));
        assert!(first.is_ok() && second.is_err(), "{kind}={nth} was ignored");
    }
    println!("{cases} refused DMA buffers and mappings");
}

/// A driver that has been lied to may break the card's rules, but nothing of its own.
#[test]
fn corrupt_entries_and_replies_are_survived() {
    let seeds = std::env::var("MLX4_FUZZ_SEEDS").map_or(6, |count| count.parse().unwrap());
    let (mut cases, mut noticed) = (0, 0);
    for (what, count) in [("cqe", 6), ("eqe", 4), ("reply", 24)] {
        for (nth, seed) in (1..=count).flat_map(|nth| (0..seeds).map(move |seed| (nth, seed))) {
            let (model, role) = SET_UPS[seed % SET_UPS.len()];
            let options = format!("{model},corrupt={what}@{nth},seed={seed}");
            let outcome = std::panic::catch_unwind(|| run(&stepped(&options), OpenOptions::new(), role));
            noticed += usize::from(outcome.expect(&options).is_err());
            cases += 1;
        }
    }
    println!("{cases} runs with a corrupt entry or reply, of which {noticed} ended in an error");
    assert!(noticed > 0);
}
