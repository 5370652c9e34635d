//! What a run found.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Shape;
use crate::card::Origin;
use crate::card::link::Link;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tally {
    pub(super) sent: u32,
    pub(super) received: u32,
    /// It came on another SRQ or target than it was sent to.
    pub(super) misrouted: u32,
    /// Its length or bytes were wrong, or it came after a later one of its sender.
    pub(super) corrupt: u32,
    pub(super) seconds: f64,
    pub(super) pinned_bytes: u64,
    pub(super) destroyed_srq: Destroyed,
    pub(super) srqs: Vec<PerSrq>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Destroyed {
    pub(super) srqn: u32,
    /// Its own completions that were waiting in the CQ.
    pub(super) pending: u32,
    /// The other SRQs' completions among them.
    pub(super) others_pending: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct PerSrq {
    pub(super) srqn: u32,
    pub(super) received: u32,
    /// The process that has it.
    pub(super) pid: u32,
}

#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) origin: Origin,
    #[serde(flatten)]
    pub(super) link: Link,
    #[serde(flatten)]
    pub(super) shape: Shape,
    #[serde(flatten)]
    pub(super) tally: Tally,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { origin, link, shape, tally } = self;
        let counts = || tally.srqs.iter().map(|srq| srq.received);
        let spread = match (counts().min().unwrap_or(0), counts().max().unwrap_or(0)) {
            (least, most) if least == most => least.to_string(),
            (least, most) => format!("{least} to {most}"),
        };
        let Destroyed { srqn, pending, others_pending } = tally.destroyed_srq;
        let rate = f64::from(tally.received) / tally.seconds.max(1e-9);
        let caveat = if origin.model { " (the model's rate, not a card's)" } else { "" };

        writeln!(f, "{origin}\n{link}")?;
        writeln!(
            f,
            "sent:       {} messages of {} bytes, over {} XRC connections",
            tally.sent, shape.size, shape.senders
        )?;
        let processes = match tally.srqs.iter().map(|srq| srq.pid).collect::<BTreeSet<_>>().len() {
            1 => String::new(),
            count => format!(" of {count} processes"),
        };
        writeln!(
            f,
            "received:   {} on {} SRQs{processes}, {spread} on each",
            tally.received,
            tally.srqs.len()
        )?;
        writeln!(f, "verified:   {} misrouted, {} corrupt", tally.misrouted, tally.corrupt)?;
        writeln!(
            f,
            "destroyed:  SRQ {srqn:#x} with {pending} completions pending, among {others_pending} of other SRQs"
        )?;
        writeln!(f, "pinned:     {} MiB", tally.pinned_bytes >> 20)?;
        write!(f, "time:       {:.3} s, {rate:.0} messages a second{caveat}", tally.seconds)
    }
}

impl Tally {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        let Self { misrouted, corrupt, .. } = self;
        anyhow::ensure!(
            misrouted + corrupt == 0,
            "{misrouted} messages were misrouted, and {corrupt} corrupt"
        );
        Ok(())
    }
}
