//! The queues of one host. It stands in for its own peers, so its QPs connect to each other.
//!
//! With *p* peers and *r* processes a host, RC joins each process to each remote one: *p r²* QPs. With XRC
//! each process needs one initiator for each peer, and the host one target for each remote process: *2 p r*.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx4_vfio::{
    CompletionQueue, Device, PostError, QueuePair, RcQp, SendQueueConfig, SendRequest, Srq, SrqConfig,
    XrcInitiator, XrcTarget,
};

use crate::card::link::Link;
use crate::terminal::check_interrupt;

/// Half of the largest CQ of every known card.
const CQ_ENTRIES: u64 = 1 << 21;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transport {
    Rc,
    Xrc,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Rc { "RC" } else { "XRC" })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) transport: Transport,
    pub(super) peers: u32,
    pub(super) receivers: u32,
    pub(super) tx_depth: u32,
    pub(super) rx_depth: u32,
}

impl Shape {
    /// The QPs with which one process sends.
    fn senders(&self) -> u64 {
        u64::from(self.peers) * if self.transport == Transport::Rc { self.receivers.into() } else { 1 }
    }

    fn senders_to_a_cq(&self) -> u64 {
        self.senders().min(CQ_ENTRIES / u64::from(self.tx_depth))
    }

    pub(super) fn qps(&self) -> u64 {
        self.senders() * u64::from(self.receivers) * if self.transport == Transport::Rc { 1 } else { 2 }
    }

    pub(super) fn cqs(&self) -> u64 {
        u64::from(self.receivers) * (self.senders().div_ceil(self.senders_to_a_cq()) + 1)
    }

    /// An upper bound on the rings.
    pub(super) fn bytes(&self) -> u64 {
        let slots = |depth: u32| 256 * u64::from(depth + 32);
        self.qps()
            .saturating_mul(slots(self.tx_depth))
            .saturating_add(u64::from(self.receivers) * slots(self.rx_depth))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} for {} peers of {} receivers", self.transport, self.peers, self.receivers)
    }
}

/// A process has one SRQ under either transport, so that only the connections differ.
struct Process {
    /// By peer, and then by remote process.
    connections: Vec<RcQp>,
    /// By peer.
    initiators: Vec<(XrcInitiator, XrcTarget)>,
    srq: Srq,
    receive_cq: CompletionQueue,
    send_cqs: Vec<CompletionQueue>,
    /// Messages on their way to this process.
    expected: u32,
}

pub(super) struct Host<'a> {
    device: &'a Device,
    shape: Shape,
    processes: Vec<Process>,
}

impl<'a> Host<'a> {
    pub(super) fn new(device: &'a Device, link: &Link, shape: Shape) -> Result<Self> {
        let pd = device.protection_domain()?;
        let domain = (shape.transport == Transport::Xrc).then(|| device.xrc_domain()).transpose()?;
        let (sends, receives) = (SendQueueConfig::new(shape.tx_depth), SrqConfig::new(shape.rx_depth));
        let process = |_| {
            let receive_cq = device.completion_queue(shape.rx_depth)?;
            let mut srq = match &domain {
                Some(domain) => domain.srq(&pd, &receive_cq, receives),
                None => Srq::new(&pd, &receive_cq, receives),
            }?;
            (0..shape.rx_depth).try_for_each(|_| srq.post(0, &[]))?;
            let (mut connections, mut initiators, mut send_cqs) = (Vec::new(), Vec::new(), Vec::new());
            for first in (0..shape.senders()).step_by(shape.senders_to_a_cq() as usize) {
                let count = shape.senders_to_a_cq().min(shape.senders() - first);
                let cq = device.completion_queue(count as u32 * shape.tx_depth)?;
                for _ in 0..count {
                    check_interrupt()?;
                    match &domain {
                        Some(domain) => {
                            initiators.push((XrcInitiator::new(&pd, &cq, sends)?, XrcTarget::new(domain)?))
                        }
                        None => connections.push(RcQp::new(&pd, &cq, &srq, sends)?),
                    }
                }
                send_cqs.push(cq);
            }
            Ok(Process { connections, initiators, srq, receive_cq, send_cqs, expected: 0 })
        };
        let mut host =
            Self { device, shape, processes: (0..shape.receivers).map(process).collect::<Result<_>>()? };
        host.connect(link).map(|()| host)
    }

    fn connect(&mut self, link: &Link) -> Result<()> {
        let count = self.processes.len();
        for from in 0..count {
            for (initiator, target) in &mut self.processes[from].initiators {
                check_interrupt()?;
                target.connect(&link.to_local(initiator.number()))?;
                initiator.connect(&link.to_local(target.number()))?;
            }
            for index in 0..self.processes[from].connections.len() {
                check_interrupt()?;
                let (peer, to) = (index / count, index % count);
                let other_end = self.processes[to].connections[peer * count + from].number();
                self.processes[from].connections[index].connect(&link.to_local(other_end))?;
            }
        }
        Ok(())
    }

    /// Each process sends to each remote one in turn, for whole rounds. Gives the number of messages.
    pub(super) fn exchange(&mut self, least: u64) -> Result<u64> {
        let count = self.processes.len() as u64;
        let total = least.next_multiple_of(u64::from(self.shape.peers) * count * count);
        let (mut sent, mut completed, mut last_progress) = (0, 0, self.device.now());
        // Each message completes twice.
        while completed < 2 * total {
            while sent < total && self.send(sent)? {
                sent += 1;
            }
            let before = completed;
            for (index, process) in self.processes.iter_mut().enumerate() {
                completed += process.poll(index as u32)?;
            }
            check_interrupt()?;
            let now = self.device.now();
            if completed > before {
                last_progress = now;
            } else if now - last_progress > Duration::from_micros(100) || now == last_progress {
                ensure!(now - last_progress < STALL_TIMEOUT, "nothing has completed for {STALL_TIMEOUT:?}");
                self.device.check_health()?;
                self.device.sleep(Duration::from_micros(10));
            }
        }
        Ok(total)
    }

    /// Says whether there was room. A message is only its immediate data, which names its receiver.
    fn send(&mut self, number: u64) -> Result<bool> {
        let count = self.processes.len();
        let (to, from) = (number as usize % count, number as usize / count % count);
        let peer = number as usize / (count * count) % self.shape.peers as usize;
        if self.processes[to].expected == self.shape.rx_depth {
            return Ok(false);
        }
        let (request, srqn) =
            (SendRequest::inline(0, &[]).immediate(to as u32), self.processes[to].srq.number());
        let sender = &mut self.processes[from];
        let outcome = match sender.initiators.get_mut(peer) {
            Some((initiator, _)) => initiator.post(srqn, request),
            None => sender.connections[peer * count + to].post(request),
        };
        if outcome == Err(PostError::QueueFull) {
            return Ok(false);
        }
        self.processes[to].expected += 1;
        Ok(outcome.map(|()| true)?)
    }
}

impl Process {
    fn poll(&mut self, index: u32) -> Result<u64> {
        let mut count = 0;
        while let Some(completion) = self.receive_cq.poll()? {
            completion.status().context("a receive failed")?;
            ensure!(
                completion.immediate() == Some(index) && self.expected > 0,
                "a message came to the wrong process"
            );
            self.srq.post(0, &[])?;
            (self.expected, count) = (self.expected - 1, count + 1);
        }
        for cq in &mut self.send_cqs {
            while let Some(completion) = cq.poll()? {
                completion.status().context("a send failed")?;
                count += 1;
            }
        }
        Ok(count)
    }
}
