//! A model's link traffic, in a file.

use anyhow::Result;
use mlx4_vfio::Locator;

#[derive(clap::Args)]
pub struct CaptureArgs {}

impl CaptureArgs {
    pub fn start(&self, _locator: &Locator) -> Result<()> {
        Ok(())
    }
}
