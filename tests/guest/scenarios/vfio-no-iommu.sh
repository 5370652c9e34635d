# Without an IOMMU the error says how to turn it on.
kernel_args=intel_iommu=off

in_guest() {
    modprobe -a vfio-pci vfio_iommu_type1
    refused 'intel_iommu=on' mlx4ctl info -d $CARD1
}
