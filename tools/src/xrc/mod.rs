//! `mlx4ctl xrc`: many senders scatter messages over many SRQs of one port, and every message is checked.

mod job;
mod report;
mod scatter;

use anyhow::{Result, ensure};
use clap::value_parser;
use mlx4_vfio::{Capabilities, Device, Profile};

use crate::card::CardArgs;
use crate::dump;
use crate::link::{Link, LinkArgs};
use crate::machine::{pinned_for, require_memory};
use crate::terminal::print;
use job::Job;
use report::Report;

/// Every queue takes at least one entry of a CQ, and no card has a larger CQ.
const MAX_QUEUES: i64 = (1 << 22) - 2;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    shape: Shape,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    card: CardArgs,
    #[command(flatten)]
    link: LinkArgs,
}

#[derive(Clone, Copy, clap::Args, serde::Serialize)]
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

    fn profile(&self, least: Profile) -> Profile {
        const MOST_TRANSLATIONS: u128 = 1 << 30;
        // Runs of entries are rounded up to a power of two as well.
        let translations = (self.bytes() / 2048).min(MOST_TRANSLATIONS) as u32;
        least
            .clone()
            .qps(least.qps.max(2 * self.senders))
            .srqs(least.srqs.max(self.all_srqs()))
            .regions(least.regions.max(self.all_srqs() + 1))
            .translations(least.translations.max(translations))
    }

    /// Names the flag that asks too much, before anything is created.
    fn check(&self, caps: &Capabilities) -> Result<()> {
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
        // One more message is kept, to compare with.
        require_memory(self.bytes() + u128::from(self.size), "--size, --srqs or the depths")
    }
}

/// A short run, for `selftest`.
pub fn exercise(device: &Device, link: &Link) -> Result<()> {
    let shape = Shape { senders: 4, srqs: 64, messages: 4096, size: 5000, tx_depth: 32, rx_depth: 7 };
    dump::witness(Job::new(device, shape, link)?.run())?.check()
}

pub fn run(args: &Args) -> Result<()> {
    let shape = args.shape;
    let report = args.card.run(
        |least| shape.profile(least),
        |device, origin| {
            shape.check(device.capabilities())?;
            let link = args.link.bring_up(device, origin.model, 1)?;
            let tally = dump::witness(link.explain(device, Job::new(device, shape, &link)?.run()))?;
            Ok(Report { origin, link, shape, tally })
        },
    )?;
    if args.json { print(serde_json::to_string_pretty(&report)?) } else { print(&report) }?;
    report.tally.check()
}
