# Like `same-as-linux`, for the Rust API with and without --like-linux, and for fast registration, which under Linux only
# the kernel does. The programs then differ, so ../known-differences-api is allowed too.
# shellcheck source=/dev/null
. "${here:-/share}/scenarios/same-as-linux.sh"
needs_tests=yes
time_limit=400

in_guest() {
    # shellcheck source=/dev/null
    . /share/scenarios/linux-nvme.sh
    linux_fabric
    against_stock ibv_xsrq_pingpong -d mlx4_1
    with_zeroes verbs_same_work mlx4_1
    nvme_round_trip ib2
    unbind_linux

    export MLX4_TEST_DEVICE=$CARD1
    against_stock mlx4ctl pingpong -d $CARD1
    /share/tests/same_work
    cut_trace
    against_stock mlx4ctl pingpong -d $CARD1 --like-linux
    MLX4_TEST_LIKE_LINUX=1 /share/tests/same_work
    cut_trace
}

on_host() {
    split_trace linux default like-linux
    cat "$here"/known-differences{,-api} >known
    mlx4ctl trace diff linux.jsonl default.jsonl like-linux.jsonl --known known | sed 's/^linux.jsonl/note: &/'
}
