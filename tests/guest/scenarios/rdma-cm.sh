# librdmacm's programs under `mlx4ctl run` on the second card, against themselves on Linux's driver, in both roles.
time_limit=400

# multicast RECEIVER ADDRESS SENDER ADDRESS DIGIT, for the group 239.1.2.DIGIT.
# The sender sends once, so the receiver must be in the group by then.
multicast() {
    $1 mckey -m "239.1.2.$5" -b "$2" >"receiver.$1" 2>&1 &
    within 40 sh -c "saquery -g | grep -q ff12:4001:ffff::f01:20$5"
    $3 mckey -m "239.1.2.$5" -b "$4" -s >sender 2>&1 && wait $! || { cat sender "receiver.$1"; fail "$3 to $1: mckey"; }
    has "receiver.$1" 'data transfers complete'
}

in_guest() {
    mixed_ipoib
    meets_in_both_roles 'rping -s -C 3' 'rping -c -C 3 -Vv -a'
    has client rdma-ping-2
    meets_in_both_roles ucmatose 'ucmatose -s'
    meets_in_both_roles udaddy 'udaddy -s'
    meets_in_both_roles 'rdma_xserver -c x' 'rdma_xclient -c x -s'
    meets_in_both_roles 'ib_write_bw -FR -n 20' 'ib_write_bw -FR -n 20'
    has client '^ *65536 +20 '
    bench_meets_perftest write_bw -q 2
    bench_meets_perftest send_lat -c UD

    multicast on_ours 10.0.0.2 on_linux 10.0.0.1 3
    multicast on_linux 10.0.0.1 on_ours 10.0.0.2 4
    kill $owner
    wait $owner
}
