//! `mlx4ctl run`, and stock programs under it.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use crate::lab::{Lab, PROGRAM, Process, Run, assert_has};

pub const NOTICE: &str =
    "mlx4ctl: mlx4_0 is a software model, so no rate that the command reports is a card's\n";

/// Cargo has built it for these tests.
pub fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libmlx4_verbs.so")
}

fn with_library(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("MLX4_VERBS_LIBRARY", library()).env_remove("RUST_LOG");
    command
}

/// A script that runs the tests in the background has them ignore SIGINT.
pub fn start(lab: &Lab, flags: &str, script: &str) -> Process {
    lab.spawn(
        with_library("env")
            .args(["--default-signal=INT", PROGRAM, "run"])
            .args(flags.split(' '))
            .args(["--", "sh", "-c", script]),
        "",
    )
}

/// Runs a script that must go well, where only loopback can be reached, and gives its output.
#[track_caller]
pub fn isolated(lab: &Lab, flags: &str, script: &str) -> String {
    let mut command = with_library("unshare");
    command.args([
        "-rn",
        "sh",
        "-c",
        r#"PATH=$PATH:/usr/sbin ip link set lo up && exec "$@""#,
        "sh",
        PROGRAM,
        "run",
    ]);
    let Run { status, out, err } =
        lab.spawn(command.args(flags.split(' ')).args(["--", "sh", "-ec", script]), "").finish();
    assert_eq!(status, Some(0), "{out}{err}");
    out
}

#[test]
fn the_command_has_the_streams_and_the_status() {
    let lab = Lab::new();
    let run = start(&lab, "-d model --lid 7", "cat; cat /sys/class/infiniband/*/ports/1/lid; exit 42")
        .with_input("in\n");
    assert_eq!((run.status, &*run.out, &*run.err), (Some(42), "in\n0x7\n", NOTICE));
    assert_eq!(start(&lab, "-d model --lid 1", "kill -KILL $$").finish().status, Some(137));
}

#[test]
fn signals_are_passed_on_however_many_come() {
    let lab = Lab::new();
    let script = "trap 'echo caught' INT; trap 'exit 5' TERM; echo ready; while :; do sleep 0.05; done";
    let mut process = start(&lab, "-d model --lid 1", script);
    process.await_output("ready");
    for _ in 0..3 {
        process.signal(Signal::SIGINT);
        process.await_output("caught");
    }
    process.signal(Signal::SIGTERM);
    assert_eq!(process.finish().status, Some(5));
}

#[test]
fn every_process_of_the_command_is_a_client_of_one_owner() {
    let lab = Lab::new();
    let script = format!(
        "'{PROGRAM}' xrc --messages 10 >xrc && '{PROGRAM}' run -- cat /sys/class/infiniband/mlx4_0/ports/1/lid"
    );
    let run = start(&lab, "-d model --lid 9 --qps 500 --trace t.jsonl", &script).finish();
    assert_eq!((run.status, &*run.out), (Some(0), "0x9\n"), "{}", run.err);
    assert_has(&lab.read("xrc"), &["shared:"]);
    assert_has(&lab.run("trace show t.jsonl").output(), &["INIT_HCA", "SW2HW_SRQ"]);
}

#[test]
fn it_attaches_to_an_owner_and_leaves_that_its_flags() {
    let lab = Lab::new();
    let mut owner = lab.start("share -d model --socket s --lid 3");
    owner.await_output("sharing:");
    assert_eq!(
        start(&lab, "-d shared:s", "cd /; cat /sys/class/infiniband/mlx4_0/ports/1/lid").finish().out,
        "0x3\n"
    );
    start(&lab, "-d shared:s --qps 5", "true").finish().assert_fails(2, "mlx4ctl share");
    assert_eq!(owner.interrupt().status, Some(0));
}

#[test]
fn a_port_that_stays_down_delays_the_command_only_so_long() {
    let run =
        start(&Lab::new(), "-d model:cable=off --wait 1", "cat /sys/class/infiniband/mlx4_0/ports/1/state")
            .finish();
    assert_eq!((run.status, &*run.out), (Some(0), "1: DOWN\n"));
    assert_has(&run.err, &["port 1 is not ACTIVE after 1 s"]);
}

#[test]
fn what_cannot_work_is_explained() {
    let lab = Lab::new();
    let run = |program: &str| {
        lab.spawn(&mut with_library(PROGRAM), &format!("run -d model --wait 0 -- {program}")).finish()
    };
    run("no-such-program").assert_fails(127, "no program no-such-program");
    lab.write("text", "");
    run("./text").assert_fails(126, "not executable");
    std::fs::copy("/bin/true", lab.path("setuid")).unwrap();
    std::fs::set_permissions(lab.path("setuid"), PermissionsExt::from_mode(0o4755)).unwrap();
    assert_has(&run("./setuid").err, &["it is setuid"]);
    // The loader has no loader of its own.
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let loader = maps.split_whitespace().find(|word| word.contains("/ld-")).unwrap();
    assert_has(&run(&format!("{loader} --version")).err, &["statically linked"]);

    std::fs::create_dir(lab.path("a bin")).unwrap();
    let installed = lab.path("a bin/mlx4ctl");
    assert!(Command::new("cp").args([Path::new(PROGRAM), &installed]).status().unwrap().success());
    let run = || {
        lab.spawn(
            Command::new(&installed).env_remove("MLX4_VERBS_LIBRARY"),
            "run -d model --wait 0 -- ls /sys/class/infiniband",
        )
        .finish()
    };
    run().assert_fails(1, "libmlx4_verbs.so is neither beside");
    std::fs::copy(library(), lab.path("a bin/libmlx4_verbs.so")).unwrap();
    assert_eq!(run().out, "mlx4_0\n");
}

#[test]
fn a_process_that_never_opens_the_device_has_no_thread_and_no_descriptor_more() {
    let (lab, script) = (
        Lab::new(),
        "ls /proc/self/fd; ls /proc/self/task | wc -l; ulimit -n; grep -E 'Sig(Blk|Ign)' /proc/self/status",
    );
    let under = |wrapper: &[&str]| {
        let mut command = with_library("env");
        lab.spawn(command.arg("--ignore-signal=HUP,QUIT").args(wrapper).args(["sh", "-c", script]), "")
            .finish()
            .out
    };
    let alone = under(&[]);
    assert_has(&alone, &["SigIgn"]);
    assert_eq!(under(&[PROGRAM, "run", "-d", "model", "--wait", "0", "--"]), alone);
}

/// `both COMMAND...` runs a server and its client, which meet over TCP. `pair SERVER CLIENT` is for those that meet through
/// the connection manager: nothing shows that such a server listens, so a client that is rejected tries again.
pub const BOTH: &str = r#"port=18000
both() {
    port=$((port + 1))
    timeout 120 "$@" -p $port >server 2>&1 &
    until grep -qs ":$(printf %04X $port) [0:]* 0A" /proc/net/tcp /proc/net/tcp6 || ! kill -0 $!; do sleep 0.02; done
    timeout 120 "$@" -p $port 127.0.0.1 >client 2>&1 && wait $! && ! grep -q 'invalid data' server client || { cat server client; echo "$*"; exit 1; }
}
pair() {
    timeout 120 $1 >server 2>&1 &
    until timeout 120 $2 >client 2>&1; do kill -0 $! || { cat server client >&2; exit 1; }; sleep 0.1; done
    wait $! || { cat server client >&2; exit 1; }
    cat client
}
"#;

#[test]
#[ignore = "needs ibverbs-utils, iproute2 and user namespaces"]
fn rdma_cores_examples_pass() {
    let script = BOTH.to_owned()
        + "ibv_devices; ibv_devinfo -v
        for events in '' -e; do
            for kind in rc uc srq; do both ibv_${kind}_pingpong -c -n 100 -s 9000 $events; done
            both ibv_ud_pingpong -c -n 100 $events
            both ibv_xsrq_pingpong -n 100 -c 1 $events
        done
        both ibv_rc_pingpong -n 100 -t; cat client";
    let out = isolated(&Lab::new(), "-d model --lid 1", &script);
    assert_has(
        &out,
        &[
            "mlx4_0 0002c90300c0de00",
            "PORT_ACTIVE (4)",
            "board_id: MT_",
            "Average receive completion clock cycles",
        ],
    );
    let roce = BOTH.to_owned()
        + "for gid in 0 1; do for kind in rc ud; do both ibv_${kind}_pingpong -c -n 20 -g $gid; done; done";
    isolated(&Lab::new(), "-d model:link=eth", &roce);
}

#[test]
#[ignore = "needs ibverbs-utils"]
fn ibv_asyncwatch_sees_a_port_come_up() {
    let lab = Lab::new();
    let mut watcher = start(&lab, "-d model --wait 0", "exec timeout 120 ibv_asyncwatch");
    watcher.await_output("IBV_EVENT_PORT_ACTIVE (9), port 1");
    watcher.signal(Signal::SIGTERM);
    assert_eq!(watcher.finish().status, Some(143));
}

#[test]
#[ignore = "needs perftest, iproute2 and user namespaces"]
fn perftests_eight_tests_pass_on_each_transport() {
    let mut script = BOTH.to_owned();
    for (operation, transports) in
        [("send", "RC UC UD XRC"), ("write", "RC UC XRC"), ("read", "RC XRC"), ("atomic", "RC XRC")]
    {
        script += &format!(
            "for c in {transports}; do for test in bw lat; do both ib_{operation}_$test -F -c $c -n 50; grep -E '^ *[0-9]+ +50 ' client; done; done\n"
        );
    }
    assert_eq!(isolated(&Lab::new(), "-d model --lid 1", &script).lines().count(), 22);
}
