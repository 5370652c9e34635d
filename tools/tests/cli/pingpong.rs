//! `mlx4ctl pingpong` between two processes, each with one card of a served pair.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

/// Ended when dropped, so that a failing test leaves nothing behind.
struct Process(Child);

impl Process {
    /// The exit status, the output and the errors.
    fn finish(mut self) -> (Option<i32>, String, String) {
        let (mut out, mut err) = (String::new(), String::new());
        self.0.stdout.take().unwrap().read_to_string(&mut out).unwrap();
        self.0.stderr.take().unwrap().read_to_string(&mut err).unwrap();
        (self.0.wait().unwrap().code(), out, err)
    }

    #[track_caller]
    fn report(self) -> Value {
        let (status, out, err) = self.finish();
        assert_eq!((status, err.as_str()), (Some(0), ""));
        serde_json::from_str(&out).unwrap()
    }

    #[track_caller]
    fn assert_fails(self, text: &str) {
        let (status, _, err) = self.finish();
        assert!(status == Some(1) && err.contains(text) && err.lines().count() == 1, "{status:?}: {err}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Lab(TempDir);

impl Lab {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn start(&self, arguments: &str) -> Process {
        let mut command = Command::new(env!("CARGO_BIN_EXE_mlx4ctl"));
        command.args(arguments.split_whitespace()).current_dir(&self.0).env_remove("RUST_LOG");
        Process(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    /// Runs `work` while cards listen on `a` and `b`, and requires that it broke no rule.
    fn with_cards(&self, options: &str, work: impl FnOnce()) {
        let mut server = self.start(&format!("model serve --socket a --socket b {options}"));
        let log = BufReader::new(server.0.stderr.as_mut().unwrap());
        assert!(log.lines().any(|line| line.unwrap().contains("listening on b")));
        work();
        let interrupt = format!("kill -INT {}", server.0.id());
        assert!(Command::new("sh").args(["-c", &interrupt]).status().unwrap().success());
        let (status, _, log) = server.finish();
        assert_eq!(status, Some(0), "{log}");
    }

    /// The server and the client.
    fn play(&self, server_flags: &str, client_flags: &str) -> [Process; 2] {
        let port = listen().1;
        [
            self.start(&format!("pingpong -d unix:a -p {port} --json {server_flags}")),
            self.start(&format!("pingpong -d unix:b -p {port} --json {client_flags} 127.0.0.1")),
        ]
    }
}

fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

#[test]
fn two_processes_play_with_no_subnet_manager() {
    let lab = Lab::new();
    lab.with_cards("", || {
        for flags in ["-n 200", "-n 200 -e -s 9000 -m 4096 -l 3", "-n 200 -s 1 -g 0 --like-linux"] {
            let reports = lab.play(flags, flags).map(Process::report);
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
        let reports = lab.play("-n 30", "-n 30").map(Process::report);
        assert_eq!(reports.map(|report| report["round_trips"].clone()), [30, 30]);
    });
}

#[test]
fn ends_that_disagree_say_how() {
    let lab = Lab::new();
    lab.with_cards("", || {
        let [server, client] = lab.play("--lid 5", "--lid 5");
        server.assert_fails("both ends have LID 5");
        client.assert_fails("the peer hung up");

        let [server, client] = lab.play("-s 200 --timeout 5", "-s 100 --timeout 5");
        server.assert_fails("too long for the peer's buffer");
        client.assert_fails("a receive failed");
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
        client.assert_fails(text);
    }
}

#[test]
fn a_silent_peer_a_busy_port_and_a_missing_socket_are_one_error_each() {
    let (lab, (_listener, port)) = (Lab::new(), listen());
    let on_model = format!("pingpong -d model:clock=virtual -p {port} --timeout 1");
    lab.start(&format!("{on_model} 127.0.0.1")).assert_fails("the peer did not send its address within 1s");
    lab.start(&on_model).assert_fails(&format!("listening on TCP port {port}"));
    lab.start("info -d unix:nowhere").assert_fails("nowhere");
}

#[test]
fn xrc_runs_on_a_served_card() {
    let lab = Lab::new();
    lab.with_cards("", || {
        let _neighbour = lab.start("info -d unix:b --json").report();
        let report = lab.start("xrc -d unix:a --lid 1 --messages 2000 --json").report();
        assert_eq!([&report["received"], &report["misrouted"], &report["corrupt"]], [2000, 0, 0]);
    });
}
