//! The queues of a ping-pong, and its rounds.

use std::hash::BuildHasher;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx4_vfio::{
    Completion, CompletionQueue, Device, Gid, QpAttributes, QueuePair, Region, SendQueueConfig, SendRequest,
    Srq, SrqConfig, XrcInitiator, XrcTarget,
};

use super::{Address, Args, post_mortem};
use crate::card::link::Link;
use crate::failure::{HungUp, Silence};
use crate::peer::Peer;
use crate::terminal::check_interrupt;

/// At least one send in this many is signaled, so that a queue of twice the depth never fills.
const SIGNAL_EVERY: u32 = 64;
const SLICE: Duration = Duration::from_millis(100);

struct Connection {
    initiator: XrcInitiator,
    target: XrcTarget,
    psn: u32,
    remote: Option<Address>,
    /// Messages for this connection's client, which may travel through any connection.
    sent: u32,
    /// Since this initiator's last signaled send.
    unsignaled: u32,
}

pub(super) struct Game<'a> {
    device: &'a Device,
    args: &'a Args,
    link: &'a Link,
    gid: Gid,
    /// Sent from and received into, as the stock program does: nobody reads it.
    buffer: Region,
    send_cq: CompletionQueue,
    receive_cq: CompletionQueue,
    srq: Srq,
    connections: Vec<Connection>,
    /// Signaled sends that have not completed.
    awaited: u32,
}

impl<'a> Game<'a> {
    pub(super) fn new(device: &'a Device, args: &'a Args, link: &'a Link, count: u16) -> Result<Self> {
        let (pd, domain, count) = (device.protection_domain()?, device.xrc_domain()?, u32::from(count));
        let buffer = Region::new(&pd, args.size as usize)?;
        let (receive_cq, send_cq) =
            (device.completion_queue(count)?, device.completion_queue(count * 2 * SIGNAL_EVERY)?);
        let srq = domain.srq(&pd, &receive_cq, SrqConfig::new(count))?;
        let connection = |index| {
            let target = XrcTarget::new(&domain)?;
            let initiator = XrcInitiator::new(&pd, &send_cq, SendQueueConfig::new(2 * SIGNAL_EVERY))?;
            let psn = std::hash::RandomState::new().hash_one(index) as u32 & 0xff_ffff;
            Ok(Connection { initiator, target, psn, remote: None, sent: 0, unsignaled: 0 })
        };
        let connections = (0..count).map(connection).collect::<Result<_>>()?;
        let gid = link.gid().unwrap_or_default();
        let mut game =
            Self { device, args, link, gid, buffer, send_cq, receive_cq, srq, connections, awaited: 0 };
        (0..count).try_for_each(|_| game.post_receive())?;
        Ok(game)
    }

    pub(super) fn connections(&self) -> usize {
        self.connections.len()
    }

    pub(super) fn address(&self, index: usize) -> Address {
        let Connection { initiator, target, psn, .. } = &self.connections[index];
        let (lid, srqn) = (self.link.lid, self.srq.number());
        Address {
            lid,
            target: target.number(),
            initiator: initiator.number(),
            psn: *psn,
            srqn,
            gid: self.gid,
        }
    }

    pub(super) fn connect(&mut self, index: usize, remote: Address) -> Result<()> {
        /// As the stock program has it.
        const HOP_LIMIT: u8 = 5;
        let connection = &mut self.connections[index];
        let mut attributes = QpAttributes::default()
            .remote_lid(remote.lid)
            .port(self.link.port)
            .mtu(self.args.mtu)
            .service_level(self.args.sl)
            .send_psn(connection.psn)
            .receive_psn(remote.psn);
        if remote.gid != Gid::default() {
            attributes = attributes.global_route(self.link.route_to(remote.gid).hop_limit(HOP_LIMIT));
        }
        connection.target.connect(&attributes.remote_qpn(remote.initiator))?;
        connection.initiator.connect(&attributes.remote_qpn(remote.target))?;
        connection.remote = Some(remote);
        Ok(())
    }

    /// The server starts, and each end answers every message until it has sent its share. Gives how many came.
    pub(super) fn play(&mut self, is_server: bool, peers: &[Peer]) -> Result<u64> {
        (0..self.connections()).filter(|_| is_server).try_for_each(|client| self.send(client))?;
        let total = self.connections() as u64 * u64::from(self.args.num_tests);
        for count in 0..total {
            let completion = self
                .until(peers, |game| game.next_receive())
                .with_context(|| format!("after {count} of {total} messages"))?;
            completion.status().context("a receive failed")?;
            self.post_receive()?;
            let client =
                self.connections.iter().position(|connection| connection.target.number() == completion.qpn());
            let client =
                client.with_context(|| format!("a message came through unknown QP {}", completion.qpn()))?;
            if self.connections[client].sent < self.args.num_tests {
                self.send(client)?;
            }
        }
        self.until(peers, |game| Ok((game.awaited == 0).then_some(())))?;
        Ok(total)
    }

    fn post_receive(&mut self) -> Result<()> {
        Ok(self.srq.post(0, &[self.buffer.destination(0, self.buffer.size())?])?)
    }

    /// Each message for a client takes the next connection in turn, which is what XRC allows and RC does not.
    fn send(&mut self, client: usize) -> Result<()> {
        let Connection { remote, sent, .. } = self.connections[client];
        self.connections[client].sent += 1;
        let way = (client + sent as usize) % self.connections();
        let way = &mut self.connections[way];
        way.unsignaled =
            if sent + 1 == self.args.num_tests { 0 } else { (way.unsignaled + 1) % SIGNAL_EVERY };
        self.awaited += u32::from(way.unsignaled == 0);
        let buffers = [self.buffer.source(0, self.buffer.size())?];
        let request = SendRequest::gather(0, &buffers).signaled(way.unsignaled == 0);
        Ok(way.initiator.post(remote.context("the client is not connected")?.srqn, request)?)
    }

    fn next_receive(&mut self) -> Result<Option<Completion>> {
        Ok(if self.args.events { self.receive_cq.wait(SLICE)? } else { self.receive_cq.poll()? })
    }

    /// Repeats `probe` until it gives something, and meanwhile watches the sends and the peers.
    fn until<T>(&mut self, peers: &[Peer], probe: impl Fn(&mut Self) -> Result<Option<T>>) -> Result<T> {
        let (start, mut is_deserted) = (self.device.now(), false);
        loop {
            check_interrupt()?;
            while let Some(completion) = self.send_cq.poll()? {
                completion.status().context("a send failed")?;
                self.awaited -= 1;
            }
            if let Some(value) = probe(self)? {
                return Ok(value);
            }
            // Only after one more look, since a failed completion may say why the peer left.
            ensure!(!is_deserted, HungUp::InMidRun);
            let waited = self.device.now() - start;
            ensure!(
                waited < self.args.peer.timeout(),
                Silence(format!(
                    "the peer was silent for {:?}; do both ends have the same -n?",
                    self.args.peer.timeout()
                ))
            );
            if waited > Duration::from_millis(1) {
                is_deserted = peers.iter().any(|peer| peer.has_hung_up() || post_mortem::has_begun(peer));
                self.device.check_health()?;
                self.device.sleep((waited / 8).min(SLICE));
            }
        }
    }
}
