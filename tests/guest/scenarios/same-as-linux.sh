# The same work on one card under Linux, under our driver, and under our driver with --like-linux.
# Every bit that the card was given must agree, apart from ../known-differences.
needs_tests=yes
needs_traces=yes
time_limit=400

# Ends one driver's part of the card's trace.
cut_trace() { wc -l </out/1.jsonl >>/out/cuts; }

# against_stock COMMAND...: a ping-pong server on the second card, and the stock client on the first.
against_stock() {
    "$@" &
    query_second_card
    ibv_xsrq_pingpong -d mlx4_0 127.0.0.1 >/dev/null
    wait $!
}

in_guest() {
    # shellcheck source=/dev/null
    . /share/scenarios/linux-nvme.sh
    linux_fabric
    against_stock ibv_xsrq_pingpong -d mlx4_1
    # rdma-core leaves an address handle's Ethernet fields as malloc gave them, so have it give zeroes.
    GLIBC_TUNABLES=glibc.malloc.tcache_count=0:glibc.malloc.perturb=255 timeout 60 /share/tests/linux_same_work mlx4_1
    nvme_round_trip ib2
    echo $CARD1 >/sys/bus/pci/drivers/mlx4_core/unbind
    cut_trace

    use_vfio $CARD1
    export MLX4_TEST_DEVICE=$CARD1
    against_stock mlx4ctl pingpong -d $CARD1
    /share/tests/same_work
    cut_trace
    against_stock mlx4ctl pingpong -d $CARD1 --like-linux
    MLX4_TEST_LIKE_LINUX=1 /share/tests/same_work
    cut_trace
}

on_host() {
    local first=2 last driver
    for driver in linux default like-linux; do
        read -r last
        sed -n "1p;$first,${last}p" 1.jsonl >$driver.jsonl
        first=$((last + 1))
    done <cuts
    mlx4ctl trace diff linux.jsonl default.jsonl like-linux.jsonl --known "$here/known-differences" |
        sed 's/^linux.jsonl/note: &/'
}
