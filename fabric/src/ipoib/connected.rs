//! Connected mode (RFC 4755). As in Linux, each direction has a connection of its own, made by the sender.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use mlx4_vfio::{
    Completion, CqHandle, OwnedSrq, OwnedSrqConfig, ProtectionDomain, QpAttributes, Qpn, QueuePair, RcQp,
    Receives, SendQueueConfig, SendRequest,
};

use super::address::LinkAddress;
use super::buffers::SendBuffers;
use super::packet::HEADER;
use crate::cm::{Attempt, Call, Connection, ConnectionManager, Listener, Request, State};
use crate::error::Result;
use crate::sa::PathRecord;

pub(super) const MTU: u16 = 65520;
pub(super) const FRAME: usize = MTU as usize + HEADER;
/// In each direction. Further peers get datagrams, and are refused connections.
const MOST_PEERS: u32 = 128;
const RECEIVES: u32 = 64;
/// Half of the send buffers, so that one dead peer does not hold them all.
const SENDS: u32 = super::buffers::SLOTS / 2;
pub(super) const CQ_ROOM: u32 = RECEIVES + MOST_PEERS * (SENDS + 2);

const AFTER_FAILURE: Duration = Duration::from_secs(5);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
const MARKER: u64 = u64::MAX;

/// An interface listens under the number of its QP for datagrams.
fn service(qpn: Qpn) -> u64 {
    0x10 << 56 | u64::from(qpn.get())
}

/// TCP repeats what is lost, so a link should not try for long.
fn wishes() -> QpAttributes {
    QpAttributes::default().retries(2).rnr_retries(6).rnr_timer(20)
}

enum Stage {
    Asking(Attempt),
    /// With the longest frame that the peer takes.
    Open(Connection, usize),
}

struct Outgoing {
    qp: RcQp,
    stage: Stage,
    used: Instant,
}

/// A QP that receives from the SRQ is retired in steps, so that no buffer that it has taken is lost.
#[derive(PartialEq)]
enum Drain {
    NotBegun,
    /// It is in the error state, and has yet to report its last receive.
    Flushing,
    /// A marker follows its receives on the CQ.
    Marked,
}

struct Incoming {
    qp: RcQp,
    connection: Connection,
    drain: Drain,
    /// When it was last used, or began to drain.
    since: Instant,
}

/// What became of a frame.
pub(super) enum Offer {
    Sent,
    NotYet,
    Impossible,
    /// The peer takes frames only up to this long.
    TooLong(usize),
}

pub(super) struct Connections {
    outgoing: HashMap<LinkAddress, Outgoing>,
    /// Peers that get datagrams until the time beside them.
    failed: HashMap<LinkAddress, Instant>,
    incoming: HashMap<Qpn, Incoming>,
    pub(super) srq: OwnedSrq,
    listener: Listener,
    manager: ConnectionManager,
    pd: ProtectionDomain,
    cq: CqHandle,
    /// Our QP for datagrams, and the longest frame that we take.
    greeting: Vec<u8>,
    idle_time: Duration,
}

impl Connections {
    pub(super) fn new(
        manager: ConnectionManager,
        (pd, cq): (&ProtectionDomain, CqHandle),
        own: Qpn,
        idle_time: Duration,
    ) -> Result<Self> {
        Ok(Self {
            outgoing: HashMap::new(),
            failed: HashMap::new(),
            incoming: HashMap::new(),
            srq: OwnedSrq::new(pd, &cq, OwnedSrqConfig::new(RECEIVES, FRAME as u32))?,
            listener: manager.listen(service(own))?,
            manager,
            pd: pd.clone(),
            cq,
            greeting: [own.get(), FRAME as u32].map(u32::to_be_bytes).concat(),
            idle_time,
        })
    }

    pub(super) fn count(&self) -> usize {
        self.outgoing.len() + self.incoming.len()
    }

    fn call(&self, peer: LinkAddress, path: PathRecord, now: Instant) -> Result<Outgoing> {
        let qp = RcQp::new(&self.pd, &self.cq, Receives::own(&self.cq, 1), SendQueueConfig::new(SENDS))?;
        let call = Call::new(path, service(peer.qpn)).wishes(wishes()).private_data(&self.greeting);
        Ok(Outgoing { stage: Stage::Asking(self.manager.start(&qp, call)?), qp, used: now })
    }

    fn give_up(&mut self, peer: LinkAddress, now: Instant) {
        if self.failed.len() < MOST_PEERS as usize {
            self.failed.insert(peer, now + AFTER_FAILURE);
        }
    }

    pub(super) fn send(
        &mut self,
        (peer, path): (LinkAddress, PathRecord),
        frame: &[u8],
        buffers: &mut SendBuffers,
        now: Instant,
    ) -> Result<Offer> {
        let has_room = self.outgoing.len() < MOST_PEERS as usize;
        if peer.is_connectable
            && has_room
            && !self.outgoing.contains_key(&peer)
            && !self.failed.contains_key(&peer)
        {
            match self.call(peer, path, now) {
                Ok(outgoing) => drop(self.outgoing.insert(peer, outgoing)),
                Err(error) => {
                    log::warn!("no connection to {peer}: {error}");
                    self.give_up(peer, now);
                }
            }
        }
        let Some(Outgoing { qp, stage, used }) = self.outgoing.get_mut(&peer) else {
            return Ok(Offer::Impossible);
        };
        *used = now;
        Ok(match *stage {
            Stage::Open(_, most) if frame.len() > most => Offer::TooLong(most),
            Stage::Open(..) if buffers.send(qp.number(), frame, |request| qp.post(request))? => Offer::Sent,
            _ => Offer::NotYet,
        })
    }

    fn accept(&mut self, request: Request, now: Instant) -> Result<()> {
        if self.incoming.len() >= MOST_PEERS as usize {
            return request.reject(&[]);
        }
        // Its one send is the marker.
        let mut qp = RcQp::new(&self.pd, &self.cq, &self.srq, SendQueueConfig::new(1))?;
        let connection = request.accept(&mut qp, &wishes(), &self.greeting)?;
        self.incoming.insert(qp.number(), Incoming { qp, connection, drain: Drain::NotBegun, since: now });
        Ok(())
    }

    /// Moves every connection along, and ends those that are idle or that the peer has ended.
    pub(super) fn tend(&mut self, buffers: &mut SendBuffers, now: Instant) {
        while let Some(request) = self.listener.next_request(Duration::ZERO).ok().flatten() {
            self.accept(request, now)
                .unwrap_or_else(|error| log::warn!("a connection was not accepted: {error}"));
        }
        let idle_time = self.idle_time;
        let over: Vec<_> = self
            .outgoing
            .extract_if(|_, outgoing| !outgoing.advance() || now - outgoing.used > idle_time)
            .collect();
        for (peer, Outgoing { qp, stage, .. }) in over {
            if matches!(stage, Stage::Asking(_)) {
                self.give_up(peer, now);
            }
            buffers.release_all(qp.number());
        }
        self.failed.retain(|_, until| *until > now);
        self.incoming.retain(|qpn, incoming| {
            if incoming.connection.state() > State::Established || now - incoming.since > idle_time {
                incoming.retire(now);
            }
            let is_stuck = incoming.drain != Drain::NotBegun && now - incoming.since > DRAIN_TIMEOUT;
            if is_stuck {
                log::warn!("QP {qpn} did not drain, so the interface may have lost a receive buffer");
            }
            !is_stuck
        });
    }

    /// The QP is in the error state, whether or not we put it there.
    pub(super) fn last_receive_taken(&mut self, qpn: Qpn, now: Instant) {
        if let Some(incoming) = self.incoming.get_mut(&qpn) {
            incoming.retire(now);
            if incoming.qp.post(SendRequest::inline(MARKER, &[])).is_ok() {
                incoming.drain = Drain::Marked;
            }
        }
    }

    pub(super) fn note_receive(&mut self, qpn: Qpn, now: Instant) {
        self.incoming
            .get_mut(&qpn)
            .into_iter()
            .filter(|incoming| incoming.drain == Drain::NotBegun)
            .for_each(|incoming| incoming.since = now);
    }

    pub(super) fn complete_send(&mut self, completion: &Completion, buffers: &mut SendBuffers) {
        let qpn = completion.qpn();
        if completion.token() == MARKER {
            self.incoming.remove(&qpn);
        } else if let Err(error) = completion.status() {
            log::info!("the connection on QP {qpn} failed: {error}");
            self.outgoing.retain(|_, outgoing| outgoing.qp.number() != qpn);
            buffers.release_all(qpn);
        }
    }
}

impl Outgoing {
    /// Says whether it is still of use.
    fn advance(&mut self) -> bool {
        match &mut self.stage {
            Stage::Open(connection, _) => return connection.state() == State::Established,
            Stage::Asking(attempt) => match attempt.finish(&mut self.qp, Duration::ZERO) {
                Ok(None) => {}
                Ok(Some(connection)) => {
                    let most = connection
                        .private_data()
                        .as_chunks()
                        .0
                        .get(1)
                        .map_or(0, |&word| u32::from_be_bytes(word));
                    self.stage = Stage::Open(connection, most as usize);
                }
                Err(error) => {
                    log::info!("{error}");
                    return false;
                }
            },
        }
        true
    }
}

impl Incoming {
    fn retire(&mut self, now: Instant) {
        if self.drain == Drain::NotBegun {
            self.connection.disconnect();
            self.qp.flush().unwrap_or_else(|error| log::warn!("{error}"));
            (self.drain, self.since) = (Drain::Flushing, now);
        }
    }
}
