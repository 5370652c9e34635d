//! `share`, `status`, `xrc --processes`, and the other commands as clients.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::lab::{Lab, PROGRAM, Process, assert_has, assert_refused, json, listen};

pub fn share(lab: &Lab, socket: &str, flags: &str) -> Process {
    let mut owner = lab.start(&format!("share --socket {socket} {flags}"));
    owner.await_output("sharing:");
    owner
}

#[track_caller]
fn end(owner: Process) {
    let run = owner.interrupt();
    assert_eq!(run.status, Some(0), "{}", run.err);
}

/// The first status in which the owner at `s` has so many clients, each with objects.
#[track_caller]
fn status_with(lab: &Lab, count: usize) -> Value {
    let start = Instant::now();
    loop {
        let status = lab.run("status --socket s --json").json();
        let clients = status["clients"].as_array().unwrap();
        if clients.len() == count && clients.iter().all(|client| client["objects"].as_u64() > Some(5)) {
            return status;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "{status:#}");
    }
}

fn pids(list: &Value) -> BTreeSet<u64> {
    list.as_array().unwrap().iter().map(|entry| entry["pid"].as_u64().unwrap()).collect()
}

#[test]
fn xrc_deals_its_srqs_to_processes_and_starts_an_owner_itself() {
    let report = json("xrc -d model --processes 8 --srqs 20 --messages 4000 --lid 1");
    assert_eq!(
        ["sent", "received", "misrouted", "corrupt"].map(|key| report[key].as_u64()),
        [4000, 4000, 0, 0].map(Some)
    );
    assert_eq!(pids(&report["srqs"]).len(), 8);
    assert!(report["srqs"].as_array().unwrap().iter().all(|srq| srq["received"] == 200));
    assert_refused("xrc -d model --processes 17", 2, "raise --srqs");
}

#[test]
fn each_job_runs_as_a_client_and_leaves_nothing() {
    let lab = Lab::new();
    let owner = share(&lab, "s", "-d model");
    let first = status_with(&lab, 0);
    let report = lab.run("xrc -d shared:s --processes 2 --messages 500 --lid 5 --json").json();
    assert_eq!(
        (&report["model"], &report["activation"], &report["received"]),
        (&true.into(), &"owner".into(), &500.into())
    );
    let port = &lab.run("info -d shared:s --json").json()["ports"][0];
    let guid = u64::from_str_radix(&port["port_guid"].as_str().unwrap().replace(':', ""), 16).unwrap();
    assert_eq!([&report["lid"], &port["port_lid"]], [guid % 0xbfff + 1; 2]);
    lab.run("bench write_lat -d shared:s --loopback -c XRC -n 20").output();
    lab.run("scale -d shared:s --peers 2 --receivers 2").output();
    let last = status_with(&lab, 0);
    assert_eq!([&last["objects"], &last["pinned_bytes"]], [&first["objects"], &first["pinned_bytes"]]);
    end(owner);
    assert!(!lab.path("s").exists());
}

#[test]
fn clients_of_two_served_cards_play_each_other() {
    let lab = Lab::new();
    lab.with_cards("", || {
        let owners = [share(&lab, "s", "-d unix:a --lid 3"), share(&lab, "t", "-d unix:b")];
        for job in ["pingpong -n 20 -e", "bench send_bw -c XRC -n 50"] {
            let port = listen().1;
            let server = lab.start(&format!("{job} -d shared:s -p {port}"));
            lab.run(&format!("{job} -d shared:t -p {port} 127.0.0.1")).output();
            server.finish().output();
        }
        owners.into_iter().for_each(end);
    });
}

#[test]
fn a_managers_lid_wins_and_clients_ask_it_for_paths() {
    let lab = Lab::new();
    let owner = share(&lab, "s", "-d model:manager=on --lid 77");
    let paths = [(); 2].map(|()| lab.start("path -d shared:s --json")).map(|client| client.finish().json());
    assert!(paths[0] == paths[1] && paths[0]["slid"].is_u64(), "{paths:?}");
    assert_eq!(lab.run("xrc -d shared:s --messages 9 --json").json()["activation"], "subnet_manager");
    end(owner);
}

#[test]
fn the_owners_addresses_and_profile_are_its_clients() {
    let lab = Lab::new();
    let owner = share(&lab, "s", "-d model:link=eth --address 10.0.0.1 --vlan 5 --srqs 20");
    let xrc = |flags| lab.run(&format!("xrc -d shared:s --messages 9 {flags}"));
    assert_eq!(xrc("--address 10.0.0.1 --vlan 5 --json").json()["vlan"], 5);
    xrc("--address 10.0.0.2").assert_fails(1, "belongs to the card's owner");
    xrc("--srqs 100").assert_fails(1, "out of SRQ numbers");
    xrc("--trace t").assert_fails(2, "--trace is for the card's owner");
    for command in ["boot", "selftest", "dump"] {
        lab.run(&format!("{command} -d shared:s")).assert_fails(1, "end its owner first");
    }
    end(owner);
}

#[test]
fn a_killed_receiver_is_named_and_leaves_nothing() {
    let lab = Lab::new();
    let owner = share(&lab, "s", "-d model --lid 1");
    let job = lab.start("xrc -d shared:s --processes 3 --messages 4000000000");
    let status = status_with(&lab, 4);
    assert_has(
        &lab.run("status -d shared:s").output(),
        &["a software model", &format!("{} mlx4ctl", job.id())],
    );
    let victim = *pids(&status["clients"]).iter().find(|&&pid| pid != u64::from(job.id())).unwrap();
    kill(Pid::from_raw(victim as i32), Signal::SIGKILL).unwrap();
    job.finish().assert_fails(1, &format!("receiver process {victim} has died"));
    let last = status_with(&lab, 0);
    assert_eq!([&last["objects"], &last["pinned_bytes"]], [0, 0]);
    end(owner);
}

#[test]
fn a_killed_owner_ends_its_clients_and_makes_way_for_the_next() {
    let lab = Lab::new();
    let owner = share(&lab, "s", "-d model --lid 1");
    lab.run("share -d model --socket s").assert_fails(1, &format!("process {} already shares", owner.id()));
    let job = lab.start("xrc -d shared:s --messages 4000000000");
    status_with(&lab, 1);
    owner.signal(Signal::SIGKILL);
    job.finish().assert_fails(1, "owner has gone");
    drop(owner);
    lab.run("status --socket s").assert_fails(1, "mlx4ctl share --socket s");
    end(share(&lab, "s", "-d model"));
}

#[test]
fn a_crashed_card_ends_its_owner_and_its_clients_with_the_cause() {
    let lab = Lab::new();
    lab.with_cards("", || {
        let owners = [share(&lab, "s", "-d unix:a --lid 1"), share(&lab, "t", "-d unix:b --lid 2")];
        let job = lab.start("xrc -d shared:s --messages 4000000000");
        status_with(&lab, 1);
        lab.run("model inject --socket a fatal=now").output();
        let [crashed, other] = owners;
        [job, crashed].into_iter().for_each(|process| process.finish().assert_fails(1, "fatal error"));
        end(other);
    });
}

#[test]
fn the_host_commands_know_a_cards_owner() {
    let (lab, host) = (Lab::new(), crate::host::Host::new("vfio-pci"));
    let owner = share(&lab, "mlx4-vfio/0000:03:00.0.sock", "-d model");
    let run = |arguments: &str| {
        let mut command = Command::new(PROGRAM);
        command.env("XDG_RUNTIME_DIR", lab.path(""));
        lab.spawn(&mut command, &format!("{arguments} --root {}", host.root().display())).finish()
    };
    let sharing = format!("process {} shares it", owner.id());
    run("unbind 03:00.0").assert_fails(1, &sharing);
    assert_has(&run("bind 03:00.0").output(), &[&sharing]);
    assert_has(&run("doctor 03:00.0").out, &[&sharing]);
    end(owner);
}

#[test]
fn what_cannot_be_shared_is_refused() {
    assert_refused("share -d model:clock=virtual --socket s", 1, "real time");
    assert_refused("share -d shared:s", 1, "already has an owner");
    assert_refused("share -d model --socket s --user no-such-user", 2, "there is no user");
    assert_refused("share -d model:link=eth --socket s --lid 1", 1, "--lid is for InfiniBand");
}
