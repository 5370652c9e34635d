# librdmacm's programs under `mlx4ctl run` on the second card, against themselves on Linux's driver, in both roles.
time_limit=400

ours() { /usr/bin/ip netns exec ours timeout 60 mlx4ctl run -- "$@"; }
stock() { timeout 60 "$@"; }

# in_both_roles SERVER CLIENT: the server's address follows the client's words. Nothing shows that a server listens, so a
# client that is rejected tries again.
in_both_roles() {
    local roles server client address process
    for roles in 'ours stock 10.0.0.2' 'stock ours 10.0.0.1'; do
        echo "$roles" >roles
        read -r server client address <roles
        echo "$server: $1"
        $server $1 >server 2>&1 &
        process=$!
        sleep 1
        until $client $2 "$address" >client 2>&1; do
            kill -0 $process || { cat server client; fail "$server: $1"; }
            sleep 1
        done
        wait $process || { cat server client; fail "$server: $1"; }
    done
}

# multicast RECEIVER ADDRESS SENDER ADDRESS DIGIT, for the group 239.1.2.DIGIT.
# The sender sends once, so the receiver must be in the group by then.
multicast() {
    $1 mckey -m "239.1.2.$5" -b "$2" >"receiver.$1" 2>&1 &
    within 40 sh -c "saquery -g | grep -q ff12:4001:ffff::f01:20$5"
    $3 mckey -m "239.1.2.$5" -b "$4" -s >sender 2>&1 && wait $! || { cat sender "receiver.$1"; fail "$3 to $1: mckey"; }
    has "receiver.$1" 'data transfers complete'
}

in_guest() {
    modprobe -a tun rdma_ucm ib_ipoib
    mixed_fabric
    ip address add 10.0.0.1/24 dev ib0
    ip link set ib0 up
    ip netns add ours
    /usr/bin/ip netns exec ours mlx4ctl share --reset function --address 10.0.0.2/24 >owner 2>&1 &
    owner=$!
    within 90 grep -q 'ib0 is up' owner
    within 30 /usr/bin/ping -q -c 1 -W 1 10.0.0.2 >/dev/null

    in_both_roles 'rping -s -C 3' 'rping -c -C 3 -Vv -a'
    has client rdma-ping-2
    in_both_roles ucmatose 'ucmatose -s'
    in_both_roles udaddy 'udaddy -s'
    in_both_roles 'rdma_xserver -c x' 'rdma_xclient -c x -s'
    in_both_roles 'ib_write_bw -FR -n 20' 'ib_write_bw -FR -n 20'
    has client '^ *65536 +20 '

    multicast ours 10.0.0.2 stock 10.0.0.1 3
    multicast stock 10.0.0.1 ours 10.0.0.2 4
    kill $owner
    wait $owner
}
