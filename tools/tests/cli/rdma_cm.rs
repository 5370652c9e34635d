//! Stock programs that connect with librdmacm, under `mlx4ctl run` on one host.

use crate::lab::{Lab, PROGRAM, assert_has};
use crate::run::{BOTH, isolated};

#[test]
#[ignore = "needs rdmacm-utils, perftest, iproute2 and user namespaces"]
fn librdmacms_examples_pass() {
    let script = BOTH.to_owned()
        + "pair 'rping -s -C 3' 'rping -c -a 127.0.0.1 -C 3 -Vv'
        pair 'rping -s -C 1 -a ::' 'rping -c -a ::1 -C 1'
        pair 'ucmatose -m' 'ucmatose -m -s 127.0.0.1'
        pair udaddy 'udaddy -s 127.0.0.1'
        pair rdma_server rdma_client
        pair 'rdma_xserver -c x' 'rdma_xclient -c x'
        pair 'ib_write_bw -FR -n 20' 'ib_write_bw -FR -n 20 127.0.0.1'";
    for flags in ["-d model --lid 1", "-d model:link=eth"] {
        assert_has(
            &isolated(&Lab::new(), flags, &script),
            &[
                "rdma-ping-2",
                "migrating to new event channel",
                "rdma_client: end 0",
                "rdma_xclient: end 0",
                "65536 20",
            ],
        );
    }
}

#[test]
#[ignore = "needs rdmacm-utils, iproute2 and user namespaces"]
fn an_address_on_ethernet_needs_no_interface() {
    let script = BOTH.to_owned()
        + "pair 'rping -s -C 3 -a 10.0.0.1' 'rping -c -a 10.0.0.1 -C 3 -Vv'; mckey -m 239.1.2.3 -b 10.0.0.1 -s";
    assert_has(
        &isolated(&Lab::new(), "-d model:link=eth --address 10.0.0.1", &script),
        &["rdma-ping-2", "dgid: ff0e::ffff:ef01:203"],
    );
}

/// Our end is a client beside the owner's connection manager.
#[test]
#[ignore = "needs perftest, iproute2 and user namespaces"]
fn bench_connects_with_perftest_as_librdmacm_does() {
    let mut script = BOTH.to_owned();
    for test in ["write_bw -q 2", "read_lat", "send_lat -c UD", "send_bw -c UD -s 512"] {
        let (ours, stock) = (format!("{PROGRAM} bench {test} -R -n 20"), format!("ib_{test} -FR -n 20"));
        for (server, client) in [(&ours, &stock), (&stock, &ours)] {
            script += &format!("pair '{server}' '{client} 127.0.0.1' | grep -E '^ *[0-9]+ +[24]0\\s'\n");
        }
    }
    isolated(&Lab::new(), "-d model --lid 1", &script);
}

#[test]
fn two_benches_connect_through_the_owners_port() {
    for card in ["model --lid 1", "model:link=eth"] {
        let lab = Lab::new();
        let mut owner = lab.start(&format!("share --socket s -d {card}"));
        owner.await_log("port 1 is ACTIVE");
        for test in ["send_bw -b -q 3 --verify", "send_lat -c UD --repeat 2"] {
            let bench = format!("bench {test} -R -n 20 -s 256 -d shared:s");
            let (server, client) = (lab.start(&bench), lab.run(&format!("{bench} 127.0.0.1")));
            assert_eq!((client.status, server.finish().status), (Some(0), Some(0)), "{client:?}");
        }
    }
    Lab::new().run("bench send_bw -R -c XRC").assert_fails(2, "-R is for RC and UD");
}

#[test]
fn an_address_on_infiniband_needs_its_prefix() {
    let run = Lab::new().run("share -d model --socket s --address 10.0.0.1");
    assert_eq!(run.status, Some(1));
    assert_has(&run.err, &["needs its subnet's prefix, as in 10.0.0.1/24"]);
}
