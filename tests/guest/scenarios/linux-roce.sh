# Linux on both cards, which speak Ethernet: mlx4_en carries IP, and the stock programs run RoCE.
model_options=link=eth

in_guest() {
    local first second version index
    modprobe -a mlx4_core mlx4_en mlx4_ib ib_uverbs rdma_ucm 8021q
    dmesg -c >/dev/null
    first=$(interface_of mlx4_0) second=$(interface_of mlx4_1)
    ip link set "$first" up
    ip link set "$second" up
    within 20 port_is mlx4_0 ACTIVE
    within 20 port_is mlx4_1 ACTIVE
    for test in rc uc ud srq xsrq; do
        crosses 0 20000 both_ends "ibv_${test}_pingpong" -g 0 -n 50 -s 1000
    done

    # In one namespace, IP would never reach a card.
    for name in a b; do ip netns add $name; done
    ip link set "$first" netns a
    ip link set "$second" netns b
    for end in "a $first 1" "b $second 2"; do
        # shellcheck disable=SC2086
        set -- $end
        ip -n "$1" link add link "$2" name tagged type vlan id 7
        ip -n "$1" address add "10.0.0.$3/24" dev "$2"
        ip -n "$1" address add "10.0.7.$3/24" dev tagged
        ip -n "$1" address add "fd00::$3/64" dev "$2" nodad
        for name in lo "$2" tagged; do ip -n "$1" link set "$name" up; done
    done
    for address in 10.0.0.2 10.0.7.2 fd00::2; do
        crosses 0 3000 ip netns exec a /usr/bin/ping -q -c 3 -i 0.2 -s 1000 -w 20 $address
    done
    crosses 0 $((2 << 20)) transfers a b 10.0.0.2 2
    crosses 1 $((2 << 20)) transfers b a fd00::1 2
    kernel_is_quiet
}
