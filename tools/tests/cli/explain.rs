//! `mlx4ctl explain`, on every kind of file that the command writes.

use crate::lab::{Lab, assert_has, fixture, project_file};

const MODEL: &str = "-d model:clock=virtual";

#[test]
fn a_dump_says_what_went_wrong_and_what_to_try() {
    let lab = Lab::new();
    for (fault, parts) in [
        (
            "loss=100",
            &[
                "is in the error state",
                "a send of QP 0x208 failed with transport retries",
                "send_retries_exceeded = 0x1",
            ][..],
        ),
        ("hang=RUN_FW", &["RUN_FW (0x0) got no reply", "mlx4ctl selftest"]),
        ("fail=INIT_HCA:3", &["INIT_HCA (0x0) failed with status 0x03: bad parameter", "--like-linux"]),
        ("fatal=now", &["The firmware has crashed", "probably 2.42.5000"]),
        ("interrupts=lost", &["Next: Check the host's interrupt remapping"]),
        ("cable=off", &["Port 1 has no link", "No port is ACTIVE"]),
    ] {
        let failed = lab.run(&format!("xrc {MODEL},{fault} --senders 1 --srqs 1 --dump d"));
        assert_has(&failed.err, &["`mlx4ctl explain d` reads it"]);
        let out = lab.run("explain d").output();
        assert_has(&out, &["d is a dump.", "not a card", "Next:"]);
        assert_has(&out, parts);
    }
    lab.run(&format!("dump {MODEL},card=cx3 well")).output();
    assert_has(&lab.run("explain well").output(), &["Nothing in it needs mending"]);
    assert_has(
        &lab.run("explain well d").output(),
        &["versions firmware: 2.11.500 | 2.42.5000", "port-info 0x1 state: "],
    );
    assert_has(&lab.run("explain d d").output(), &["They do not differ"]);
}

#[test]
fn a_selftest_finds_the_way_round_lost_interrupts() {
    let lab = Lab::new();
    let run = lab.run(&format!("selftest {MODEL},interrupts=lost -r lost"));
    assert_has(&run.out, &["FAILED boot reset-reopen", "ok boot no-interrupts", "ok scenario xrc-routing"]);
    assert_has(&lab.run("explain lost").output(), &["Not every way of booting works. Use --no-interrupts."]);
    lab.write("good", fixture("selftest-1.json"));
    assert_has(
        &lab.run("explain good lost").output(),
        &["boot reset-soft: passed: firmware 2.42.5000 runs | failed: "],
    );
    lab.write("hung", fixture("selftest-1.json").replacen("\"passed\"", "\"running\"", 1));
    assert_has(&lab.run("explain hung").output(), &["It stops in boot reset-reopen", "--trace"]);
}

#[test]
fn every_other_file_is_read_and_compared() {
    let lab = Lab::new();
    ["dump-1.json", "trace-1.jsonl", "bandwidth-1.json", "latency-1.json", "scale-1.json"]
        .iter()
        .for_each(|name| lab.write(name, fixture(name)));
    lab.write("golden", project_file("docs/golden.json"));
    lab.write("printed", lab.run(&format!("xrc {MODEL} --messages 9 --pcap capture --json")).output());
    lab.write("sheet", lab.run("report latency-1.json --csv").output());
    lab.write("log", lab.run(&format!("boot {MODEL},hang=INIT_HCA --trace hung")).err);
    ["report latency-1.json", "man pages"].iter().for_each(|command| drop(lab.run(command).output()));
    for (name, parts) in [
        ("dump-1.json", ["a dump", "Port 1 is INIT"]),
        ("trace-1.jsonl", ["a trace", "commands ran on the model"]),
        ("hung", ["INIT_HCA (0x0) got no reply", "to end was map-icm"]),
        ("bandwidth-1.json", ["Send BW Test over UD", "Run it on a card"]),
        ("scale-1.json", ["a file of results", "RC against XRC"]),
        ("golden", ["golden structures", "send-wqe: The XRC send"]),
        ("printed", ["`xrc --json`", "received: 9"]),
        ("capture", ["a packet capture", "XRC send: 25"]),
        ("sheet", ["a sheet of results", "Send_Latency_Test"]),
        ("mlx4-plots/latency.svg", ["a plot", "Typical latency"]),
        ("pages/mlx4ctl.1", ["a man page", "man -l"]),
        ("log", ["a log", "error: bring-up stopped"]),
    ] {
        assert_has(&lab.run(&format!("explain {name}")).output(), &parts);
    }
    assert_has(
        &lab.run("explain trace-1.jsonl hung").output(),
        &["last stage: ports | map-icm", "SW2HW_SRQ/xrc (issued): yes | no"],
    );
    lab.write("wider.json", fixture("latency-1.json").replace("\"Mtu\": 2048", "\"Mtu\": 4096"));
    assert_has(
        &lab.run("explain latency-1.json wider.json").output(),
        &["differ in Mtu (4096 against 2048)"],
    );
    assert_has(&lab.run("explain golden hung").output(), &["of two kinds"]);
    assert_has(&lab.start("explain -").with_input(fixture("trace-1.jsonl")).output(), &["a trace"]);

    for (text, cause) in
        [(&fixture("dump-1.json")[..900], "cut short"), ("Dear Sir,", "no file that mlx4ctl writes")]
    {
        lab.write("bad", text);
        lab.run("explain bad").assert_fails(1, cause);
    }
}
