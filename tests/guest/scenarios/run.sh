# Debian 13's programs under `mlx4ctl run` on the second card, against themselves on Linux's driver, in both roles.
time_limit=500

ours() { timeout 60 mlx4ctl run -- "$@"; }
stock() { timeout 60 "$@"; }

# in_both_roles COMMAND...: each side calls its device mlx4_0.
in_both_roles() {
    local roles server
    for roles in 'ours stock' 'stock ours'; do
        tcp_port=$((${tcp_port:-18000} + 1))
        echo "$roles: $*"
        ${roles% *} "$@" -d mlx4_0 -p $tcp_port >server 2>&1 &
        server=$!
        if ! { (within 20 listens $tcp_port) && ${roles#* } "$@" -d mlx4_0 -p $tcp_port 127.0.0.1 >client 2>&1 && wait $server; } ||
            grep -q 'invalid data' server client; then
            cat server client
            fail "$roles: $*"
        fi
    done
}

in_guest() {
    dmesg -c >/dev/null
    mixed_fabric
    echo "as owner, it waits for the port and hides the kernel's device of the same name"
    mlx4ctl run --reset function -- ibv_devinfo -v >ours
    has ours PORT_ACTIVE 'node_guid:.*de10' 'board_id:.*MT_'

    mlx4ctl share --reset function >owner 2>&1 &
    owner=$!
    within 90 grep -q 'port 1 is ACTIVE' owner
    within 20 port_is mlx4_0 ACTIVE
    ibv_devinfo -v >stock
    # What differs between two cards, and what docs/run.md lists as missing.
    filter() { grep -Ev 'guid|GID|lid|_cap_flags|AUTO_PATH_MIG|IP_CSUM|max_(qp|res_rd_atom|cq|mr|srq):|num_comp_vectors|state:|subnet_timeout' "$1" >"$1.filtered"; }
    filter ours && filter stock && diff ours.filtered stock.filtered || fail 'ibv_devinfo differs'
    [ "$(ours ibv_devices | grep -c mlx4_)" = 1 ] || fail 'not one device'
    ours ibstat mlx4_0 1 >ibstat
    has ibstat 'State: Active' 'Port GUID: 0x0002c90300c0de11'

    stock verbs_behaviour mlx4_0
    ours verbs_behaviour mlx4_0 ours
    ours verbs_threads mlx4_0 500

    for events in '' -e; do
        for transport in rc uc srq; do
            in_both_roles ibv_${transport}_pingpong -c -n 20 -s 9000 $events
        done
        in_both_roles ibv_ud_pingpong -c -n 20 $events
        in_both_roles ibv_xsrq_pingpong -n 20 $events
    done
    in_both_roles ibv_rc_pingpong -c -n 20 -g 0 -t
    has client 'Average receive completion clock cycles'
    for connection in ${connections:-XRC}; do
        for test in send_bw send_lat write_bw write_lat read_bw read_lat atomic_bw atomic_lat; do
            case $connection.$test in UC.read* | UC.atomic* | UD.[!s]*) continue ;; esac
            in_both_roles ib_$test -F -c "$connection" -n 50 -s "$(case $test in atomic*) echo 8 ;; *) echo 1024 ;; esac)"
            has client '^ *[0-9]+ +50 '
        done
    done
    kill $owner
    wait $owner
    kernel_is_quiet
}
