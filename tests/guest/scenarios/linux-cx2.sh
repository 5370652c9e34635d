# Linux runs a ConnectX-2: 32-byte CQEs, no management events, and fewer VLs than it first asks for.
model_options=card=cx2

in_guest() {
    dmesg -c >/dev/null
    linux_fabric
    ibstat mlx4_0 >status
    has status 'Firmware version: 2.9.1200' 'Rate: 40' 'Capability mask: 0x0251086a'
    both_ends ibv_xsrq_pingpong -n 50 -e
    kernel_is_quiet
}
