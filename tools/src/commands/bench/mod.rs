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
mod plan;
mod session;
mod sheet;
mod statistics;
mod watch;

use std::sync::OnceLock;

use anyhow::Result;
pub use flags::{Args, arguments, explain};
use mlx4_vfio::{Device, Locator};

use crate::card::link::Link;
use crate::machine::{Cores, pin_to};
use crate::peer::{Meeting, Peer};
use crate::results::{Recorder, System};
use crate::terminal::Usage;
use crew::Crew;
use flags::Connection;
use plan::{Plan, Side};
use sheet::Sheet;
use watch::Clock;

pub fn run(args: &Args) -> Result<()> {
    let (plan, ends) = (Plan::new(args)?, 1 + u8::from(args.loopback));
    let (recorder, locator) = (Recorder::new(&args.output)?, args.card.locator()?);
    let cores = choose_cores(args, &locator, plan.threads * u32::from(ends))?;
    let meeting = (!args.loopback).then(|| args.peer.prepare(&locator)).transpose()?;
    let clock = Clock::new();

    let mut document = None;
    let outcome = args.card.with_management(meeting.as_ref().is_some_and(Meeting::needs_management)).run(
        |least| plan.profile(least),
        |device, origin| {
            plan.check_limits(device.capabilities())?;
            plan.check_memory(ends)?;
            let (peer, link) = match &meeting {
                Some(meeting) => {
                    args.link.advertise(device, plan.connection == Connection::Ud)?;
                    let (peer, link) = meeting.meet_and_link(device, origin.model, &args.link)?;
                    (Some(peer), link)
                }
                None => (None, args.link.bring_up(device, origin.model, 1)?),
            };
            let stage = Stage {
                args,
                plan: &plan,
                device,
                on_model: origin.model,
                clock: &clock,
                link: &link,
                cores,
            };
            let mut sheet =
                Sheet::new(args, &clock, &link, &recorder, System::new(origin, &locator, &args.card));
            let outcome = match peer {
                Some(mut peer) => {
                    let side = if args.peer.is_server() { Side::Server } else { Side::Client };
                    stage.play(&mut peer, side, Some(&mut sheet))
                }
                None => stage.play_both(&mut sheet),
            };
            let outcome = link.explain(device, outcome);
            document = Some(sheet.document());
            outcome.and_then(|()| sheet.end())
        },
    );
    recorder.finish(document, outcome)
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
    link: &'a Link,
    cores: Vec<usize>,
}

impl Stage<'_> {
    fn play(&self, peer: &mut Peer, side: Side, sheet: Option<&mut Sheet<'_>>) -> Result<()> {
        let Self { args, plan, device, on_model, clock, link, .. } = *self;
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
        session::run(args, plan.clone(), (&crew, link), (peer, side), sheet)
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
