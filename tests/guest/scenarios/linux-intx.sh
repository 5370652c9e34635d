# Linux runs one-port cards on INTx, waits for a slow semaphore, and hears each thing that firmware says unasked.
model_options=ports=1,wake=300

logged() { dmesg | grep -q "$1"; }
counts() { [ "$(census 0 "$1")" = "$2" ]; }

in_guest() {
    dmesg -c >/dev/null
    modprobe mlx4_core msi_x=0
    linux_fabric
    [ "$(ls /sys/class/infiniband/mlx4_0/ports)" = 1 ] || fail "Linux sees more than one port"
    both_ends ibv_rc_pingpong -n 50 -e
    has /proc/interrupts 'IO-APIC.*mlx4'
    [ "$(census 0 legacy_interrupts)" -gt 0 ] || fail "the card raised no legacy interrupt"

    inject 0 request=join
    within 20 counts requests_done 1
    inject 0 request=leave
    within 20 counts requests_done 2
    kernel_is_quiet
    inject 0 request=unknown
    within 20 counts requests_refused 1

    inject 0 overheat=now
    within 20 logged 'Threshold: 105 celsius degrees; Current Temperature: 112'
    inject 0 bad-cable=1
    within 20 logged 'Bad cable detected on port 1'
    inject 0 unsupported-cable=now
    within 20 logged 'Unsupported cable detected'
}
