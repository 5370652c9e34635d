//! The command as its users run it, on the model.

use std::process::Command;

use serde_json::Value;

use crate::lab::{Lab, PROGRAM, Run, assert_refused, json, run};

#[track_caller]
fn assert_delivered(report: &Value, messages: u64) {
    let counts = ["sent", "received", "misrouted", "corrupt"].map(|key| report[key].as_u64().unwrap());
    assert_eq!(counts, [messages, messages, 0, 0]);
    let per_srq = report["srqs"].as_array().unwrap().iter().map(|srq| srq["received"].as_u64().unwrap());
    assert_eq!(per_srq.sum::<u64>(), messages);
}

#[test]
fn xrc_on_a_threaded_model_prints_a_summary_that_says_so() {
    let Run { status, out, err } = run("xrc -d model --messages 3200");
    assert_eq!((status, err.as_str()), (Some(0), ""));
    assert!(out.lines().next().unwrap().contains("a software model, not a card"), "{out}");
    for text in
        ["3200 on 16 SRQs, 200 on each", "0 misrouted, 0 corrupt", "16 completions pending", "not a card's"]
    {
        assert!(out.contains(text), "{out}");
    }
}

#[test]
fn xrc_scatters_over_4096_srqs() {
    let report = json("xrc -d model:clock=virtual --senders 8 --srqs 4096 --messages 40960");
    assert_delivered(&report, 40960);
    let srqs = report["srqs"].as_array().unwrap();
    assert!(
        srqs.len() == 4096
            && srqs.iter().all(|srq| srq["received"] == 10 && srq["srqn"] != report["destroyed_srq"]["srqn"])
    );
    assert_eq!((&report["model"], &report["activation"]), (&true.into(), &"ourselves".into()));
}

#[test]
fn xrc_runs_in_every_corner() {
    for (flags, messages) in [
        ("--senders 1 --srqs 1 --size 1 --tx-depth 1 --rx-depth 1", 1),
        ("--senders 1 --srqs 1 --size 1 --tx-depth 1 --rx-depth 1", 100),
        ("--senders 50 --srqs 3 --rx-depth 2", 333),
        ("--senders 9 --srqs 700", 5),
        ("--senders 1 --srqs 40 --tx-depth 7", 1000),
        ("--size 100001 --tx-depth 3 --rx-depth 2 -i 2 --lid 77 --reset soft --no-interrupts", 50),
    ] {
        assert_delivered(
            &json(&format!("xrc -d model:clock=virtual {flags} --messages {messages}")),
            messages,
        );
    }
}

#[test]
fn xrc_runs_on_every_kind_of_card_and_port() {
    for (options, activation) in [
        ("card=cx2", "ourselves"),
        ("card=cx3,timing=real", "ourselves"),
        ("activation=paired", "ourselves"),
        ("loss=5", "ourselves"),
        ("manager=on", "subnet_manager"),
        ("cable=off,loopback=forced", "forced_loopback"),
    ] {
        let report = json(&format!("xrc -d model:clock=virtual,{options} --messages 500"));
        assert_delivered(&report, 500);
        assert_eq!(report["activation"], activation, "{options}");
    }
    assert_refused("xrc -d model:clock=virtual,cable=off", 1, "port 1 has no link");
}

#[test]
fn bad_usage_gives_one_error_and_status_2() {
    for flag in ["senders", "srqs", "messages", "size", "tx-depth", "rx-depth", "lid", "ib-port"] {
        for value in ["0", "-1", "many", "99999999999"] {
            assert_refused(&format!("xrc -d model --{flag}={value}"), 2, &format!("--{flag}"));
        }
    }
    assert_refused("xrc -d model --srqs 20000000", 2, "--srqs");
    assert_refused("xrc -d 3:0", 2, "expected a PCI address");
    assert_refused("info -d model:card=cx9", 2, "cx9");
    assert_refused("info -d model --reset hard", 2, "soft, reopen or function");
}

#[test]
fn a_size_past_the_cards_limit_names_its_flag() {
    for (flags, text) in [
        ("--size 1073741825", "--size is 1073741825, but the card's limit is 1073741824"),
        ("--tx-depth 16352", "--tx-depth is 16352, but the card's limit is 16351"),
        ("--rx-depth 16384", "--rx-depth is 16384, but the card's limit is 16383"),
        ("--srqs 4000000", "--srqs"),
        ("--senders 4194302 --tx-depth 1", "QP count"),
        ("--size 1073741824 --srqs 1000 --rx-depth 1000", "MiB is available"),
        ("-i 3", "a port number must be from 1 to 2, not 3"),
    ] {
        assert_refused(&format!("xrc -d model:clock=virtual {flags}"), 1, text);
    }
}

#[test]
fn a_missing_device_is_one_error() {
    // No host has this domain, or this many cards.
    assert_refused("xrc -d fffffff0:ff:1f.7", 1, "there is no PCI device at fffffff0:ff:1f.7");
    assert_refused("info -d mlx4_99999", 1, "there is no mlx4_99999");
}

#[test]
fn a_failing_card_is_one_error() {
    assert_refused(
        "xrc -d model:clock=virtual,hang=RUN_FW",
        1,
        "stage run-firmware: gave up on the firmware command RUN_FW",
    );
    assert_refused("xrc -d model:clock=virtual,fail=SW2HW_SRQ@3", 1, "SW2HW_SRQ");
}

#[test]
fn ctrl_c_shuts_the_card_down() {
    let (lab, mut command) = (Lab::new(), Command::new(PROGRAM));
    command.env("RUST_LOG", "mlx4_vfio=trace");
    let mut process = lab.spawn(&mut command, "xrc -d model:clock=virtual --messages 4000000000");
    // The further SRQ goes when traffic has begun.
    process.await_log("HW2SW_SRQ");
    let Run { status, err, .. } = process.interrupt();
    assert!(status == Some(1) && err.contains("UNMAP_FA") && err.ends_with("error: interrupted\n"), "{err}");
}

#[test]
fn info_uses_the_names_of_ibv_devinfo() {
    let Run { status, out, .. } = run("info -d model:clock=virtual");
    let lines: Vec<_> =
        out.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert!(status == Some(0) && lines[0].contains("not a card"), "{out}");
    for line in
        ["fw_ver: 2.42.5000", "vendor_id: 0x02c9", "vendor_part_id: 4103", "port: 2", "state: PORT_INIT (2)"]
    {
        assert!(lines.contains(&line.into()), "{line} is not in {out}");
    }
    assert!(!out.contains("max_srq_wr"));

    let info = json("info -v -d model:clock=virtual,card=cx3,cable=off");
    assert_eq!([&info["vendor_part_id"], &info["max_qp_wr"], &info["max_srq_sge"]], [4099, 16351, 31]);
    assert_eq!([&info["ports"][1]["state"], &info["ports"][1]["phys_state"]], ["PORT_DOWN (1)", "Polling"]);
}

#[test]
fn heat_and_bad_cables_are_shown() {
    for (fault, text) in [
        ("overheat=now", "the card is overheating: it is at 112 °C"),
        ("bad-cable=2", "port 2 has a bad cable"),
        ("unsupported-cable=now", "does not support a cable"),
    ] {
        let run = run(&format!("xrc -d model:clock=virtual,{fault} --messages 9"));
        assert!(run.status == Some(0) && run.err.contains(text), "{run:?}");
    }
}
