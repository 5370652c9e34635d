# What it costs a verbs program to make a QP, an SRQ and a region: on Linux, and as a client of ours. For docs/performance.md.
needs_traces=yes

# Only what hands an object over. Ports are asked about at any time, and each driver maps context memory in its own steps.
commands() { grep '"event":"command"' "/out/$1.jsonl" | grep -Evc 'MAD_IFC|QUERY_PORT|MAP_ICM|HW2SW|2RST' || true; }

# cost CARD KIND COUNT WRAPPER...: the firmware commands, the system calls, and of those the messages that are sent.
cost() {
    local card="$1" kind="$2" count="$3" before
    shift 3
    before=$(commands "$card")
    "$@" strace -f -o calls verbs_set_up mlx4_0 "$kind" "$count"
    echo $(($(commands "$card") - before)) "$(grep -vc resumed calls)" "$(grep -c 'sendmsg(' calls || true)"
}

# The same for 100 more.
# shellcheck disable=SC2046
growth() {
    local card="$1" kind="$2"
    shift 2
    set -- $(cost "$card" "$kind" 1 "$@") $(cost "$card" "$kind" 101 "$@")
    echo $(($4 - $1)) $(($5 - $2)) $(($6 - $3))
}

# shellcheck disable=SC2046
in_guest() {
    use_vfio $CARD1
    load_linux
    mlx4ctl share --reset function --lid 1 >owner 2>&1 &
    owner=$!
    within 90 grep -q 'port 1 is ACTIVE' owner
    for kind in qp srq region; do
        set -- $(growth 0 $kind) $(growth 1 $kind mlx4ctl run --wait 0 --)
        note "100 of $kind: Linux has $1 commands and $2 system calls; ours $4, $5, and $6 round trips"
        # Fetching a port's event is a round trip too.
        [ "$4" -ge 100 ] && [ "$4" -le "$1" ] && [ "$6" -ge 100 ] && [ "$6" -le 305 ] || fail "$kind costs too much"
    done
    kill $owner
    wait $owner
}
