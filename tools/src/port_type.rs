//! The flags that choose what each port speaks.

use mlx4_vfio::OpenOptions;

#[derive(clap::Args)]
pub struct PortTypeArgs {}

impl PortTypeArgs {
    pub fn apply(&self, options: OpenOptions) -> OpenOptions {
        options
    }
}
