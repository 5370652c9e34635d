# Our ping-pong plays the stock one, with opensm on the Linux side. Firmware answers the manager for
# us, or with --like-linux our own QP0 and QP1 do.

in_guest() {
    dmesg -c >/dev/null
    mixed_fabric
    for flags in '' --like-linux; do
        echo "our server: $flags"
        mlx4ctl pingpong -d $CARD1 -n 50 $flags &
        query_second_card
        ibv_xsrq_pingpong -d mlx4_0 -n 50 127.0.0.1 >stock
        has stock '^success'
        wait $!

        echo "our client, with events: $flags"
        ibv_xsrq_pingpong -d mlx4_0 -n 50 -e >stock &
        within 20 listens 18515
        mlx4ctl pingpong -d $CARD1 -n 50 -e $flags 127.0.0.1
        wait $!
        has stock '^success'
    done
    kernel_is_quiet
}
