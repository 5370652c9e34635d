# A card goes from Linux to this driver and back: by hand, and by a detached job that fails.
needs_traces=yes

is_on() { [ "$(basename "$(readlink "/sys/bus/pci/devices/$CARD1/driver")")" = "$1" ]; }

in_guest() {
    linux_fabric
    mlx4ctl list >list
    has list "$CARD1 +15b3:1007 +ConnectX-3 Pro +mlx4_core"
    refused "fix: run .mlx4ctl bind $CARD1" mlx4ctl doctor $CARD1
    refused 'in use: process .* has /dev/infiniband/umad0 open' mlx4ctl bind $CARD0

    # The last step fails for want of the group's file.
    mkdir -p copy/dev/vfio
    ln -s /sys /proc copy/
    modprobe -a vfio-pci vfio_iommu_type1
    refused 'chown.*The card is as it was' mlx4ctl bind $CARD1 --root copy --owner user
    is_on mlx4_core
    modprobe -r vfio-pci

    mlx4ctl bind $CARD1 --owner user
    chmod 666 /dev/vfio/vfio
    refused 'FAILED +locked memory +the limit is 8192 KiB' as_user 8192 mlx4ctl doctor $CARD1
    as_user 65536 mlx4ctl doctor $CARD1
    delivers as_user 65536 mlx4ctl xrc -d $CARD1
    mlx4ctl selftest -d $CARD1 --risky
    mlx4ctl unbind $CARD1
    is_on mlx4_core

    mlx4ctl borrow $CARD1 --then 'touch restored' -- sh -c "mlx4ctl dump -d $CARD1 dump && kill -9 \$\$"
    within 60 test -e restored
    has mlx4-borrow.log 'wrote dump' SIGKILL "$CARD1 is back"
    has dump '"uncorrectable_errors"'
    within 60 port_is mlx4_1 ACTIVE
    within 60 port_is mlx4_0 ACTIVE
    both_ends ibv_xsrq_pingpong
}

# Linux's and our own commands, as the model saw them, pass again without their memory.
on_host() {
    mlx4ctl trace check 0.jsonl
    # Two risky probes send to an SRQ that no port may name.
    mlx4ctl trace check 1.jsonl >checked || true
    diff <(grep -o 'broken rule [^:]*' checked | sort) <(printf 'broken rule %s\n' xrc-srq-domain xrc-srqn | sort)
}
