# Our benchmarks against stock perftest: each test, role, transport and major flag at least once.
# bench-full.sh has every combination.
time_limit=400

in_guest() {
    dmesg -c >/dev/null
    mixed_fabric
    against_perftest server send_bw -c XRC -b -q 4 -s 512 -n 200
    against_perftest client send_bw -c UD -a -n 20
    against_perftest client send_lat -c XRC -e -n 50
    against_perftest server send_lat -c UC --use-srq -x 0 -n 50
    against_perftest client write_bw -c XRC -b -a -n 5
    against_perftest server write_lat -c XRC -n 50
    against_perftest client write_lat -D 1
    against_perftest client read_lat -n 50
    against_perftest server atomic_lat -c XRC -n 50
    our_flags='--threads 2' against_perftest client atomic_bw -q 4 -n 200

    # The server of a one-way test prints what its client measured.
    against_perftest server read_bw -s 4096 -n 200
    [ "$(awk '$1 == 4096 { print $2, $4 }' ours)" = "$(awk '$1 == 4096 { print $2, $4 }' stock)" ] ||
        fail "the two ends print different figures"
    stock_flags=--out_json against_perftest server write_bw -n 50 --report_gbits
    mlx4ctl report --no-plots perftest_out.json >table
    has table 'RDMA Write BW Test over RC \(perftest on mlx4_0\)' 'Average, Gb/sec' '65536 +50 '

    # Each run restarts port 1's link, and waiting for that must not disturb Linux.
    ibportstate -C mlx4_0 -P 1 -D 0 1 disable >/dev/null
    ! neighbour_is_active || fail "the neighbour answered a disabled port"
    kernel_is_quiet
}
