//! What is too large is refused, and never an abort.

use std::process::Command;

use crate::lab::{Lab, PROGRAM, Run, fixture, run};

/// With 1 GiB of address space.
fn confined(lab: &Lab, arguments: &str) -> Run {
    lab.spawn(Command::new("sh").args(["-c", r#"ulimit -v 1048576 && exec "$0" "$@""#, PROGRAM]), arguments)
        .finish()
}

#[test]
fn a_job_that_cannot_fit_names_its_flags() {
    for (command, flag) in [
        ("xrc --size 200000000 --senders 1 --srqs 1 --tx-depth 1 --rx-depth 1", "--size"),
        ("xrc --size 1000000 --tx-depth 400", "the depths"),
        // Each SRQ's buffers are just over one huge page, and so take two.
        ("xrc --size 66000 --srqs 330", "--srqs"),
        ("bench write_bw --loopback -s 150M --verify", "--size"),
        ("bench send_lat --loopback -n 100000000", "--iters"),
        ("bench write_bw --loopback -s 8 -t 1 -r 1 -q 2000 -n 20000", "--qp"),
        ("pingpong -s 1073741824 127.0.0.1", "--size"),
        ("scale --peers 1000 --receivers 1 --tx-depth 8192", "--tx-depth"),
    ] {
        let port = if command.starts_with("pingpong") {
            format!("-p {}", crate::lab::listen().1)
        } else {
            String::new()
        };
        let run = confined(&Lab::new(), &format!("{command} {port} -d model:clock=virtual"));
        run.assert_fails(1, "the buffers need");
        run.assert_fails(1, flag);
    }
}

#[test]
fn endless_input_is_refused() {
    let lab = Lab::new();
    lab.write("trace", fixture("trace-1.jsonl"));
    for (command, text) in [
        ("trace diff trace trace --known /dev/zero", "the limit is 1 MiB"),
        ("trace show /dev/zero", "not a trace"),
        ("report /dev/zero", "the limit is 64 MiB"),
        ("decode cqe /dev/zero", "the limit is 64 MiB"),
        ("cmd -d model -f /dev/zero", "too large"),
    ] {
        confined(&lab, command).assert_fails(1, text);
    }
}

#[test]
fn a_crash_that_is_asked_for_at_once_happens() {
    let run = run("xrc -d model:clock=virtual,fatal=now --messages 9");
    run.assert_fails(1, "fatal");
    assert_eq!(run.out, "");
}
