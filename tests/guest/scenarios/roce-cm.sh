# librdmacm's programs between the two drivers on RoCE version 2, with no MAC given to either.
model_options=link=eth time_limit=400

in_guest() {
    local interface
    use_vfio $CARD1
    modprobe -a mlx4_core mlx4_en mlx4_ib ib_uverbs rdma_ucm
    interface=$(interface_of mlx4_0)
    ip address add 10.0.0.1/24 dev "$interface"
    ip link set "$interface" up
    own_second_card
    ip neigh flush all

    meets_in_both_roles 'rping -s -C 3' 'rping -c -C 3 -Vv -a'
    has client rdma-ping-2
    meets_in_both_roles udaddy 'udaddy -s'
    meets_in_both_roles 'rdma_xserver -c x' 'rdma_xclient -c x -s'
    bench_meets_perftest read_bw
    has client 'RoCE v2'
    ip -n ours address show roce0 | grep -q 10.0.0.2/24
    ip netns attach linux $$
    transfers ours linux 10.0.0.1 1
    kill $owner
    wait $owner
}
