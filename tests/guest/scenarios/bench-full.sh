# Every test against stock perftest in both roles: over RC and XRC, and with each major flag that it has.
time_limit=3000

both_roles() {
    against_perftest server "$@"
    against_perftest client "$@"
}

in_guest() {
    dmesg -c >/dev/null
    mixed_fabric
    for connection in RC XRC; do
        for test in send_bw send_lat write_bw write_lat read_bw read_lat atomic_bw atomic_lat; do
            set -- $test -c $connection
            both_roles "$@" -n 100
            both_roles "$@" -D 4
            case $test in atomic*) ;; *) both_roles "$@" -a -n 5 ;; esac
            case $test in write*) ;; *) both_roles "$@" -e -n 100 ;; esac
            case $test in *_lat) continue ;; esac
            both_roles "$@" -b -n 100
            both_roles "$@" -q 4 -n 100
        done
    done
    for test in send_bw send_lat; do
        both_roles $test --use-srq -n 100
        both_roles $test -c UD -n 100
        both_roles $test -c UD -a -n 20
    done
    for test in send_bw send_lat write_bw write_lat; do both_roles $test -c UC -n 100; done
    for test in send_bw write_bw read_bw; do
        both_roles $test -b -a -n 5
        both_roles $test -b -D 4
    done
    both_roles atomic_bw -A CMP_AND_SWAP -l 4 -x 0 -n 100
    kernel_is_quiet
    note "$((tcp_port - 18000)) runs"
}
