//! The command line of the mlx4-vfio driver.

fn main() {}
