# Our IPoIB against Linux's, in both modes, through a link flap and a restart of the subnet manager. Ours is moved to
# its network namespace, and one partition gets its broadcast group late.
time_limit=600

pings() { ip netns exec "$1" /usr/bin/ping -q -c 2 -i 0.2 -W 2 -s "${3:-1000}" "$2" | grep -q ' 0% packet loss'; }

# talks MIB [PING_BYTES]
talks() {
    within 60 pings ours 10.0.0.1
    within 60 pings linux 10.0.0.2
    crosses 1 2000 pings ours 10.0.0.1 "${2:-}"
    crosses 0 2000 pings linux 10.0.0.2 "${2:-}"
    crosses 1 $(($1 << 20)) transfers ours linux 10.0.0.1 "$1"
    crosses 0 $(($1 << 20)) transfers linux ours 10.0.0.2 "$1"
}

# Our interface is in the groups that the manager knows of: ARP cannot work otherwise behind a switch.
is_member() { saquery -m --smkey 1 0xc000 2>&1 | grep -q 'fe80::2:c903:c0:de11'; }

# set_mode MODE MTU: of Linux's interface.
set_mode() {
    ip netns exec linux sh -c "echo $1 >/sys/class/net/ib0/mode"
    ip -n linux link set ib0 mtu "$2"
}

# in_mode MODE MTU PING_BYTES
in_mode() {
    local process
    echo "$1 mode"
    set_mode "$1" "$2"
    mlx4ctl ipoib -d $CARD1 --reset function --name ib9 --mode "$1" --child 8001 >ipoib 2>&1 &
    process=$!
    within 60 grep -q "ib9 is up, with MTU $2 " ipoib
    if ! grep -q 'Other.*ipoib' partitions; then
        within 30 grep -q 'ib9.8001 keeps trying to join' ipoib
        sed -i 's/Other=0x0001/&, ipoib/' partitions
        kill -HUP "$opensm"
    fi
    within 60 grep -q 'ib9.8001 is up' ipoib
    for interface in ib9 ib9.8001; do
        ip link set $interface netns ours
        ip -n ours link set $interface up
    done
    ip -n ours address add 10.0.0.2/24 dev ib9
    ip -n ours address add fd00::2/64 dev ib9
    ip -n ours address add 10.0.1.2/24 dev ib9.8001
    ip -n ours route add 10.9.9.9 via 10.0.0.1
    ip -n linux neigh flush all
    talks 16 "$3"
    for address in fd00::1 10.0.1.1 10.9.9.9 ff02::1%ib9; do within 30 pings ours $address; done
    ip -n linux neigh flush all
    for address in fd00::2 10.0.1.2; do within 30 pings linux $address; done

    inject 1 flap=1
    talks 1 "$3"
    kill "$opensm"
    wait "$opensm"
    start_opensm -P partitions
    within 60 is_member
    talks 1 "$3"

    if [ "$1" = connected ]; then
        # A peer that takes only datagrams gets packets that fit them.
        set_mode datagram 2044
        ip -n linux neigh flush all
        within 60 pings linux 10.0.0.2
        within 60 pings ours 10.0.0.1 8000
    fi
    kill $process
    wait $process
    cat ipoib
}

in_guest() {
    printf '%s\n' 'Default=0x7fff, ipoib: ALL=full;' 'Other=0x0001: ALL=full;' >partitions
    modprobe -a tun ib_ipoib
    mixed_fabric -P partitions
    echo 0x8001 >/sys/class/net/ib0/create_child
    for name in ours linux; do
        ip netns add $name
        ip -n $name link set lo up
    done
    for interface in ib0 ib0.8001; do
        ip link set $interface netns linux
        ip -n linux link set $interface up
    done
    ip -n linux address add 10.0.0.1/24 dev ib0
    ip -n linux address add fd00::1/64 dev ib0 nodad
    ip -n linux address add 10.0.1.1/24 dev ib0.8001
    ip -n linux address add 10.9.9.9/32 dev lo
    ip netns exec linux sysctl -qw net.ipv4.conf.all.arp_ignore=1

    in_mode datagram 2044 2000
    has ipoib 'ib9: sent [0-9]{5,} packets \(0 connected\)'
    in_mode connected 65520 60000
    has ipoib 'ib9: sent [0-9]+ packets \([0-9]{3,} connected\), received [0-9]+ \([0-9]{3,} connected\)'

    # With no other network, the benchmark's exchange goes over the card too.
    ip -n linux neigh flush all
    /usr/bin/ip netns exec ours mlx4ctl bench write_bw -d $CARD1 --reset function -n 100 \
        --ipoib 10.0.0.2/24 --timeout 60 10.0.0.1 >ours &
    # perftest quits unless its port is active, which it is not while our card boots.
    within 60 pings linux 10.0.0.2
    ip netns exec linux timeout 120 ib_write_bw -F -d mlx4_0 -n 100 >stock 2>&1 || { cat stock; fail 'the stock server'; }
    wait $!
    has ours '^ *65536 +100\s'
}
