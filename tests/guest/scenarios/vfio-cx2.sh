# Our driver on a card without function-level reset, which VFIO resets through its bus.
model_options=card=cx2

in_guest() {
    use_vfio $CARD1
    for reset in soft reopen function; do
        delivers mlx4ctl xrc -d $CARD1 --reset $reset
    done
}
