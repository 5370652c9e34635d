//! `mlx4ctl xrc`: many senders scatter messages over many SRQs of one port, and every message is checked.

mod job;
mod processes;
pub mod receiver;
mod report;
mod scatter;

use anyhow::{Result, ensure};
use clap::value_parser;
use mlx4_vfio::share::Listener;
use mlx4_vfio::{Capabilities, Device, Profile};

use crate::card::CardArgs;
use crate::card::link::{Link, LinkArgs};
use crate::files::dump;
use crate::machine::{pinned_for, require_memory};
use crate::terminal::{Usage, print};
use job::Job;
use processes::Processes;
use report::{Report, Tally};

/// Every queue takes at least one entry of a CQ, and no card has a larger CQ.
const MAX_QUEUES: i64 = (1 << 22) - 2;
const MAX_PROCESSES: i64 = 512;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    shape: Shape,
    /// Deal the SRQs to so many receiver processes, behind shared targets [default: this process receives]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_PROCESSES))]
    processes: Option<u32>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    card: CardArgs,
    #[command(flatten)]
    link: LinkArgs,
}

#[derive(Clone, Copy, clap::Args, serde::Serialize, serde::Deserialize)]
struct Shape {
    /// Connections, each an initiator and a target
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..=MAX_QUEUES))]
    senders: u32,
    /// SRQs that the messages are scattered over
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u32).range(1..=MAX_QUEUES))]
    #[serde(skip)]
    srqs: u32,
    /// Messages in all
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u32).range(1..))]
    messages: u32,
    /// Bytes in each message
    #[arg(long, value_name = "BYTES", default_value_t = 64, value_parser = value_parser!(u32).range(1..))]
    size: u32,
    /// Sends that each initiator may have outstanding
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u32).range(1..))]
    tx_depth: u32,
    /// Receives posted on each SRQ
    #[arg(long, value_name = "N", default_value_t = 31, value_parser = value_parser!(u32).range(1..))]
    rx_depth: u32,
}

impl Shape {
    /// With the one that is destroyed.
    fn all_srqs(&self) -> u32 {
        self.srqs + 1
    }

    fn sends(&self) -> u64 {
        u64::from(self.senders) * u64::from(self.tx_depth)
    }

    fn receives(&self) -> u64 {
        u64::from(self.all_srqs()) * u64::from(self.rx_depth)
    }

    /// An upper bound on the bytes of buffers and rings.
    fn bytes(&self) -> u128 {
        const WQE_AND_CQE: u128 = 256;
        const LEAST_RING: u128 = 16 << 10;
        let slots = u128::from(self.sends() + self.receives()) + u128::from(self.all_srqs());
        // An SRQ's buffers each start a cache line.
        let buffers = |count: u64| pinned_for(u128::from(count) * u128::from(self.size).next_multiple_of(64));
        buffers(self.sends())
            + buffers(u64::from(self.rx_depth) + 1) * u128::from(self.all_srqs())
            + slots * WQE_AND_CQE
            + u128::from(self.senders + self.all_srqs()) * LEAST_RING
    }

    fn profile(&self, least: Profile, processes: u32) -> Profile {
        const MOST_TRANSLATIONS: u128 = 1 << 30;
        // Runs of entries are rounded up to a power of two as well.
        let translations = (self.bytes() / 2048).min(MOST_TRANSLATIONS) as u32;
        least
            .clone()
            .qps(least.qps.max(2 * self.senders))
            .srqs(least.srqs.max(self.all_srqs()))
            .cqs(least.cqs.max(processes + 2))
            .regions(least.regions.max(self.all_srqs() + 1))
            .translations(least.translations.max(translations))
    }

    /// Names the flag that asks too much, before anything is created.
    fn check(&self, caps: &Capabilities, processes: u32) -> Result<()> {
        let limits = [
            ("--size", self.size.into(), caps.max_message_bytes),
            ("--tx-depth", self.tx_depth.into(), caps.max_send_depth),
            ("--rx-depth", self.rx_depth.into(), caps.max_srq_depth),
            ("--senders times --tx-depth", self.sends(), caps.max_cq_capacity),
            ("--srqs, and one more, times --rx-depth", self.receives(), caps.max_cq_capacity),
        ];
        for (flag, value, limit) in limits {
            ensure!(value <= limit.into(), "{flag} is {value}, but the card's limit is {limit}");
        }
        // Each process keeps one more message, to compare with.
        const PROCESS: u128 = 8 << 20;
        let besides = u128::from(self.size) + u128::from(processes) * (PROCESS + u128::from(self.size));
        require_memory(self.bytes() + besides, "--size, --srqs or the depths")
    }
}

/// A short run, for `selftest`.
pub fn exercise(device: &Device, link: &Link) -> Result<()> {
    let shape = Shape { senders: 4, srqs: 64, messages: 4096, size: 5000, tx_depth: 32, rx_depth: 7 };
    dump::witness(Job::alone(device, shape, link)?.run())?.check()
}

/// `name` is the device's. Unless that is an owner's, this process is the owner for its receivers.
fn run_with_processes(device: &Device, name: &str, shape: Shape, link: &Link, count: u32) -> Result<Tally> {
    let directory = tempfile::tempdir()?;
    let share = || device.share(Listener::bind(directory.path().join("card.sock"))?);
    let server = (!device.is_client()).then(share).transpose()?;
    let name = server.as_ref().map_or(name.into(), |server| format!("shared:{}", server.path().display()));
    let file = directory.path().join("domain");
    let domain = device.open_xrc_domain(std::fs::File::create(&file)?)?;
    let mut job = Job::new(device, &domain, shape, link, count, |_, first| {
        let (processes, ready) = Processes::start(&name, &file, first)?;
        Ok((Box::new(processes), ready))
    })?;
    dump::witness(link.explain(device, job.run()))
}

pub fn run(args: &Args) -> Result<()> {
    let (shape, processes) = (args.shape, args.processes.unwrap_or(0));
    if processes > shape.srqs {
        return Err(Usage(format!("{processes} processes need as many SRQs; raise --srqs")).into());
    }
    let report = args.card.run(
        |least| shape.profile(least, processes),
        |device, origin| {
            shape.check(device.capabilities(), processes)?;
            let link = args.link.bring_up(device, origin.model, 1)?;
            let tally = match processes {
                0 => dump::witness(link.explain(device, Job::alone(device, shape, &link)?.run()))?,
                count => run_with_processes(device, &origin.device, shape, &link, count)?,
            };
            Ok(Report { origin, link, shape, tally })
        },
    )?;
    if args.json { print(serde_json::to_string_pretty(&report)?) } else { print(&report) }?;
    report.tally.check()
}
