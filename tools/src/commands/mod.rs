//! The subcommands. What several of them need lies outside this folder.

pub mod bench;
mod decode;
mod explain;
mod firmware;
mod host;
mod info;
mod ipoib;
mod manual;
mod model;
mod path;
mod pingpong;
mod report;
mod run;
mod scale;
mod selftest;
mod share;
mod status;
mod trace;
mod xrc;

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Command {
    /// Scatter messages over many XRC SRQs, and verify each payload and where it arrived
    #[command(after_help = "Example: mlx4ctl xrc -d 03:00.0 --senders 8 --srqs 4096 --messages 1000000")]
    Xrc(xrc::Args),
    /// One process of `xrc --processes`
    #[command(hide = true)]
    XrcReceiver,
    /// Play XRC ping-pong with another host, which may run ibv_xsrq_pingpong
    #[command(
        after_help = "Example: mlx4ctl pingpong on one host, and mlx4ctl pingpong THAT_HOST on the other"
    )]
    Pingpong(pingpong::Args),
    /// Run a program for libibverbs on the card, unchanged, and exit as it does
    #[command(
        after_help = "It attaches to the card's owner, or is the owner until the command ends. A command that a signal ends \
        gives 128 plus its number.\n\nExample: mlx4ctl run -- ib_send_bw -c XRC"
    )]
    Run(run::Args),
    /// Own a card for other processes, until SIGINT or SIGTERM
    #[command(
        after_help = "A client opens the device shared:PATH.\n\nExample: sudo mlx4ctl share -d 03:00.0 --user $USER"
    )]
    Share(share::Args),
    /// Show what an owner's clients hold
    #[command(after_help = "Example: mlx4ctl status --socket card.sock")]
    Status(status::Args),
    /// Show what ibv_devinfo and ibstat would
    #[command(after_help = "Example: mlx4ctl info -d model:card=cx3 -v")]
    Info(info::Args),
    /// Run one of perftest's tests with another host, which may run perftest
    #[command(after_help = "Through a link named ib_send_bw, and so on, mlx4ctl is that test. \
        Against stock perftest, keep the link up with `mlx4ctl share` first.\n\n\
        Example: mlx4ctl bench send_lat -c XRC -a on one host, and the same with THAT_HOST on the other")]
    Bench(Box<bench::Args>),
    /// Show what RC and XRC cost a host as its peers and processes grow in number
    #[command(after_help = "Example: mlx4ctl scale --peers 1,8,64 --receivers 16 --out_json_file scale.json")]
    Scale(scale::Args),
    /// Show our results and perftest's as tables or CSV, compare them, and draw SVG plots
    #[command(after_help = "Example: mlx4ctl report perftest.json ours.json")]
    Report(report::Args),
    /// Give this host an IP interface on an InfiniBand port, until SIGINT or SIGTERM
    #[command(after_help = "Example: sudo mlx4ctl ipoib --name ib0 --mode connected --address 10.0.0.1/24")]
    Ipoib(ipoib::Args),
    /// Ask the subnet administrator for the path to a port
    #[command(after_help = "Example: mlx4ctl path fe80::2:c903:c0:de01")]
    Path(path::Args),
    /// Show this host's cards
    #[command(after_help = "Example: mlx4ctl list")]
    List(host::ListArgs),
    /// Check all that a card needs of its host, and give the fix for each failure. It changes nothing
    #[command(after_help = "The exit status is 1 if a check fails.\n\nExample: mlx4ctl doctor 03:00.0")]
    Doctor(host::doctor::Args),
    /// Move a card, with both its ports, to vfio-pci
    #[command(after_help = "Example: sudo mlx4ctl bind 03:00.0 --owner $USER")]
    Bind(host::bind::Args),
    /// Give a card back to mlx4_core
    #[command(after_help = "Example: sudo mlx4ctl unbind 03:00.0")]
    Unbind(host::bind::Target),
    /// Bind a card, run a job and give the card back, in a process that outlives the login
    #[command(after_help = "Example: sudo mlx4ctl borrow 03:00.0 --then 'ifup ib0' -- mlx4ctl selftest")]
    Borrow(host::borrow::Args),
    /// Boot a card stage by stage, and show its capabilities and its context memory
    #[command(after_help = "Example: mlx4ctl boot -d 03:00.0 --stop-after run-firmware")]
    Boot(firmware::boot::Args),
    /// Hold a card at a stage of bring-up, and give it firmware commands
    #[command(after_help = format!(
        "{}\n\nExample: mlx4ctl cmd -d model --stop-after run-firmware QUERY_DEV_CAP 'QUERY_PORT 1'",
        firmware::shell::SYNTAX
    ))]
    Cmd(firmware::shell::Args),
    /// Boot a card, and write its state for a bug report
    #[command(after_help = "Any run writes one when it fails, and on SIGUSR1.\n\n\
        Example: mlx4ctl dump -d 03:00.0 card.json")]
    Dump(firmware::DumpArgs),
    /// Find the mlx4 records in a log, or take pasted hex, and name their fields
    #[command(
        after_help = "It takes a whole dmesg or journal, xxd, hexdump -C, and bytes or big-endian words.\n\n\
        Example: dmesg | mlx4ctl decode"
    )]
    Decode(decode::Args),
    /// Say what a file of mlx4ctl's shows and what to try next, or how two differ
    #[command(after_help = "The exit status is 0 for any file that it can read, whatever that shows.\n\n\
        Example: mlx4ctl explain mlx4-selftest.json")]
    Explain(explain::Args),
    /// Try each way of booting a card, test it, and probe what no source tells of it
    #[command(after_help = "Example: mlx4ctl selftest -d 03:00.0 --report first-card.json")]
    Selftest(selftest::Args),
    /// Offer modelled cards to QEMU or to other processes
    #[command(subcommand, after_help = "Example: mlx4ctl model serve --socket card.sock")]
    Model(model::Command),
    /// Print, compare and check what --trace recorded
    #[command(subcommand, after_help = "Example: mlx4ctl trace show --explain boot.jsonl")]
    Trace(trace::Command),
    /// Print a shell's completion script
    #[command(after_help = "Example: mlx4ctl completions bash > /etc/bash_completion.d/mlx4ctl")]
    Completions {
        /// Which shell
        shell: clap_complete::Shell,
    },
    /// Write the man pages
    #[command(after_help = "Example: mlx4ctl man /usr/local/share/man/man1")]
    Man {
        /// Where they go
        directory: PathBuf,
    },
}

impl Command {
    /// `whole` describes the command line, for the manual.
    pub fn run(self, whole: fn() -> clap::Command) -> Result<()> {
        match self {
            Command::Xrc(args) => xrc::run(&args),
            Command::Pingpong(args) => pingpong::run(&args),
            Command::XrcReceiver => xrc::receiver::serve(),
            Command::Run(args) => run::run(&args),
            Command::Share(args) => share::run(&args),
            Command::Status(args) => status::run(&args),
            Command::Info(args) => info::run(&args),
            Command::Bench(args) => bench::run(&args),
            Command::Scale(args) => scale::run(&args),
            Command::Report(args) => report::run(&args),
            Command::Ipoib(args) => ipoib::run(&args),
            Command::Path(args) => path::run(&args),
            Command::List(args) => host::list(&args),
            Command::Doctor(args) => host::doctor::run(&args),
            Command::Bind(args) => host::bind::bind(&args),
            Command::Unbind(target) => host::bind::unbind(&target),
            Command::Borrow(args) => host::borrow::run(&args),
            Command::Boot(args) => firmware::boot::run(&args),
            Command::Cmd(args) => firmware::shell::run(&args),
            Command::Dump(args) => firmware::dump(&args),
            Command::Decode(args) => decode::run(&args),
            Command::Explain(args) => explain::run(&args),
            Command::Selftest(args) => selftest::run(&args),
            Command::Completions { shell } => manual::completions(whole(), shell),
            Command::Man { directory } => manual::pages(whole(), &directory),
            Command::Model(command) => command.run(),
            Command::Trace(command) => command.run(),
        }
    }
}
