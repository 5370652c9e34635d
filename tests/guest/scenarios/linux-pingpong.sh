# opensm activates the link, and rdma-core's examples pass on every transport.

sequence_naks() { cat /sys/class/infiniband/mlx4_0/ports/1/hw_counters/sq_num_oos; }

# retransmits COMMAND...: both ends pass, though the first card is told that packets of its own are missing.
retransmits() {
    before=$(sequence_naks)
    both_ends "$@"
    [ "$(sequence_naks)" -gt "$before" ] || fail "nothing was lost in: $*"
}

in_guest() {
    dmesg -c >/dev/null
    linux_fabric
    for events in '' -e; do
        for transport in rc uc srq; do
            both_ends ibv_${transport}_pingpong -c -n 50 -s 9000 $events
        done
        both_ends ibv_ud_pingpong -c -n 50 $events
        both_ends ibv_xsrq_pingpong -n 50 $events
    done
    # With a GRH.
    both_ends ibv_rc_pingpong -c -n 50 -g 0
    both_ends ibv_ud_pingpong -c -n 50 -g 0

    lid=$(cat /sys/class/infiniband/mlx4_1/ports/1/lid)
    perfquery -C mlx4_0 -P 1 -x "$lid" 1 >counters
    has counters 'PortRcvPkts:\.*[1-9][0-9]{3}'

    inject 0 flap=1
    within 60 port_is mlx4_0 ACTIVE
    within 60 port_is mlx4_1 ACTIVE
    both_ends ibv_rc_pingpong -c -n 50 -s 9000

    # These keep their QPs until both ends have finished. ibv_rc_pingpong leaves at once, so a lost last ACK fails it.
    inject 0 loss=5
    retransmits ibv_xsrq_pingpong -n 50 -s 9000
    retransmits ib_send_lat -F -n 50 -s 9000 -m 1024
    kernel_is_quiet
}
