//! `mlx4ctl bench`: perftest's eight tests, with its flags, its exchange and its arithmetic, so that either
//! end can be the stock program.
//!
//! `flags` become a `plan`. A `session` agrees on it with the peer through the `exchange`, and builds one
//! `lane` of `channel`s for each thread. The `crew` runs the timed loops, `bandwidth` or `latency`, and the
//! `sheet` shows and saves what they found.

mod bandwidth;
mod buffers;
mod channel;
mod crew;
mod exchange;
mod flags;
mod lane;
mod latency;
mod multicast;
mod plan;
mod session;
mod sheet;
mod statistics;
mod watch;

use std::sync::OnceLock;

use anyhow::Result;
pub use flags::{Args, arguments, explain};
use mlx4_fabric::sa::SubnetAdmin;
use mlx4_vfio::{Device, Locator, Mtu};

use crate::card::link::{Activation, Link};
use crate::machine::{Cores, pin_to};
use crate::peer::{Meeting, Peer};
use crate::results::{Recorder, System};
use crate::terminal::{Usage, say};
use crew::Crew;
use plan::{Plan, Side};
use session::Way;
use sheet::Sheet;
use watch::Clock;

/// What perftest uses on a ConnectX-3 unless told otherwise.
const DEFAULT_MTU: Mtu = Mtu::Bytes2048;

pub fn run(args: &Args) -> Result<()> {
    let (plan, ends) = (Plan::new(args)?, 1 + u8::from(args.loopback));
    let (recorder, locator) = (Recorder::new(&args.output)?, args.card.locator()?);
    let cores = choose_cores(args, &locator, plan.threads * u32::from(ends))?;
    let prepare = || {
        if args.over_cm || args.rdma_cm { args.peer.prepare_for_cm() } else { args.peer.prepare(&locator) }
    };
    let meeting = (!args.loopback).then(prepare).transpose()?;
    let (clock, port) = (Clock::new(), args.link.like_perftest(args.work.mcg));
    if args.style.cpu_util && plan.length.count().is_some() {
        say("note: --cpu_util shows nothing without --duration");
    }

    let mut document = None;
    let needs_management = args.work.mcg || meeting.as_ref().is_some_and(Meeting::needs_management);
    let outcome = args.card.with_management(needs_management).run(
        |least| plan.profile(least),
        |device, origin| {
            let mut plan = plan.clone();
            plan.lower_reads(args.queues.outs, device.capabilities());
            plan.check_limits(device.capabilities())?;
            plan.check_memory(ends)?;
            let (peer, link) = match &meeting {
                Some(meeting) => {
                    let (peer, link) = meeting.meet_and_link(device, origin.model, &port)?;
                    (Some(peer), link)
                }
                None => (None, port.bring_up(device, origin.model, 1)?),
            };
            let admin = match peer.as_ref().and_then(Peer::admin) {
                None if args.work.mcg && link.activation == Activation::SubnetManager => {
                    Some(SubnetAdmin::new(device, link.port)?)
                }
                admin => admin.cloned(),
            };
            let way = Way { link: &link, mtu: choose_mtu(args.path.mtu, &link), admin };
            let stage =
                Stage { args, plan: &plan, device, on_model: origin.model, clock: &clock, way, cores };
            let mut sheet = Sheet::new(args, &clock, &link, &recorder, System::new(origin, &locator, device));
            let outcome = match meeting.as_ref().zip(peer) {
                Some((meeting, peer)) => stage.play_with(meeting, peer, &mut sheet),
                None => (0..plan.repeats).try_for_each(|_| stage.play_both(&mut sheet)),
            };
            let outcome = link.explain(device, outcome);
            document = Some(sheet.document());
            outcome.and_then(|()| sheet.end())
        },
    );
    recorder.finish(document, outcome)
}

fn choose_mtu(asked: Option<Mtu>, link: &Link) -> Mtu {
    if let Some(asked) = asked.filter(|&asked| asked > link.mtu) {
        say(format_args!(
            "note: --mtu is {}, but the link's is {1}, so it is {1}",
            asked.bytes(),
            link.mtu.bytes()
        ));
    }
    asked.unwrap_or(DEFAULT_MTU).min(link.mtu)
}

/// The cores for timed threads; none if they are to float.
fn choose_cores(args: &Args, locator: &Locator, threads: u32) -> Result<Vec<usize>> {
    let near = Cores::near(locator);
    // Memory comes from the node of the thread that first touches it.
    near.iter().try_for_each(|Cores(near)| pin_to(near))?;
    match (&args.queues.pin_cores, near) {
        (Some(Cores(given)), _) if given.len() < threads as usize => {
            Err(Usage(format!("--pin_cores names {} cores for {threads} threads", given.len())).into())
        }
        (Some(Cores(given)), _) => Ok(given.clone()),
        // A server counts from the last core, so that it avoids a client on the same host.
        (None, Some(Cores(near))) if near.len() >= threads as usize && args.peer.is_server() => {
            Ok(near.into_iter().rev().collect())
        }
        (None, Some(Cores(near))) if near.len() >= threads as usize => Ok(near),
        _ => Ok(Vec::new()),
    }
}

/// What both ends of a loopback share.
struct Stage<'a> {
    args: &'a Args,
    plan: &'a Plan,
    device: &'a Device,
    on_model: bool,
    clock: &'a Clock,
    way: Way<'a>,
    cores: Vec<usize>,
}

impl Stage<'_> {
    fn play(&self, peer: &mut Peer, side: Side, sheet: Option<&mut Sheet<'_>>) -> Result<()> {
        let Self { args, plan, device, on_model, clock, .. } = *self;
        let threads = plan.threads as usize;
        let skipped = if args.loopback && side == Side::Server { threads } else { 0 };
        let cores = self.cores.iter().copied().skip(skipped).take(threads).collect();
        let crew = Crew {
            device,
            on_model,
            clock,
            cores,
            timeout: args.peer.timeout(),
            peer_is_ahead: false.into(),
        };
        session::run(args, plan.clone(), (&crew, &self.way), (peer, side), sheet)
    }

    fn play_with(&self, meeting: &Meeting, mut peer: Peer, sheet: &mut Sheet<'_>) -> Result<()> {
        let side = if self.args.peer.is_server() { Side::Server } else { Side::Client };
        for _ in 1..self.plan.repeats {
            self.play(&mut peer, side, Some(sheet))?;
            peer = meeting.meet_again(self.device, peer)?;
        }
        self.play(&mut peer, side, Some(sheet))
    }

    fn play_both(&self, sheet: &mut Sheet<'_>) -> Result<()> {
        let [client, server] = Peer::pair(self.args.peer.timeout())?;
        // An end hangs up only after it has noted its error, so the first one is the cause.
        let first_error = OnceLock::new();
        let end = |mut peer: Peer, side, sheet: Option<&mut Sheet<'_>>| {
            if let Err(error) = self.play(&mut peer, side, sheet) {
                first_error.get_or_init(|| error);
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| end(server, Side::Server, None));
            end(client, Side::Client, Some(sheet));
        });
        first_error.into_inner().map_or(Ok(()), Err)
    }
}
