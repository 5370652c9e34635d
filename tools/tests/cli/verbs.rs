//! The verbs library, under programs of our own.

use std::collections::{BTreeSet, HashMap};
use std::process::Command;

use serde_json::Value;

use crate::lab::{Lab, PROGRAM};
use crate::run::{NOTICE, library, start};

const QUICK: &str = "--lid 1 --qps 500 --reset function";

fn compile(lab: &Lab, name: &str) {
    let source = format!("{}/../tests/verbs/{name}.c", env!("CARGO_MANIFEST_DIR"));
    lab.spawn(Command::new("cc").arg(source), &format!("-g -O1 -Wall -Werror -pthread -libverbs -o {name}"))
        .finish()
        .output();
}

#[test]
#[ignore = "needs cc and libibverbs-dev"]
fn programs_cannot_tell_it_from_libmlx4() {
    let lab = Lab::new();
    ["behaviour", "same_work"].into_iter().for_each(|name| compile(&lab, name));
    let run = start(&lab, "-d model --lid 1", "./same_work mlx4_0 more && ./behaviour mlx4_0 ours").finish();
    assert_eq!((run.status, &*run.out, &*run.err), (Some(0), "as libmlx4\n", NOTICE));
}

#[test]
#[ignore = "needs cc, libibverbs-dev and valgrind"]
fn eight_threads_on_one_qp_srq_and_cq_lose_nothing() {
    let lab = Lab::new();
    compile(&lab, "threads");
    let script = "./threads mlx4_0 5000 && valgrind -q --fair-sched=yes --leak-check=full --error-exitcode=9 ./threads mlx4_0 200";
    let run = start(&lab, "-d model --lid 1", script).finish();
    assert_eq!(
        (run.status, &*run.out, &*run.err),
        (Some(0), "40000 sent, 40000 received\n1600 sent, 1600 received\n", NOTICE)
    );
}

#[test]
#[ignore = "needs cc, nm, libibverbs-dev and ibverbs-providers"]
fn no_stock_function_is_left_that_takes_one_of_our_objects() {
    /// These take only numbers, strings, plain structures or an address range.
    const HARMLESS: [&str; 8] = [
        "_str",
        "rate",
        "ibv_copy_",
        "sysfs",
        "fork_range",
        "ibv_register_driver",
        "ibv_static_providers",
        "IBVERBS_",
    ];
    let lab = Lab::new();
    let symbols = |library: &str| -> BTreeSet<String> {
        let listed =
            lab.spawn(Command::new("nm").args(["-D", "--defined-only", library]), "").finish().output();
        let public = listed.lines().filter(|line| !line.contains("PRIVATE") && line.contains(" T "));
        public.filter_map(|line| Some(line.split([' ', '@']).nth(2)?.to_owned())).collect()
    };
    let installed = |name| {
        symbols(
            lab.spawn(&mut Command::new("cc"), &format!("-print-file-name={name}")).finish().output().trim(),
        )
    };
    let (stock, ours) =
        (&installed("libibverbs.so.1") | &installed("libmlx4.so.1"), symbols(library().to_str().unwrap()));
    let left: Vec<_> =
        stock.difference(&ours).filter(|name| !HARMLESS.iter().any(|part| name.contains(part))).collect();
    assert!(stock.len() > 60 && left.is_empty(), "{left:?}");
}

#[test]
#[ignore = "needs cc and libibverbs-dev"]
fn queues_that_come_and_go_under_traffic_leave_nothing_behind() {
    let lab = Lab::new();
    compile(&lab, "soak");
    let run = start(&lab, "-d model --lid 1", "GLIBC_TUNABLES=glibc.malloc.tcache_count=0 ./soak mlx4_0 200")
        .finish();
    assert_eq!((run.status, &*run.out), (Some(0), "204800 messages\n"), "{}", run.err);
}

/// The commands of a whole run, as `NAME@NTH`. Ports are asked about at any time, so that is left out.
fn commands_of(lab: &Lab, script: &str) -> BTreeSet<String> {
    assert_eq!(start(lab, &format!("-d model {QUICK} --trace t.jsonl"), script).finish().status, Some(0));
    let mut counts = HashMap::<String, u32>::new();
    for record in lab.read("t.jsonl").lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        if let Some(name) = record["name"].as_str().filter(|_| record["event"] == "command") {
            *counts.entry(name.into()).or_default() += 1;
        }
    }
    counts.retain(|name, _| !["MAD_IFC", "QUERY_PORT"].contains(&&**name));
    counts.iter().flat_map(|(name, &count)| (1..=count).map(move |nth| format!("{name}@{nth}"))).collect()
}

/// Says whether the program saw the fault.
fn run_with_fault(program: &str, fault: &str) -> bool {
    /// After one of these, the card may keep an object.
    const KEEPING: [&str; 5] = ["HW2SW", "2RST", "MCG", "MGID", "hang="];
    let script = format!(
        "{program} 2>error; echo $? >status
        until '{PROGRAM}' status --json >left && grep -qF '\"clients\": []' left; do sleep 0.01; done"
    );
    let lab = Lab::new();
    let run = start(&lab, &format!("-d model:{fault} {QUICK}"), &script).finish();
    let (status, error) = (lab.read("status"), lab.read("error"));
    let is_refusal = status == "1\n" && error.contains("(errno ") && !error.contains("(errno 0)");
    assert!(is_refusal || status == "0\n", "{fault}: {status}{error}");
    assert!(matches!(run.status, Some(0 | 1)) && !run.err.contains("rule"), "{fault}: {}", run.err);
    let left: Value = serde_json::from_str(&lab.read("left")).unwrap();
    let is_clean = left["objects"] == 0 && left["pinned_bytes"] == 0;
    assert!(is_clean || KEEPING.iter().any(|part| fault.contains(part)), "{fault}: {left}");
    // No later command runs, so the owner cannot shut the card down, and must say why.
    if let Some((command, _)) = fault.strip_prefix("hang=").and_then(|rest| rest.split_once('@')) {
        assert!(run.status == Some(1) && run.err.contains(command), "{fault}: {}", run.err);
    }
    is_refusal
}

/// Runs a program once for each command that it causes, with this kind of fault, on so many threads.
fn sweep(kind: &str, threads: usize) {
    let lab = Lab::new();
    compile(&lab, "same_work");
    let program = &format!("'{}' mlx4_0 more", lab.path("same_work").display());
    let commands = &commands_of(&lab, program) - &commands_of(&lab, "true");
    let faults = Vec::from_iter(commands.iter().map(|command| format!("{kind}={command}")));
    // A run mostly waits.
    let refusals: usize = std::thread::scope(|scope| {
        let run = |part: &[String]| part.iter().filter(|fault| run_with_fault(program, fault)).count();
        let parts = faults.chunks(faults.len().div_ceil(threads));
        let threads: Vec<_> = parts.map(|part| scope.spawn(move || run(part))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    println!("{kind}: {} commands, of which {refusals} reached the program", faults.len());
    assert!(refusals > 50);
}

#[test]
#[ignore = "needs cc and libibverbs-dev"]
fn each_command_that_a_program_causes_fails() {
    sweep("fail", 4);
}

#[test]
#[ignore = "needs cc and libibverbs-dev, and waits a minute for each command"]
fn each_command_that_a_program_causes_hangs_full() {
    sweep("hang", 24);
}
