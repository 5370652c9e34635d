//! A port's connections and listeners, and which of them a message is for.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use mlx4_vfio::{Mad, Qpn};

use super::exchange::{Exchange, Phase, time};
use super::message::{Body, Message, Offer, Step, Terms, reason};
use super::sidr::{self, Lookups};
use crate::error::{Error, Result};
use crate::service::{Context, Protocol};

/// With those that are in time-wait.
pub(crate) const MOST_CONNECTIONS: usize = 4096;
/// Requests that wait for one listener.
pub(crate) const BACKLOG: usize = 128;

const PERMISSIVE_LID: u16 = 0xffff;

pub(crate) struct Table {
    guid: u64,
    pub(crate) exchanges: HashMap<u32, Exchange>,
    /// By service.
    pub(crate) backlogs: HashMap<u64, VecDeque<u32>>,
    pub(super) lookups: Lookups,
}

impl Table {
    pub(crate) fn new(guid: u64) -> Self {
        Self { guid, exchanges: HashMap::new(), backlogs: HashMap::new(), lookups: Lookups::default() }
    }

    /// Numbers are random, so that a peer cannot guess another's, nor meet one from before a restart.
    fn add(&mut self, now: Instant, terms: Terms, peer: Mad) -> Option<(u32, &mut Exchange)> {
        let id = std::iter::repeat_with(|| fastrand::u32(1..)).find(|id| !self.exchanges.contains_key(id))?;
        let exchange = Exchange::new(now, id, self.guid, terms, peer);
        (self.exchanges.len() < MOST_CONNECTIONS).then(|| (id, self.exchanges.entry(id).or_insert(exchange)))
    }

    /// When `qpn` may be offered again. The peer's time-wait may have begun later than ours, so there is a margin.
    pub(crate) fn free_at(&self, now: Instant, qpn: Qpn) -> Instant {
        let earlier = self.exchanges.values().filter(|exchange| exchange.occupies(qpn));
        earlier.map(|exchange| now + 2 * time(exchange.terms.ack_timeout)).max().unwrap_or(now)
    }

    pub(crate) fn request(&mut self, now: Instant, terms: Terms, offer: Offer, peer: Mad) -> Result<u32> {
        let at = self.free_at(now, offer.qpn);
        let full = || Error::Invalid(format!("the port already has {MOST_CONNECTIONS} connections"));
        let (id, exchange) = self.add(now, terms, peer).ok_or_else(full)?;
        exchange.request(offer, at);
        Ok(id)
    }

    /// Its handle has gone.
    pub(crate) fn release(&mut self, context: &mut Context, id: u32) {
        if let Some(exchange) = self.exchanges.get_mut(&id) {
            exchange.end(context, reason::DECLINED, &[]);
            exchange.is_held = false;
        }
    }

    /// Takes a new request, or gives the reason to reject it.
    fn admit(&mut self, context: &mut Context, mad: &Mad, message: &Message) -> Result<(), u16> {
        let (mut terms, offer) = match &message.body {
            Body::Request(terms, offer) => (*terms, offer.clone()),
            Body::BadRequest(reason) => return Err(*reason),
            _ => return Ok(()),
        };
        let is_same_qp = |theirs: &Offer| (theirs.guid, theirs.qpn) == (offer.guid, offer.qpn);
        let is_stale = |old: &&mut Exchange| {
            matches!(old.phase, Phase::Established | Phase::Disconnecting)
                && old.last.has_peer_of(mad)
                && old.theirs.as_ref().is_some_and(is_same_qp)
        };
        if let Some(old) = self.exchanges.values_mut().find(is_stale) {
            // The peer has forgotten that connection, so it is of no more use.
            old.end(context, reason::STALE_CONNECTION, &[]);
            return Err(reason::STALE_CONNECTION);
        } else if self.backlogs.get(&terms.service).ok_or(reason::UNKNOWN_SERVICE)?.len() >= BACKLOG {
            return Err(reason::NO_RESOURCES);
        }
        // A peer behind a router knows neither of the LIDs on this subnet.
        let path = &mut terms.path;
        path.destination_lid = mad.lid;
        if path.source_lid == PERMISSIVE_LID {
            path.source_lid = mad.path_bits.into();
        }
        if let Some(route) = mad.global_route {
            (path.destination, path.source_index, path.hop_limit) =
                (route.gid, route.source_index, path.hop_limit.max(1));
        }
        let (id, exchange) = self.add(context.now, terms, mad.clone()).ok_or(reason::NO_RESOURCES)?;
        exchange.take_request(message, offer);
        self.backlogs.entry(terms.service).or_default().push_back(id);
        Ok(())
    }

    fn find(&mut self, mad: &Mad, message: &Message) -> Option<&mut Exchange> {
        let is_theirs = |exchange: &&mut Exchange| {
            exchange.last.has_peer_of(mad)
                && (exchange.their_id == message.sender || exchange.phase == Phase::Requesting)
        };
        match message.body {
            Body::Request(..) | Body::Reject { .. } if message.receiver == 0 => {
                self.exchanges.values_mut().filter(|exchange| !exchange.is_active).find(is_theirs)
            }
            Body::Request(..) | Body::BadRequest(_) => None,
            _ => self.exchanges.get_mut(&message.receiver).filter(is_theirs),
        }
    }
}

impl Protocol for Table {
    fn receive(&mut self, context: &mut Context, mad: &Mad) {
        if let Some(message) = sidr::Message::parse(&mad.bytes) {
            return self.lookups.receive(context, mad, message);
        }
        let Some(mut message) = Message::parse(&mad.bytes) else { return };
        if matches!(message.body, Body::Request(..)) {
            message.receiver = 0;
        }
        let (Message { transaction, sender, receiver, .. }, guid) = (message.clone(), self.guid);
        let answer =
            |body| mad.reply(Message { transaction, sender: receiver, receiver: sender, body }.encode());
        // Even for a connection that we have forgotten: our first answer may have been lost.
        if matches!(message.body, Body::Disconnect(_)) {
            context.send(answer(Body::Disconnected));
        }
        if let Some(exchange) = self.find(mad, &message) {
            exchange.receive(context, message);
        } else if let Err(reason) = self.admit(context, mad, &message) {
            context.send(answer(Body::Reject {
                step: Step::Request,
                reason,
                guid,
                private_data: Vec::new(),
            }));
        }
    }

    fn tick(&mut self, context: &mut Context) {
        self.exchanges.values_mut().for_each(|exchange| exchange.tick(context));
        for backlog in self.backlogs.values_mut() {
            backlog.retain(|id| {
                self.exchanges.get_mut(id).is_some_and(|exchange| {
                    exchange.is_held = exchange.phase == Phase::Deciding;
                    exchange.is_held
                })
            });
        }
        self.exchanges.retain(|_, exchange| exchange.is_held || exchange.phase != Phase::Closed);
    }
}
