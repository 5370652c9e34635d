# Stock opensm on our port manages Linux's, and the diagnostics work from both.

ours() { timeout 60 mlx4ctl run -- "$@"; }

in_guest() {
    local lid
    use_vfio $CARD1
    load_linux
    mlx4ctl share --reset function >owner 2>&1 &
    owner=$!
    within 60 grep -q sharing owner
    mlx4ctl run --wait 0 -- opensm --log_file /tmp/opensm.log --sweep 1 -g 0x0002c90300c0de11 >opensm 2>&1 &
    opensm=$!
    within 90 port_is mlx4_0 ACTIVE
    within 20 grep -q 'port 1 is ACTIVE.* from a subnet manager' owner

    # Linux's kernel is the other end of RMPP here.
    saquery NR >answer
    has answer 'port_guid\.*0x0002c90300c0de11' 'port_guid\.*0x0002c90300c0de01'
    saquery -p >answer
    [ "$(grep -c 'PathRecord dump' answer)" = 4 ] || fail 'there are not four paths'
    sminfo >answer
    has answer 'sm guid 0x2c90300c0de11.*SMINFO_MASTER'

    lid=$(($(cat /sys/class/infiniband/mlx4_0/ports/1/lid)))
    { ours ibstat; ours smpquery nodeinfo $lid; ours perfquery $lid 1; ours ibnetdiscover; } >answer
    has answer 'State: Active' 'PortGuid:\.*0x0002c90300c0de01' 'PortRcvPkts:\.*[1-9]' caguid=0x2c90300c0de00
    kill $opensm
    wait $opensm

    # And the other way round.
    start_opensm
    within 60 sh -c "mlx4ctl run -- sminfo 2>&1 | grep -q 'sm guid 0x2c90300c0de01.*SMINFO_MASTER'"
    within 30 sh -c "mlx4ctl run -- saquery -p | grep -c 'PathRecord dump' | grep -qx 4"
    kill $owner
    wait $owner
}
