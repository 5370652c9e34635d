//! The receiving side of a run: SRQs, and the check of each message. `--processes` gives each process one.

use std::io::{self, BufRead};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use mlx4_vfio::{
    Completion, CompletionQueue, Device, OwnedSrq, OwnedSrqConfig, ProtectionDomain, Qpn, XrcDomain,
    XrcTarget,
};
use serde::{Deserialize, Serialize};

use super::Shape;
use super::report::{PerSrq, Tally};
use crate::pattern;
use crate::terminal::{check_interrupt, print};

/// A receiver's part of a run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Part {
    pub(super) shape: Shape,
    /// The shape keeps its own out of JSON.
    pub(super) srqs: u32,
    /// It has the SRQs whose indices leave this remainder. The first has the one that is destroyed too.
    pub(super) nth: u32,
    pub(super) of: u32,
}

/// What a receiver has made.
#[derive(Serialize, Deserialize)]
pub(super) struct Ready {
    pub(super) srqs: Vec<mlx4_vfio::Srqn>,
    pub(super) doomed: Option<mlx4_vfio::Srqn>,
    pub(super) pinned_bytes: u64,
}

pub(super) struct Receiver {
    part: Part,
    cq: CompletionQueue,
    /// With how many messages each has had, in the order of their numbers.
    srqs: Vec<(OwnedSrq, u32)>,
    doomed: Option<OwnedSrq>,
    /// By sender.
    targets: Vec<Qpn>,
    /// By sender, the least message that may come next.
    least: Vec<u64>,
    scratch: Vec<u8>,
    tally: Tally,
}

impl Receiver {
    pub(super) fn new(
        device: &Device,
        pd: &ProtectionDomain,
        domain: &XrcDomain,
        mut part: Part,
    ) -> Result<(Self, Ready)> {
        part.shape.srqs = part.srqs;
        let (Shape { rx_depth, size, senders, .. }, count) =
            (part.shape, (part.srqs - part.nth).div_ceil(part.of));
        let cq = device.completion_queue((count + 1) * rx_depth)?;
        let new_srq = || -> Result<_> {
            check_interrupt()?;
            Ok(domain.owned_srq(pd, &cq, OwnedSrqConfig::new(rx_depth, size))?)
        };
        let mut srqs = (0..count).map(|_| Ok((new_srq()?, 0))).collect::<Result<Vec<_>>>()?;
        srqs.sort_by_key(|(srq, _)| srq.number());
        let doomed = (part.nth == 0).then(new_srq).transpose()?;
        let ready = Ready {
            srqs: srqs.iter().map(|(srq, _)| srq.number()).collect(),
            doomed: doomed.as_ref().map(OwnedSrq::number),
            pinned_bytes: device.usage().pinned_bytes,
        };
        let (least, scratch) = (vec![0; senders as usize], vec![0; size as usize]);
        Ok((
            Self { part, cq, srqs, doomed, targets: Vec::new(), least, scratch, tally: Tally::default() },
            ready,
        ))
    }

    /// Destroys the SRQ that is there for that.
    pub(super) fn start(&mut self, targets: Vec<Qpn>) {
        (self.targets, self.doomed) = (targets, None);
    }

    /// Checks what has come, and notes for each message the index of the SRQ that has its buffer again.
    pub(super) fn reap(&mut self, freed: &mut Vec<u32>) -> Result<()> {
        while let Some(completion) = self.cq.poll()? {
            freed.push(self.verify(completion)?);
        }
        Ok(())
    }

    fn verify(&mut self, completion: Completion) -> Result<u32> {
        completion.status().with_context(|| format!("a receive on QP {} failed", completion.qpn()))?;
        let Ok(place) = self.srqs.binary_search_by_key(&completion.srqn(), |(srq, _)| Some(srq.number()))
        else {
            bail!("a completion of the destroyed SRQ was delivered: {completion:?}");
        };
        // A message without its number counts as corrupt, whatever its bytes.
        let (message, qpn) = (completion.immediate(), completion.qpn());
        let ticket = completion.into_ticket().context("a receive came without its buffer")?;
        let ((srq, received), number) = (&mut self.srqs[place], message.unwrap_or(0));
        let Part { shape, nth, of, .. } = self.part;
        let (sender, index) = (shape.sender_of(number), place as u32 * of + nth);

        pattern::fill(number, &mut self.scratch);
        // No message then counts twice, so the totals show that none is missing.
        let in_order = message.is_some() && u64::from(number) >= self.least[sender];
        self.least[sender] = u64::from(number) + 1;
        self.tally.received += 1;
        self.tally.misrouted +=
            u32::from(index as usize != shape.srq_of(number) || qpn != self.targets[sender]);
        self.tally.corrupt += u32::from(!in_order || srq.payload(&ticket)? != self.scratch);
        srq.repost(ticket)?;
        *received += 1;
        Ok(index)
    }

    pub(super) fn tally(&mut self) -> Tally {
        let pid = std::process::id();
        let srqs =
            self.srqs.iter().map(|&(ref srq, received)| PerSrq { srqn: srq.number().get(), received, pid });
        Tally { srqs: srqs.collect(), ..std::mem::take(&mut self.tally) }
    }
}

/// The first line of a receiver process's input. The second has the targets, which says to start, and the end of input to stop.
#[derive(Serialize, Deserialize)]
pub(super) struct Orders {
    pub(super) device: String,
    /// Its inode names the XRC domain.
    pub(super) domain: PathBuf,
    pub(super) part: Part,
}

/// A line of its output.
#[derive(Serialize, Deserialize)]
pub(super) enum News {
    Ready(Ready),
    Freed(Vec<u32>),
    Done(Tally),
    Failed(String),
}

fn tell(news: &News) -> Result<()> {
    print(serde_json::to_string(news)?)
}

/// Is one process of `--processes`. Its parent reports any failure.
pub fn serve() -> Result<()> {
    tell(&follow_orders().map_or_else(|error| News::Failed(format!("{error:#}")), News::Done))
}

fn follow_orders() -> Result<Tally> {
    const NAP: Duration = Duration::from_millis(20);
    let next_line = || io::stdin().lock().lines().next().transpose();
    let Orders { device, domain, part } = serde_json::from_str(&next_line()?.unwrap_or_default())?;
    let device = Device::open(&device)?;
    let domain = device.open_xrc_domain(std::fs::File::open(domain)?)?;
    let (mut receiver, ready) = Receiver::new(&device, &device.protection_domain()?, &domain, part)?;
    tell(&News::Ready(ready))?;
    let targets: Vec<Qpn> = serde_json::from_str(&next_line()?.unwrap_or_default())?;
    let _held = targets.iter().map(|&qpn| XrcTarget::open(&domain, qpn)).collect::<Result<Vec<_>, _>>()?;
    receiver.start(targets);
    let input = std::thread::spawn(next_line);
    while !input.is_finished() {
        if let Some(first) = receiver.cq.wait(NAP)? {
            let mut freed = vec![receiver.verify(first)?];
            receiver.reap(&mut freed)?;
            tell(&News::Freed(freed))?;
        }
    }
    Ok(receiver.tally())
}
