//! `mlx4ctl bench`, on one modelled card and between two. The guest rig plays it against perftest.

use std::io::{Read, Write};
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::lab::{Lab, PROGRAM, Run, assert_has, assert_refused, json, listen, run};

const TESTS: [&str; 8] =
    ["send_bw", "send_lat", "write_bw", "write_lat", "read_bw", "read_lat", "atomic_bw", "atomic_lat"];
const LOOPBACK: &str = "-d model --loopback --lid 1";

fn sizes(document: &Value) -> Vec<u64> {
    document["sweep"].as_array().unwrap().iter().map(|row| row["MsgSize"].as_u64().unwrap()).collect()
}

#[track_caller]
fn assert_measured(document: &Value, iterations: u64) {
    let row = &document["results"];
    let figure = row["BW_average"].as_f64().or(row["t_typical"].as_f64());
    assert!(figure > Some(0.0) && row["n_iterations"] == iterations, "{document:#}");
    assert_eq!([&document["complete"], &document["model"]], [true, true]);
}

fn every_test_between_two_processes(connection: &str, tests: &[&str]) {
    let lab = Lab::new();
    lab.with_cards("", || {
        for test in tests {
            let command = format!("bench {test} -c {connection} -n 40 --verify --json --reset function");
            let [server, client] = lab.run_both(&command, &command).map(Run::json);
            assert_measured(&client, 40);
            // The server of these two only waits.
            if !matches!(*test, "read_lat" | "atomic_lat") {
                assert_measured(&server, 40);
            }
        }
    });
}

#[test]
fn rc_runs_with_no_subnet_manager() {
    every_test_between_two_processes("RC", &TESTS);
}

#[test]
fn xrc_runs_with_no_subnet_manager() {
    every_test_between_two_processes("XRC", &TESTS);
}

#[test]
fn unreliable_transports_run_with_no_subnet_manager() {
    every_test_between_two_processes("UC", &TESTS[..4]);
    every_test_between_two_processes("UD", &TESTS[..2]);
}

#[test]
fn slow_cards_and_a_late_client_still_meet() {
    let lab = Lab::new();
    lab.with_cards("-o timing=real,activation=paired", || {
        let command = format!("bench send_lat -c XRC -n 20 --json -p {}", listen().1);
        let server = lab.start(&format!("{command} -d unix:a"));
        std::thread::sleep(Duration::from_secs(12));
        assert_measured(&lab.run(&format!("{command} -d unix:b 127.0.0.1")).json(), 20);
        assert_measured(&server.finish().json(), 20);
    });
}

#[test]
fn loopback_prints_perftests_columns_and_marks_each_figure() {
    let out = run("bench send_lat -c XRC --loopback -d model").output();
    assert!(out.lines().next().unwrap().contains("a software model, not a card"), "{out}");
    let heading = "#bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec] t_stdev[usec] \
                   99% percentile[usec] 99.9% percentile[usec] 2 1000 ";
    assert_has(
        &out,
        &["Send Latency Test", "Doorbell : BlueFlame", "Max inline data : 236[B]", heading, "(model) ---"],
    );

    let out = run(&format!("bench read_bw {LOOPBACK} -F -n 10 --report_gbits --no-blueflame --cpu_cycles"))
        .output();
    let heading = "#iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps] CPU[cycles/msg] 65536 10 ";
    assert_has(&out, &["Doorbell : plain", heading]);

    let out = run(&format!("bench write_lat {LOOPBACK} -n 10 -U -H -C")).output();
    assert_has(&out, &["#, cycles 1, ", "t_min[cycles]"]);
    // Nine samples as measured, and seven without the outliers.
    assert_eq!(["\n7, ", "\n9, "].map(|start| out.matches(start).count()), [2, 1]);

    let Run { out, err, .. } = run(&format!("bench write_bw {LOOPBACK} -n 10 --output=message_rate"));
    assert!(out.trim().parse::<f64>().unwrap() > 0.0 && err.contains("not a card's"), "{out} {err}");
}

#[test]
fn the_defaults_are_perftests() {
    for (flags, size, iterations, [tx_depth, rx_depth, cq_mod, inline]) in [
        ("write_bw", 65536, 5000, [128, 512, 1, 0]),
        ("send_bw -s 8K", 8192, 1000, [128, 512, 100, 0]),
        ("send_bw -c UD", 2048, 1000, [128, 1000, 100, 0]),
        ("atomic_bw -n 50", 8, 50, [50, 50, 50, 0]),
        ("write_bw -s 8 -l 10 -n 500", 8, 500, [128, 500, 10, 0]),
        ("write_lat", 2, 1000, [1, 512, 1, 220]),
        ("send_lat -c ud", 2, 1000, [1, 1000, 1, 188]),
    ] {
        let document = json(&format!("bench {flags} {LOOPBACK}"));
        assert_measured(&document, iterations);
        let found = ["TX_depth", "RX_depth", "CQ_Moderation", "Max_inline_data", "Mtu"]
            .map(|key| &document["test_info"][key]);
        assert_eq!(found, [tx_depth, rx_depth, cq_mod, inline, 2048], "{flags}");
        assert_eq!(sizes(&document), [size], "{flags}");
    }
}

#[test]
fn verified_payloads_survive_every_way_of_running() {
    for (flags, iterations) in [
        ("send_bw -c XRC -b -q 5 --threads 2 -s 3000 -r 7", 500),
        ("send_bw --use-srq -q 3 -e -s 100 -I 100 -l 4", 300),
        ("send_bw -c UD -x 0 -b -s 9", 100),
        ("write_bw -c XRC -b -q 2 -s 5001 -t 7 -Q 3 -m 256", 200),
        ("read_bw -b -e --threads 3 -s 77 -o 2 --blueflame", 300),
        ("atomic_bw -c XRC -A CMP_AND_SWAP -b -t 9 -Q 4", 100),
        ("send_lat -e -t 8 --use-srq -s 500 -S 3 -x 0", 100),
        ("write_lat -c XRC -s 150 --no-blueflame", 100),
        ("write_lat -s 1 -I 0 --pin_cores 0,0", 100),
    ] {
        assert_measured(&json(&format!("bench {flags} {LOOPBACK} -n 100 --verify")), iterations);
    }
}

#[test]
fn one_document_holds_a_whole_sweep_with_its_histograms() {
    for (flags, largest) in
        [("write_lat --verify", 23), ("write_bw --verify -b", 23), ("send_bw -c UD -m 1024", 10)]
    {
        let document = json(&format!("bench {flags} {LOOPBACK} -a -n 6"));
        assert_eq!(sizes(&document), Vec::from_iter((1..=largest).map(|log| 1 << log)), "{flags}");
    }
    let document = json(&format!("bench read_lat {LOOPBACK} -n 300"));
    assert_eq!(
        [&document["format"], &document["doorbell"], &document["firmware"]],
        ["mlx4-results", "BlueFlame", "2.42.5000"]
    );
    assert!(document["version"] == 1 && document["page_bytes"].as_u64() >= Some(4096), "{document:#}");
    let row = &document["sweep"][0];
    let buckets: Vec<(f64, u64)> = serde_json::from_value(row["histogram"].clone()).unwrap();
    assert_eq!(buckets.iter().map(|bucket| bucket.1).sum::<u64>(), 299);
    assert!((buckets[0].0 / row["t_min"].as_f64().unwrap() - 1.0).abs() < 0.002, "{row}");
}

#[test]
fn a_run_for_a_time_counts_what_it_did() {
    for (test, key) in [("send_bw -b -s 64", "MsgRate"), ("write_lat", "tps_average")] {
        let row = &json(&format!("bench {test} {LOOPBACK} -D 1"))["results"];
        let rate = row[key].as_f64().unwrap() * if key == "MsgRate" { 1e6 } else { 1.0 };
        assert!(rate > 0.0 && (rate - row["n_iterations"].as_f64().unwrap()).abs() < 0.5, "{row}");
    }
}

#[test]
fn lost_datagrams_are_counted() {
    let lab = Lab::new();
    lab.with_cards("-o loss=10", || {
        let command = "bench send_bw -c UD -n 300 --json";
        let [server, client] = lab.run_both(command, command);
        assert_measured(&client.json(), 300);
        assert!(server.status == Some(0) && server.err.contains("were lost"), "{server:?}");
        let row = &serde_json::from_str::<Value>(&server.out).unwrap()["results"];
        assert_eq!(row["n_iterations"].as_u64().unwrap() + row["lost"].as_u64().unwrap(), 300);
    });
}

#[test]
fn an_end_stays_to_repeat_a_lost_last_ack() {
    let lab = Lab::new();
    lab.with_cards("-o loss=10", || {
        // About one run in five loses the last ACK of an end.
        let command = "bench write_lat -n 5 --repeat 40 --json --reset function";
        for document in lab.run_both(command, command).map(Run::json) {
            assert_eq!(document["sweep"][0]["repeats"].as_array().unwrap().len(), 40);
        }
    });
}

#[test]
fn an_interrupted_sweep_keeps_the_sizes_that_it_finished() {
    let lab = Lab::new();
    let mut process = lab.start(&format!("bench write_bw {LOOPBACK} -a -n 20000 --out_json"));
    process.await_output(" 8          20000");
    process.interrupt().assert_fails(1, "interrupted");
    let document: Value = serde_json::from_str(&lab.read("perftest_out.json")).unwrap();
    assert!(document["complete"] == false && sizes(&document).starts_with(&[2, 4, 8]), "{document:#}");
    assert_has(&lab.run("report perftest_out.json --no-plots").output(), &["cut short"]);
}

#[test]
fn a_failed_run_leaves_an_old_file_alone() {
    let lab = Lab::new();
    lab.write("old.json", "precious");
    lab.run("bench send_bw --loopback -d model:fail=SW2HW_CQ --out_json_file old.json")
        .assert_fails(1, "SW2HW_CQ");
    assert_eq!(lab.read("old.json"), "precious");
    assert_refused(
        "bench send_bw --loopback -d model --out_json_file no/such/file",
        1,
        "cannot write no/such/file",
    );
}

#[test]
fn a_link_with_perftests_name_is_that_test() {
    let lab = Lab::new();
    std::os::unix::fs::symlink(PROGRAM, lab.path("ib_atomic_lat")).unwrap();
    let run =
        lab.spawn(&mut Command::new(lab.path("ib_atomic_lat")), &format!("{LOOPBACK} -n 9 -n 7 --json"));
    let document = run.finish().json();
    assert_eq!(document["test_info"]["test"], "Atomic_FETCH_AND_ADD_Latency_Test");
    assert_measured(&document, 7);
}

#[test]
fn a_flag_that_would_be_ignored_is_refused_by_name() {
    for (flags, text) in [
        ("send_bw --cpu_id 1", "no flag --cpu_id; use --pin_cores"),
        ("send_bw -aO", "no flag -O"),
        ("send_bw --use_cuda=0", "no flag --use_cuda"),
        ("send_bw --run_infinitely -b", "no --run_infinitely with --bidirectional"),
        ("write_lat -b", "write_lat has no --bidirectional"),
        ("write_bw -e", "write_bw has no --events"),
        ("read_bw -c UC", "read_bw has no --connection UC"),
        ("atomic_bw -s 16", "atomic_bw has no --size"),
        ("send_bw -H", "send_bw has no --report-histogram"),
        ("send_bw -c DC", "invalid value 'DC'"),
        ("send_bw -s 0", "at least 1 byte"),
        ("send_bw -s 4096M", "4 GiB"),
        ("send_bw -n 4", "--iters"),
        ("send_bw -l 7", "multiple of --post_list"),
        ("send_bw -D 4 -f 2", "--margin"),
        ("send_bw -q 2 --threads 3", "only 2 QPs"),
        ("send_bw --pin_cores 0", "1 cores for 2 threads"),
    ] {
        assert_refused(&format!("bench {flags} {LOOPBACK}"), 2, text);
    }
    for (flags, text) in [
        ("send_bw -s 1025M", "--size is 1074790400, but the card's limit"),
        ("send_bw -n 20000 -t 20000", "--tx-depth is 20000"),
        ("send_lat -I 2000", "inline bytes"),
        ("write_bw -s 1024M -q 16000", "MiB is available"),
        ("send_bw -x 5", "no GID at index 5"),
    ] {
        assert_refused(&format!("bench {flags} {LOOPBACK}"), 1, text);
    }
}

#[test]
fn ends_that_disagree_both_name_the_flag() {
    let lab = Lab::new();
    lab.with_cards("", || {
        for (client, flag) in
            [("read_bw", "the test"), ("send_bw -s 9", "--size"), ("send_bw -x 0", "--gid-index")]
        {
            for end in lab.run_both("bench send_bw", &format!("bench {client}")) {
                end.assert_fails(1, &format!("the two ends differ in {flag}"));
            }
        }
    });
}

#[test]
fn ends_that_disagree_on_the_version_of_roce_both_say_so() {
    let lab = Lab::new();
    lab.with_cards("-o link=eth", || {
        let [server, client] = lab.run_both("bench send_bw -x 0", "bench send_bw -x 1");
        server.assert_fails(1, "the two ends differ in --gid-index, which is of RoCE v1 here");
        client.assert_fails(1, "the two ends differ in --gid-index, which is of RoCE v2 here");
    });
}

#[test]
fn ends_on_different_kinds_of_link_both_say_so() {
    let (lab, port) = (Lab::new(), listen().1);
    let server = lab.start(&format!("bench send_bw -x 0 -d model --lid 1 -p {port}"));
    let client = lab.start(&format!("bench send_bw -x 0 -d model:link=eth -p {port} 127.0.0.1"));
    client.finish().assert_fails(1, "the two ends differ in --gid-index, which is of RoCE v1 here");
    server.finish().assert_fails(1, "the two ends differ in --gid-index, which is of InfiniBand here");
}

#[test]
fn the_terms_of_a_released_peer_are_accepted() {
    // What the first release sends for these flags.
    for (flags, greeting) in [
        ("-d model --lid 1", b"6.24\0M\x01\x10\x32\x48\x31\xc1\xc1\xc1\xc1\0"),
        ("-d model:link=eth -x 1", b"6.24\0M\x01\x10\x32\x48\x31\xc1\x5d\xc1\xc1\0"),
    ] {
        let (lab, (listener, port)) = (Lab::new(), listen());
        let client = lab.start(&format!("bench write_lat -n 20 {flags} -p {port} 127.0.0.1"));
        let (mut stream, mut ours) = (listener.accept().unwrap().0, [0; 16]);
        stream.read_exact(&mut ours).unwrap();
        assert_eq!(ours[..15], greeting[..15], "{flags}");
        stream.write_all(greeting).unwrap();
        stream.read_exact(&mut [0; 4]).unwrap();
        drop(stream);
        client.finish().assert_fails(1, "hung up before it sent its page size");
    }
}

#[test]
fn a_server_waits_while_its_client_works_and_no_longer() {
    let lab = Lab::new();
    lab.with_cards("", || {
        let command = "bench write_bw -D 9 --timeout 4 --lid 1";
        let [server, client] = lab.run_both(command, "bench write_bw -D 9 --lid 2");
        assert_eq!([server.status, client.status], [Some(0); 2], "{server:?} {client:?}");

        for (test, signal, text) in [
            ("write_bw", Signal::SIGSTOP, "the client has sent nothing for 4s"),
            ("send_lat", Signal::SIGSTOP, "nothing has come for 4s"),
            ("send_bw", Signal::SIGKILL, "hung up in the middle of the test"),
        ] {
            let timeout = if signal == Signal::SIGKILL { 300 } else { 4 };
            let command = format!("bench {test} -D 1000 -s 8");
            let [server, mut client] = lab
                .start_both(&format!("{command} --lid 1 --timeout {timeout}"), &format!("{command} --lid 2"));
            client.await_output("#bytes");
            std::thread::sleep(Duration::from_millis(500));
            client.signal(signal);
            server.finish().assert_fails(1, text);
        }
    });
}

#[test]
fn all_that_a_peer_sends_is_checked() {
    let version = |text: &str| format!("{text:\0<16}").into_bytes();
    let record =
        |lid: &str, srqn: &str| format!("{lid}:0001:000208:000001:00000100:0000000000001000:{srqn}\0");
    let greeting = [version("6.06"), vec![0, 0, 16, 0, 0, 0, 0, 64]].concat();
    let with_mtu = |rest: String| [&greeting[..], b"4\0", rest.as_bytes()].concat();
    for (flags, answer, text) in [
        ("", b"HTTP/1.1 400 Bad Request".to_vec(), "the peer is no perftest"),
        ("", version("5.60"), "5.70 is the oldest"),
        ("--verify", version("6.06"), "--verify needs mlx4ctl at both ends"),
        ("", [version("6.29"), vec![0xff; 4]].concat(), "4294967295 bytes as its page size"),
        ("", [&greeting[..], b"9\0"].concat(), "for its MTU"),
        ("", with_mtu("x".repeat(59)), "the wrong widths"),
        ("", with_mtu(record("0000", "00000040")), "its LID is no port's"),
        ("", with_mtu(record("0001", "01000040")), "an SRQ number"),
        ("", with_mtu(record("0002", "00000040")), "both ends have LID 2"),
        (
            "",
            with_mtu(record("0001", "00000040") + &record("0001", "00000041")),
            "the peer is at another step",
        ),
        ("", greeting.clone(), "the peer did not send its MTU within 1s"),
    ] {
        let (lab, (listener, port)) = (Lab::new(), listen());
        let client = lab
            .start(&format!("bench send_bw -d model:clock=virtual -p {port} --timeout 1 {flags} 127.0.0.1"));
        let mut stream = listener.accept().unwrap().0;
        stream.read_exact(&mut [0; 16]).unwrap();
        stream.write_all(&answer).unwrap();
        client.finish().assert_fails(1, text);
    }
}
