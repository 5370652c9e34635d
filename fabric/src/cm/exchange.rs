//! The life of one connection: what it has said and heard, and what it must repeat.
//!
//! ```text
//! active:  Requesting --reply--> Deciding --ready--> Established --+-- Disconnecting --+--> TimeWait --> Closed
//! passive: Deciding --reply--> Replying --ready--> Established ----+-------------------+
//! ```

use std::time::{Duration, Instant};

use mlx4_vfio::{Mad, Qpn};

use super::message::{Body, Message, Offer, REPETITIONS, RESPONSE_TIME, Step, Terms, reason};
use crate::service::Context;

/// No time that a peer names counts for more, and no request waits longer for our user.
const LONGEST: Duration = Duration::from_secs(60);
/// What we ask for while our user decides: about 17 s.
const SERVICE_TIME: u8 = 22;

pub(crate) fn time(exponent: u8) -> Duration {
    LONGEST.min(Duration::from_nanos(4096 << (exponent & 0x1f)))
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Phase {
    Requesting,
    /// The peer has made its offer, and our user has yet to connect a QP.
    Deciding,
    Replying,
    Established,
    Disconnecting,
    /// Packets of the connection may still be on their way.
    TimeWait,
    Closed,
}

/// Why a connection never came to be.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Failure {
    Silence,
    Rejected(u16, Vec<u8>),
}

pub(crate) struct Exchange {
    pub(crate) phase: Phase,
    pub(crate) is_active: bool,
    pub(crate) terms: Terms,
    pub(crate) ours: Option<Offer>,
    pub(crate) theirs: Option<Offer>,
    pub(crate) failure: Option<Failure>,
    pub(crate) was_established: bool,
    /// A handle or a listener's backlog names it.
    pub(crate) is_held: bool,
    id: u32,
    pub(crate) their_id: u32,
    transaction: u64,
    guid: u64,
    /// The last message that is worth repeating, addressed to the peer.
    pub(crate) last: Mad,
    /// When to repeat it, or when the phase ends.
    pub(crate) due: Instant,
    repetitions: u8,
}

impl Exchange {
    pub(crate) fn new(now: Instant, id: u32, guid: u64, terms: Terms, peer: Mad) -> Self {
        Self {
            phase: Phase::Deciding,
            is_active: false,
            terms,
            ours: None,
            theirs: None,
            failure: None,
            was_established: false,
            is_held: true,
            id,
            their_id: 0,
            transaction: id.into(),
            guid,
            last: peer,
            due: now + LONGEST,
            repetitions: 0,
        }
    }

    pub(crate) fn take_request(&mut self, message: &Message, offer: Offer) {
        (self.their_id, self.transaction, self.theirs) = (message.sender, message.transaction, Some(offer));
    }

    fn compose(&self, body: Body) -> Mad {
        self.last.reply(
            Message { transaction: self.transaction, sender: self.id, receiver: self.their_id, body }
                .encode(),
        )
    }

    /// Enters a phase in which `body` is sent, from `at` on, until the peer answers.
    fn insist(&mut self, phase: Phase, body: Body, at: Instant) {
        (self.phase, self.last, self.due, self.repetitions) =
            (phase, self.compose(body), at, REPETITIONS + 1);
    }

    fn say(&mut self, context: &mut Context, body: Body) {
        self.last = self.compose(body);
        context.send(self.last.clone());
    }

    pub(crate) fn request(&mut self, offer: Offer, at: Instant) {
        self.insist(Phase::Requesting, Body::Request(self.terms, offer.clone()), at);
        (self.is_active, self.ours) = (true, Some(offer));
    }

    pub(crate) fn reply(&mut self, offer: Offer, at: Instant) {
        self.insist(Phase::Replying, Body::Reply(offer.clone()), at);
        self.ours = Some(offer);
    }

    pub(crate) fn ready(&mut self, context: &mut Context) {
        self.say(context, Body::Ready);
        (self.phase, self.was_established) = (Phase::Established, true);
    }

    /// The peer has shown that it is ready, by a message or by its first packet. Says whether that is news.
    pub(crate) fn establish(&mut self) -> bool {
        let is_news = self.phase == Phase::Replying;
        if is_news {
            (self.phase, self.was_established) = (Phase::Established, true);
        }
        is_news
    }

    /// Which of the peer's messages is ours to answer.
    fn step(&self) -> Step {
        if self.is_active { Step::Reply } else { Step::Request }
    }

    pub(crate) fn acknowledge(&self, context: &mut Context) {
        context.send(self.compose(Body::Acknowledge(self.step(), SERVICE_TIME)));
    }

    /// Ends the connection in whichever way its phase allows.
    pub(crate) fn end(&mut self, context: &mut Context, reason: u16, private_data: &[u8]) {
        let (step, reason) = match (self.phase, &self.theirs) {
            (Phase::Established, Some(theirs)) => {
                self.transaction ^= 1 << 32;
                return self.insist(Phase::Disconnecting, Body::Disconnect(theirs.qpn), context.now);
            }
            (Phase::Requesting, _) => (Step::Other, reason::TIMEOUT),
            (Phase::Deciding, _) => (self.step(), reason),
            (Phase::Replying, _) => (Step::Other, reason),
            _ => return,
        };
        self.say(context, Body::Reject { step, reason, guid: self.guid, private_data: private_data.into() });
        self.wait_out(context.now);
    }

    /// A rejected request also stays for this long, to answer its repetitions.
    fn wait_out(&mut self, now: Instant) {
        (self.phase, self.due) = (Phase::TimeWait, now + time(self.terms.ack_timeout));
    }

    fn fail(&mut self, now: Instant, failure: Failure) {
        self.failure = Some(failure).filter(|_| !self.was_established);
        self.wait_out(now);
    }

    /// Whether packets for our QP `qpn` may be on their way.
    pub(crate) fn occupies(&self, qpn: Qpn) -> bool {
        self.was_established
            && self.phase != Phase::Closed
            && self.ours.as_ref().is_some_and(|ours| ours.qpn == qpn)
    }

    pub(crate) fn receive(&mut self, context: &mut Context, message: Message) {
        use Phase::*;
        match (message.body, self.phase) {
            (Body::Reply(offer), Requesting) => {
                let is_suitable = self.ours.as_ref().is_some_and(|ours| ours.transport == offer.transport);
                (self.their_id, self.theirs) = (message.sender, Some(offer));
                (self.phase, self.due) = (Deciding, context.now + LONGEST);
                if !is_suitable {
                    self.end(context, reason::BAD_TRANSPORT, &[]);
                    self.failure = Some(Failure::Rejected(reason::BAD_TRANSPORT, Vec::new()));
                }
            }
            // The peer repeats itself, so our answer is late or was lost.
            (Body::Request(..) | Body::Reply(_), Deciding) => self.acknowledge(context),
            (Body::Request(..), Replying) if self.repetitions <= REPETITIONS => {
                context.send(self.last.clone())
            }
            (Body::Reply(_), Established) if self.is_active => context.send(self.last.clone()),
            (Body::Request(..) | Body::Reply(_), TimeWait)
                if !self.was_established && self.failure.is_none() =>
            {
                context.send(self.last.clone());
            }
            (Body::Acknowledge(Step::Request, exponent), Requesting)
            | (Body::Acknowledge(Step::Reply, exponent), Replying) => {
                self.due = context.now + time(exponent) + time(RESPONSE_TIME);
            }
            (Body::Ready, _) => _ = self.establish(),
            (
                Body::Reject { reason, private_data, .. },
                Requesting | Deciding | Replying | Established | Disconnecting,
            ) => {
                self.fail(context.now, Failure::Rejected(reason, private_data));
            }
            // It shows that the peer was ready, even if that message was lost.
            (Body::Disconnect(qpn), Replying | Established | Disconnecting)
                if self.ours.as_ref().is_some_and(|ours| ours.qpn == qpn) =>
            {
                self.was_established = true;
                self.wait_out(context.now);
            }
            (Body::Disconnected, Disconnecting) => self.wait_out(context.now),
            _ => {}
        }
    }

    pub(crate) fn tick(&mut self, context: &mut Context) {
        match self.phase {
            _ if context.now < self.due => {}
            Phase::Established | Phase::Closed => {}
            Phase::TimeWait => self.phase = Phase::Closed,
            Phase::Disconnecting if self.repetitions == 0 => self.wait_out(context.now),
            _ if self.repetitions == 0 || self.phase == Phase::Deciding => {
                self.end(context, reason::TIMEOUT, &[]);
                self.failure = Some(Failure::Silence);
            }
            _ => {
                context.send(self.last.clone());
                (self.repetitions, self.due) = (self.repetitions - 1, context.now + time(RESPONSE_TIME));
            }
        }
    }
}
