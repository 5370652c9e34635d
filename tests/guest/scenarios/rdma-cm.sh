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

    # The sender waits 3 s after its join, which is time for the receiver's.
    ours mckey -m 239.1.2.3 -b 10.0.0.2 >receiver &
    stock mckey -m 239.1.2.3 -b 10.0.0.1 -s >sender
    wait $!
    stock mckey -m 239.1.2.4 -b 10.0.0.1 >receiver &
    ours mckey -m 239.1.2.4 -b 10.0.0.2 -s >sender
    wait $!
    has receiver 'data transfers complete'
    kill $owner
    wait $owner
}
