//! Stock programs that use libibumad, under `mlx4ctl run` on a card whose two ports are cabled together.

use crate::lab::{Lab, assert_has};
use crate::run::isolated;

#[test]
#[ignore = "needs opensm, infiniband-diags, iproute2 and user namespaces"]
fn opensm_manages_the_subnet_and_the_diagnostics_see_it() {
    let script = r#"PATH=$PATH:/usr/sbin
        export OSM_TMP_DIR=. OSM_CACHE_DIR=.
        within() { for try in $(seq 600); do eval "$1" && return; sleep 0.1; done; cat log; echo "never: $1"; exit 1; }
        within 'ibstat mlx4_0 1 | grep -q LinkUp'
        opensm --log_file log --sweep 1 -g $(ibstat -p | head -n 1) >/dev/null & manager=$!
        trap 'kill $manager' EXIT
        within '[ $(ibstat | grep -c Active) = 2 ]'
        far=$(($(cat /sys/class/infiniband/mlx4_0/ports/2/lid)))
        sminfo; smpquery nodeinfo $far; smpquery -D portinfo 0,1; perfquery $far 2; ibnetdiscover
        saquery -P 2 NR; saquery PIR; saquery -p
        smpquery -D nodeinfo 0,2 2>&1 && exit 1
        smpquery -t 20 nodeinfo 999 2>&1 && exit 1
        trap - EXIT; kill $manager; wait $manager
        within '! smpquery -D portinfo 0 | grep -q IsSM$'"#;
    let out = isolated(&Lab::new(), "-d model --wait 0", script);
    assert_has(&out, &["SMINFO_MASTER", "Channel Adapter", "PortRcvPkts", "caguid=0x2c90300c0de00", "IsSM"]);
    let count = |record| out.matches(record).count();
    assert_eq!(["NodeRecord dump", "PortInfoRecord dump", "PathRecord dump"].map(count), [2, 2, 4], "{out}");
}
