//! Path queries, the connection manager and IPoIB for the mlx4-vfio driver.
