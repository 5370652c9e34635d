# The same stock binaries on one card, under Linux and under `mlx4ctl run`. Every bit that the card was given must agree,
# apart from ../known-differences.
needs_traces=yes

# Ends one driver's part of the card's trace.
cut_trace() { wc -l </out/1.jsonl >>/out/cuts; }

# against_stock COMMAND...: a ping-pong server on the second card, and the stock client on the first.
against_stock() {
    "$@" &
    query_second_card
    ibv_xsrq_pingpong -d mlx4_0 127.0.0.1 >/dev/null
    wait $!
}

# rdma-core leaves an address handle's Ethernet fields as malloc gave them, so have it give zeroes.
with_zeroes() { GLIBC_TUNABLES=glibc.malloc.tcache_count=0:glibc.malloc.perturb=255 timeout 60 "$@"; }

unbind_linux() {
    echo $CARD1 >/sys/bus/pci/drivers/mlx4_core/unbind
    cut_trace
    use_vfio $CARD1
}

# split_trace NAME...: one trace for each cut.
split_trace() {
    local first=2 last name
    for name; do
        read -r last
        sed -n "1p;$first,${last}p" 1.jsonl >"$name.jsonl"
        first=$((last + 1))
    done <cuts
}

in_guest() {
    linux_fabric
    against_stock ibv_xsrq_pingpong -d mlx4_1
    with_zeroes verbs_same_work mlx4_1 more
    unbind_linux
    against_stock mlx4ctl run -- ibv_xsrq_pingpong -d mlx4_0
    mlx4ctl run -- verbs_same_work mlx4_0 more
    cut_trace
}

on_host() {
    split_trace linux run
    mlx4ctl trace diff linux.jsonl run.jsonl --known "$here/known-differences" | sed 's/^linux.jsonl/note: &/'
}
