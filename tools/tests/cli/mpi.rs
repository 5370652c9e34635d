//! Open MPI under `mlx4ctl run`, on one host.

use std::process::Command;

use crate::lab::{Lab, PROGRAM, assert_has};
use crate::run::isolated;

/// Ranks spin while they wait, and here share their cores with the model.
const MPIRUN: &str =
    "timeout 300 mpirun --allow-run-as-root --oversubscribe --mca mpi_yield_when_idle 1 --mca btl self";
const LIBFABRIC: &str = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include 'verbs;ofi_rxm'";
const XRC: &str = "-d model --lid 1 --only-xrc";

/// With the programs of `tests/mpi/`.
fn lab() -> Lab {
    let lab = Lab::new();
    for (name, flags) in [("alltoall", "-o alltoall"), ("count", "-shared -fPIC -o count.so")] {
        let source = format!("{}/../tests/mpi/{name}.c", env!("CARGO_MANIFEST_DIR"));
        lab.spawn(Command::new("mpicc").arg(source), &format!("-O1 -Wall -Werror {flags}")).finish().output();
    }
    lab
}

/// Runs a job over XRC, in which processes must have shared a target.
fn over_xrc(lab: &Lab, ranks: usize, program: &str) -> String {
    let out = isolated(
        lab,
        XRC,
        &format!("{MPIRUN} {LIBFABRIC} -x LD_PRELOAD=./count.so:$LD_PRELOAD -np {ranks} {program}"),
    );
    let counts: Vec<u64> = out
        .lines()
        .filter_map(|line| line.split_once("another process's target: ")?.1.parse().ok())
        .collect();
    assert!(counts.len() == ranks && counts.iter().sum::<u64>() > 0, "{out}");
    out
}

#[test]
#[ignore = "needs Debian 12's libopenmpi-dev, iproute2 and user namespaces"]
fn sixteen_ranks_share_xrc_targets() {
    assert_has(&over_xrc(&lab(), 16, "./alltoall"), &["16 ranks have every byte"]);
}

#[test]
#[ignore = "needs Debian 12's hpcc and libopenmpi-dev, iproute2 and user namespaces"]
fn hpcc_verifies_itself_over_xrc() {
    // After two lines of title, each has one value: a matrix of 200 in blocks of 40, on two ranks by two.
    let values = "- - out 8 1 200 1 40 0 1 2 2 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 - 0 1200 0 40";
    let lab = lab();
    lab.write("hpccinf.txt", values.replace(' ', "\n") + "\n");
    over_xrc(&lab, 4, "hpcc");
    let report = lab.read("hpccoutf.txt");
    assert_has(
        &report,
        &["Success=1", "CommWorldProcs=4", "HPL_N=200", "MPIRandomAccess_Errors=0", "PASSED"],
    );
    assert!(!report.contains("FAILED"), "{report}");
}

#[test]
#[ignore = "needs Debian 12's libopenmpi-dev, iproute2 and user namespaces"]
fn rc_carries_a_job_by_libfabric_and_by_ucx() {
    let ucx =
        "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=rc_verbs,ud_verbs,self";
    let script =
        [LIBFABRIC, ucx].map(|transport| format!("{MPIRUN} {transport} -np 4 ./alltoall")).join("\n");
    assert_eq!(isolated(&lab(), "-d model --lid 1", &script).matches("4 ranks have every byte").count(), 2);
}

#[test]
#[ignore = "needs Debian 12's libopenmpi-dev, iproute2 and user namespaces"]
fn a_killed_rank_leaves_nothing_and_the_next_job_runs() {
    let (job, lab) = (format!("{MPIRUN} {LIBFABRIC} -np 4 ./alltoall"), lab());
    let script = format!(
        "{job} die 2>&1 && exit 1
        for try in $(seq 300); do '{PROGRAM}' status --json >status; grep -q '\"clients\": *\\[\\]' status && break; sleep 0.1; done
        {job}"
    );
    assert_has(&isolated(&lab, XRC, &script), &["signal 9", "4 ranks have every byte"]);
    let status: serde_json::Value = serde_json::from_str(&lab.read("status")).unwrap();
    assert_eq!(
        [&status["clients"], &status["objects"], &status["pinned_bytes"]],
        [&serde_json::json!([]), &0.into(), &0.into()]
    );
}
