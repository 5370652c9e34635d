//! The interface's one thread: from the host to the link, and back.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use mlx4_vfio::discovery::{Message, Neighbours, Packet, solicited_node};
use mlx4_vfio::{
    Completion, CompletionQueue, Device, Event, EventStream, Gid, Grh, Notify, Operation, ProtectionDomain,
    Qpn, QueuePair,
};
use rustix::event::{PollFd, PollFlags, poll};

use super::address::{LinkAddress, group_of};
use super::buffers::SendBuffers;
use super::connected::{self, Connections, Offer};
use super::datagrams::{self, Datagrams};
use super::fabric::{Groups, Paths};
use super::host::{Host, Settings};
use super::packet::{self, Frame, HEADER};
use super::{Config, Counters};
use crate::error::{Error, Result};
use crate::sa::{GroupRecord, SubnetAdmin};

/// Packets in one direction before the other has its turn.
const BUDGET: usize = 64;
/// How many frames wait for a neighbour, a path, a group or a connection, and for how long.
const MOST_WAITING: usize = 256;
const PATIENCE: Duration = Duration::from_secs(3);
/// How often the connections are looked after, and the host's settings read. Both happen sooner when there is cause.
const TEND_EVERY: Duration = Duration::from_millis(20);
const REFRESH_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Target {
    /// A neighbour or a group, and the address to ask from.
    Ip { hop: IpAddr, source: IpAddr },
    /// By datagram.
    Link(LinkAddress),
}

struct Waiting {
    target: Target,
    frame: Vec<u8>,
    since: Instant,
}

/// All of an interface that needs no host.
pub(super) struct Link {
    pub(super) own: LinkAddress,
    pub(super) counters: Counters,
    connections: Option<Connections>,
    datagrams: Datagrams,
    buffers: SendBuffers,
    cq: CompletionQueue,
    pd: ProtectionDomain,
    events: EventStream,
    admin: SubnetAdmin,
    epoch: u64,
    paths: Paths,
    groups: Groups,
    /// Its times count from `started`.
    neighbours: Neighbours<LinkAddress>,
    waiting: VecDeque<Waiting>,
    settings: Settings,
    started: Instant,
    now: Instant,
    tended: Instant,
    refresh_at: Instant,
}

impl Link {
    pub(super) fn new(device: &Device, admin: &SubnetAdmin, config: &Config) -> Result<Self> {
        let (port, pkey, now) = (admin.port(), config.pkey, Instant::now());
        let (epoch, events) = (admin.epoch(), device.event_stream()?);
        let groups = Groups::new(admin, admin.join(config.broadcast_join())?);
        let (room, frame) =
            config.manager.as_ref().map_or((0, 4096), |_| (connected::CQ_ROOM, connected::FRAME));
        let (pd, cq) = (device.protection_domain()?, device.completion_queue(datagrams::CQ_ROOM + room)?);
        let (mut datagrams, mut buffers) =
            (Datagrams::new(&pd, &cq.handle())?, SendBuffers::new(&pd, frame)?);
        datagrams.follow(port, &groups.broadcast, &mut buffers)?;

        let own = LinkAddress {
            is_connectable: config.manager.is_some(),
            qpn: datagrams.qp.number(),
            gid: port.gid(0)?,
        };
        let connect = |manager| Connections::new(manager, (&pd, cq.handle()), own.qpn, config.idle_time);
        Ok(Self {
            own,
            counters: Counters::default(),
            connections: config.manager.clone().map(connect).transpose()?,
            datagrams,
            buffers,
            cq,
            pd,
            events,
            admin: admin.clone(),
            epoch,
            paths: Paths::new(admin, pkey),
            groups,
            neighbours: Neighbours::default(),
            waiting: VecDeque::new(),
            settings: Settings::default(),
            started: now,
            now,
            tended: now,
            refresh_at: now,
        })
    }

    /// The longest frame of one datagram.
    fn datagram_bytes(&self) -> usize {
        self.groups.broadcast.mtu.bytes() as usize
    }

    pub(super) fn mtu(&self) -> u16 {
        self.connections.as_ref().map_or((self.datagram_bytes() - HEADER) as u16, |_| connected::MTU)
    }

    /// Does what there is to do, and then sleeps until there may be more. `scratch` must hold the longest frame.
    pub(super) fn step(&mut self, host: &impl Host, scratch: &mut [u8]) -> Result<()> {
        self.now = Instant::now();
        self.tend(host)?;
        self.cq.arm(Notify::Any)?;
        for _ in 0..BUDGET {
            let Some(completion) = self.cq.poll()? else {
                self.send_waiting(host)?;
                self.take_from_host(host, scratch)?;
                return self.sleep(host);
            };
            self.complete(host, completion)?;
        }
        self.send_waiting(host)?;
        self.take_from_host(host, scratch)
    }

    fn sleep(&mut self, host: &impl Host) -> Result<()> {
        let from_host = if self.buffers.has_room() { PollFlags::IN } else { PollFlags::empty() };
        let time = if self.waiting.is_empty() { TEND_EVERY } else { TEND_EVERY / 10 };
        let mut wanted =
            [PollFd::from_borrowed_fd(self.cq.descriptor()?, PollFlags::IN), PollFd::new(host, from_host)];
        // A signal only means an early look.
        let _ = poll(&mut wanted, time.try_into().ok().as_ref());
        Ok(())
    }

    fn tend(&mut self, host: &impl Host) -> Result<()> {
        let now = self.now;
        if now >= self.refresh_at {
            self.refresh(host);
        }
        if now - self.tended < TEND_EVERY && self.waiting.is_empty() {
            return Ok(());
        }
        self.tended = now;
        self.paths.collect_answers(now);
        while let Some(event) = self.events.next_event() {
            match (event, &mut self.connections) {
                (Event::LastReceiveTaken(qpn), Some(connections)) => connections.last_receive_taken(qpn, now),
                (Event::Fatal, _) => {
                    return Err(Error::Invalid("the card has failed; close it and open it again".into()));
                }
                _ => {}
            }
        }
        if let Some(connections) = &mut self.connections {
            connections.tend(&mut self.buffers, now);
            self.counters.connections = connections.count();
        }
        Ok(())
    }

    /// Follows the host's settings, and the fabric's.
    fn refresh(&mut self, host: &impl Host) {
        let (now, pkey) = (self.now, self.groups.broadcast.pkey);
        self.refresh_at = now + REFRESH_EVERY;
        self.settings = host.settings().inspect_err(|error| log::debug!("{error}")).unwrap_or_default();
        let solicited = self.settings.addresses.iter().filter_map(|address| match address {
            IpAddr::V6(address) => Some(solicited_node(*address).into()),
            IpAddr::V4(_) => None,
        });
        let wanted =
            self.settings.groups.iter().copied().chain(solicited).map(|address| group_of(address, pkey));
        let before = self.groups.broadcast;
        self.groups.listen_to(wanted.collect(), &mut self.datagrams.qp, now);

        let epoch = self.admin.epoch();
        if epoch != self.epoch || before != self.groups.broadcast {
            self.paths.doubt(now);
            self.neighbours.doubt(now - self.started);
            match self.datagrams.follow(self.admin.port(), &self.groups.broadcast, &mut self.buffers) {
                Ok(()) => self.epoch = epoch,
                Err(error) => log::warn!("{error}"),
            }
        }
    }

    fn take_from_host(&mut self, host: &impl Host, scratch: &mut [u8]) -> Result<()> {
        for _ in 0..BUDGET {
            if !self.buffers.has_room() {
                break;
            }
            let frame = match host.read(&mut scratch[HEADER..]) {
                Ok(len) => &mut scratch[..HEADER + len],
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => break,
                Err(error) => return Err(Error::io("reading from the interface")(error)),
            };
            let Some([source, destination]) = packet::ends(&frame[HEADER..]) else { continue };
            frame[..HEADER].copy_from_slice(&packet::header(destination));
            self.send(host, Target::Ip { hop: self.settings.next_hop(destination), source }, frame)?;
        }
        Ok(())
    }

    fn send(&mut self, host: &impl Host, target: Target, frame: &[u8]) -> Result<()> {
        if !self.try_send(host, target, frame)? {
            self.counters.dropped +=
                u64::from(self.waiting.len() >= MOST_WAITING && self.waiting.pop_front().is_some());
            self.waiting.push_back(Waiting { target, frame: frame.into(), since: self.now });
        }
        Ok(())
    }

    fn send_waiting(&mut self, host: &impl Host) -> Result<()> {
        for waiting in std::mem::take(&mut self.waiting) {
            if self.now - waiting.since > PATIENCE || self.waiting.len() >= MOST_WAITING {
                self.counters.dropped += 1;
            } else if !self.try_send(host, waiting.target, &waiting.frame)? {
                self.waiting.push_back(waiting);
            }
        }
        Ok(())
    }

    /// Says whether the frame is done with.
    fn try_send(&mut self, host: &impl Host, target: Target, frame: &[u8]) -> Result<bool> {
        let (port, now) = (self.admin.port().number(), self.now);
        let (peer, may_connect) = match target {
            Target::Ip { hop, .. } if hop.is_multicast() || hop == Ipv4Addr::BROADCAST => {
                let Some(group) = self.groups.for_sending(group_of(hop, self.groups.broadcast.pkey), now)
                else {
                    return Ok(false);
                };
                let way = (group.address(&self.pd, port)?, Qpn::MULTICAST);
                return self.send_datagram(host, way, frame);
            }
            Target::Ip { hop, source } => (self.resolve(host, hop, source)?, true),
            Target::Link(peer) => (Some(peer), false),
        };
        let Some((peer, path)) = peer.and_then(|peer| Some((peer, self.paths.to(peer.gid, now)?))) else {
            return Ok(false);
        };
        let connections = self.connections.as_mut().filter(|_| may_connect);
        match connections.map_or(Ok(Offer::Impossible), |connections| {
            connections.send((peer, path), frame, &mut self.buffers, now)
        })? {
            Offer::Sent => {
                (self.counters.sent, self.counters.sent_connected) =
                    (self.counters.sent + 1, self.counters.sent_connected + 1)
            }
            Offer::NotYet => return Ok(false),
            Offer::TooLong(most) if most > self.datagram_bytes() => self.refuse(host, frame, most),
            Offer::Impossible | Offer::TooLong(_) => {
                return self.send_datagram(host, (path.address(&self.pd, port)?, peer.qpn), frame);
            }
        }
        Ok(true)
    }

    fn send_datagram(
        &mut self,
        host: &impl Host,
        way: (mlx4_vfio::AddressHandle, Qpn),
        frame: &[u8],
    ) -> Result<bool> {
        if frame.len() > self.datagram_bytes() {
            self.refuse(host, frame, self.datagram_bytes());
            return Ok(true);
        }
        self.datagrams
            .send(way, frame, &mut self.buffers)
            .inspect(|&is_sent| self.counters.sent += u64::from(is_sent))
    }

    /// Tells the host to send nothing longer than `most` that way.
    fn refuse(&mut self, host: &impl Host, frame: &[u8], most: usize) {
        self.counters.dropped += 1;
        packet::too_big(&frame[HEADER..], most - HEADER).map(|error| host.write(&error));
    }

    fn resolve(&mut self, host: &impl Host, hop: IpAddr, source: IpAddr) -> Result<Option<LinkAddress>> {
        let (link, asks) = self.neighbours.look_up(hop, self.now - self.started);
        if asks {
            self.refresh_soon();
            // A packet that the host only forwards is not from an address of ours.
            let mut ours =
                self.settings.addresses.iter().copied().filter(|address| address.is_ipv4() == hop.is_ipv4());
            let source = ours.clone().find(|&address| address == source).or(ours.next()).unwrap_or(source);
            if let Some(question) = Packet::question(self.own, source, hop) {
                self.send(
                    host,
                    Target::Ip { hop: question.destination, source },
                    &packet::frame_of(&question),
                )?;
            }
        }
        Ok(link)
    }

    /// The port that takes packets for `destination`, which it asks for if need be.
    pub(super) fn find_port(
        &mut self,
        host: &impl Host,
        source: IpAddr,
        destination: IpAddr,
    ) -> Result<Option<Gid>> {
        Ok(self.resolve(host, self.settings.next_hop(destination), source)?.map(|link| link.gid))
    }

    pub(super) fn broadcast_group(&self) -> GroupRecord {
        self.groups.broadcast
    }

    fn refresh_soon(&mut self) {
        self.refresh_at = self.refresh_at.min(self.now + 5 * TEND_EVERY);
    }

    fn complete(&mut self, host: &impl Host, completion: Completion) -> Result<()> {
        let is_datagram = completion.qpn() == self.own.qpn;
        if matches!(completion.operation(), Operation::Receive | Operation::ReceiveWrite) {
            return self.receive(host, completion, is_datagram);
        }
        self.buffers.release(completion.token());
        self.counters.dropped +=
            u64::from(completion.status().is_err() && completion.token() < super::buffers::SLOTS.into());
        match &mut self.connections {
            Some(connections) if !is_datagram => connections.complete_send(&completion, &mut self.buffers),
            _ if completion.status().is_err() => self.datagrams.recover()?,
            _ => {}
        }
        Ok(())
    }

    fn receive(&mut self, host: &impl Host, completion: Completion, is_datagram: bool) -> Result<()> {
        let is_news = completion.status().is_ok() && !self.datagrams.is_echo(&completion);
        let (srq, start) = match &mut self.connections {
            Some(connections) if !is_datagram => {
                connections.note_receive(completion.qpn(), self.now);
                (&mut connections.srq, 0)
            }
            _ => (&mut self.datagrams.srq, Grh::BYTES),
        };
        let Some(ticket) = completion.into_ticket() else { return Ok(()) };
        let mut discovery = None;
        match srq.payload(&ticket)?.get(start..).and_then(Frame::parse) {
            _ if !is_news => {}
            Some(Frame::Discovery(message)) => discovery = Some(message),
            Some(Frame::Ip(packet)) if host.write(packet).is_ok() => {
                self.counters.received += 1;
                self.counters.received_connected += u64::from(!is_datagram);
            }
            _ => self.counters.dropped += 1,
        }
        srq.repost(ticket)?;
        discovery.map_or(Ok(()), |message| self.discover(host, message))
    }

    fn discover(&mut self, host: &impl Host, message: Message<LinkAddress>) -> Result<()> {
        let ours = message.target.filter(|target| self.settings.addresses.contains(target));
        self.neighbours.learn(&message, ours.is_some(), self.now - self.started);
        let Some((source, answer)) = ours.and_then(|ours| Some((ours, message.answer(self.own)?))) else {
            return Ok(());
        };
        let back = message.link.map_or(Target::Ip { hop: answer.destination, source }, Target::Link);
        self.send(host, back, &packet::frame_of(&answer))
    }
}
