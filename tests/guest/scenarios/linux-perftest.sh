# perftest's eight tests pass over RC and XRC.

in_guest() {
    dmesg -c >/dev/null
    linux_fabric
    for connection in RC XRC; do
        for test in send_bw send_lat write_bw write_lat read_bw read_lat atomic_bw atomic_lat; do
            both_ends ib_$test -F -c $connection -n 200
            has /tmp/client '^ *[0-9]+ +200 '
        done
    done
    both_ends ib_atomic_bw -F -A CMP_AND_SWAP -n 200
    both_ends ib_send_bw -F -c UD --mcg -n 200
    kernel_is_quiet
}
