# rdma-core's own tests, on Linux's driver and on ours. All that pass there must pass here, and none that is skipped there
# may fail here.
time_limit=1500
modules='device pd cq cq_events cqex srq atomic addr relaxed_ordering qp mr'

# suite NAME [WRAPPER...]: leaves a line for each test in /out/NAME.
suite() {
    local name="$1" module
    shift
    for module in $modules; do
        timeout 300 "$@" /usr/bin/python3 -u tests/run_tests.py --dev mlx4_0 -v "test_$module" >"/out/$name.$module" 2>&1 || true
        # A test's name and its verdict can be lines apart.
        awk '/^=====/ { exit }
            /^test_[a-z0-9_]* \(/ { test = $2; gsub(/[()]|tests\./, "", test) }
            match($0, /(^|\.\.\. )(ok|FAIL|ERROR|skipped)/) && test { verdict = substr($0, RSTART, RLENGTH); sub(/.* /, "", verdict); print test, verdict; test = "" }' \
            "/out/$name.$module"
    done >"/out/$name"
}

in_guest() {
    dmesg -c >/dev/null
    cp -r /usr/share/doc/rdma-core/tests .
    gunzip tests/*.gz
    # Other cards' tests take long to import. The suite asks `rdma` only for network interfaces.
    rm tests/test_mlx5* tests/test_efa* tests/test_cuda*
    mkdir bin && printf '#!/bin/sh\necho []\n' >bin/rdma && chmod +x bin/rdma
    export PATH="/tmp/bin:$PATH" PYTHONPYCACHEPREFIX=/tmp/cache

    mixed_fabric
    mlx4ctl share --reset function >owner 2>&1 &
    owner=$!
    within 90 grep -q 'port 1 is ACTIVE' owner
    within 20 port_is mlx4_0 ACTIVE
    suite linux
    # test_resize_cq shrinks a CQ below what it holds. Linux may leave it to the card to refuse that.
    kernel_is_quiet 'command 0x2c failed: fw status = 0x40'
    suite ours mlx4ctl run --
    kill $owner
    wait $owner
    kernel_is_quiet
}

on_host() {
    local module
    count() { grep -Ec "^test_$2\..* ($3)$" "$1" || true; }
    for module in $modules; do
        echo "note: test_$module: passed, skipped and failed are" \
            "$(count linux "$module" ok) $(count linux "$module" skipped) $(count linux "$module" 'FAIL|ERROR') through Linux, and" \
            "$(count ours "$module" ok) $(count ours "$module" skipped) $(count ours "$module" 'FAIL|ERROR') through ours"
        (($(count linux "$module" ok) > 0)) || { cat "linux.$module"; return 1; }
    done
    (($(count linux mr 'FAIL|ERROR') == 0)) || { cat linux.mr; return 1; }
    join -a 1 <(sort linux) <(sort ours) | awk '$2 == "ok" && $3 != "ok" || $2 == "skipped" && $3 !~ /ok|skipped/' >worse
    [[ ! -s worse ]] || { cat worse; cut -d. -f1 worse | sort -u | sed 's/test_/ours./' | xargs tail -n 40; return 1; }
}
