//! Shell completions and man pages, from the same definitions as `--help`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap_complete::Shell;

use crate::files::output::Output;
use crate::terminal::print;

const MAX_PAGE: u64 = 1 << 20;

pub fn completions(mut command: clap::Command, shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "mlx4ctl", &mut script);
    print(String::from_utf8_lossy(&script).trim_end())
}

pub fn pages(command: clap::Command, directory: &Path) -> Result<()> {
    fs::create_dir_all(directory).with_context(|| format!("cannot write to {}", directory.display()))?;
    let drafts = tempfile::tempdir_in(directory)
        .with_context(|| format!("cannot write to {}", directory.display()))?;
    clap_mangen::generate_to(command, &drafts)?;
    for draft in fs::read_dir(&drafts)? {
        let draft = draft?;
        let (path, page) = (directory.join(draft.file_name()), fs::read_to_string(draft.path())?);
        // Installing twice must not fill the directory with copies.
        if !(path.is_file() && crate::text::read(&path, MAX_PAGE).is_ok_and(|earlier| earlier == page)) {
            Output::new(None, path)?.write(page)?;
        }
    }
    print(format_args!("wrote mlx4ctl.1, and a page for each subcommand, to {}", directory.display()))
}
