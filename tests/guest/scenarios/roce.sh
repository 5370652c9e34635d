# This driver against stock programs on Ethernet: both versions of RoCE, link-local, over IPv4 and on a VLAN.
# Each finds the other's MAC by itself, but for one run with --peer-mac.
model_options=link=eth time_limit=400

# Our end boots its card before it meets the peer, so only a server's socket is worth waiting for.
ours_is_ready() { [ "$role" = client ] || listens "$tcp_port"; }

# against_pingpong ROLE: with $our_flags and $stock_gid.
against_pingpong() {
    local role="$1" ours='' stock=127.0.0.1 process
    [ "$role" = server ] || { ours=$stock stock=''; }
    tcp_port=$((tcp_port + 1))
    # shellcheck disable=SC2086
    mlx4ctl pingpong -d $CARD1 --reset function -n 50 -p $tcp_port $our_flags $ours >ours 2>&1 &
    process=$!
    within 20 ours_is_ready
    # shellcheck disable=SC2086
    timeout 60 ibv_xsrq_pingpong -d mlx4_0 -g "$stock_gid" -n 50 -p $tcp_port $stock >stock 2>&1 || { cat ours stock; return 1; }
    wait $process || { cat ours stock; return 1; }
}

# on VERSION PATTERN OUR_FLAGS: chooses the GID of each end.
on() {
    stock_gid=$(within 20 gid_index mlx4_0 "$1" "$2") our_flags=$3
    stock_flags="-x $stock_gid"
    echo "version $1: $3"
}

in_guest() {
    local interface mac
    tcp_port=18000 is_ready=ours_is_ready
    use_vfio $CARD1
    modprobe -a mlx4_core mlx4_en mlx4_ib ib_uverbs 8021q
    interface=$(interface_of mlx4_0)
    mac=$(cat "/sys/class/net/$interface/address")
    ip link add link "$interface" name tagged type vlan id 7
    ip address add 10.0.0.1/24 dev "$interface"
    ip address add 10.0.7.1/24 dev tagged
    ip link set "$interface" up
    ip link set tagged up
    within 20 port_is mlx4_0 ACTIVE

    on 1 ^fe80 '-x 0'
    crosses 1 200000 against_pingpong server
    crosses 1 200000 against_pingpong client
    crosses 1 6000000 against_perftest client write_bw -c XRC -n 100
    crosses 0 6000000 against_perftest server send_bw -n 100

    on 2 ffff:0a00:0001 '--address 10.0.0.2 -x 3'
    crosses 1 200000 against_pingpong server
    crosses 1 200000 against_pingpong client
    crosses 0 6000000 against_perftest server send_bw -c XRC -n 100
    crosses 0 6000000 against_perftest client read_bw -n 100

    on 1 ^fe80 '-x 0'
    against_perftest client send_lat -c UD -n 100
    on 2 ^fe80 '-x 1'
    against_perftest client atomic_lat -c XRC -n 100

    on 2 ffff:0a00:0701 "--address 10.0.7.2 --vlan 7 -x 3 --peer-mac $mac"
    crosses 1 6000000 against_perftest client write_bw -n 100

    mlx4ctl xrc -d $CARD1 --reset function -x 1 --messages 2000 --json >xrc
    has xrc '"received": *2000,' '"roce_version": *2'
}
