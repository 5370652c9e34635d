//! `boot`, `cmd`, `dump`, `selftest`, and the manual.

use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::lab::{Lab, PROGRAM, assert_has, assert_refused, json, run};

const MODEL: &str = "-d model:clock=virtual";

fn saved(lab: &Lab, name: &str) -> Value {
    serde_json::from_str(&lab.read(name)).unwrap()
}

fn records<'a>(dump: &'a Value, kind: &str) -> Vec<&'a Value> {
    dump["card"]["records"].as_array().unwrap().iter().filter(|record| record["kind"] == kind).collect()
}

#[test]
fn boot_shows_as_much_as_its_stages_found() {
    let whole = run(&format!("boot {MODEL},timing=real")).output();
    assert_has(
        &whole,
        &[
            "run-firmware 26",
            "ports",
            "QUERY_FW pages = 0x606 (6168 KiB)",
            "(RC UC UD XRC",
            "QPC 0x100200000 2048 256 512 KiB",
        ],
    );
    let part = json(&format!("boot {MODEL} --stop-after run-firmware"));
    assert_eq!([&part["stages"][2]["stage"], &part["query_fw"][0]["value"]], ["run-firmware", "0x606"]);
    assert!(part["stages"][3].is_null() && part["query_dev_cap"].is_null() && part["icm"][0].is_null());

    let failed = run(&format!("boot {MODEL},fail=INIT_HCA"));
    failed.assert_fails(1, "stopped at stage init-hca");
    assert!(
        failed.out.contains("map-icm")
            && failed.out.contains("QUERY_DEV_CAP")
            && !failed.out.contains("init-hca")
    );
    assert_refused("boot -d model --stop-after lunch", 2, "query-capabilities");
}

#[test]
fn cmd_boots_firmware_by_hand() {
    let lab = Lab::new();
    let script = "alloc 0x800000\r\nmap_fa 1 bus_address=$ log_pages=11  # 8 MiB\r\n\r\n0xff6\r\nsleep 5\r\nQUERY_PORT 2\r\nhelp MAP_FA\r\nquit\r\nNOP";
    lab.write("script", script);
    let output = lab.run(&format!("cmd {MODEL} --stop-after reset -f script")).output();
    assert_has(
        &output,
        &[
            "MAP_FA: ok",
            "RUN_FW: ok",
            "QUERY_PORT: ok infiniband = 0x1",
            "MAP_FA is 0xfff, and takes icm_address",
        ],
    );
    assert!(!output.contains("NOP"));
    assert_eq!(lab.start(&format!("cmd {MODEL} --stop-after reset")).with_input(script).output(), output);

    let port_info = "MAD_IFC 1 op=3 base_version=1 class=1 class_version=1 method=1 attribute=0x15";
    assert_has(
        &lab.start(&format!("cmd {MODEL}")).with_input(port_info).output(),
        &["port_info.mtu_cap = 0x5 (4 KiB)"],
    );
    let early = lab.run(&format!("cmd {MODEL} --stop-after reset QUERY_DEV_CAP"));
    early.assert_fails(1, "line 1, \"QUERY_DEV_CAP\": QUERY_DEV_CAP (0x0) failed with status 0x04");
    assert_has(&early.err, &["RUN_FW must come first (see docs/hw-notes.md#commands)"]);
}

#[test]
fn cmd_runs_nothing_of_a_script_that_is_wrong_or_could_write_flash() {
    for (line, cause) in [
        ("ACCESS_REG", "can write flash"),
        ("0x2e", "ACCESS_MEM can write flash"),
        ("0x777", "might write flash"),
        ("MAD_IFC 1 class=0x0a", "vendor MADs"),
        ("MAD_IFC 1 class=1 attribute=0xff50", "vendor MADs"),
        ("MAD_IFC 1 param=0x200000", "vendor MADs"),
        ("MOD_STAT_CFG op=1", "settings to flash"),
        ("MOD_STAT_CFG hex=0000000001", "settings to flash"),
        ("QUERY_ALL", "there is no command"),
        ("SW2HW_CQ 128 colour=1", "no field \"colour\""),
        ("SW2HW_CQ 128 log_size=32", "32 does not fit in log_size"),
        ("MAP_FA 1 bus_address=0x1234", "does not fit in bus_address"),
        ("NOP 1 2", "second modifier"),
        ("NOP -1", "not a number"),
    ] {
        let run = Lab::new().start(&format!("cmd {MODEL}")).with_input(format!("NOP\n{line}"));
        run.assert_fails(1, cause);
        assert!(run.out.is_empty() && run.err.contains("line 2"), "{run:?}");
    }
}

#[test]
fn dump_has_every_part() {
    let lab = Lab::new();
    assert_eq!(lab.run(&format!("dump {MODEL} --like-linux d")).output(), "wrote d\n");
    let dump = saved(&lab, "d");
    assert_eq!([&dump["format"], &dump["versions"]["firmware"]], ["mlx4-dump", "2.42.5000"]);
    assert_eq!(
        [&dump["card"]["error_buffer"][15], &dump["card"]["pci"]["uncorrectable_errors"]],
        ["00000000", "0x0"]
    );
    assert!(dump["card"]["iova_map"][0]["bytes"].is_u64() && dump["last_events"][127]["event"] == "reply");
    let counts = ["eq", "cq", "qp", "mpt", "port-info", "port-counters", "traffic", "transport-counters"]
        .map(|kind| records(&dump, kind).len());
    assert_eq!(counts, [4, 1, 4, 4, 2, 2, 2, 1]);
    lab.run(&format!("dump {MODEL} no/such/place")).assert_fails(1, "cannot write no/such/place");
}

#[test]
fn a_failed_run_dumps_its_queues_as_they_were() {
    let lab = Lab::new();
    let failed = lab.run(&format!("xrc {MODEL},loss=100 --senders 1 --srqs 2 --dump d"));
    failed.assert_fails(1, "retries exceeded");
    assert_has(&failed.err, &["note: d has the card's state"]);
    let dump = saved(&lab, "d");
    assert_eq!(
        [&records(&dump, "qp")[0]["fields"]["state"], &records(&dump, "qp")[1]["fields"]["state"]],
        ["0x6", "0x3"]
    );
    assert_eq!(records(&dump, "transport-counters")[0]["fields"]["send_retries_exceeded"], "0x1");
    let ring = records(&dump, "cq")[1]["ring"].as_array().unwrap().iter().map(|line| line.as_str().unwrap());
    let entries =
        lab.start("decode cqe --entry-bytes 64").with_input(ring.collect::<Vec<_>>().join("\n")).output();
    assert_has(&entries, &["syndrome = 0x15 (transport retries exceeded"]);

    lab.run(&format!("info {MODEL},hang=RUN_FW --dump d")).assert_fails(1, "RUN_FW");
    let events = saved(&lab, "d")["last_events"].take();
    let mut commands = events.as_array().unwrap().iter().filter_map(|event| event["name"].as_str());
    assert_eq!(commands.next_back(), Some("RUN_FW"));
}

#[test]
fn sigusr1_dumps_a_run_and_lets_it_go_on() {
    let (lab, mut command) = (Lab::new(), Command::new(PROGRAM));
    command.env("RUST_LOG", "mlx4_vfio=trace");
    let mut process = lab.spawn(&mut command, &format!("xrc {MODEL} --messages 4000000000 --dump d"));
    process.await_log("HW2SW_SRQ");
    process.signal(Signal::SIGUSR1);
    process.await_log("note: d has");
    process.interrupt().assert_fails(1, "interrupted");
    let dump = saved(&lab, "d");
    assert_eq!((dump["reason"].as_str(), records(&dump, "qp").len()), (Some("SIGUSR1"), 8));
}

fn selftest(flags: &str) -> (Option<i32>, Vec<Value>) {
    let lab = Lab::new();
    let status = lab.run(&format!("selftest -r r {MODEL}{flags}")).status;
    (status, saved(&lab, "r")["steps"].as_array().unwrap().clone())
}

fn names<'a>(steps: &'a [Value], key: &str, value: &str) -> Vec<&'a str> {
    steps.iter().filter(|step| step[key] == value).map(|step| step["name"].as_str().unwrap()).collect()
}

#[test]
fn selftest_has_a_probe_for_every_doubt() {
    let mut steps = Vec::new();
    for (card, skipped) in
        [("card=cx2,loopback=forced", &["roce-steering"][..]), ("link=eth", &["self-activation"])]
    {
        let (status, more) = selftest(&format!(",{card} --risky"));
        assert_eq!((status, &names(&more, "verdict", "skipped")[..]), (Some(0), skipped), "{more:#?}");
        steps.extend(more);
    }
    assert_has(
        &Value::from(&steps[..]).to_string(),
        &["with the force-loopback bit succeeds", "names the right SRQ", "from port 1 to port 2 succeeds"],
    );

    let notes = include_str!("../../../docs/hw-notes.md");
    let rows =
        notes.split("## Open doubts").nth(1).unwrap().lines().filter(|line| line.starts_with("| ")).skip(1);
    let cited: Vec<Vec<_>> =
        rows.map(|row| row.rsplit('|').nth(1).unwrap().split('`').skip(1).step_by(2).collect()).collect();
    assert!(cited.iter().all(|probes| !probes.is_empty()), "a doubt has no probe");
    let (cited, run) = (cited.concat(), names(&steps, "verdict", "passed"));
    assert!(cited.iter().all(|name| run.contains(name)), "{cited:?}");
    assert!(names(&steps, "part", "probe").iter().all(|name| cited.contains(name)), "{cited:?}");
}

#[test]
fn selftest_says_what_failed_and_goes_on() {
    let (status, steps) = selftest(",reset=fails,hang=RUN_FW");
    assert_eq!(
        (status, names(&steps, "verdict", "failed")),
        (Some(1), vec!["reset-reopen", "reset-function"])
    );
    assert_eq!(
        names(&steps, "verdict", "skipped"),
        ["roce-steering", "xrc-to-plain-srq", "srqn-beyond-table", "function-reset"]
    );

    let (status, steps) = selftest(",bus=dead");
    assert_eq!(
        (status, names(&steps, "verdict", "failed").len(), names(&steps, "verdict", "passed").len()),
        (Some(1), 6, 0)
    );
    run(&format!("selftest {MODEL} -r no/such/place")).assert_fails(1, "cannot write no/such/place");
}

#[test]
fn info_shows_what_each_port_supports() {
    let info = json(&format!("info {MODEL},port2=eth --wait 0"));
    assert_eq!([&info["ports"][0]["supports"], &info["ports"][1]["supports"]], ["InfiniBand", "Ethernet"]);
}

#[test]
fn every_subcommand_has_an_example_a_man_page_and_completions() {
    let lab = Lab::new();
    lab.run("man pages").output();
    let script = lab.run("completions bash").output();
    let pages = std::fs::read_dir(lab.path("pages"))
        .unwrap()
        .map(|page| page.unwrap().file_name().into_string().unwrap());
    let commands: Vec<_> = pages
        .filter_map(|page| Some(page.strip_prefix("mlx4ctl-")?.strip_suffix(".1")?.replace('-', " ")))
        .collect();
    assert!(commands.len() >= 26, "{commands:?}");
    for command in commands {
        let help = lab.run(&format!("{command} --help")).output();
        let example = help.lines().find(|line| line.starts_with("Example: "));
        assert!(example.is_some_and(|line| line.contains(&format!("mlx4ctl {command}"))), "{help}");
        assert!(script.contains(command.rsplit(' ').next().unwrap()));
    }
    lab.write("file", "");
    lab.run("man file").assert_fails(1, "cannot write to file");
    assert_refused("completions dos", 2, "bash");
}
