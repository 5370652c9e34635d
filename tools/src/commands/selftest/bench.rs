//! A card with a usable port, and the steps that scenarios and probes share.

use std::time::Duration;

use anyhow::{Context, Result};
use mlx4_vfio::*;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::card::link::Link;
use crate::terminal::check_interrupt;

/// For something that should come, and for something that may not.
const DEADLINE: Duration = Duration::from_secs(10);
pub(super) const WHILE: Duration = Duration::from_millis(500);
pub(super) const DEPTH: u32 = 15;

pub(super) struct Bench<'a> {
    pub(super) device: &'a Device,
    pub(super) link: &'a Link,
    pub(super) pd: ProtectionDomain,
    pub(super) sends: CompletionQueue,
    pub(super) receives: CompletionQueue,
}

/// An XRC connection from the port to itself.
pub(super) struct Xrc {
    pub(super) domain: XrcDomain,
    pub(super) initiator: XrcInitiator,
    pub(super) target: XrcTarget,
}

/// Repeats `look` until it gives something, or `timeout` has passed.
pub(super) fn within<T>(
    device: &Device,
    timeout: Duration,
    mut look: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let start = device.now();
    loop {
        check_interrupt()?;
        let waited = device.now() - start;
        match look()? {
            None if waited < timeout => device.sleep(waited / 8 + Duration::from_micros(5)),
            outcome => return Ok(outcome),
        }
    }
}

impl<'a> Bench<'a> {
    pub(super) fn new(device: &'a Device, link: &'a Link) -> Result<Self> {
        while device.next_event().is_some() {}
        let (sends, receives) = (device.completion_queue(4 * DEPTH)?, device.completion_queue(4 * DEPTH)?);
        Ok(Self { device, link, pd: device.protection_domain()?, sends, receives })
    }

    pub(super) fn connect(&self, one: &mut impl QueuePair, other: &mut impl QueuePair) -> Result<()> {
        one.connect(&self.link.to_local(other.number()).remote_access(RemoteAccess::all()))?;
        Ok(other.connect(&self.link.to_local(one.number()).remote_access(RemoteAccess::all()))?)
    }

    pub(super) fn xrc(&self) -> Result<Xrc> {
        let domain = self.device.xrc_domain()?;
        let mut initiator = XrcInitiator::new(&self.pd, &self.sends, SendQueueConfig::new(DEPTH))?;
        let mut target = XrcTarget::new(&domain)?;
        self.connect(&mut target, &mut initiator)?;
        Ok(Xrc { domain, initiator, target })
    }

    /// With all its 16-byte buffers posted.
    pub(super) fn srq(&self, xrc: &Xrc) -> Result<OwnedSrq> {
        Ok(xrc.domain.owned_srq(&self.pd, &self.receives, OwnedSrqConfig::new(DEPTH, 16))?)
    }

    pub(super) fn own_receives(&self) -> Receives<'_> {
        Receives::own(&self.receives, DEPTH)
    }

    pub(super) fn rc_pair(&self) -> Result<[RcQp; 2]> {
        let config = SendQueueConfig::new(DEPTH).fast_registration(true);
        let new = || RcQp::new(&self.pd, &self.sends, self.own_receives(), config);
        let (mut one, mut other) = (new()?, new()?);
        self.connect(&mut one, &mut other).map(|()| [one, other])
    }

    /// The next completion of a send queue, good or bad.
    pub(super) fn sent(&mut self) -> Result<Result<(), WorkError>> {
        let completion = within(self.device, DEADLINE, || Ok(self.sends.poll()?))?;
        Ok(completion.context("a request never completed")?.status())
    }

    /// The next receive, which must be good.
    pub(super) fn received(&mut self) -> Result<Completion> {
        let completion =
            within(self.device, DEADLINE, || Ok(self.receives.poll()?))?.context("no message came")?;
        Ok(completion.status().map(|()| completion)?)
    }

    /// Whether the receives' CQ raises its event in time.
    pub(super) fn fires(&mut self, timeout: Duration) -> Result<bool> {
        let look = || {
            // This does the interrupt thread's work, which a model on a virtual clock does not wait for.
            self.device.next_event();
            let mut wanted = [PollFd::new(self.receives.descriptor()?, PollFlags::POLLIN)];
            Ok((poll(&mut wanted, PollTimeout::ZERO)? > 0).then_some(()))
        };
        Ok(within(self.device, timeout, look)?.is_some())
    }

    pub(super) fn hears(&self, event: Event, timeout: Duration) -> Result<bool> {
        let look = || Ok(std::iter::from_fn(|| self.device.next_event()).find(|&seen| seen == event));
        Ok(within(self.device, timeout, look)?.is_some())
    }

    pub(super) fn expect(&self, event: Event) -> Result<()> {
        self.hears(event, DEADLINE)?.then_some(()).with_context(|| format!("the event {event:?} never came"))
    }
}

pub(super) fn contents<const N: usize>(region: &Region, offset: usize) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    Ok(region.read(offset, &mut bytes).map(|()| bytes)?)
}
