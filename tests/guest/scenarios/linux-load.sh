# Linux's driver loads, describes the card as owners of real ones have, unloads and loads again.

in_guest() {
    dmesg -c >/dev/null
    load_linux
    ibv_devinfo -v -d mlx4_0 >devinfo
    for line in 'fw_ver 2.42.5000' 'vendor_part_id 4103' 'page_size_cap 0xfffffe00' \
        'max_qp 131000' 'max_qp_wr 16351' 'max_sge 32' 'max_sge_rd 30' 'max_cq 65408' 'max_cqe 4194303' \
        'max_mr 524032' 'max_pd 32764' 'max_qp_rd_atom 16' 'max_qp_init_rd_atom 128' 'max_srq 65472' \
        'max_srq_wr 16383' 'max_srq_sge 31' 'max_pkeys 128' 'max_mcast_grp 8192' 'max_mcast_qp_attach 248'; do
        has devinfo "\s${line% *}:\s+${line#* }$"
    done
    # A ConnectX-3 showed 0x057e9c66. This kernel hides 0x488000, and the Pro adds path migration.
    has devinfo 'device_cap_flags:\s+0x05361c76'
    within 20 port_is mlx4_0 INIT
    ibstat mlx4_0 1 >status
    has status 'State: Initializing' 'Physical state: LinkUp' 'Rate: 56' 'Capability mask: 0x02514868'

    modprobe -r mlx4_ib mlx4_core
    [ "$(census 0 lent_bytes)" = 0 ] || fail "firmware still holds memory"
    load_linux
    kernel_is_quiet
}
