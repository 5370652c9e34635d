# Our driver on vfio-pci: each reset, many opens, a kill in mid-traffic, and the way back to Linux.

interrupts() { awk '/vfio-msix/ { sum += $2 + $3 } END { print sum + 0 }' /proc/interrupts; }

in_guest() {
    dmesg -c >/dev/null
    use_vfio $CARD1
    for flags in '--reset soft' '--reset reopen' '--reset function' --no-interrupts --like-linux; do
        delivers mlx4ctl xrc -d $CARD1 $flags
    done
    for _ in $(seq 20); do mlx4ctl info -d $CARD1 --reset function >/dev/null; done

    for next in ours linux; do
        packets=$(census 1 packets)
        mlx4ctl xrc -d $CARD1 --lid 1 --messages 1000000000 &
        within 30 is_sending 1 "$packets"
        [ "$(interrupts)" -gt 0 ] || fail "no MSI-X interrupt has come"
        kill -9 $!
        wait $! || true
        [ $next = linux ] || delivers mlx4ctl xrc -d $CARD1
    done

    echo $CARD1 >/sys/bus/pci/drivers/vfio-pci/unbind
    echo >/sys/bus/pci/devices/$CARD1/driver_override
    linux_fabric
    both_ends ibv_xsrq_pingpong -n 50
    kernel_is_quiet
}
