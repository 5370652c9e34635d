# Linux runs a ConnectX-3 with few EQs, with no IOMMU to hide how scattered its pages are.
model_options=card=cx3
kernel_args=intel_iommu=off

in_guest() {
    dmesg -c >/dev/null
    linux_fabric
    ibstat mlx4_0 >status
    has status 'Firmware version: 2.11.500' 'Rate: 56'
    both_ends ibv_xsrq_pingpong -n 50 -e
    both_ends ibv_rc_pingpong -c -n 5 -s 1000000
    kernel_is_quiet
}
