//! Stock programs that connect with librdmacm, under `mlx4ctl run` on one host.

use std::process::Command;

use crate::lab::{Lab, assert_has};
use crate::run::isolated;

/// `both SERVER CLIENT`. Nothing shows that a server listens, so a client that is rejected tries again.
const BOTH: &str = r#"both() {
    timeout 120 $1 >server 2>&1 &
    until timeout 120 $2 >client 2>&1; do kill -0 $! || { cat server client; echo "$1"; exit 1; }; sleep 0.1; done
    wait $! || { cat server client; echo "$1"; exit 1; }
    cat client
}
"#;

#[test]
#[ignore = "needs rdmacm-utils, perftest, iproute2 and user namespaces"]
fn librdmacms_examples_pass() {
    let script = BOTH.to_owned()
        + "both 'rping -s -C 3' 'rping -c -a 127.0.0.1 -C 3 -Vv'
        both 'rping -s -C 1 -a ::' 'rping -c -a ::1 -C 1'
        both 'ucmatose -m' 'ucmatose -m -s 127.0.0.1'
        both udaddy 'udaddy -s 127.0.0.1'
        both rdma_server rdma_client
        both 'rdma_xserver -c x' 'rdma_xclient -c x'
        both 'ib_write_bw -FR -n 20' 'ib_write_bw -FR -n 20 127.0.0.1'";
    let out = isolated(&Lab::new(), "-d model --lid 1", &script);
    assert_has(
        &out,
        &[
            "rdma-ping-2",
            "migrating to new event channel",
            "rdma_client: end 0",
            "rdma_xclient: end 0",
            "65536 20",
        ],
    );
}

/// Ranks spin while they wait, and here share their cores with the model.
const MPIRUN: &str =
    "timeout 300 mpirun --allow-run-as-root --oversubscribe --mca mpi_yield_when_idle 1 --mca btl self";
const LIBFABRIC: &str = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include 'verbs;ofi_rxm'";

#[test]
#[ignore = "needs Debian 12's libopenmpi-dev, iproute2 and user namespaces"]
fn open_mpi_passes_over_xrc_and_rc() {
    let (lab, source) = (Lab::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/mpi/alltoall.c"));
    lab.spawn(Command::new("mpicc").arg(source), "-O1 -Wall -Werror -o alltoall").finish().output();
    let ucx =
        "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=rc_verbs,ud_verbs,self";
    for (flags, transport) in [(" --only-xrc", LIBFABRIC), ("", LIBFABRIC), ("", ucx)] {
        let out = isolated(
            &lab,
            &format!("-d model --lid 1{flags}"),
            &format!("{MPIRUN} {transport} -np 4 ./alltoall"),
        );
        assert_has(&out, &["4 ranks have every byte"]);
    }
}

#[test]
fn an_address_on_infiniband_needs_its_prefix() {
    let run = Lab::new().run("share -d model --socket s --address 10.0.0.1");
    assert_eq!(run.status, Some(1));
    assert_has(&run.err, &["needs its subnet's prefix, as in 10.0.0.1/24"]);
}
