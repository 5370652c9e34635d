//! perftest's flags, as the user gave them. [`Plan`](super::plan::Plan) fills in the defaults.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::error::{ContextKind, ErrorKind};
use clap::{ValueEnum, value_parser};
use mlx4_vfio::{Gid, Mtu};

use super::multicast::parse_group;
use crate::card::CardArgs;
use crate::card::link::{LinkArgs, parse_mtu};
use crate::machine::Cores;
use crate::peer::PeerArgs;
use crate::results::OutputArgs;

const MAX_ITERATIONS: i64 = 100_000_000;
const MAX_QPS: i64 = 16384;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(super) enum Test {
    SendBw,
    SendLat,
    WriteBw,
    WriteLat,
    ReadBw,
    ReadLat,
    AtomicBw,
    AtomicLat,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "UPPER")]
pub(super) enum Connection {
    Rc,
    Xrc,
    Uc,
    Ud,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub(super) enum Atomic {
    FetchAndAdd,
    CmpAndSwap,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(super) enum Figure {
    Bandwidth,
    MessageRate,
    Latency,
}

/// A value as the user would type it.
pub(super) fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

#[derive(clap::Args)]
#[command(args_override_self = true, infer_long_args = true, version)]
pub struct Args {
    /// Which of perftest's tests
    pub(super) test: Test,
    #[command(flatten)]
    pub(super) peer: PeerArgs,
    /// Run both ends on one port of one card
    #[arg(long, conflicts_with_all = ["host", "ipoib", "bind_source_ip", "over_cm", "rdma_cm"])]
    pub(super) loopback: bool,
    /// Carry the exchange through the fabric's connection manager, not TCP. HOST is then an address or the GID of the server's port
    #[arg(short = 'z', long = "comm_rdma_cm")]
    pub(super) over_cm: bool,
    /// Connect the test's QPs that way too, as librdmacm does: RC or UD. The path then decides the service level
    #[arg(short = 'R', long = "rdma_cm")]
    pub(super) rdma_cm: bool,
    /// With -R on Ethernet, IP's type of service
    #[arg(short = 'T', long, requires = "rdma_cm")]
    pub(super) tos: Option<u8>,
    #[command(flatten)]
    pub(super) work: Work,
    #[command(flatten)]
    pub(super) queues: Queues,
    #[command(flatten)]
    pub(super) path: PathFlags,
    #[command(flatten)]
    pub(super) style: Style,
    #[command(flatten)]
    pub(super) output: OutputArgs,
    #[command(flatten)]
    pub(super) card: CardArgs,
    #[command(flatten)]
    pub(super) link: LinkArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The work, on which both ends must agree")]
pub(super) struct Work {
    /// The transport
    #[arg(short, long, default_value = "RC", ignore_case = true)]
    pub(super) connection: Connection,
    /// Bytes in each message; K and M are powers of 1024 [default: 65536, or 2 for latency]
    #[arg(short, long, value_parser = parse_size)]
    pub(super) size: Option<u32>,
    /// Run each power of two from 2 B to 8 MiB
    #[arg(short, long)]
    pub(super) all: bool,
    /// Messages on each QP [default: 1000, or 5000 for write_bw]
    #[arg(short = 'n', long, value_parser = value_parser!(u32).range(5..=MAX_ITERATIONS))]
    pub(super) iters: Option<u32>,
    /// Run for a time, and not for a count
    #[arg(short = 'D', long, value_name = "SECONDS", conflicts_with_all = ["all", "events"])]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub(super) duration: Option<u32>,
    /// Leave this much of each end of --duration unmeasured [default: a quarter]
    #[arg(short = 'f', long, value_name = "SECONDS", requires = "duration")]
    pub(super) margin: Option<u32>,
    /// Give the bandwidth every --duration, or every 5 s, until Ctrl-C
    #[arg(long = "run_infinitely", conflicts_with_all = ["all", "events", "verify", "repeat"])]
    pub(super) endless: bool,
    /// Run the whole test N times, each on a new connection, and give medians and ranges. A stock peer runs in a loop
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1000))]
    pub(super) repeat: u32,
    /// Send to a multicast group, over UD
    #[arg(short = 'g', long, conflicts_with = "bidirectional")]
    pub(super) mcg: bool,
    /// That group, as 16 numbers with colons between them, or as a GID
    #[arg(short = 'M', long = "MGID", value_name = "GROUP", requires = "mcg", value_parser = parse_group)]
    pub(super) group: Option<Gid>,
    /// Measure bandwidth both ways at once
    #[arg(short, long)]
    pub(super) bidirectional: bool,
    /// Connections, for bandwidth [default: one for each thread]
    #[arg(short, long, value_parser = value_parser!(u32).range(1..=MAX_QPS))]
    pub(super) qp: Option<u32>,
    /// The operation of the atomic tests [default: FETCH_AND_ADD]
    #[arg(short = 'A', long = "atomic_type", ignore_case = true)]
    pub(super) atomic_type: Option<Atomic>,
    /// Check payloads, which costs time. The peer must be mlx4ctl
    #[arg(long)]
    pub(super) verify: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The queues")]
pub(super) struct Queues {
    /// Requests that each QP may have outstanding [default: 128, or 1 for latency]
    #[arg(short, long, value_parser = value_parser!(u32).range(1..))]
    pub(super) tx_depth: Option<u32>,
    /// Receives that stay posted [default: 512; on UC and UD without --duration, --iters up to 16000]
    #[arg(short, long, value_parser = value_parser!(u32).range(1..))]
    pub(super) rx_depth: Option<u32>,
    /// Requests to each doorbell
    #[arg(short = 'l', long = "post_list", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub(super) post_list: u32,
    /// Requests to each completion [default: 100, or 1 above 8192 bytes]
    #[arg(short = 'Q', long, value_parser = value_parser!(u32).range(1..=1024))]
    pub(super) cq_mod: Option<u32>,
    /// The largest message that goes inline [default: 0; for latency 236 send, 220 write, 188 UD]
    #[arg(short = 'I', long = "inline_size", value_name = "BYTES")]
    pub(super) inline_size: Option<u32>,
    /// Reads or atomics that a QP serves at once. More than the card allows is lowered [default: 16]
    #[arg(short, long, value_parser = value_parser!(u32).range(1..))]
    pub(super) outs: Option<u32>,
    /// Register a region for each QP, and not one for all
    #[arg(long = "mr_per_qp")]
    pub(super) mr_per_qp: bool,
    /// Receive from one SRQ for each thread, as XRC always does
    #[arg(long)]
    pub(super) use_srq: bool,
    /// Sleep on interrupts, and do not spin
    #[arg(short, long)]
    pub(super) events: bool,
    /// Threads to deal the QPs to, each with its own CQ and UAR
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=256))]
    pub(super) threads: u32,
    /// The threads' cores, such as 2,4-7 [default: those near the card]
    #[arg(long = "pin_cores", value_name = "LIST")]
    pub(super) pin_cores: Option<Cores>,
    /// Fail unless the buffers are on reserved huge pages. They are used wherever there are any
    #[arg(long = "use_hugepages")]
    pub(super) use_hugepages: bool,
    /// Accepted for perftest's sake: there is one way to post here
    #[arg(long = "use_old_post_send")]
    old_post_send: bool,
    /// Accepted for perftest's sake: no region here asks for relaxed ordering
    #[arg(long = "disable_pcie_relaxed")]
    strict_ordering: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The path")]
pub(super) struct PathFlags {
    /// The MTU in bytes; the link's or the peer's wins if that is smaller [default: the link's, up to 2048]
    #[arg(short, long, value_parser = parse_mtu)]
    pub(super) mtu: Option<Mtu>,
    /// The service level
    #[arg(short = 'S', long, default_value_t = 0, value_parser = value_parser!(u8).range(..=15))]
    pub(super) sl: u8,

    /// The GRH's hop limit
    #[arg(short = 'L', long = "hop_limit", default_value_t = 255)]
    pub(super) hop_limit: u8,
    /// The GRH's traffic class
    #[arg(long, default_value_t = 0)]
    pub(super) tclass: u8,
    /// The partition, by its place in the port's table
    #[arg(long = "pkey_index", default_value_t = 0, value_parser = value_parser!(u8).range(..=127))]
    pub(super) pkey_index: u8,
    /// Wait 4 µs times 2 to this power for an acknowledgement
    #[arg(short = 'u', long, default_value_t = 14, value_parser = value_parser!(u8).range(..=31))]
    pub(super) qp_timeout: u8,
    /// How often a packet is sent again
    #[arg(long = "retry_count", default_value_t = 7, value_parser = value_parser!(u8).range(..=7))]
    pub(super) retry_count: u8,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The results")]
pub(super) struct Style {
    /// Give bandwidth in Gb/s, and not in MiB/s
    #[arg(long = "report_gbits")]
    pub(super) gbits: bool,
    /// Do not look for the peak bandwidth
    #[arg(short = 'N', long = "noPeak")]
    pub(super) no_peak: bool,
    /// Print latency in cycles, and not in microseconds
    #[arg(short = 'C', long = "report-cycles")]
    pub(super) cycles: bool,
    /// Print every latency, sorted
    #[arg(short = 'H', long = "report-histogram", alias = "report-histogrm")]
    #[arg(conflicts_with_all = ["duration", "json"])]
    pub(super) sorted: bool,
    /// Print every latency, as measured
    #[arg(short = 'U', long = "report-unsorted", conflicts_with_all = ["duration", "json"])]
    pub(super) unsorted: bool,
    /// Add a column for the CPU cycles that a message takes, apart from waiting
    #[arg(long = "cpu_cycles")]
    pub(super) cpu_cycles: bool,
    /// With --duration, add a column for the host's user time, as a share of its user and idle time
    #[arg(long = "cpu_util")]
    pub(super) cpu_util: bool,
    /// Print only this average
    #[arg(long = "output", conflicts_with = "json")]
    pub(super) only: Option<Figure>,
    /// Accepted for perftest's sake: the clock here does not depend on the CPU's frequency
    #[arg(short = 'F', long = "CPU-freq")]
    cpu_frequency: bool,
}

fn parse_size(text: &str) -> Result<u32> {
    let (digits, unit) = match text.to_ascii_uppercase().chars().last() {
        Some('K') => (&text[..text.len() - 1], 1 << 10),
        Some('M') => (&text[..text.len() - 1], 1 << 20),
        _ => (text, 1),
    };
    let size = digits.parse::<u32>()?.checked_mul(unit).context("it is 4 GiB or more")?;
    ensure!(size > 0, "a message has at least 1 byte");
    Ok(size)
}

/// The command line, with `ib_send_bw ...` read as `mlx4ctl bench send_bw ...`.
pub fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let program = arguments.first().and_then(|path| Path::new(path).file_name()?.to_str());
    if let Some(Ok(test)) = program.and_then(|name| Some(Test::from_str(name.strip_prefix("ib_")?, false))) {
        arguments.splice(..1, ["mlx4ctl".into(), "bench".into(), name(test).into()]);
    }
    arguments
}

/// Flags of perftest that are missing here, and what to do without them.
const MISSING: [(&[&str], &str); 3] = [
    (&["-O", "--dualport", "--report-per-port"], "measure one port at a time, with -i"),
    (&["--numa_node", "--disable_numa", "--cpu_id"], "use --pin_cores"),
    (&["--data_validation"], "use --verify"),
];

/// Rewords clap's refusal of an unknown flag for one who expects perftest's to work.
pub fn explain(error: clap::Error) -> clap::Error {
    let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string);
    let Some(flag) = flag.filter(|flag| error.kind() == ErrorKind::UnknownArgument && flag.starts_with('-'))
    else {
        return error;
    };
    let command = <Args as clap::Args>::augment_args(clap::Command::new("bench"));
    let longs = command.get_arguments().filter_map(|arg| Some(format!("--{}", arg.get_long()?)));
    let is_meant = |name: &str| name == flag || flag.starts_with("--") && name.starts_with(&flag);
    let meant: Vec<_> = longs.filter(|name| is_meant(name)).collect();
    if meant.len() > 1 {
        return clap::Error::raw(
            ErrorKind::UnknownArgument,
            format!("{flag} is ambiguous: it starts {}\n", meant.join(" and ")),
        );
    }
    let known = MISSING.iter().find(|(flags, _)| flags.iter().copied().any(is_meant));
    let advice = known.map_or("--help lists the flags of perftest that it has", |(_, advice)| advice);
    clap::Error::raw(ErrorKind::UnknownArgument, format!("mlx4ctl bench has no flag {flag}; {advice}\n"))
}
