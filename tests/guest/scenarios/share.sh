# One card on vfio-pci with many processes, as a user, against Linux on the other card.
needs_tests=yes
time_limit=400

is_idle() { mlx4ctl status --json >status && grep -q '"clients": \[\]' status; }
total() { sed -n "s/^  \"$1\": *\([0-9]*\).*/\1/p" status; }

start_owner() {
    mlx4ctl share --reset function --qps 1024 --srqs 1024 --cqs 256 "$@" >owner 2>&1 &
    owner=$!
    within 90 grep -q 'port 1 is ACTIVE' owner
}

in_guest() {
    dmesg -c >/dev/null
    mixed_fabric
    start_owner --user user
    has "/proc/$owner/status" "^Uid:(.$(id -u user)){4}"
    refused 'attach to it with .-d shared:/run/mlx4-vfio/' mlx4ctl info -d $CARD1
    refused "process $owner shares it" mlx4ctl unbind $CARD1
    refused 'a client needs' as_user 64 mlx4ctl doctor $CARD1
    refused 'locked-memory limit is 64 KiB' as_user 64 mlx4ctl xrc
    kernel_is_quiet 'RLIMIT_MEMLOCK (65536) exceeded'
    refused 'may not connect' /usr/bin/setpriv --reuid 4242 --regid 4242 --clear-groups mlx4ctl info

    echo 'clients share a domain'
    delivers as_user 65536 mlx4ctl xrc --processes 2
    [ "$(grep '"pid"' /tmp/xrc | sort -u | wc -l)" = 2 ] || fail "the SRQs are not in two processes"

    echo 'a stock ping-pong talks to a client'
    mlx4ctl pingpong -n 50 -e &
    within 20 listens 18515
    ibv_xsrq_pingpong -d mlx4_0 -n 50 127.0.0.1 >stock
    has stock '^success'
    wait $!

    for port in 18001 18002; do
        echo 'a stock server that starts first serves a client'
        ib_send_bw -F -d mlx4_0 -c XRC -n 200 -p $port >stock &
        within 20 listens $port
        mlx4ctl bench send_bw -c XRC -n 200 -p $port 127.0.0.1 >ours
        wait $!
        has ours '^ *65536 +200 '
    done

    echo 'a client has an IP interface'
    modprobe tun
    mlx4ctl ipoib --name ib9 --address 10.9.0.2/24 >ipoib &
    within 60 grep -q 'ib9 is up' ipoib
    kill $!
    wait $!

    echo 'a client is killed in mid-run'
    mlx4ctl xrc --messages 1000000000 &
    within 60 is_sending 1 "$(census 1 packets)"
    kill -9 $!
    within 20 is_idle
    [ "$(total objects) $(total pinned_bytes)" = '0 0' ] || fail "it left something: $(cat status)"

    echo 'the owner is killed, and a new one starts while its client is still there'
    mlx4ctl pingpong -p 18003 >orphan 2>&1 &
    orphan=$!
    # With BlueFlame, the doorbells come from sysfs.
    holds_card="{ cat /proc/$orphan/maps; ls -l /proc/$orphan/fd; } | grep -Eq 'vfio/vfio|vfio-device|resource2'"
    within 60 grep -qs resource2_wc /proc/$orphan/maps
    kill -9 $owner
    within 20 sh -c "! $holds_card"
    # Its socket can be the last file that the kernel closes.
    wait $owner || true
    start_owner
    delivers mlx4ctl xrc
    kill $orphan $owner 2>/dev/null || true
    wait $owner

    echo "the driver's tests as a client"
    # Each boots the card and chooses its own LID, which a manager would change under it.
    kill $opensm
    wait $opensm || true
    MLX4_TEST_DEVICE=$CARD1 MLX4_TEST_RESET=function MLX4_TEST_AS_CLIENT=1 /share/tests/driver \
        --test-threads 1 routed_by_srqn an_armed_cq_fires the_callers_own >tests 2>&1 || true
    has tests '^test result: ok\. 3 passed'
    kernel_is_quiet
}
