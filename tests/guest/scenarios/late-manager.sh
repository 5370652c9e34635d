# A subnet manager starts after we have activated our port, and takes it over in mid-traffic.

in_guest() {
    local process
    use_vfio $CARD1
    load_linux
    refused 'port 1 was taken over by a subnet manager' \
        timeout 100 mlx4ctl xrc -d $CARD1 --reset function --lid 1 --messages 1000000000 &
    process=$!
    within 60 is_sending 1 0
    start_opensm
    wait $process
    delivers mlx4ctl xrc -d $CARD1 --reset function
}
