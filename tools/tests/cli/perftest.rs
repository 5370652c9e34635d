//! Lines from scripts that were written for perftest, and the set-up that its figures assume.

use std::io::{Read, Write};

use serde_json::Value;

use crate::lab::{Lab, Run, assert_has, assert_refused, json, listen, run};

const LOOPBACK: &str = "-d model --loopback --lid 1";

fn parsed(run: &Run) -> Value {
    assert_eq!(run.status, Some(0), "{run:?}");
    serde_json::from_str(&run.out).unwrap()
}

#[test]
fn a_long_flag_may_be_cut_to_any_prefix_that_only_it_has() {
    let document = json(&format!(
        "bench write_bw {LOOPBACK} --report_gbit --iter=9 --si 64 --conn XRC --tx 5 --CPU --use_old_post_send"
    ));
    let info = &document["test_info"];
    assert_eq!([&info["bandwidth_unit"], &info["Connection_type"]], ["Gb/sec", "XRC"]);
    assert_eq!([&info["TX_depth"], &document["results"]["MsgSize"]], [5, 64]);
    assert_refused("bench write_bw --cpu_", 2, "--cpu_ is ambiguous: it starts --cpu_cycles and --cpu_util");
    assert_refused("bench write_bw --dual", 2, "measure one port at a time");
}

#[test]
fn too_large_an_mtu_or_depth_is_lowered_with_a_note_and_a_datagram_is_not() {
    let lowered = run("bench read_bw -d model:link=eth --loopback -n 9 -m 4096 -o 128 --json");
    assert_eq!(["Mtu", "Outstand_reads"].map(|key| parsed(&lowered)["test_info"][key].clone()), [1024, 16]);
    assert_has(
        &lowered.err,
        &["note: --outs is 128, but the card's limit is 16", "note: --mtu is 4096, but the link's is 1024"],
    );
    assert_eq!(lowered.err.lines().count(), 2);
    assert_refused(
        &format!("bench send_bw {LOOPBACK} -c UD -s 4096"),
        1,
        "--size is 4096, but a UD message is one packet",
    );
}

#[test]
fn regions_depths_and_gids_are_perftests() {
    let lab = Lab::new();
    for (flag, regions) in [("", 2), ("--mr_per_qp", 10)] {
        lab.run(&format!("bench write_bw {LOOPBACK} -q 5 --threads 2 -n 9 -s 100 --verify --trace t {flag}"))
            .output();
        assert_eq!(lab.read("t").matches("SW2HW_MPT").count(), regions);
    }
    for (flags, depth) in [("-c UC -D 1", 512), ("-c UD -n 9 --use-srq", 100)] {
        assert_eq!(json(&format!("bench send_lat {LOOPBACK} {flags}"))["test_info"]["RX_depth"], depth);
    }
    for (flags, index) in [("", 1), (",card=cx3", 0), (" --address 10.0.0.1", 3), (" -x 0", 0)] {
        assert_eq!(
            json(&format!("bench write_lat -n 9 --loopback -d model:link=eth{flags}"))["test_info"]["GID_index"],
            index
        );
    }
}

#[test]
fn the_one_release_that_cannot_be_met_is_refused_by_name() {
    let (lab, (listener, port)) = (Lab::new(), listen());
    let client = lab.start(&format!("bench send_bw -d model:clock=virtual -p {port} 127.0.0.1"));
    let mut stream = listener.accept().unwrap().0;
    stream.read_exact(&mut [0; 16]).unwrap();
    stream.write_all(format!("{:\0<16}", "6.28").as_bytes()).unwrap();
    client.finish().assert_fails(1, "perftest 6.28 (release 26.01.5)");
}

#[test]
fn an_endless_run_reports_until_it_is_stopped() {
    let lab = Lab::new();
    lab.with_cards("", || {
        for test in ["send_bw", "write_bw"] {
            let command = format!("bench {test} -s 64 --run_infinitely -D 1 --cpu_util --reset function");
            let [server, mut client] = lab
                .start_both(&format!("{command} --lid 1"), &format!("{command} --lid 2 --out_json_file r"));
            client.await_output("MsgRate[Mpps]    CPU_Util[%]");
            (0..2).for_each(|_| client.await_output("(model)"));
            client.interrupt().output();
            server.finish().output();
            let document: Value = serde_json::from_str(&lab.read("r")).unwrap();
            for row in [0, 1].map(|nth| &document["sweep"][nth]) {
                assert!(
                    row["BW_average"].as_f64() > Some(0.0) && row["CPU_util"].as_f64() > Some(0.0),
                    "{row}"
                );
            }
        }
    });
    assert_refused("bench send_lat --run_infinitely", 2, "send_lat has no --run_infinitely");
}

#[test]
fn multicast_runs_with_and_without_a_manager() {
    let lab = Lab::new();
    for options in ["", "-o manager=on"] {
        lab.with_cards(&format!("{options} --pcap p"), || {
            for test in ["send_bw -g", "send_lat --mcg -M 255:1:0:0:0:2:201:133:0:0:0:0:0:0:0:0x70"] {
                let command = format!("bench {test} -n 20 -s 100 --verify --json --reset function");
                for document in lab.run_both(&command, &command).map(Run::json) {
                    assert!(document["test_info"]["test"].as_str().unwrap().ends_with("Multicast_Test"));
                    assert_eq!(document["results"]["n_iterations"], 20);
                }
            }
        });
        // The group's GID, and then a datagram's BTH for QP 0xffffff.
        let capture = hex::encode(std::fs::read(lab.path("p")).unwrap());
        let sent = ["00", "70", "71"].map(|last| {
            capture.matches(&format!("ff0100000002c98500000000000000{last}6440ffff00ffffff")).count()
        });
        assert_eq!(sent, [20; 3]);
    }
    assert_eq!(json("bench send_bw -g -n 9 -d model:link=eth --loopback")["results"]["n_iterations"], 9);
    assert_refused("bench write_bw -g", 2, "write_bw has no --mcg");
    assert_refused("bench send_bw -g -M 1:2", 2, "a group is 16 numbers");
}

#[test]
fn the_exchange_can_go_through_the_connection_manager() {
    let lab = Lab::new();
    lab.with_cards("-o manager=on", || {
        // The server could not listen on this TCP port.
        let (_taken, port) = listen();
        for (test, server) in
            [("write_bw -c XRC -q 2 --repeat 2", "10.0.0.9"), ("send_lat -x 0", "fe80::2:c903:c0:de01")]
        {
            let command = format!("bench {test} -z -n 20 -s 64 --verify --json --reset function -p {port}");
            let listening = lab.start(&format!("{command} -d unix:a --bind_source_ip 10.0.0.9"));
            let client =
                lab.run(&format!("{command} -d unix:b --bind_source_ip 10.0.0.8 --timeout 30 {server}"));
            assert_eq!(
                [client.json(), listening.finish().json()].map(|document| document["complete"].clone()),
                [true; 2]
            );
        }
    });
}

#[test]
fn both_ends_repeat_a_test_together() {
    let lab = Lab::new();
    lab.with_cards("", || {
        let command = "bench write_lat -n 9 --json --reset function --repeat";
        for document in lab.run_both(&format!("{command} 3"), &format!("{command} 3")).map(Run::json) {
            assert_eq!(document["sweep"][0]["repeats"].as_array().unwrap().len(), 3);
        }
        lab.run_both(&format!("{command} 3"), &format!("{command} 2")).iter().for_each(|end| {
            end.assert_fails(1, "differ in --iters, --duration or --repeat, which is 9 with --repeat")
        });
    });
}
