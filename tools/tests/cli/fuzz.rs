//! Damaged files, pastes, scripts and peers. Each run must end by itself, with a result or with one error.
//!
//! `MLX4_FUZZ_SEEDS` sets how many cases each test tries.

use std::io::Write;
use std::net::Shutdown;
use std::process::Command;

use fastrand::Rng;
use serde_json::Value;

use crate::lab::{Lab, PROGRAM, Process, Run, fixture, listen, project_file};

const NUMBERS: [&str; 14] = [
    "0",
    "1",
    "-1",
    "255",
    "4096",
    "65535",
    "16777215",
    "4294967295",
    "9223372036854775808",
    "18446744073709551615",
    "1e308",
    "1e-300",
    "0.5",
    "null",
];

fn seeds() -> impl Iterator<Item = Rng> {
    (0..std::env::var("MLX4_FUZZ_SEEDS").map_or(40, |count| count.parse().unwrap())).map(Rng::with_seed)
}

/// Most changes keep the syntax, so that they reach what lies behind the parser.
fn damage(rng: &mut Rng, original: impl AsRef<[u8]>, most: usize) -> Vec<u8> {
    let mut bytes = original.as_ref().to_vec();
    let keeps_syntax = rng.u8(..4) > 0;
    for _ in 0..rng.usize(1..=most) {
        let at = rng.usize(..=bytes.len());
        let span = at..rng.usize(at..=bytes.len().min(at + 200));
        let digit = (at..bytes.len()).find(|&n| bytes[n].is_ascii_digit());
        let number =
            (at.max(1)..bytes.len()).find(|&n| bytes[n].is_ascii_digit() && b": =".contains(&bytes[n - 1]));
        match (rng.u8(..if keeps_syntax { 2 } else { 6 }), digit, number) {
            (0, Some(at), _) => bytes[at] = rng.choice(*b"12489f").unwrap(),
            (1, _, Some(start)) => {
                let digits = bytes[start..].iter().take_while(|&&byte| byte.is_ascii_digit() || byte == b'.');
                bytes.splice(start..start + digits.count(), rng.choice(NUMBERS).unwrap().bytes());
            }
            (2, ..) => drop(bytes.drain(span)),
            (3, ..) => drop(bytes.splice(at..at, bytes[span].to_vec())),
            (4, ..) => drop(bytes.splice(at..span.end.min(at + 1), [rng.u8(..)])),
            (5, ..) if rng.bool() => bytes.truncate(at),
            _ => {}
        }
    }
    bytes
}

fn start(lab: &Lab, arguments: &str) -> Process {
    lab.spawn(Command::new("timeout").args(["-sKILL", "60", PROGRAM]), arguments)
}

#[track_caller]
fn assert_ends_well(run: Run, what: &str, seed: usize) {
    let errors = run.err.lines().filter(|line| line.starts_with("error:")).count() as i32;
    let is_orderly = run.status == Some(errors) && errors <= 1 && !run.err.contains("panicked");
    assert!(is_orderly, "{what}, seed {seed}: status {:?}\n{}", run.status, run.err);
}

#[test]
fn traces() {
    let (lab, whole) = (Lab::new(), fixture("trace-1.jsonl"));
    lab.write("good", &whole);
    for (seed, mut rng) in seeds().enumerate() {
        // One bad number ends the reading, so only a few lines are damaged.
        let mut lines: Vec<Vec<u8>> = whole.split_inclusive('\n').map(Vec::from).collect();
        for _ in 0..rng.usize(1..6) {
            // Mailboxes make the long lines, and have the most to go wrong.
            let picks = (0..rng.usize(1..20)).map(|_| rng.usize(..lines.len()));
            let (nth, other) = (picks.max_by_key(|&nth| lines[nth].len()).unwrap(), rng.usize(..lines.len()));
            lines[nth] =
                if rng.u8(..4) == 0 { lines[other].clone() } else { damage(&mut rng, &lines[nth], 6) };
        }
        lab.write("bad", lines.concat());
        for command in ["trace show --all bad", "trace check bad", "trace diff good bad", "explain good bad"]
        {
            assert_ends_well(start(&lab, command).finish(), command, seed);
        }
    }
}

#[test]
fn results() {
    let files = ["bandwidth-1.json", "latency-1.json", "scale-1.json"].map(fixture);
    let lab = Lab::new();
    for (seed, mut rng) in seeds().enumerate() {
        let whole = &files[seed % files.len()];
        lab.write("good", whole);
        // Without its format's name it is read as perftest's.
        let original = if rng.u8(..4) == 0 { whole.replace("mlx4-results", "") } else { whole.clone() };
        lab.write("bad", damage(&mut rng, original, 4));
        let command = if rng.bool() { "report good bad" } else { "report bad good" };
        assert_ends_well(start(&lab, command).finish(), command, seed);
    }
}

#[test]
fn dumps_and_reports() {
    let (lab, files) = (Lab::new(), ["dump-1.json", "selftest-1.json"].map(fixture));
    for (seed, mut rng) in seeds().enumerate() {
        lab.write("good", &files[seed % 2]);
        lab.write("bad", damage(&mut rng, &files[seed % 2], 20));
        assert_ends_well(start(&lab, "explain good bad").finish(), "explain", seed);
    }
}

#[test]
fn pasted_hex() {
    let golden: Value = serde_json::from_str(&project_file("docs/golden.json")).unwrap();
    let (lab, structures) = (Lab::new(), golden["structures"].as_array().unwrap());
    for (seed, mut rng) in seeds().enumerate() {
        let mut pick = |key: &str| rng.choice(structures).unwrap()[key].as_str().unwrap();
        let (kind, bytes) = (pick("kind"), hex::decode(pick("bytes")).unwrap());
        let row = |(nth, row): (usize, &[u8])| {
            let words: Vec<_> = row.chunks(4).map(hex::encode).collect();
            format!("{:08x}: {}\n", 16 * nth, words.join(" "))
        };
        let paste = damage(&mut rng, bytes.chunks(16).enumerate().map(row).collect::<String>(), 6);
        let command =
            format!("decode {kind} --all --pad --service {}", rng.choice(["rc", "ud", "xrc"]).unwrap());
        assert_ends_well(start(&lab, &command).with_input(paste), &command, seed);
    }
}

#[test]
fn scripts() {
    const SCRIPT: &str =
        "alloc 4096\nQUERY_PORT 1 op=0\nQUERY_EQ 64\nMAD_IFC 1 op=3 hex=01010101\nNOP 31 param=$\n";
    for (seed, mut rng) in seeds().enumerate() {
        let lab = Lab::new();
        let run = start(&lab, "cmd -d model:clock=virtual").with_input(damage(&mut rng, SCRIPT, 3));
        assert_ends_well(run, "cmd", seed);
    }
}

#[test]
fn perftest_peers() {
    const RECORD: &str = "0001:0001:000208:000001:00000100:0000000000001000:00000040\0";
    let whole = format!("{:\0<16}\0\0\x10\0\0\0\0@4\0{}", "6.06", RECORD.repeat(4));
    for (seed, mut rng) in seeds().enumerate() {
        let (lab, (listener, port)) = (Lab::new(), listen());
        let test =
            rng.choice(["send_bw", "write_bw -c XRC", "read_lat", "atomic_bw", "send_bw -c UD"]).unwrap();
        let command = format!("bench {test} -n 5 -d model:clock=virtual -p {port} --timeout 1 127.0.0.1");
        let client = start(&lab, &command);
        let mut stream = listener.accept().unwrap().0;
        // The client may leave at any point.
        drop(stream.write_all(&damage(&mut rng, &whole, 2)).and_then(|()| stream.shutdown(Shutdown::Write)));
        assert_ends_well(client.finish(), &command, seed);
    }
}

#[test]
fn endless_input_is_refused_at_its_limit() {
    for (command, text) in [
        ("decode cqe /dev/zero", "the limit is 64 MiB"),
        ("explain /dev/zero", "the limit is 64 MiB"),
        ("cmd -d model -f /dev/zero", "the limit is 1 MiB"),
        ("report /dev/zero", "the limit is 64 MiB"),
        ("trace show /dev/zero", "a line of over 16384 bytes"),
    ] {
        start(&Lab::new(), command).finish().assert_fails(1, text);
    }
}
