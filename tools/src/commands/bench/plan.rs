//! What a test will do: the flags, with perftest's defaults and its rules about which go together.

use std::time::Duration;

use anyhow::{Result, ensure};
use mlx4_vfio::{Capabilities, Gid, Mtu, Profile};

use super::flags::{Args, Atomic, Connection, Figure, Test, name};
use super::multicast::DEFAULT_GROUP;
use crate::machine::{pinned_for, require_memory};
use crate::terminal::{Usage, say};

const LARGEST_OF_ALL: u32 = 8 << 20;
/// The search for the peak keeps a time for each request, so perftest gives it up beyond this.
const MAX_ITERATIONS_WITH_PEAK: u32 = 20_000;
/// How often an endless run reports, unless told otherwise.
const PERIOD_SECONDS: u32 = 5;
/// What Linux's profile, and ours, has room for on each QP.
const MAX_READS: u32 = 16;
/// To be verified, each message in flight needs a buffer of its own. A queue's take at most this.
const VERIFIED_BYTES: u32 = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verb {
    Send,
    Write,
    Read,
    Atomic(Atomic),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Length {
    /// On each QP.
    Messages(u64),
    Time {
        whole: Duration,
        margin: Duration,
    },
}

impl Length {
    pub(super) fn count(self) -> Option<u64> {
        if let Self::Messages(count) = self { Some(count) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Side {
    Client,
    Server,
}

#[derive(Clone, Debug)]
pub(super) struct Plan {
    pub(super) test: Test,
    pub(super) verb: Verb,
    pub(super) is_latency: bool,
    pub(super) connection: Connection,
    /// In rising order.
    pub(super) sizes: Vec<u32>,
    pub(super) is_sweep: bool,
    /// Whether the user chose the size.
    is_sized: bool,
    pub(super) length: Length,
    /// Then `length` is the time between two results.
    pub(super) is_endless: bool,
    pub(super) repeats: u32,
    /// The multicast group that the server is in.
    pub(super) group: Option<Gid>,
    pub(super) bidirectional: bool,
    pub(super) qps: u32,
    pub(super) threads: u32,
    pub(super) tx_depth: u32,
    pub(super) rx_depth: u32,
    pub(super) post_list: u32,
    pub(super) cq_mod: u32,
    pub(super) inline: u32,
    pub(super) reads: u8,
    /// The connection manager connects its QPs.
    pub(super) by_cm: bool,
    pub(super) use_srq: bool,
    pub(super) mr_per_qp: bool,
    pub(super) events: bool,
    pub(super) verify: bool,
    pub(super) with_peak: bool,
}

impl Plan {
    pub(super) fn new(args: &Args) -> Result<Self, Usage> {
        let Args { test, work, queues, .. } = args;
        let verb = match test {
            Test::SendBw | Test::SendLat => Verb::Send,
            Test::WriteBw | Test::WriteLat => Verb::Write,
            Test::ReadBw | Test::ReadLat => Verb::Read,
            Test::AtomicBw | Test::AtomicLat => Verb::Atomic(work.atomic_type.unwrap_or(Atomic::FetchAndAdd)),
        };
        let is_latency = matches!(test, Test::SendLat | Test::WriteLat | Test::ReadLat | Test::AtomicLat);
        check_flags(args, verb, is_latency)?;

        let sizes = match verb {
            Verb::Atomic(_) => vec![8],
            _ if work.all => (1..=LARGEST_OF_ALL.ilog2()).map(|log| 1 << log).collect(),
            _ => vec![work.size.unwrap_or(if is_latency { 2 } else { 65536 })],
        };
        let largest = sizes[sizes.len() - 1];
        let iters = work.iters.unwrap_or(if *test == Test::WriteBw { 5000 } else { 1000 });
        let connection = if work.mcg { Connection::Ud } else { work.connection };
        let length = match work.duration {
            period if work.endless => Length::Time {
                whole: Duration::from_secs(period.unwrap_or(PERIOD_SECONDS).into()),
                margin: Duration::ZERO,
            },
            Some(whole) => Length::Time {
                whole: Duration::from_secs(whole.into()),
                margin: Duration::from_secs(work.margin.unwrap_or(whole / 4).into()),
            },
            None => Length::Messages(iters.into()),
        };

        let (is_datagram, post_list) = (connection == Connection::Ud, queues.post_list);
        let is_timed = length.count().is_none();
        let mut deepest = if is_timed { u32::MAX } else { iters };
        if work.verify && !is_datagram {
            deepest = deepest.min((VERIFIED_BYTES / largest).max(post_list));
        }
        let tx_depth = queues.tx_depth.unwrap_or(if is_latency { 1 } else { 128 }).min(deepest);
        // Without retries, perftest posts a receive for each message that it knows will come.
        let holds_all = (is_datagram || connection == Connection::Uc) && !is_timed;
        let rx_depth = match queues.rx_depth {
            _ if holds_all && queues.use_srq && iters <= 100 && !work.verify => 100,
            given => given.unwrap_or(if holds_all { iters.min(16000) } else { 512 }).min(deepest),
        };
        let cq_mod = match queues.cq_mod {
            _ if is_latency && verb != Verb::Send => 1,
            Some(given) => given,
            None if post_list > 1 => post_list,
            None if largest > 8192 && !(work.all || queues.events || is_datagram) => 1,
            None => 100,
        };
        let inline = match verb {
            Verb::Send if is_latency && is_datagram => 188,
            Verb::Send if is_latency => 236,
            Verb::Write if is_latency => 220,
            _ => 0,
        };
        let plan = Self {
            test: *test,
            by_cm: args.rdma_cm,
            verb,
            is_latency,
            connection,
            sizes,
            is_sweep: work.all,
            is_sized: work.size.is_some() && !work.all,
            length,
            is_endless: work.endless,
            repeats: work.repeat,
            group: work.mcg.then(|| work.group.unwrap_or(DEFAULT_GROUP)),
            bidirectional: work.bidirectional,
            qps: work.qp.unwrap_or(queues.threads),
            threads: queues.threads,
            tx_depth,
            rx_depth,
            post_list,
            cq_mod: cq_mod.min(tx_depth),
            inline: queues.inline_size.unwrap_or(inline),
            reads: if matches!(verb, Verb::Send | Verb::Write) {
                1
            } else {
                queues.outs.unwrap_or(MAX_READS).min(MAX_READS) as u8
            },
            use_srq: queues.use_srq || connection == Connection::Xrc,
            mr_per_qp: queues.mr_per_qp,
            events: queues.events,
            verify: work.verify,
            with_peak: !args.style.no_peak && !is_timed && iters <= MAX_ITERATIONS_WITH_PEAK,
        };
        plan.check_numbers().map(|()| plan)
    }

    fn check_numbers(&self) -> Result<(), Usage> {
        let Self { post_list, tx_depth, cq_mod, qps, threads, .. } = *self;
        let problem = match self.length {
            _ if threads > qps => format!("--threads is {threads}, but --qp gives them only {qps} QPs"),
            _ if self.group.is_some() && qps > 1 => "--mcg has only one QP".into(),
            _ if self.is_endless && self.bidirectional && self.verb == Verb::Send => {
                "send_bw has no --run_infinitely with --bidirectional".into()
            }
            _ if post_list > tx_depth => {
                format!("--post_list is {post_list}, but --tx-depth only {tx_depth}")
            }
            _ if post_list > 1 && !post_list.is_multiple_of(cq_mod) => {
                "--post_list must be a multiple of --cq-mod".into()
            }
            Length::Messages(count) if !count.is_multiple_of(post_list.into()) => {
                "--iters must be a multiple of --post_list".into()
            }
            Length::Time { whole, margin } if 2 * margin >= whole => {
                "--margin must be less than half of --duration".into()
            }
            _ => return Ok(()),
        };
        Err(Usage(problem))
    }

    pub(super) fn largest(&self) -> u32 {
        self.sizes.last().copied().unwrap_or(1)
    }

    /// Of one size and one direction, in a run for a count.
    pub(super) fn messages(&self) -> Option<u64> {
        self.length.count().map(|count| count * u64::from(self.qps))
    }

    /// A datagram is one packet. Says whether the default size, or the sweep, was cut to that.
    pub(super) fn fit(&mut self, mtu: Mtu) -> Result<bool> {
        let (size, mtu) = (self.largest(), mtu.bytes());
        let is_cut = self.connection == Connection::Ud && size > mtu;
        if is_cut {
            ensure!(
                !self.is_sized,
                "--size is {size}, but a UD message is one packet, and the MTU is {mtu}; lower --size, or raise --mtu"
            );
            self.sizes.iter_mut().for_each(|size| *size = mtu.min(*size));
            self.sizes.dedup();
        }
        Ok(is_cut)
    }

    /// As perftest does with `asked`, the value of `--outs`.
    pub(super) fn lower_reads(&mut self, asked: Option<u32>, caps: &Capabilities) {
        self.reads = u32::from(self.reads).min(caps.max_requester_reads).min(caps.max_responder_reads) as u8;
        if let Some(asked) = asked.filter(|&asked| asked > self.reads.into()) {
            say(format_args!(
                "note: --outs is {asked}, but the card's limit is {0}, so it is {0}",
                self.reads
            ));
        }
    }

    /// Each end of a rally has its own group, so that neither hears itself.
    pub(super) fn group_of(&self, side: Side) -> Option<Gid> {
        let Gid(mut group) = self.group.filter(|_| self.responds(side))?;
        group[15] = group[15].wrapping_add((side == Side::Client).into());
        Some(Gid(group))
    }

    pub(super) fn is_lossy(&self) -> bool {
        matches!(self.connection, Connection::Uc | Connection::Ud)
    }

    /// Each end answers the other's message, so a latency is half of a round trip.
    pub(super) fn is_ping_pong(&self) -> bool {
        self.is_latency && matches!(self.verb, Verb::Send | Verb::Write)
    }

    pub(super) fn requests(&self, side: Side) -> bool {
        side == Side::Client || self.bidirectional || self.is_ping_pong()
    }

    pub(super) fn responds(&self, side: Side) -> bool {
        side == Side::Server || self.bidirectional || self.is_ping_pong()
    }

    /// With XRC, a connection is an initiator *and* a target at each end, even if only one pair is used.
    pub(super) fn has_qp_pairs(&self) -> bool {
        self.connection == Connection::Xrc && (self.bidirectional || self.is_latency)
    }

    /// The buffers for what arrives on one QP.
    pub(super) fn landing_slots(&self) -> u32 {
        match self.verb {
            Verb::Send if self.verify => self.rx_depth,
            _ if self.verify => self.tx_depth,
            _ => 1,
        }
    }

    /// An upper bound on the buffers and rings of one end.
    fn bytes(&self) -> u128 {
        const LARGEST_WQE_AND_CQE: u128 = 1024 + 64;
        /// The cycle of small messages, a GRH, and the rest of a cache line.
        const PADDING: u128 = 4096 + 128;
        let size = u128::from(if self.connection == Connection::Ud { 4096 } else { self.largest() });
        let buffers = pinned_for((size + PADDING) * (u128::from(self.landing_slots()) + 1));
        let entries = u128::from(self.tx_depth) + u128::from(self.rx_depth) + 64;
        (buffers + 2 * entries * LARGEST_WQE_AND_CQE) * u128::from(self.qps)
    }

    /// With room for both ends.
    pub(super) fn profile(&self, least: Profile) -> Profile {
        let translations = (self.bytes() / 1024).min(1 << 24) as u32;
        let Profile { qps, cqs, regions, .. } = least;
        let translations = least.translations.max(translations);
        least
            .qps(qps.max(4 * self.qps))
            .cqs(cqs.max(2 * self.threads + 2))
            .regions(regions.max(2 * self.qps))
            .translations(translations)
    }

    /// Names the flag that asks too much, before anything is created.
    pub(super) fn check_limits(&self, caps: &Capabilities) -> Result<()> {
        let deepest_receives = if self.use_srq { caps.max_srq_depth } else { caps.max_send_depth };
        for (flag, value, limit) in [
            ("--size", self.largest(), caps.max_message_bytes),
            ("--tx-depth", self.tx_depth, caps.max_send_depth),
            ("--rx-depth", self.rx_depth, deepest_receives),
        ] {
            ensure!(value <= limit, "{flag} is {value}, but the card's limit is {limit}");
        }
        Ok(())
    }

    pub(super) fn check_memory(&self, ends: u8) -> Result<()> {
        /// Two stamps for each message, which are merged into a second pair of lists, and sorted.
        const FOR_PEAK: u128 = 96;
        let each = if self.is_latency { 8 } else { FOR_PEAK * u128::from(self.with_peak) };
        let samples = each * u128::from(self.messages().unwrap_or(0));
        // Each thread keeps a payload, and a copy of what arrives.
        let copies = 2 * u128::from(self.verify) * u128::from(self.largest()) * u128::from(self.threads);
        require_memory(
            (self.bytes() + samples + copies) * u128::from(ends),
            "--size, --qp, --iters or the depths",
        )
    }
}

/// Refuses a flag that the test would have to ignore.
fn check_flags(args: &Args, verb: Verb, is_latency: bool) -> Result<(), Usage> {
    let Args { test, work, queues, style, .. } = args;
    let (is_atomic, has_payload) =
        (matches!(verb, Verb::Atomic(_)), matches!(verb, Verb::Send | Verb::Write));
    if args.rdma_cm && (work.mcg || !matches!(work.connection, Connection::Rc | Connection::Ud)) {
        return Err(Usage(
            "as in perftest, -R is for RC and UD without --mcg; -z needs no TCP either".into(),
        ));
    }
    // Each flag, whether it was given, and whether the test has it.
    let flags = [
        ("--connection UC", work.connection == Connection::Uc, has_payload),
        ("--connection UD", work.connection == Connection::Ud, verb == Verb::Send),
        ("--mcg", work.mcg, verb == Verb::Send),
        ("--run_infinitely", work.endless, !is_latency),
        ("--size", work.size.is_some_and(|size| size != 8), !is_atomic),
        ("--all", work.all, !is_atomic),
        ("--atomic_type", work.atomic_type.is_some(), is_atomic),
        ("--bidirectional", work.bidirectional, !is_latency),
        ("--qp", work.qp.is_some_and(|count| count > 1), !is_latency),
        ("--threads", queues.threads > 1, !is_latency),
        ("--post_list", queues.post_list > 1, !is_latency),
        ("--noPeak", style.no_peak, !is_latency),
        ("--inline_size", queues.inline_size.is_some_and(|bytes| bytes > 0), has_payload),
        ("--outs", queues.outs.is_some(), !has_payload),
        ("--use-srq", queues.use_srq, verb == Verb::Send || work.connection == Connection::Xrc),
        ("--events", queues.events, verb != Verb::Write),
        ("--report-cycles", style.cycles, is_latency),
        ("--report-histogram", style.sorted, is_latency),
        ("--report-unsorted", style.unsorted, is_latency),
        ("such --output", style.only.is_some(), (style.only == Some(Figure::Latency)) == is_latency),
    ];
    match flags.into_iter().find(|&(_, is_given, is_known)| is_given && !is_known) {
        Some((flag, ..)) => Err(Usage(format!("{} has no {flag}", name(*test)))),
        None => Ok(()),
    }
}
