//! The queues of a run, and the loop that drives them from one thread.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use mlx4_vfio::{
    Completion, CompletionQueue, Device, OwnedSrq, OwnedSrqConfig, QueuePair, Region, SendQueueConfig,
    SendRequest, Srqn, XrcInitiator, XrcTarget,
};

use super::Shape;
use super::report::{Destroyed, PerSrq, Tally};
use crate::link::Link;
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
    /// The message that must arrive next.
    expected: u64,
}

struct Receiver {
    srq: OwnedSrq,
    /// Messages that it has buffers for. Sending more would only make the card wait and retry.
    credits: u32,
    received: u32,
}

pub(super) struct Job<'a> {
    device: &'a Device,
    shape: Shape,
    send_cq: CompletionQueue,
    receive_cq: CompletionQueue,
    /// One buffer for each send that can be outstanding.
    buffers: Region,
    connections: Vec<Connection>,
    /// In the order of their numbers.
    receivers: Vec<Receiver>,
    doomed: Option<OwnedSrq>,
    scratch: Vec<u8>,
    tally: Tally,
}

impl<'a> Job<'a> {
    pub(super) fn new(device: &'a Device, shape: Shape, link: &Link) -> Result<Self> {
        let (pd, domain) = (device.protection_domain()?, device.xrc_domain()?);
        let send_cq = device.completion_queue(u32::try_from(shape.sends())?)?;
        let receive_cq = device.completion_queue(u32::try_from(shape.receives())?)?;
        let buffers = Region::new(&pd, shape.sends() as usize * shape.size as usize)?;

        let new_srq = || -> Result<_> {
            check_interrupt()?;
            Ok(domain.owned_srq(&pd, &receive_cq, OwnedSrqConfig::new(shape.rx_depth, shape.size))?)
        };
        let receivers =
            (0..shape.srqs).map(|_| Ok(Receiver { srq: new_srq()?, credits: shape.rx_depth, received: 0 }));
        let mut receivers = receivers.collect::<Result<Vec<_>>>()?;
        receivers.sort_by_key(|receiver| receiver.srq.number());
        let doomed = Some(new_srq()?);

        let connections = (0..shape.senders).map(|index| {
            check_interrupt()?;
            let mut initiator = XrcInitiator::new(&pd, &send_cq, SendQueueConfig::new(shape.tx_depth))?;
            let mut target = XrcTarget::new(&domain)?;
            target.connect(&link.to_local(initiator.number()))?;
            initiator.connect(&link.to_local(target.number()))?;
            Ok(Connection { initiator, target, posted: 0, completed: 0, expected: index.into() })
        });
        let connections = connections.collect::<Result<_>>()?;
        let (scratch, tally) = (vec![0; shape.size as usize], Tally::default());
        Ok(Self {
            device,
            shape,
            send_cq,
            receive_cq,
            buffers,
            connections,
            receivers,
            doomed,
            scratch,
            tally,
        })
    }

    pub(super) fn run(&mut self) -> Result<Tally> {
        self.tally.pinned_bytes = self.device.usage().pinned_bytes;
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

        let per_srq =
            |receiver: &Receiver| PerSrq { srqn: receiver.srq.number().get(), received: receiver.received };
        Ok(Tally { srqs: self.receivers.iter().map(per_srq).collect(), ..std::mem::take(&mut self.tally) })
    }

    /// Interleaves the first messages with some for a further SRQ, and drops that before anything is polled.
    fn destroy_an_srq_with_completions_pending(&mut self) -> Result<()> {
        let doomed = self.doomed.take().context("the SRQ has been destroyed already")?;
        let pending = DOOMED_MESSAGES.min(self.shape.rx_depth);
        for index in 0..pending {
            self.send_next(true)?;
            self.until(Self::all_sends_completed, Self::reap_sends)?;
            self.post(self.shape.sender_of(index), doomed.number(), index, true)?;
            self.until(Self::all_sends_completed, Self::reap_sends)?;
        }
        self.tally.destroyed_srq =
            Destroyed { srqn: doomed.number().get(), pending, others_pending: self.tally.sent };
        drop(doomed);
        Ok(())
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
                    bail!(
                        "nothing completed for {STALL_TIMEOUT:?}, with {sent} messages sent and {received} received"
                    );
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
        let (sender, receiver) = (shape.sender_of(message), &mut self.receivers[shape.srq_of(message)]);
        let Connection { posted, completed, .. } = self.connections[sender];
        let room = u64::from(shape.tx_depth) - (posted - completed);
        if message == shape.messages || room == 0 || receiver.credits == 0 {
            return Ok(false);
        }
        receiver.credits -= 1;
        let srqn = receiver.srq.number();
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
            completion.status().with_context(|| format!("a send on QP {} failed", completion.qpn()))?;
            let token = completion.token();
            self.connections[(token >> SENDER_SHIFT) as usize].completed = token & ((1 << SENDER_SHIFT) - 1);
            any = true;
        }
        Ok(any)
    }

    fn reap_receives(&mut self) -> Result<bool> {
        let mut any = false;
        while let Some(completion) = self.receive_cq.poll()? {
            self.verify(completion)?;
            any = true;
        }
        Ok(any)
    }

    fn verify(&mut self, completion: Completion) -> Result<()> {
        completion.status().with_context(|| format!("a receive on QP {} failed", completion.qpn()))?;
        let Ok(index) =
            self.receivers.binary_search_by_key(&completion.srqn(), |receiver| Some(receiver.srq.number()))
        else {
            bail!("a completion of the destroyed SRQ was delivered: {completion:?}");
        };
        // A message without its number counts as corrupt, whatever its bytes.
        let (message, qpn) = (completion.immediate(), completion.qpn());
        let ticket = completion.into_ticket().context("a receive came without its buffer")?;
        let (receiver, number) = (&mut self.receivers[index], message.unwrap_or(0));
        let connection = &mut self.connections[self.shape.sender_of(number)];

        pattern::fill(number, &mut self.scratch);
        let in_order = message.map(u64::from) == Some(connection.expected);
        connection.expected = u64::from(number) + u64::from(self.shape.senders);
        self.tally.received += 1;
        self.tally.misrouted +=
            u32::from(index != self.shape.srq_of(number) || qpn != connection.target.number());
        self.tally.corrupt += u32::from(!in_order || receiver.srq.payload(&ticket)? != self.scratch);

        receiver.srq.repost(ticket)?;
        receiver.received += 1;
        receiver.credits += 1;
        Ok(())
    }
}
