# The commands of docs/benchmarks.md, as they are written there and in that order, against stock perftest.
time_limit=600

# In the background it takes the job's place, so that the job can be signalled.
sudo() { if [ "$2" = share ]; then exec "$@"; else "$@"; fi; }

in_guest() {
    load_linux
    awk '/^### / { exit } /^ *```/ { inside = !inside; next } inside' /share/benchmarks.md |
        sed "s/03:00.0/${CARD1#0000:}/; s/STOCK_HOST/127.0.0.1/; s/^ *//" >steps
    has steps 'mlx4ctl bind' 'mlx4ctl share' ib_write_lat 'mlx4ctl report'
    USER=user
    while read -r step; do
        case $step in
        # The guest has no memory to spare, and no governor.
        *nr_hugepages* | *cpupower*) ;;
        *'mlx4ctl share'*)
            eval "$step" </dev/null >owner 2>&1
            owner=$!
            # start_opensm wants the stock card to be mlx4_0, which it is only if CARD1 was not the first.
            modprobe -r mlx4_ib && modprobe mlx4_ib
            start_opensm
            within 120 port_is "$(ls /sys/class/infiniband)" ACTIVE
            within 30 grep -q 'port 1 is ACTIVE' owner
            ;;
        ib_*)
            eval "$step" </dev/null
            stock=$!
            within 20 listens 18515
            ;;
        'mlx4ctl report'*)
            wait $stock
            eval "$step" >table
            ;;
        *) eval "$step" </dev/null ;;
        esac
    done <steps
    has table 'theirs: RDMA Write Latency Test over RC' 'ours against theirs' '^ *8388608 '
    kill $owner
    wait $owner
}
