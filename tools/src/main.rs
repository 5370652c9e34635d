//! `mlx4ctl`: the command line of the mlx4-vfio driver. It uses only the driver's public API.

mod card;
mod commands;
mod failure;
mod fields;
mod files;
mod machine;
mod pattern;
mod peer;
mod results;
mod terminal;
mod text;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use commands::{Command, bench};

/// Runs Mellanox ConnectX-3 cards from user space, through VFIO.
#[derive(Parser)]
#[command(version, after_help = "Set RUST_LOG=info, debug or trace to see what the driver does.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn"))
        .format(|out, record| {
            let message = record.args().to_string();
            writeln!(out, "[{:5} {}] {}", record.level(), record.target(), text::printable_lines(&message))
        })
        .init();
    let arguments = bench::arguments();
    let is_bench = arguments.get(1).is_some_and(|word| word == "bench");
    let cli =
        Cli::try_parse_from(arguments).map_err(|error| if is_bench { bench::explain(error) } else { error });
    let status = match cli.unwrap_or_else(|error| error.exit()).command.run(Cli::command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::say(format_args!("error: {error:#}"));
            if error.is::<terminal::Usage>() { ExitCode::from(2) } else { ExitCode::FAILURE }
        }
    };
    files::dump::announce_failures();
    status
}

/// The same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
