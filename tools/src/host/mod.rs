//! Preparing a host.

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(&self) -> Result<()> {
        match *self {}
    }
}
