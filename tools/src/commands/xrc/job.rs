//! The sending side of a run, and the loop that drives it.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use mlx4_vfio::{
    CompletionQueue, Device, ProtectionDomain, Qpn, QueuePair, Region, SendQueueConfig, SendRequest, Srqn,
    XrcDomain, XrcInitiator, XrcTarget,
};

use super::Shape;
use super::receiver::{Part, Ready, Receiver};
use super::report::{Destroyed, Tally};
use crate::card::link::Link;
use crate::failure::Silence;
use crate::pattern;
use crate::terminal::check_interrupt;

/// One send in this many asks for a completion.
const SIGNAL_EVERY: u64 = 16;
/// How many completions the SRQ that is destroyed has pending, at most.
const DOOMED_MESSAGES: u32 = 16;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Empty polls between looks at the clock.
const SPINS: u32 = 256;
/// A send's token has its sender above this bit, and its count below.
const SENDER_SHIFT: u32 = 40;

struct Connection {
    initiator: XrcInitiator,
    target: XrcTarget,
    posted: u64,
    completed: u64,
}

/// The receiving side, in this process or in others.
pub(super) trait Receivers {
    /// Destroys the SRQ that is there for that. It comes before the first [`Receivers::reap`].
    fn start(&mut self, targets: Vec<Qpn>) -> Result<()>;

    /// Adds, for each message that has been checked, the index of its SRQ.
    fn reap(&mut self, freed: &mut Vec<u32>) -> Result<()>;

    fn tallies(&mut self) -> Result<Vec<Tally>>;
}

impl Receivers for Receiver {
    fn start(&mut self, targets: Vec<Qpn>) -> Result<()> {
        self.start(targets);
        Ok(())
    }

    fn reap(&mut self, freed: &mut Vec<u32>) -> Result<()> {
        self.reap(freed)
    }

    fn tallies(&mut self) -> Result<Vec<Tally>> {
        Ok(vec![self.tally()])
    }
}

/// An SRQ, as its senders know it.
struct Destination {
    srqn: Srqn,
    /// Messages that it has buffers for. Sending more would only make the card wait and retry.
    credits: u32,
}

pub(super) struct Job<'a> {
    device: &'a Device,
    shape: Shape,
    send_cq: CompletionQueue,
    /// One buffer for each send that can be outstanding.
    buffers: Region,
    connections: Vec<Connection>,
    /// By index.
    destinations: Vec<Destination>,
    doomed: Srqn,
    receivers: Box<dyn Receivers>,
    processes: usize,
    freed: Vec<u32>,
    scratch: Vec<u8>,
    tally: Tally,
}

impl<'a> Job<'a> {
    /// `start` makes `processes` receivers from the part of the first.
    pub(super) fn new(
        device: &'a Device,
        domain: &XrcDomain,
        shape: Shape,
        link: &Link,
        processes: u32,
        start: impl FnOnce(&ProtectionDomain, Part) -> Result<(Box<dyn Receivers>, Vec<Ready>)>,
    ) -> Result<Self> {
        let (pd, send_cq) =
            (device.protection_domain()?, device.completion_queue(u32::try_from(shape.sends())?)?);
        let buffers = Region::new(&pd, shape.sends() as usize * shape.size as usize)?;
        let (receivers, ready) = start(&pd, Part { shape, srqs: shape.srqs, nth: 0, of: processes })?;
        let connections = (0..shape.senders).map(|_| {
            check_interrupt()?;
            let mut initiator = XrcInitiator::new(&pd, &send_cq, SendQueueConfig::new(shape.tx_depth))?;
            let mut target = XrcTarget::new(domain)?;
            target.connect(&link.to_local(initiator.number()))?;
            initiator.connect(&link.to_local(target.number()))?;
            Ok(Connection { initiator, target, posted: 0, completed: 0 })
        });
        let connections = connections.collect::<Result<_>>()?;

        let processes = ready.len();
        let destination = |index: usize| Destination {
            srqn: ready[index % processes].srqs[index / processes],
            credits: shape.rx_depth,
        };
        let destinations = (0..shape.srqs as usize).map(destination).collect();
        let doomed = ready[0].doomed.context("no SRQ is there to be destroyed")?;
        let tally =
            Tally { pinned_bytes: ready.iter().map(|ready| ready.pinned_bytes).sum(), ..Tally::default() };
        let (scratch, freed) = (vec![0; shape.size as usize], Vec::new());
        Ok(Self {
            device,
            shape,
            send_cq,
            buffers,
            connections,
            destinations,
            doomed,
            receivers,
            processes,
            freed,
            scratch,
            tally,
        })
    }

    /// With its one receiver in this process.
    pub(super) fn alone(device: &'a Device, shape: Shape, link: &Link) -> Result<Self> {
        let domain = device.xrc_domain()?;
        Self::new(device, &domain, shape, link, 1, |pd, part| {
            let (receiver, ready) = Receiver::new(device, pd, &domain, part)?;
            Ok((Box::new(receiver), vec![Ready { pinned_bytes: 0, ..ready }]))
        })
    }

    pub(super) fn run(&mut self) -> Result<Tally> {
        self.tally.pinned_bytes += self.device.usage().pinned_bytes;
        self.destroy_an_srq_with_completions_pending()?;

        let start = self.device.now();
        let messages = self.shape.messages;
        self.until(
            |job| job.tally.received >= messages && job.all_sends_completed(),
            |job| {
                let mut progressed = job.reap_sends()? | job.reap_receives()?;
                while job.send_next(false)? {
                    progressed = true;
                }
                Ok(progressed)
            },
        )?;
        self.tally.seconds = (self.device.now() - start).as_secs_f64();

        let mut total = Tally { received: 0, ..std::mem::take(&mut self.tally) };
        for Tally { received, misrouted, corrupt, srqs, .. } in self.receivers.tallies()? {
            total.received += received;
            total.misrouted += misrouted;
            total.corrupt += corrupt;
            total.srqs.extend(srqs);
        }
        total.srqs.sort_by_key(|srq| srq.srqn);
        Ok(total)
    }

    /// Interleaves the first messages with some for a further SRQ, and drops that before anything is polled.
    fn destroy_an_srq_with_completions_pending(&mut self) -> Result<()> {
        let pending = DOOMED_MESSAGES.min(self.shape.rx_depth);
        for index in 0..pending {
            self.send_next(true)?;
            self.until(Self::all_sends_completed, Self::reap_sends)?;
            self.post(self.shape.sender_of(index), self.doomed, index, true)?;
            self.until(Self::all_sends_completed, Self::reap_sends)?;
        }
        let is_in_same_cq = |&message: &u32| self.shape.srq_of(message).is_multiple_of(self.processes);
        let others_pending = (0..self.tally.sent).filter(is_in_same_cq).count() as u32;
        self.tally.destroyed_srq = Destroyed { srqn: self.doomed.get(), pending, others_pending };
        self.receivers.start(self.connections.iter().map(|connection| connection.target.number()).collect())
    }

    /// Repeats `step`, which says whether it got anywhere, until `done`.
    fn until(
        &mut self,
        done: impl Fn(&Self) -> bool,
        step: impl Fn(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let (mut idle, mut stalled_since) = (0, None);
        while !done(self) {
            check_interrupt()?;
            if step(self)? {
                (idle, stalled_since) = (0, None);
            } else if idle < SPINS {
                idle += 1;
            } else {
                let now = self.device.now();
                let stalled = now - *stalled_since.get_or_insert(now);
                self.device.check_health()?;
                if stalled > STALL_TIMEOUT {
                    let Tally { sent, received, .. } = self.tally;
                    bail!(Silence(format!(
                        "nothing completed for {STALL_TIMEOUT:?}, with {sent} messages sent and {received} received"
                    )));
                }
                self.device.sleep(stalled / 8 + Duration::from_micros(1));
            }
        }
        Ok(())
    }

    fn all_sends_completed(&self) -> bool {
        self.connections.iter().all(|connection| connection.completed == connection.posted)
    }

    /// Sends the next message, if there is one and both its ends have room.
    fn send_next(&mut self, always_signal: bool) -> Result<bool> {
        let (shape, message) = (self.shape, self.tally.sent);
        let (sender, destination) = (shape.sender_of(message), &mut self.destinations[shape.srq_of(message)]);
        let Connection { posted, completed, .. } = self.connections[sender];
        let room = u64::from(shape.tx_depth) - (posted - completed);
        if message == shape.messages || room == 0 || destination.credits == 0 {
            return Ok(false);
        }
        destination.credits -= 1;
        let srqn = destination.srqn;
        // Nothing later would report the send that fills the queue, or a sender's last.
        let is_last = shape.messages - message <= shape.senders;
        self.post(
            sender,
            srqn,
            message,
            always_signal || room == 1 || is_last || posted % SIGNAL_EVERY == 0,
        )?;
        self.tally.sent += 1;
        Ok(true)
    }

    fn post(&mut self, sender: usize, srqn: Srqn, message: u32, signaled: bool) -> Result<()> {
        let connection = &mut self.connections[sender];
        let (depth, size) = (self.shape.tx_depth as usize, self.shape.size as usize);
        let offset = (sender * depth + connection.posted as usize % depth) * size;
        pattern::fill(message, &mut self.scratch);
        self.buffers.write(offset, &self.scratch)?;
        connection.posted += 1;
        let token = (sender as u64) << SENDER_SHIFT | connection.posted;
        let buffer = [self.buffers.source(offset, size)?];
        Ok(connection
            .initiator
            .post(srqn, SendRequest::gather(token, &buffer).immediate(message).signaled(signaled))?)
    }

    fn reap_sends(&mut self) -> Result<bool> {
        let mut any = false;
        while let Some(completion) = self.send_cq.poll()? {
            if let Err(error) = completion.status() {
                // A send to the SRQ of a receiver that has died fails, and that death is the cause.
                self.device.sleep(Duration::from_millis(100));
                self.receivers.reap(&mut self.freed)?;
                return Err(error).with_context(|| format!("a send on QP {} failed", completion.qpn()));
            }
            let token = completion.token();
            self.connections[(token >> SENDER_SHIFT) as usize].completed = token & ((1 << SENDER_SHIFT) - 1);
            any = true;
        }
        Ok(any)
    }

    fn reap_receives(&mut self) -> Result<bool> {
        self.receivers.reap(&mut self.freed)?;
        self.tally.received += self.freed.len() as u32;
        let any = !self.freed.is_empty();
        self.freed.drain(..).for_each(|index| self.destinations[index as usize].credits += 1);
        Ok(any)
    }
}
