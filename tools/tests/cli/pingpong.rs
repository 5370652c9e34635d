//! `mlx4ctl pingpong` between two processes, each with one card of a served pair.

use std::io::{Read, Write};

use crate::lab::{Lab, Run, listen};

/// The server and the client.
fn play(lab: &Lab, server_flags: &str, client_flags: &str) -> [Run; 2] {
    lab.run_both(&format!("pingpong --json {server_flags}"), &format!("pingpong --json {client_flags}"))
}

#[test]
fn two_processes_play_with_no_subnet_manager() {
    let lab = Lab::new();
    lab.with_cards("", || {
        for flags in ["-n 200", "-n 200 -e -s 9000 -m 4096 -l 3", "-n 200 -s 1 -g 0 --like-linux"] {
            let reports = play(&lab, flags, flags).map(Run::json);
            for (report, lid) in reports.iter().zip([1, 2]) {
                assert_eq!([&report["round_trips"], &report["lid"]], [200, lid], "{flags}");
                assert_eq!(report["model"], true);
            }
        }
    });
}

#[test]
fn lost_packets_are_sent_again() {
    let lab = Lab::new();
    lab.with_cards("-o loss=2", || {
        let reports = play(&lab, "-n 30", "-n 30").map(Run::json);
        assert_eq!(reports.map(|report| report["round_trips"].clone()), [30, 30]);
    });
}

#[test]
fn ends_that_disagree_say_how() {
    let lab = Lab::new();
    lab.with_cards("", || {
        let [server, client] = play(&lab, "--lid 5", "--lid 5");
        server.assert_fails(1, "both ends have LID 5");
        client.assert_fails(1, "the peer hung up");

        let [server, client] = play(&lab, "-s 200 --timeout 5", "-s 100 --timeout 5");
        server.assert_fails(1, "differ in --size, which is 200 here and 100 there");
        client.assert_fails(1, "differ in --size, which is 100 here and 200 there");
    });
}

#[test]
fn a_peer_that_is_no_pingpong_is_one_error() {
    let junk = [b'x'; 66];
    for (answer, text) in [(&junk[..], "the peer is no XRC ping-pong"), (&junk[..9], "the peer hung up")] {
        let (lab, (listener, port)) = (Lab::new(), listen());
        let client = lab.start(&format!("pingpong -d model:clock=virtual -p {port} 127.0.0.1"));
        let mut stream = listener.accept().unwrap().0;
        stream.read_exact(&mut [0; 66]).unwrap();
        stream.write_all(answer).unwrap();
        drop(stream);
        client.finish().assert_fails(1, text);
    }
}

#[test]
fn a_silent_peer_a_busy_port_and_a_missing_socket_are_one_error_each() {
    let (lab, (_listener, port)) = (Lab::new(), listen());
    let on_model = format!("pingpong -d model:clock=virtual -p {port} --timeout 1");
    lab.run(&format!("{on_model} 127.0.0.1")).assert_fails(1, "the peer did not send its address within 1s");
    lab.run(&on_model).assert_fails(1, &format!("listening on TCP port {port}"));
    lab.run("info -d unix:nowhere").assert_fails(1, "nowhere");
}

#[test]
fn xrc_runs_on_a_served_card() {
    let lab = Lab::new();
    lab.with_cards("", || {
        let _neighbour = lab.run("info -d unix:b --json").json();
        let report = lab.run("xrc -d unix:a --lid 1 --messages 2000 --json").json();
        assert_eq!([&report["received"], &report["misrouted"], &report["corrupt"]], [2000, 0, 0]);
    });
}
