//! The commands that measure, and that draw what was measured.

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(&self) -> Result<()> {
        match *self {}
    }
}

pub fn arguments() -> impl Iterator<Item = std::ffi::OsString> {
    std::env::args_os()
}
