# What scenarios can use in the guest.
# shellcheck shell=sh disable=SC2034,SC3043,SC3045

CARD0=0000:01:00.0
CARD1=0000:02:00.0

fail() {
    echo "failed: $*"
    exit 1
}

# A line that the runner shows even if the scenario passes.
note() { echo "note: $*"; }

# Busybox's own modprobe, which its shell prefers, ignores soft dependencies.
modprobe() { /usr/sbin/modprobe "$@"; }

# has FILE PATTERN...: each extended regular expression matches a line.
has() {
    local file="$1" pattern
    shift
    for pattern; do
        grep -Eq -- "$pattern" "$file" || { cat "$file"; fail "$file lacks: $pattern"; }
    done
}

# within SECONDS COMMAND...: repeats the command until it succeeds.
within() {
    local end=$(($(date +%s) + $1))
    shift
    until "$@"; do
        [ "$(date +%s)" -le $end ] || fail "gave up waiting for: $*"
        sleep 0.1
    done
}

ask_host() {
    local reply
    { stty raw -echo && echo "$*" >&0 && read -r -t 20 reply; } <>/dev/ttyS1
    [ "${reply##* }" = status=0 ] || fail "$*: $reply"
    echo "${reply% *}"
}

# inject CARD FAULT, where CARD is 0 or 1.
inject() { ask_host inject "$1" "$2" >/dev/null; }

# census CARD KEY: one of the model's counts, such as commands or dma_bytes.
census() { ask_host census "$1" | sed "s/.*\"$2\":\([0-9]*\).*/\1/"; }

# is_sending CARD PACKETS: traffic has taken the card well past this count of packets.
is_sending() { [ "$(census "$1" packets)" -gt $(($2 + 1000)) ]; }

# use_vfio ADDRESS...: gives cards to vfio-pci. Call it before load_linux.
use_vfio() {
    local card
    modprobe -a vfio-pci vfio_iommu_type1
    for card; do
        echo vfio-pci >"/sys/bus/pci/devices/$card/driver_override"
        echo "$card" >/sys/bus/pci/drivers_probe
    done
}

# Loads Linux's driver, with default parameters, on every card that has no other.
load_linux() {
    modprobe -a mlx4_core mlx4_ib ib_uverbs ib_umad
    [ -d /sys/class/infiniband/mlx4_0 ] || fail "Linux's driver did not take a card"
}

# Fails if the kernel has logged a warning or worse since the last look or `dmesg -c`, other than one that matches $1.
kernel_is_quiet() {
    # A late timer only shows that the host is busy.
    ! dmesg -cr | grep '^<[0-4]>' | grep -v -e 'hrtimer: interrupt took' ${1:+-e "$1"} || fail "the kernel complained"
}

# port_is DEVICE STATE, of port 1.
port_is() { grep -q "$2" "/sys/class/infiniband/$1/ports/1/state"; }

# start_opensm [FLAG...]: on port 1 of mlx4_0. The model sends no traps, so it sweeps often.
start_opensm() {
    within 20 port_is mlx4_0 'INIT\|ACTIVE'
    opensm "$@" --log_file /tmp/opensm.log --sweep 1 --guid "0x$(cut -d: -f5- /sys/class/infiniband/mlx4_0/ports/1/gids/0 | tr -d :)" >/tmp/opensm 2>&1 &
    opensm=$!
}

# Both cards on Linux's driver, with their first ports active.
linux_fabric() {
    load_linux
    start_opensm
    within 60 port_is mlx4_0 ACTIVE
    within 60 port_is mlx4_1 ACTIVE
}

# Whether something listens on this TCP port.
listens() { grep -qs ":$(printf %04X "$1") [0:]* 0A" /proc/net/tcp /proc/net/tcp6; }

# both_ends COMMAND...: runs a stock test as server on mlx4_0 and as client on mlx4_1.
# Their output is left in /tmp/server and /tmp/client.
both_ends() {
    local server status=0
    tcp_port=$((${tcp_port:-18000} + 1))
    echo "$*"
    timeout 60 "$@" -d mlx4_0 -p $tcp_port >/tmp/server 2>&1 &
    server=$!
    (within 20 listens $tcp_port) && timeout 60 "$@" -d mlx4_1 -p $tcp_port 127.0.0.1 >/tmp/client 2>&1 || status=1
    wait $server || status=1
    # The examples only print what their payload check finds.
    ! grep -q 'invalid data' /tmp/server /tmp/client || status=1
    [ $status = 0 ] || { cat /tmp/server /tmp/client; fail "$*"; }
}

# delivers COMMAND...: an `mlx4ctl xrc` moves 2000 messages, all of them correctly.
# If opensm runs, it waits for it, since a manager that takes over a port restarts the link.
delivers() {
    echo "$*"
    [ -n "${opensm:-}" ] || set -- "$@" --lid 1
    "$@" --messages 2000 --json >/tmp/xrc
    has /tmp/xrc '"received": *2000,' '"misrouted": *0,' '"corrupt": *0,'
}

# refused PATTERN COMMAND...: the command ends with status 1, and its message has the pattern.
refused() {
    local pattern="$1" status=0
    shift
    "$@" >/tmp/refusal 2>&1 || status=$?
    cat /tmp/refusal
    [ $status = 1 ] || fail "status $status from: $*"
    has /tmp/refusal "$pattern"
}

# Unless it is given a port, smpquery takes port 2 while port 1 trains, and Linux logs the route as invalid.
neighbour_port_info() { smpquery -C mlx4_0 -P 1 -D portinfo 0,1; }

neighbour_is_active() { neighbour_port_info 2>&1 | grep -q 'LinkState:\.*Active'; }

# Waits until a ping-pong server on the second card has its LID from opensm on the first, then asks
# its QP0 and QP1 a question each.
query_second_card() {
    local lid
    within 20 listens 18515
    within 60 neighbour_is_active
    within 20 port_is mlx4_0 ACTIVE
    neighbour_port_info >/tmp/answer
    has /tmp/answer "^SMLid:\.*$(($(cat /sys/class/infiniband/mlx4_0/ports/1/lid)))$"
    lid=$(sed -n 's/^Lid:\.*//p' /tmp/answer)
    smpquery nodeinfo "$lid" >/tmp/answer
    has /tmp/answer 'NodeType:\.*Channel Adapter'
    perfquery "$lid" 1 >/tmp/answer
    has /tmp/answer 'PortRcvPkts:\.*[1-9]'
}

# Linux and opensm on the first card, and vfio-pci on the second.
mixed_fabric() {
    use_vfio $CARD1
    load_linux
    start_opensm "$@"
}

# against_perftest ROLE TEST FLAG...: `mlx4ctl bench` as server or client on the second card, and stock perftest
# on the first. Their output is left in /tmp/ours and /tmp/stock.
against_perftest() {
    local role="$1" test="$2" ours='' stock=127.0.0.1 process status=0
    shift 2
    [ "$role" = server ] || { ours=$stock stock=''; }
    tcp_port=$((${tcp_port:-18000} + 1))
    echo "our $role: $test $*"
    mlx4ctl bench "$test" -d $CARD1 --reset function --timeout 60 -p $tcp_port "$@" ${our_flags:-} $ours >/tmp/ours 2>&1 &
    process=$!
    # Our server listens before it boots its card, and perftest needs an active port from the start.
    (within 60 "${is_ready:-neighbour_is_active}" && within 20 port_is mlx4_0 ACTIVE) &&
        timeout "${stock_limit:-60}" "ib_$test" -F -d mlx4_0 -p $tcp_port "$@" ${stock_flags:-} $stock >/tmp/stock 2>&1 || status=1
    [ $status = 0 ] || kill $process || true
    wait $process || status=1
    # The client always has a figure, and it is not zero.
    [ "$role" = server ] && process=stock || process=ours
    grep -Eq '^ *[1-9][0-9]* +[1-9][0-9]*\s.*[1-9]' /tmp/$process || status=1
    [ $status = 0 ] || { cat /tmp/ours /tmp/stock; fail "our $role: $test $*"; }
}

# interface_of DEVICE: the network interface of its port 1.
interface_of() { basename "$(dirname "$(grep -l '^0$' "/sys/class/infiniband/$1"/device/net/*/dev_port | head -n 1)")"; }

# gid_index DEVICE VERSION PATTERN: where port 1 has a GID of this version of RoCE that matches.
gid_index() {
    local port="/sys/class/infiniband/$1/ports/1" index
    for index in $(seq 0 15); do
        if grep -qs "v$2" "$port/gid_attrs/types/$index" && grep -Eq "$3" "$port/gids/$index"; then
            echo "$index"
            return
        fi
    done
    return 1
}

# crosses CARD BYTES COMMAND...: the command succeeds, and meanwhile so many bytes leave the card's ports.
crosses() {
    local card="$1" least="$2" before
    shift 2
    before=$(census "$card" link_bytes)
    "$@" || fail "$*"
    [ $(($(census "$card" link_bytes) - before)) -ge "$least" ] || fail "under $least bytes left card $card for: $*"
}

# transfers FROM TO ADDRESS MIB: sends random bytes over TCP between two network namespaces, and compares them.
transfers() {
    local listener
    tcp_port=$((${tcp_port:-18000} + 1))
    [ -f "/tmp/random.$4" ] || head -c $(($4 << 20)) /dev/urandom >"/tmp/random.$4"
    ip netns exec "$2" timeout 200 nc -l -p $tcp_port -e md5sum &
    listener=$!
    within 20 ip netns exec "$2" grep -qs ":$(printf %04X $tcp_port) [0:]* 0A" /proc/self/net/tcp /proc/self/net/tcp6
    [ "$(ip netns exec "$1" timeout 200 nc "$3" $tcp_port <"/tmp/random.$4")" = "$(md5sum <"/tmp/random.$4")" ] && wait $listener
}

# Busybox's own ip, which its shell prefers, has no namespaces. A job that is to be killed needs the full path.
ip() { /usr/bin/ip "$@"; }

# as_user LOCKED_KIB COMMAND...
as_user() (
    ulimit -l "$1"
    shift
    exec /usr/bin/setpriv --reuid user --regid user --clear-groups "$@"
)

# own_second_card: `mlx4ctl share` with the address 10.0.0.2/24, in the network namespace "ours". Its process is $owner.
own_second_card() {
    modprobe tun
    ip netns add ours
    ip -n ours link set lo up
    /usr/bin/ip netns exec ours mlx4ctl share --reset function --address 10.0.0.2/24 "$@" >/tmp/owner 2>&1 &
    owner=$!
    within 90 grep -q ' is up' /tmp/owner
    within 60 /usr/bin/ping -q -c 1 -W 1 10.0.0.2 >/dev/null
}

# The same with opensm on the first card, whose IPoIB interface is 10.0.0.1.
mixed_ipoib() {
    modprobe -a rdma_ucm ib_ipoib
    mixed_fabric
    ip address add 10.0.0.1/24 dev ib0
    ip link set ib0 up
    own_second_card
}

# Programs beside that owner, and on Linux's driver.
on_ours() { /usr/bin/ip netns exec ours timeout 60 mlx4ctl run -- "$@"; }
on_linux() { timeout 60 "$@"; }

# meets SIDE SERVER CLIENT: the server is on that side, and its address follows the client's words. Nothing shows that a
# server of librdmacm listens, so a client that is rejected tries again.
# shellcheck disable=SC2086
meets() {
    local other=ours address=10.0.0.1 process
    [ "$1" = linux ] || other=linux address=10.0.0.2
    echo "$1: $2"
    "on_$1" $2 >/tmp/server 2>&1 &
    process=$!
    sleep 1
    until "on_$other" $3 $address >/tmp/client 2>&1; do
        kill -0 $process || { cat /tmp/server /tmp/client; fail "$1: $2"; }
        sleep 1
    done
    wait $process || { cat /tmp/server /tmp/client; fail "$1: $2"; }
}

# meets_in_both_roles SERVER CLIENT
meets_in_both_roles() { meets ours "$@" && meets linux "$@"; }

# bench_meets_perftest TEST FLAG...: with -R, in both roles.
bench_meets_perftest() {
    meets ours "mlx4ctl bench $* -R -n 20" "ib_$* -FR -n 20"
    has /tmp/client '^ *[1-9][0-9]* +[24]0\s'
    meets linux "ib_$* -FR -n 20" "mlx4ctl bench $* -R -n 20"
    has /tmp/client '^ *[1-9][0-9]* +[24]0\s'
}
