# What it costs each driver to bring a card up, for docs/evidence.md.
needs_traces=yes

# MAD_IFC is left out, since a driver that waits for its link sends any number of those.
commands() { grep '"event":"command"' /out/1.jsonl | grep -vc MAD_IFC || true; }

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
        # It makes no queue while it waits for a subnet manager.
        mlx4ctl xrc -d $CARD1 $flags &
        report "ours${flags:+ $flags}"
        [ "$(census 1 srqs)" = 0 ] || fail "it has made queues already"
        kill $!
        wait $! || true
    done
    [ $pinned -le $((24 * 1024)) ] || fail "the default profile pins over 24 MiB"
}
