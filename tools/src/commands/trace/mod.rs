//! `mlx4ctl trace`: printing, comparing and checking what a driver told a card.

pub mod check;
pub mod diff;
mod explain;
mod show;
mod xrc;

use std::io::{self, BufWriter, Write};

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a trace by field name
    #[command(after_help = "Example: mlx4ctl trace show boot.jsonl")]
    Show(show::Args),
    /// Compare traces field by field, apart from addresses and object numbers
    #[command(after_help = "The exit status is 1 if they differ.\n\n\
                      Example: mlx4ctl trace diff linux.jsonl ours.jsonl")]
    Diff(diff::Args),
    /// Run a trace on the model, and show the rules that it breaks, XRC's among them, and the replies that differ
    #[command(after_help = "The exit status is 1 if a rule is broken. A warning does not count.\n\n\
                      Example: mlx4ctl trace check first-run.jsonl")]
    Check(check::Args),
}

impl Command {
    pub fn run(&self) -> Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        let outcome = match self {
            Command::Show(args) => show::run(args, &mut out),
            Command::Check(args) => check::run(args, &mut out),
            Command::Diff(args) => diff::run(args, &mut out),
        };
        match outcome.and(out.flush().map_err(Into::into)) {
            // The reader, such as `head`, has seen enough.
            Err(error)
                if error
                    .downcast_ref::<io::Error>()
                    .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }
}
