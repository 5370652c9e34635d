//! `mlx4ctl model` and `mlx4ctl trace`, with a bare vfio-user client for a driver.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use vfio_user::Client;

use crate::lab::{Lab, Process};

const BAR0: u32 = 0;
const CONFIG: u32 = 7;
const HCR: u64 = 0x80680;
const MAILBOX: u64 = 0x10_0000;
const QUERY_FW: u32 = 0x04;

struct Served {
    lab: Lab,
    server: Option<Process>,
}

impl Served {
    fn start() -> Served {
        let lab = Lab::new();
        let mut server = lab.start("model serve --socket card --card cx3 --trace trace");
        server.await_log("listening on card");
        Served { lab, server: Some(server) }
    }

    fn run(&self, arguments: &str) -> (Option<i32>, String) {
        self.lab.run(arguments).merged()
    }

    fn client(&self) -> Client {
        Client::new(&self.lab.path("card")).unwrap()
    }

    /// Its exit status and its log.
    fn stop(&mut self) -> (Option<i32>, String) {
        self.server.take().unwrap().interrupt().merged()
    }
}

/// Runs QUERY_FW as the first command after a reset. Returns its status and the start of its mailbox.
fn query_fw(client: &mut Client) -> (u8, [u8; 8]) {
    let memory = tempfile::tempfile().unwrap();
    memory.set_len(0x3000).unwrap();
    client.dma_map(0x2000, MAILBOX, 0x1000, memory.as_raw_fd()).unwrap();
    client.region_write(CONFIG, 4, &[6, 0]).unwrap();
    for (offset, dword) in
        (HCR..).step_by(4).zip([0, 0, 0, 0, MAILBOX as u32, 0, 1 << 23 | 1 << 21 | QUERY_FW])
    {
        client.region_write(BAR0, offset, &dword.to_be_bytes()).unwrap();
    }
    let ended = (0..10_000).find_map(|_| {
        std::thread::sleep(Duration::from_millis(1));
        let mut last = [0; 4];
        client.region_read(BAR0, HCR + 0x18, &mut last).unwrap();
        (last[1] & 0x80 == 0).then_some(last[0])
    });
    let mut mailbox = [0; 8];
    memory.read_exact_at(&mut mailbox, 0x2000).unwrap();
    (ended.unwrap(), mailbox)
}

#[test]
fn the_server_outlives_clients_that_vanish_or_talk_nonsense() {
    let mut served = Served::start();
    // 1542 pages, and firmware 2.11.500.
    let expected = (0, [0x06, 0x06, 0, 2, 0x01, 0xf4, 0, 11]);
    let greeting_without_text = [&[0, 0, 1, 0, 20][..], &[0; 15]].concat();
    let long_read = [&[0, 0, 9, 0, 32][..], &[0; 23], &[0xff; 4]].concat();
    for nonsense in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[1], &greeting_without_text, &long_read] {
        assert_eq!(query_fw(&mut served.client()), expected);
        UnixStream::connect(served.lab.path("card")).unwrap().write_all(nonsense).unwrap();
    }
    assert_eq!(query_fw(&mut served.client()), expected);
    let (status, log) = served.stop();
    assert_eq!(status, Some(0), "{log}");
    assert!(!served.lab.path("card").exists());
}

#[test]
fn faults_arrive_while_it_serves_and_broken_rules_are_printed() {
    let mut served = Served::start();
    assert_eq!(served.run("model inject --socket card fail=QUERY_FW:0x30"), (Some(0), String::new()));
    assert_eq!(served.run("model inject --socket card colour=red").0, Some(2));
    for command in ["inject --socket card msix=off", "serve --socket other -o msix=off"] {
        served.lab.run(&format!("model {command}")).assert_fails(1, "works only with `-d model`");
    }
    assert_eq!(served.run("model serve --socket card").0, Some(1), "the socket is in use");
    let mut client = served.client();
    assert_eq!(query_fw(&mut client).0, 0x30);
    assert!(served.run("model census --socket card").1.contains(r#""dma_bytes":4096"#));
    client.region_write(BAR0, 0x7c000, &[0; 4]).unwrap();
    let (status, log) = served.stop();
    assert_eq!(status, Some(1));
    assert!(log.contains("card 0: broken rule register-access: BAR0 + 0x7c000"), "{log}");
    assert_eq!(served.run("model census --socket card").0, Some(1));
}

#[test]
fn a_recorded_trace_shows_its_fields() {
    let mut served = Served::start();
    query_fw(&mut served.client());
    served.stop();
    let (status, text) = served.run("trace show --all trace");
    assert_eq!(status, Some(0));
    for expected in [
        "QUERY_FW op_modifier=0",
        "-> status=0x00",
        " pages = 0x606 (6168 KiB)\n",
        " minor = 0xb (11)\n",
        " unnamed@0x10 = ",
    ] {
        assert!(text.contains(expected), "{expected} in {text}");
    }
}

const HEADER: &str = "{\"format\":\"mlx4-trace\",\"version\":1}\n";

/// A trace of one SW2HW_SRQ whose context starts so.
fn srq_trace(context: &str) -> String {
    let command = r#""event":"command","name":"SW2HW_SRQ","opcode":53,"op_modifier":0,"in_modifier":64"#;
    format!(
        "{HEADER}{{\"us\":0,{command},\"in_param\":\"00\",\"mailbox\":\"{}\"}}\n",
        context.replace(' ', "")
    )
}

fn with_files(files: &[(&str, &str)], arguments: &str) -> (Option<i32>, String) {
    let lab = Lab::new();
    files.iter().for_each(|(name, text)| lab.write(name, text));
    lab.run(arguments).merged()
}

#[test]
fn a_diff_ignores_numbers_and_finds_every_other_bit() {
    let reference = srq_trace("06000040 01000005 00000080");
    for (context, expected) in [
        ("06000077 01000009 00000091", &[][..]),
        ("07000040 01000005 00000080", &["log_size 0x6 | 0x7"]),
        ("06000040 01000000 00000080 00000080", &["unnamed@0xc absent | 0x80", "xrcd set | 0"]),
    ] {
        let (status, text) = with_files(&[("a", &reference), ("b", &srq_trace(context))], "trace diff a b");
        let lines = text.lines().filter_map(|line| line.strip_prefix("  SW2HW_SRQ/xrc"));
        let found: Vec<_> = lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        assert_eq!(found, expected);
        assert_eq!(status, Some((!expected.is_empty()).into()));
    }
}

#[test]
fn known_differences_must_each_explain_something() {
    let (a, b) = (srq_trace("06"), srq_trace("07"));
    for (known, status, expected) in [
        ("# A comment.\nSW2HW_* log_size,log_stride Sizes differ.", 0, "compared"),
        ("b:SW2HW_SRQ/plain log_size Only in b.", 0, "compared"),
        ("c:SW2HW_SRQ/plain log_size Only in c.", 1, "differ in 1 places"),
        ("SW2HW_SRQ/plain log_stride Not this one.", 1, "differ in 1 places"),
        ("SW2HW_SRQ/plain log_size Sizes differ.\nINIT_HCA * Stale.", 1, "remove them: 2"),
        ("SW2HW_SRQ/plain log_size", 1, "needs subjects, fields and a reason"),
    ] {
        let (code, text) =
            with_files(&[("a", &a), ("b", &b), ("known", known)], "trace diff a b --known known");
        assert!(code == Some(status) && text.contains(expected), "{known}: {text}");
    }
}

#[test]
fn a_trace_may_be_cut_short_but_not_be_something_else() {
    let whole = srq_trace("06");
    for (trace, status, expected) in [
        (format!("{whole}{{\"us\":1,\"eve"), 0, "log_size = 0x6"),
        (format!("{HEADER}{{\"us\":1,\"event\":\"later\"}}\n"), 0, "does not know"),
        (format!("\u{feff}{}", whole.replace('\n', "\r\n\r\n")), 0, "log_size = 0x6"),
        (format!("{whole}nonsense\n"), 1, "line 3 of t is not a record"),
        (whole.replace("\"version\":1", "\"version\":2"), 1, "version 2"),
        (String::new(), 1, "not a trace"),
        ("x".repeat(1 << 20), 1, "not a trace"),
    ] {
        let (code, text) = with_files(&[("t", &trace)], "trace show t");
        assert!(code == Some(status) && text.contains(expected), "{expected}: {text}");
    }
}

#[test]
fn a_warning_fails_a_server_unless_it_is_allowed_and_never_a_check() {
    for (flag, status) in [("", 1), ("--allow-warnings", 0)] {
        let lab = Lab::new();
        let mut server = lab.start(&format!("model serve --socket card --trace card.jsonl {flag}"));
        server.await_log("listening on card");
        // A bit that no field names.
        let command = format!("SET_PORT 1 hex={}01", "00".repeat(0x80));
        lab.start("cmd -d unix:card --trace driver.jsonl").with_input(command).output();
        let (code, log) = server.interrupt().merged();
        assert!(code == Some(status) && log.contains("card 0: warning: "), "{log}");
        for command in ["show card.jsonl", "check card.jsonl", "check driver.jsonl"] {
            let out = lab.run(&format!("trace {command}")).output();
            assert!(out.contains("warning: ") && !out.contains("broken rule"), "{command}: {out}");
        }
    }
}
