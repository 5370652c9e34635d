//! Traces of what a driver tells a card: recording them, and `mlx4ctl trace`.

mod decode;
mod diff;
mod format;
mod show;

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::Result;
pub use format::Writer;
use format::{Event, Hex};
use mlx4_vfio::trace::Event as Driver;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a trace by field name
    #[command(after_help = "Example: mlx4ctl trace show boot.jsonl")]
    Show(show::Args),
    /// Compare traces field by field, apart from addresses and object numbers
    #[command(after_help = "The exit status is 1 if they differ.\n\n\
                      Example: mlx4ctl trace diff linux.jsonl ours.jsonl")]
    Diff(diff::Args),
}

impl Command {
    pub fn run(&self) -> Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        let outcome = match self {
            Command::Show(args) => show::run(args, &mut out),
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

/// An observer for the driver that writes a trace. Each record is on the disk before its action.
pub fn recorder(path: &Path) -> Result<impl Fn(&Driver<'_>) + Send + Sync + 'static> {
    let writer = Writer::create(path, "driver")?.durable();
    Ok(move |event: &Driver<'_>| {
        writer.write(match *event {
            Driver::ConfigRead { offset, len, .. } => Event::ConfigRead { offset, len },
            Driver::ConfigWrite { offset, data, .. } => Event::ConfigWrite { offset, data: Hex(data.into()) },
            Driver::Reset { kind, .. } => Event::Reset { kind: kind.into() },
            Driver::Command { opcode, op_modifier, in_modifier, in_param, input, .. } => {
                Event::command(opcode, op_modifier, in_modifier, in_param, input)
            }
            Driver::Reply { opcode, status, out_param, output, .. } => {
                Event::reply(opcode, status, out_param, output)
            }
            _ => return,
        });
    })
}
