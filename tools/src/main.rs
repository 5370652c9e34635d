//! `mlx4ctl`: the command line of the mlx4-vfio driver. It uses only the driver's public API.

mod bring_up;
mod capture;
mod card;
mod host;
mod info;
mod ipoib;
mod link;
mod measure;
mod pingpong;
mod port_type;
mod serve;
mod socket;
mod terminal;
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
    #[command(flatten)]
    Measure(measure::Command),
    #[command(flatten)]
    Ipoib(ipoib::Command),
    #[command(flatten)]
    Host(host::Command),
    #[command(flatten)]
    BringUp(bring_up::Command),
    /// Offer modelled cards to QEMU or to other processes
    #[command(subcommand)]
    Model(serve::Command),
    /// Print and compare what --trace recorded
    #[command(subcommand)]
    Trace(trace::Command),
}

fn main() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn")).init();
    let outcome = match Cli::parse_from(measure::arguments()).command {
        Command::Xrc(args) => xrc::run(&args),
        Command::Pingpong(args) => pingpong::run(&args),
        Command::Info(args) => info::run(&args),
        Command::Measure(command) => command.run(),
        Command::Ipoib(command) => command.run(),
        Command::Host(command) => command.run(),
        Command::BringUp(command) => command.run(),
        Command::Model(command) => command.run(),
        Command::Trace(command) => command.run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::say(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
