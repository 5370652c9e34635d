# What it costs each driver to bring a card up, for docs/evidence.md.
needs_traces=yes
model_options=cable=off

# A driver that waits for its link asks after its ports any number of times, so that is left out.
commands() { grep '"event":"command"' /out/1.jsonl | grep -Evc 'MAD_IFC|QUERY_PORT' || true; }

is_settled() {
    after=$(commands)
    sleep 1
    [ "$(census 1 eqs)" -gt 0 ] && [ "$(commands)" = "$after" ]
}

report() {
    within 30 is_settled
    pinned=$(($(census 1 dma_bytes) / 1024))
    note "$1: $((after - before)) commands, $pinned KiB pinned, $(($(census 1 lent_bytes) / 1024)) KiB of it lent"
}

in_guest() {
    before=0
    load_linux
    report Linux
    echo $CARD1 >/sys/bus/pci/drivers/mlx4_core/unbind
    use_vfio $CARD1
    for flags in --like-linux ''; do
        before=$(commands)
        # With no cable, this holds the card and makes no queue.
        mlx4ctl info -d $CARD1 --wait 200 $flags &
        report "ours${flags:+ $flags}"
        kill $!
        wait $! || true
    done
    [ $pinned -le $((24 * 1024)) ] || fail "the default profile pins over 24 MiB"
}
