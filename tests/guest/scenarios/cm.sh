# Path records against saquery's, and the connection manager against librdmacm's programs, in both directions.
needs_examples=yes time_limit=400

# field NAME: of the record that saquery printed.
field() { sed -n "s/^[[:space:]]*$1\.\.*//p" record; }

ours() { ip netns exec ours stock_peer $CARD1 10.0.0.2/24 "$@" >ours 2>&1; }

# ends_well PROCESS: both ends have done their part, and disconnected in order.
ends_well() {
    wait "$1" || { cat ours stock; return 1; }
    has ours 'the connection is in (TimeWait|Closed)'
    has stock 'return status 0|: end 0'
}

# with_server TRANSPORT COMMAND...
with_server() {
    local transport="$1" stock
    shift
    timeout 90 "$@" >stock 2>&1 &
    stock=$!
    ours "$transport" 10.0.0.1 "$gid" || { cat ours stock; return 1; }
    ends_well $stock
}

# with_client TRANSPORT COMMAND...
with_client() {
    local transport="$1" process
    shift
    : >ours
    ours "$transport" &
    process=$!
    within 60 grep -q listening ours
    # Each run of ours has a new link address, and Linux's port has been down.
    ip neigh flush dev ib0
    within 30 /usr/bin/ping -q -c 1 -W 1 10.0.0.2 >/dev/null
    timeout 60 "$@" >stock 2>&1 || { cat ours stock; return 1; }
    ends_well $process
    has ours 'a request from 10.0.0.1:'
}

in_guest() {
    modprobe -a tun rdma_ucm ib_ipoib
    mixed_fabric
    ip address add 10.0.0.1/24 dev ib0
    ip link set ib0 up
    ip netns add ours
    gid=$(cat /sys/class/infiniband/mlx4_0/ports/1/gids/0)

    mlx4ctl path -d $CARD1 --reset function "$gid" >path
    /usr/bin/ip netns exec ours mlx4ctl ipoib -d $CARD1 --reset function --name ib9 >ipoib &
    within 60 grep -q 'is up' ipoib
    saquery --sgid-to-dgid "$(sed -n 's/^sgid: *//p' path)-$gid" >record
    has path "^dgid: +$(field dgid)$" "^sgid: +$(field sgid)$" "^dlid: +$(field dlid)$" "^slid: +$(field slid)$" \
        "^hop_limit: +$(($(field hop_flow_raw) & 255))$" "^flow_label: +$(($(field hop_flow_raw) >> 8))$" \
        "^tclass: +$(($(field tclass)))$" "^pkey: +$(field pkey | tr A-F a-f)$" "^sl: +$(($(field sl)))$" \
        "^mtu: +$((128 << ($(field mtu) & 63)))$" "^rate: +$(($(field rate) & 63))$" \
        "^pkt_life: +$(($(field pkt_life) & 63))$"
    smpquery nodeinfo "$(field slid)" >answer
    has answer 'NodeType:\.*Channel Adapter'
    perfquery "$(field slid)" 1 >answer
    has answer 'PortRcvPkts:\.*[1-9]'
    kill $!
    wait $!

    crosses 1 1000 with_server rc ucmatose
    crosses 1 1000 with_client rc ucmatose -s 10.0.0.2
    crosses 1 500 with_server xrc rdma_xserver -c x
    crosses 1 500 with_client xrc rdma_xclient -c x -s 10.0.0.2
    cm_connect $CARD1
}
