//! Questions that only a card can answer. Each settles one of the doubts in `docs/hw-notes.md`, so any answer
//! is a result, and only a probe that cannot find one fails.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mlx4_vfio::*;

use super::bench::{Bench, DEPTH, WHILE, contents, within};
use crate::card::link::{Activation, Link};

pub(super) struct Probe {
    pub(super) name: &'static str,
    /// It does what no driver is known to do to a card.
    pub(super) is_risky: bool,
    pub(super) run: fn(&mut Bench<'_>) -> Result<String>,
}

pub(super) const ALL: [Probe; 11] = [
    Probe { name: "self-activation", is_risky: false, run: self_activation },
    Probe { name: "xrc-error-srqn", is_risky: false, run: xrc_error_srqn },
    Probe { name: "xrc-last-wqe", is_risky: false, run: xrc_last_wqe },
    Probe { name: "xrc-key-domain", is_risky: false, run: xrc_key_domain },
    Probe { name: "plain-srq-domain", is_risky: false, run: plain_srq_domain },
    Probe { name: "rearming", is_risky: false, run: rearming },
    Probe { name: "atomic-order", is_risky: false, run: atomic_order },
    Probe { name: "barriers", is_risky: false, run: barriers },
    Probe { name: "roce-steering", is_risky: false, run: roce_steering },
    Probe { name: "xrc-to-plain-srq", is_risky: true, run: xrc_to_plain_srq },
    Probe { name: "srqn-beyond-table", is_risky: true, run: srqn_beyond_table },
];

/// A probe's way to say that this set-up cannot answer.
#[derive(Debug)]
pub(super) struct Skipped(pub(super) &'static str);

impl std::fmt::Display for Skipped {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Skipped {}

fn verdict(outcome: Result<(), WorkError>) -> String {
    outcome.map_or_else(
        |error| format!("fails with {:?}, vendor syndrome {:#x}", error.syndrome, error.vendor_syndrome),
        |()| "succeeds".into(),
    )
}

/// The scenarios have shown that the port carries traffic.
fn self_activation(bench: &mut Bench<'_>) -> Result<String> {
    match bench.link.activation {
        Activation::Ourselves => Ok("the port became ACTIVE by setting its own PortInfo".into()),
        _ => Err(Skipped("it needs an InfiniBand link with no subnet manager").into()),
    }
}

/// This runs before the port is ACTIVE.
pub(super) fn loopback(device: &Device, link: &Link) -> Result<String> {
    let mut bench = Bench::new(device, link)?;
    let state = device.port(link.port)?.query()?.state;
    if state == PortState::Active {
        return Err(Skipped("the port was ACTIVE too soon; unplug it").into());
    }
    let mut xrc = bench.xrc()?;
    let srq = bench.srq(&xrc)?;
    xrc.initiator.post(srq.number(), SendRequest::inline(0, &[]))?;
    Ok(format!("with the port {state}, a send with the force-loopback bit {}", verdict(bench.sent()?)))
}

fn xrc_error_srqn(bench: &mut Bench<'_>) -> Result<String> {
    let mut xrc = bench.xrc()?;
    let (victim, other) = (bench.srq(&xrc)?, bench.srq(&xrc)?);
    xrc.initiator.post(other.number(), SendRequest::inline(0, &[]))?;
    drop(bench.received()?);
    xrc.initiator.post(victim.number(), SendRequest::inline(0, &[0; 24]))?;
    let next = within(bench.device, 10 * WHILE, || Ok(bench.receives.poll().transpose()))?;
    Ok(match next {
        Some(Ok(entry)) if entry.srqn() == Some(victim.number()) => {
            format!("a message that is too long {}, and its CQE names the right SRQ", verdict(entry.status()))
        }
        Some(Ok(entry)) => format!("the error CQE names SRQ {:?}, not {}", entry.srqn(), victim.number()),
        Some(Err(error)) => format!("the error CQE has no valid srqn: {error}"),
        None => "a message that is too long gives no CQE".into(),
    })
}

fn xrc_last_wqe(bench: &mut Bench<'_>) -> Result<String> {
    let mut xrc = bench.xrc()?;
    xrc.target.flush()?;
    let raised = bench.hears(Event::LastReceiveTaken(xrc.target.number()), WHILE)?;
    Ok(format!("a target in the error state raises {} last-WQE event", if raised { "the" } else { "no" }))
}

fn xrc_key_domain(bench: &mut Bench<'_>) -> Result<String> {
    let mut findings = Vec::new();
    for (whose, pd) in [("the SRQ's", bench.pd.clone()), ("another", bench.device.protection_domain()?)] {
        let (mut xrc, memory) = (bench.xrc()?, Region::with_access(&pd, 8, RemoteAccess::WRITE)?);
        let srq = bench.srq(&xrc)?;
        xrc.initiator.post(srq.number(), SendRequest::inline(0, &[1; 8]).write_to(memory.remote()))?;
        findings.push(format!("a write to a region of {whose} PD {}", verdict(bench.sent()?)));
    }
    Ok(findings.join("; "))
}

fn plain_srq_domain(bench: &mut Bench<'_>) -> Result<String> {
    let srq = OwnedSrq::new(&bench.pd, &bench.receives, OwnedSrqConfig::new(DEPTH, 16))?;
    let new = || RcQp::new(&bench.pd, &bench.sends, &srq, SendQueueConfig::new(1));
    let (mut one, mut other) = (new()?, new()?);
    bench.connect(&mut one, &mut other)?;
    one.post(SendRequest::inline(0, &[]))?;
    Ok(format!("an RC send to an SRQ in the first unreserved domain {}", verdict(bench.sent()?)))
}

fn xrc_to_plain_srq(bench: &mut Bench<'_>) -> Result<String> {
    let (mut xrc, srq) =
        (bench.xrc()?, OwnedSrq::new(&bench.pd, &bench.receives, OwnedSrqConfig::new(DEPTH, 16))?);
    xrc.initiator.post(srq.number(), SendRequest::inline(0, &[]))?;
    Ok(format!("an XRC send to a plain SRQ {}", verdict(bench.sent()?)))
}

/// If the card masks the number, this reaches the live SRQ.
fn srqn_beyond_table(bench: &mut Bench<'_>) -> Result<String> {
    let mut xrc = bench.xrc()?;
    let srq = bench.srq(&xrc)?;
    xrc.initiator.post(Srqn::new(srq.number().get() | 1 << 23)?, SendRequest::inline(0, &[]))?;
    let sent = verdict(bench.sent()?);
    let received = within(bench.device, WHILE, || Ok(bench.receives.poll().transpose()))?;
    let received =
        received.map(|entry| entry.map_or_else(|error| error.to_string(), |entry| format!("{entry:?}")));
    Ok(format!("the send {sent}, and the receiver gets {}", received.as_deref().unwrap_or("nothing")))
}

/// A port's packets to itself never meet the steering of a wire's.
fn roce_steering(bench: &mut Bench<'_>) -> Result<String> {
    let ready = |number| {
        let port = bench.device.port(number).ok().filter(|port| port.link_layer() == LinkLayer::Ethernet)?;
        port.wait_for(PortState::Active, 4 * WHILE).and_then(|_| port.gid(0)).ok()
    };
    let [Some(first), Some(second)] = [1, 2].map(ready) else {
        return Err(Skipped("it needs both ports on one Ethernet").into());
    };
    let mut xrc = bench.xrc()?;
    let to = |port, gid, qpn| {
        QpAttributes::default().port(port).global_route(GlobalRoute::to(gid)).remote_qpn(qpn)
    };
    xrc.target.reset()?;
    xrc.target.connect(&to(2, first, xrc.initiator.number()))?;
    xrc.initiator.reset()?;
    xrc.initiator.connect(&to(1, second, xrc.target.number()))?;
    let srq = bench.srq(&xrc)?;
    xrc.initiator.post(srq.number(), SendRequest::inline(0, &[]))?;
    Ok(format!("with no queue for ordinary frames, a send from port 1 to port 2 {}", verdict(bench.sent()?)))
}

fn rearming(bench: &mut Bench<'_>) -> Result<String> {
    let mut xrc = bench.xrc()?;
    let srq = bench.srq(&xrc)?;
    bench.receives.arm(Notify::Any)?;
    xrc.initiator.post(srq.number(), SendRequest::inline(0, &[]))?;
    ensure!(bench.fires(10 * WHILE)?, "an armed CQ raised no event");
    bench.receives.arm(Notify::Any)?;
    let again = if bench.fires(WHILE)? { "another" } else { "no other" };
    Ok(format!("arming before the poll raises {again} event for the same completion"))
}

fn atomic_order(bench: &mut Bench<'_>) -> Result<String> {
    let ([mut one, _other], memory) =
        (bench.rc_pair()?, Region::with_access(&bench.pd, 16, RemoteAccess::all())?);
    for _ in 0..2 {
        one.post(SendRequest::fetch_add(0, memory.remote(), 1, memory.destination(8, 8)?))?;
        bench.sent()??;
    }
    let order = |bytes: [u8; 8]| if bytes[0] == 0 { "big-endian" } else { "little-endian" };
    Ok(format!(
        "the word is {}, and the old value {}",
        order(contents(&memory, 0)?),
        order(contents(&memory, 8)?)
    ))
}

/// The deadline is in real time, since two threads would each run a virtual clock past the other's.
fn spin(device: &Device, cq: &mut CompletionQueue) -> Result<Completion> {
    let start = Instant::now();
    loop {
        if let Some(completion) = (0..256).find_map(|_| cq.poll().transpose()) {
            return Ok(completion?);
        }
        ensure!(start.elapsed() < 20 * WHILE, "traffic has stopped");
        device.sleep(Duration::from_micros(10));
    }
}

/// One thread posts while another polls, so that a missing barrier shows as a stale payload.
fn barriers(bench: &mut Bench<'_>) -> Result<String> {
    const MESSAGES: u64 = 20_000;
    let mut xrc = bench.xrc()?;
    let (mut srq, has_failed) = (bench.srq(&xrc)?, AtomicBool::new(false));
    let (srqn, Bench { device, sends, receives, .. }) = (srq.number(), bench);
    let stale = std::thread::scope(|scope| {
        let sender = scope.spawn(|| {
            for number in (0..MESSAGES).take_while(|_| !has_failed.load(Relaxed)) {
                xrc.initiator.post(srqn, SendRequest::inline(0, &number.to_le_bytes()))?;
                if number >= u64::from(DEPTH) - 1 {
                    spin(device, sends)?.status()?;
                }
            }
            anyhow::Ok(())
        });
        let stale = (0..MESSAGES).try_fold(0, |stale, number| {
            let ticket = spin(device, receives)?.into_ticket().context("a receive failed")?;
            let is_stale = srq.payload(&ticket)? != number.to_le_bytes();
            srq.repost(ticket)?;
            anyhow::Ok(stale + u64::from(is_stale))
        });
        has_failed.store(stale.is_err(), Relaxed);
        sender.join().ok().context("the sender crashed")?.and(stale)
    })?;
    ensure!(stale == 0, "{stale} of {MESSAGES} payloads were stale");
    Ok(format!("none of {MESSAGES} payloads was stale on {}", std::env::consts::ARCH))
}
