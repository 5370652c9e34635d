# A second witness: Debian's iPXE opens a port on each card, joins IPoIB's broadcast group, and sends across the cable.
# It takes a card that still answers just after the reset write for one that is ready, so this one falls silent at once.
model_options=manager=on,silence=prompt
allows_warnings=yes
time_limit=60

# One stack has both addresses, so its answers never cross the cable. The pings count as they arrive, which
# takes ARP and a path query in each direction. There are more of them than the send ring has slots.
in_ipxe() {
    cat <<'SCRIPT'
ifopen net0 net2
iflinkwait --timeout 20000 net0
iflinkwait --timeout 20000 net2
set net0/ip 10.0.0.1
set net2/ip 10.0.0.2
ping --quiet --count 64 --timeout 60 10.0.0.1 ||
ifstat net0 net2
ifclose
SCRIPT
}

on_host() {
    local received
    received=$(grep -a -A1 '^net0: .*IPoIB.*open' console | sed -n 's/.*Link:up.* RX:\([0-9]*\).*/\1/p')
    ((received >= 40)) || { echo "only ${received:-no} packets arrived"; return 1; }
    echo "note: $received packets arrived"
    # Each of these is something that cards are known to take from iPXE. Any other warning needs a look.
    sed -n 's/.*warning: \([a-z-]*\): [^:,]*\(, field \([a-z_]*\)\)\?:.*/\1 \3/p' model | sed 's/ $//' | LC_ALL=C sort -u |
        diff - <(printf '%s\n' 'command-parameter out_param' 'field-range '{log_max_message,pd,qpn} \
            'not-modelled set_'{gid_table_size,pkey_table_size,speeds} stale-prefetch)
}
