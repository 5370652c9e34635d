//! Where servers listen, and what each end does when the other dies.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::lab::{Lab, Run, listen};

const MODEL: &str = "-d model:clock=virtual";
const COMMANDS: [&str; 2] = ["pingpong", "bench send_lat"];

fn connect(address: &str, port: u16) -> TcpStream {
    let start = Instant::now();
    loop {
        match TcpStream::connect((address, port)) {
            Ok(stream) => return stream,
            Err(error) => assert!(start.elapsed() < Duration::from_secs(60), "{error}"),
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_models_server_listens_on_one_address() {
    for command in COMMANDS {
        for (flag, ours, other) in
            [("", "127.0.0.1", "127.0.0.2"), ("--bind_source_ip 127.0.0.2", "127.0.0.2", "127.0.0.1")]
        {
            let (lab, port) = (Lab::new(), listen().1);
            // With this held, a server that wanted every interface could not start.
            let _neighbour = TcpListener::bind((other, port)).unwrap();
            let server = lab.start(&format!("{command} {MODEL} -p {port} {flag}"));
            drop(connect(ours, port));
            server.finish().assert_fails(1, "the peer hung up");
        }
    }
}

#[test]
fn a_client_calls_from_the_address_that_it_is_given() {
    for command in COMMANDS {
        let (lab, (listener, port)) = (Lab::new(), listen());
        let command = format!("{command} {MODEL} -p {port} 127.0.0.1 --bind_source_ip");
        let _client = lab.start(&format!("{command} 127.0.0.3"));
        assert_eq!(listener.accept().unwrap().1.ip().to_string(), "127.0.0.3");
        lab.run(&format!("{command} ::1")).assert_fails(2, "no address of the family of ::1");
    }
}

#[test]
fn a_death_ends_the_wait_for_a_link() {
    for command in COMMANDS {
        let (lab, (listener, port)) = (Lab::new(), listen());
        let client = lab.start(&format!("{command} -d model:cable=off -p {port} 127.0.0.1"));
        let mut stream = listener.accept().unwrap().0;
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        // Had it waited the link out, it would blame the cable.
        client.finish().assert_fails(1, "the peer hung up");
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn a_run_whose_peer_dies_has_no_result() {
    let lab = Lab::new();
    lab.with_cards("", || {
        for (test, server_dies) in [
            ("bench send_bw -D 1000", false),
            ("bench send_bw -D 1000 -b", true),
            ("bench send_bw -c UD -n 100000000", false),
            ("bench send_bw -c UD -D 1000", true),
            ("bench write_bw -D 1000", true),
            ("bench read_bw -D 1000", false),
            ("bench read_lat -D 1000", false),
            ("bench write_lat -D 1000", true),
            ("bench write_lat -n 3000000", false),
            ("pingpong -n 100000000", false),
            ("pingpong -n 100000000 -e", true),
        ] {
            let is_bench = test.starts_with("bench");
            let test = format!("{test} -s 8 --reset function {}", if is_bench { "--out_json" } else { "" });
            let mut ends = lab.start_both(&format!("{test} --lid 1"), &format!("{test} --lid 2"));
            ends.iter_mut().for_each(|end| end.await_output(if is_bench { "#bytes" } else { "remote:" }));
            ends.rotate_left(server_dies.into());
            let [survivor, victim] = ends;
            victim.signal(Signal::SIGKILL);
            let run = survivor.finish();
            run.assert_fails(1, "the peer hung up in the middle of the test");
            let Run { out, err, .. } = run;
            assert!(out.is_empty() && !err.contains("record"), "{test}: {out}{err}");
            assert!(!lab.path("perftest_out.json").exists(), "{test}");
        }
    });
}

/// Doorbells come faster than a socket carries them, and the card must still answer.
#[test]
fn a_long_stream_over_a_served_pair_ends_well() {
    let lab = Lab::new();
    lab.with_cards("", || {
        let command = "bench send_bw -D 6 -s 4096 --json";
        for document in lab.run_both(command, command).map(Run::json) {
            assert!(document["complete"] == true && document["results"]["n_iterations"].as_u64() > Some(0));
        }
    });
}
