# BlueFlame is the default, with write-combined pages, and a user without it is told so once.
# The timed loops stay out of the kernel and of malloc.

# calls ITERATIONS TEST FLAG...: the system calls of the timed threads, and all calls of malloc.
calls() {
    strace -f -Y -o calls -E LD_PRELOAD=libmemusage.so \
        mlx4ctl bench -d $CARD1 --reset function --lid 1 --loopback -n "$@" >/dev/null 2>allocations
    echo "$(grep '<mlx4-bench>' calls | grep -vc resumed)" \
        "$(sed 's/\x1b[^m]*m//g' allocations | awk '$1 ~ /alloc/ { sum += $2 } END { print sum }')"
}

in_guest() {
    use_vfio $CARD1
    mount -t debugfs debugfs /sys/kernel/debug
    mlx4ctl bench send_lat -d $CARD1 --lid 1 --loopback -c XRC --verify -D 4 >figures &
    within 30 grep -q '#bytes' figures
    bar=$(sed -n '3s/ .*//p' /sys/bus/pci/devices/$CARD1/resource)
    range() { printf '0x%016x-0x%016x' $((bar + $1)) $((bar + $1 + 0x400000)); }
    cp /sys/kernel/debug/x86/pat_memtype_list types
    has types "$(range 0).* uncached" "$(range 0x400000).* write-combining"
    wait $!
    has figures 'Doorbell +: BlueFlame'

    chmod 666 /dev/vfio/*
    refused 'BlueFlame cannot map.*needs root' as_user unlimited mlx4ctl info -d $CARD1 --blueflame
    as_user unlimited mlx4ctl bench send_lat -d $CARD1 --reset function --lid 1 --loopback -n 20 >figures 2>warnings
    has figures 'Doorbell +: plain'
    [ "$(grep -c BlueFlame warnings)" = 1 ] || { cat warnings; fail 'not one warning'; }
    as_user unlimited mlx4ctl info -d $CARD1 --reset function --no-blueflame >/dev/null 2>warnings
    ! grep BlueFlame warnings || fail 'it warns of what was turned off'

    for test in 'send_bw -s 64 -c XRC' write_lat 'write_lat --no-blueflame'; do
        # shellcheck disable=SC2046,SC2086
        set -- $(calls 50 $test) $(calls 550 $test)
        note "$test, with 50 and 550 messages: $1 and $3 system calls, $2 and $4 allocations"
        # Waiting for the link, and printing a longer histogram, allocate too.
        [ "$1" -gt 0 ] && [ "$3" -le $(($1 + 8)) ] && [ "$2" -gt 0 ] && [ "$4" -le $(($2 + 200)) ] ||
            fail "they grow with the messages"
    done
}
