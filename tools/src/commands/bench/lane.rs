//! All that one thread owns: a CQ with its UAR, the connections on it, and perhaps an SRQ.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx4_vfio::{
    Completion, CompletionQueue, Device, Operation, ProtectionDomain, Srq, SrqConfig, XrcDomain,
};

use super::buffers::{Layout, Memory, Rotor, check_counter, header_bytes};
use super::channel::{Base, Channel, receive_depth, split_token, token};
use super::exchange::Cycle;
use super::plan::{Plan, Side, Verb};
use super::watch::Watch;

/// With `--events`, the longest sleep between two looks at the deadline.
const SLEEP: Duration = Duration::from_millis(100);

/// What a completion meant.
#[derive(Clone, Copy)]
pub(super) enum Progress {
    Nothing,
    /// So many requests have completed.
    Sent(u32),
    Received,
}

pub(super) struct Lane<'a> {
    pub(super) plan: &'a Plan,
    pub(super) side: Side,
    pub(super) channels: Vec<Channel>,
    pub(super) srq: Option<Srq>,
    pub(super) layout: Layout,
    pub(super) cq: CompletionQueue,
    /// Where the next receive goes.
    receives: Rotor,
}

impl<'a> Lane<'a> {
    pub(super) fn new(
        device: &Device,
        (pd, domain): (&ProtectionDomain, Option<&XrcDomain>),
        plan: &'a Plan,
        side: Side,
        cycle: Cycle,
        memories: Vec<Memory>,
    ) -> Result<Self> {
        let (depth, count) = (receive_depth(plan, side), memories.len() as u32);
        let entries = count * plan.tx_depth + if plan.use_srq { depth } else { count * depth };
        let limit = device.capabilities().max_cq_capacity;
        ensure!(
            entries <= limit,
            "a thread's CQ needs {entries} entries, of at most {limit}; use more --threads"
        );
        let cq = device.completion_queue(entries)?;
        let srq = match domain {
            Some(domain) => Some(domain.srq(pd, &cq, SrqConfig::new(depth))?),
            None => plan.use_srq.then(|| Srq::new(pd, &cq, SrqConfig::new(depth))).transpose()?,
        };
        let (base, layout) = (Base { pd, domain, cq: &cq, srq: srq.as_ref() }, Layout::new(plan, cycle));
        let channels = memories
            .into_iter()
            .map(|memory| Channel::new(&base, plan, side, memory))
            .collect::<Result<_>>()?;
        let receives = layout.landings(plan, plan.sizes[0]);
        Ok(Self { plan, side, channels, srq, layout, cq, receives })
    }

    pub(super) fn takes_messages(&self) -> bool {
        self.plan.verb == Verb::Send && self.plan.responds(self.side)
    }

    /// Once the QPs are connected. The receive queues then stay full from size to size.
    pub(super) fn fill(&mut self) -> Result<()> {
        let queues = match self.srq {
            _ if !self.takes_messages() => 0,
            Some(_) => 1,
            None => self.channels.len(),
        };
        for index in 0..queues {
            for _ in 0..self.plan.rx_depth {
                let offset = self.layout.landing() + self.receives.next();
                self.post_receive(index, offset)?;
            }
        }
        // A CQ's first poll learns of its queues, which is no part of a measurement.
        ensure!(self.cq.poll()?.is_none(), "a message came before the test began");
        Ok(())
    }

    pub(super) fn begin(&mut self, size: u32) {
        let Self { plan, layout, channels, .. } = self;
        channels.iter_mut().enumerate().for_each(|(index, channel)| channel.begin(index, plan, layout, size));
        self.receives = layout.landings(plan, size);
    }

    #[inline(always)]
    fn post_receive(&mut self, index: usize, offset: usize) -> Result<()> {
        let (channel, token) = (&mut self.channels[index], token(index, offset as u64));
        let buffer =
            channel.memory.destination(offset, header_bytes(self.plan) + self.plan.largest() as usize)?;
        Ok(match &mut self.srq {
            Some(srq) => srq.post(token, &[buffer]),
            None => channel.post_receive(token, buffer),
        }?)
    }

    /// Takes one completion, if there is one.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> Result<Progress> {
        self.cq.poll()?.map_or(Ok(Progress::Nothing), |completion| self.take(&completion))
    }

    /// For a loop that has nothing to do.
    #[inline(always)]
    pub(super) fn wait(&mut self, watch: &mut Watch<'_>) -> Result<Progress> {
        let completion = if self.plan.events { self.cq.wait(SLEEP)? } else { None };
        watch.waited()?;
        completion.map_or(Ok(Progress::Nothing), |completion| self.take(&completion))
    }

    #[inline(always)]
    fn take(&mut self, completion: &Completion) -> Result<Progress> {
        let (index, value) = split_token(completion.token());
        if completion.operation() == Operation::Receive {
            completion.status().context("a receive failed")?;
            self.receive(index, value as usize, completion.byte_count() as usize)?;
            return Ok(Progress::Received);
        }
        completion.status().context("a request failed")?;
        let before = std::mem::replace(&mut self.channels[index].flow.completed, value);
        if self.plan.verify {
            self.check_results(index, before..value)?;
        }
        Ok(Progress::Sent((value - before) as u32))
    }

    #[inline(always)]
    fn receive(&mut self, index: usize, mut offset: usize, bytes: usize) -> Result<()> {
        let (channel, header) = (&self.channels[index], header_bytes(self.plan));
        let (size, bytes) = (channel.flow.size, bytes.saturating_sub(header));
        ensure!(
            bytes == size,
            "a message of {bytes} bytes came, and not of {size}; do both ends have the same flags?"
        );
        if self.plan.verify {
            self.layout.check(&channel.memory, offset + header, size)?;
        } else {
            offset = self.layout.landing() + self.receives.next();
        }
        self.post_receive(index, offset)
    }

    #[cold]
    fn check_results(&mut self, index: usize, numbers: std::ops::Range<u64>) -> Result<()> {
        let Channel { memory, flow, .. } = &mut self.channels[index];
        for number in numbers {
            let offset = self.layout.landing() + flow.checked.next();
            match self.plan.verb {
                Verb::Read => self.layout.check(memory, offset, flow.size)?,
                Verb::Atomic(_) => check_counter(memory, offset, number)?,
                Verb::Send | Verb::Write => break,
            }
        }
        Ok(())
    }

    /// A write has no completion at its target, so only the last one to each slot can be checked.
    pub(super) fn check_writes(&mut self, size: u32) -> Result<()> {
        let limit = self.plan.length.count().unwrap_or(1);
        for channel in &self.channels {
            let mut slots = self.layout.landings(self.plan, size);
            for _ in 0..limit.min(self.plan.landing_slots().into()) {
                self.layout.check(&channel.memory, self.layout.landing() + slots.next(), size as usize)?;
            }
        }
        Ok(())
    }
}
