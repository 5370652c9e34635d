# A user who owns the group needs no root, and each mistake in preparing the host is told with its fix.

is_open() { [ "$(census 1 qps)" -gt 0 ]; }

in_guest() {
    use_vfio $CARD1
    load_linux
    refused 'mlx4_core.*vfio-pci' mlx4ctl info -d $CARD0

    rmmod vfio_iommu_type1
    refused 'fix: run .modprobe vfio_iommu_type1' mlx4ctl doctor $CARD1
    modprobe vfio_iommu_type1
    refused 'listening on TCP port 18515 of every interface' mlx4ctl pingpong -d $CARD1 --timeout 1

    group=/dev/vfio/$(basename "$(readlink /sys/bus/pci/devices/$CARD1/iommu_group)")
    chmod 666 /dev/vfio/vfio
    refused "chown.*$group" as_user unlimited mlx4ctl info -d $CARD1
    chown user "$group"
    refused 'limit is 8192 KiB.*ulimit -l' as_user 8192 mlx4ctl info -d $CARD1
    delivers as_user 65536 mlx4ctl xrc -d $CARD1

    mlx4ctl xrc -d $CARD1 --lid 1 --messages 1000000000 &
    within 30 is_open
    refused 'busy.*fuser' mlx4ctl info -d $CARD1
    kill $!
    wait $! || true
}
