//! Shell completions and man pages, from the same definitions as `--help`.

use std::path::Path;

use anyhow::{Context, Result};
use clap_complete::Shell;

use crate::terminal::print;

pub fn completions(mut command: clap::Command, shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "mlx4ctl", &mut script);
    print(String::from_utf8_lossy(&script).trim_end())
}

pub fn pages(command: clap::Command, directory: &Path) -> Result<()> {
    let written =
        std::fs::create_dir_all(directory).and_then(|()| clap_mangen::generate_to(command, directory));
    written.with_context(|| format!("cannot write to {}", directory.display()))?;
    print(format_args!("wrote mlx4ctl.1, and a page for each subcommand, to {}", directory.display()))
}
