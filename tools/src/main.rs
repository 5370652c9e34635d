//! `mlx4ctl`: the command line of the mlx4-vfio driver. It uses only the driver's public API.

mod bench;
mod card;
mod info;
mod link;
mod machine;
mod pattern;
mod pingpong;
mod report;
mod results;
mod scale;
mod serve;
mod socket;
mod terminal;
mod text;
mod trace;
mod xrc;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs Mellanox ConnectX-3 cards from user space, through VFIO.
#[derive(Parser)]
#[command(version, after_help = "Set RUST_LOG=info, debug or trace to see what the driver does.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Scatter messages over many XRC SRQs, and verify each payload and where it arrived
    #[command(after_help = "Example: mlx4ctl xrc -d 03:00.0 --senders 8 --srqs 4096 --messages 1000000")]
    Xrc(xrc::Args),
    /// Play XRC ping-pong with another host, which may run ibv_xsrq_pingpong
    #[command(
        after_help = "Example: mlx4ctl pingpong on one host, and mlx4ctl pingpong THAT_HOST on the other"
    )]
    Pingpong(pingpong::Args),
    /// Show what ibv_devinfo and ibstat would
    #[command(after_help = "Example: mlx4ctl info -d model:card=cx3 -v")]
    Info(info::Args),
    /// Run one of perftest's tests with another host, which may run perftest
    #[command(after_help = "Through a link named ib_send_bw, and so on, mlx4ctl is that test.\n\n\
        Example: mlx4ctl bench send_lat -c XRC -a on one host, and the same with THAT_HOST on the other")]
    Bench(Box<bench::Args>),
    /// Show what RC and XRC cost a host as its peers and processes grow in number
    #[command(after_help = "Example: mlx4ctl scale --peers 1,8,64 --receivers 16 --out_json_file scale.json")]
    Scale(scale::Args),
    /// Show saved results as tables, and draw them as SVG plots
    #[command(after_help = "Example: mlx4ctl report perftest.json ours.json")]
    Report(report::Args),
    /// Offer modelled cards to QEMU or to other processes
    #[command(subcommand)]
    Model(serve::Command),
    /// Print and compare what --trace recorded
    #[command(subcommand)]
    Trace(trace::Command),
}

fn main() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn")).init();
    let arguments = bench::arguments();
    let is_bench = arguments.get(1).is_some_and(|word| word == "bench");
    let cli =
        Cli::try_parse_from(arguments).map_err(|error| if is_bench { bench::explain(error) } else { error });
    let outcome = match cli.unwrap_or_else(|error| error.exit()).command {
        Command::Xrc(args) => xrc::run(&args),
        Command::Pingpong(args) => pingpong::run(&args),
        Command::Info(args) => info::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Scale(args) => scale::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Model(command) => command.run(),
        Command::Trace(command) => command.run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::say(format_args!("error: {error:#}"));
            if error.is::<terminal::Usage>() { ExitCode::from(2) } else { ExitCode::FAILURE }
        }
    }
}

/// The same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
