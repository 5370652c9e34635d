# Linux's NVMe over RDMA, host and target on one card: the connection manager, fast registration
# and invalidation, and IPoIB's multicast groups.

# nvme_round_trip INTERFACE
nvme_round_trip() {
    modprobe -a ib_ipoib nvmet-rdma nvme-rdma
    modprobe brd rd_nr=1 rd_size=8192
    ip address add 192.0.2.1/24 dev "$1"
    ip link set "$1" up
    within 30 grep -q 1 "/sys/class/net/$1/carrier"

    mount -t configfs configfs /sys/kernel/config
    cd /sys/kernel/config/nvmet || exit
    mkdir -p subsystems/disk/namespaces/1 ports/1
    echo 1 >subsystems/disk/attr_allow_any_host
    printf /dev/ram0 >subsystems/disk/namespaces/1/device_path
    echo 1 >subsystems/disk/namespaces/1/enable
    for setting in trtype=rdma adrfam=ipv4 traddr=192.0.2.1 trsvcid=4420; do
        echo "${setting#*=}" >"ports/1/addr_${setting%=*}"
    done
    ln -s "$PWD/subsystems/disk" ports/1/subsystems/
    cd /tmp || exit
    echo transport=rdma,traddr=192.0.2.1,trsvcid=4420,nqn=disk,nr_io_queues=1,queue_size=16 >/dev/nvme-fabrics
    within 30 test -b /dev/nvme0n1

    dd if=/dev/urandom of=data bs=1M count=4
    dd if=data of=/dev/nvme0n1 bs=256K oflag=direct
    dd if=/dev/nvme0n1 bs=64K count=64 iflag=direct | cmp - data
    dd if=/dev/ram0 bs=1M count=4 | cmp - data
    echo 1 >/sys/class/nvme/nvme0/delete_controller
}

in_guest() {
    dmesg -c >/dev/null
    linux_fabric
    nvme_round_trip ib0
    kernel_is_quiet
}
