//! What a user holds of a connection, at each step of its life.

use std::time::Duration;

use mlx4_vfio::{QpAttributes, QueuePair, RcQp, XrcInitiator, XrcTarget};

use super::ConnectionManager;
use super::exchange::{Exchange, Failure, Phase, time};
use super::message::{self, Offer, REJECT_DATA, REPLY_DATA, Terms, Transport, reason};
use crate::error::{Error, Result};
use crate::sa::PathRecord;
use crate::service::Context;

/// A QP that can ask for a connection.
pub trait ActiveQp: QueuePair {
    /// What it asks for.
    const TRANSPORT: Transport;
}

/// A QP that can grant one.
pub trait PassiveQp: QueuePair {
    /// What it grants.
    const TRANSPORT: Transport;
}

impl ActiveQp for RcQp {
    const TRANSPORT: Transport = Transport::Rc;
}

impl PassiveQp for RcQp {
    const TRANSPORT: Transport = Transport::Rc;
}

impl ActiveQp for XrcInitiator {
    const TRANSPORT: Transport = Transport::Xrc;
}

impl PassiveQp for XrcTarget {
    const TRANSPORT: Transport = Transport::Xrc;
}

pub(super) fn check_data(data: &[u8], most: usize) -> Result<()> {
    let too_long =
        || Error::Invalid(format!("this message carries {most} bytes of private data, not {}", data.len()));
    (data.len() <= most).then_some(()).ok_or_else(too_long)
}

/// One entry of the table, which ends when this is dropped.
#[derive(Debug)]
pub(super) struct Handle {
    pub(super) manager: ConnectionManager,
    pub(super) id: u32,
}

impl Handle {
    /// Acts if the peer still waits for our user.
    fn decide(&self, action: impl FnOnce(&mut Exchange, &mut Context)) -> Result<()> {
        self.manager.service.with(|table, context| match table.exchanges.get_mut(&self.id) {
            Some(exchange) if exchange.phase == Phase::Deciding => {
                action(exchange, context);
                Ok(())
            }
            exchange => Err(failed(exchange.and_then(|exchange| exchange.failure.clone()))),
        })
    }

    fn wait<T>(&self, timeout: Duration, probe: impl Fn(&Exchange) -> Option<T>) -> Result<Option<T>> {
        self.manager.service.wait(timeout, |table| probe(table.exchanges.get(&self.id)?))
    }

    /// Connects `qp` as both ends have agreed.
    fn connect(
        &self,
        qp: &mut impl QueuePair,
        wishes: &QpAttributes,
        terms: &Terms,
        [ours, theirs]: [&Offer; 2],
    ) -> Result<()> {
        let (port, path) = (&self.manager.port, &terms.path);
        let mut attributes = wishes
            .port(port.number())
            .pkey_index(port.find_pkey(path.pkey)?)
            .remote_lid(path.destination_lid)
            .remote_qpn(theirs.qpn)
            .service_level(path.service_level)
            .mtu(path.mtu)
            .static_rate(path.rate)
            .path_bits(path.path_bits(port)?)
            .send_psn(theirs.psn)
            .receive_psn(ours.psn)
            .ack_timeout(terms.ack_timeout)
            .retries(terms.retries)
            .rnr_retries(theirs.rnr_retries)
            .reads_served(ours.reads_served.max(1))
            // The card rounds up, which must not pass what the peer serves.
            .reads_outstanding(1 << ours.reads_outstanding.min(theirs.reads_served).max(1).ilog2());
        attributes.global_route = path.global_route();
        Ok(qp.connect(&attributes)?)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.manager.service.with(|table, context| table.release(context, self.id));
    }
}

fn failed(failure: Option<Failure>) -> Error {
    match failure {
        Some(Failure::Rejected(reason, private_data)) => Error::Rejected { reason, private_data },
        _ => silence(time(message::RESPONSE_TIME) * u32::from(message::REPETITIONS + 1)),
    }
}

pub(super) fn silence(after: Duration) -> Error {
    let hint = "check that the peer's port is ACTIVE, and that it runs a connection manager";
    Error::Timeout { waiting_for: "the other end of a connection".into(), after, hint }
}

/// A request that is on its way. Dropping it withdraws it.
#[derive(Debug)]
pub struct Attempt {
    pub(super) handle: Option<Handle>,
    pub(super) wishes: QpAttributes,
}

impl Attempt {
    /// If the peer accepts within `timeout`, connects `qp` and tells the peer so.
    ///
    /// # Errors
    /// [`Rejected`](Error::Rejected); [`Timeout`](Error::Timeout) once every repetition has gone unanswered;
    /// [`Invalid`](Error::Invalid) for another QP than the attempt's, or one that has finished; and those of
    /// [`QueuePair::connect`].
    pub fn finish(&mut self, qp: &mut impl ActiveQp, timeout: Duration) -> Result<Option<Connection>> {
        let handle = self.handle.as_ref().ok_or_else(|| Error::Invalid("the attempt has finished".into()))?;
        let outcome = handle.wait(timeout, |exchange| match exchange.phase {
            Phase::Requesting => None,
            Phase::Deciding => Some(Ok((exchange.terms, exchange.ours.clone()?, exchange.theirs.clone()?))),
            _ => Some(Err(failed(exchange.failure.clone()))),
        });
        let Some((terms, ours, theirs)) = outcome?.transpose()? else { return Ok(None) };
        if ours.qpn != qp.number() {
            return Err(Error::Invalid(format!(
                "the attempt was made for QP {}, not {}",
                ours.qpn,
                qp.number()
            )));
        }
        handle.connect(qp, &self.wishes, &terms, [&ours, &theirs])?;
        handle.decide(Exchange::ready)?;
        Ok(self.handle.take().map(|handle| Connection { handle, private_data: theirs.private_data }))
    }
}

/// A peer's wish for a connection. Dropping it rejects it, and so does a minute without a decision.
#[derive(Debug)]
pub struct Request {
    pub(super) handle: Handle,
    pub(super) terms: Terms,
    pub(super) theirs: Offer,
}

impl Request {
    /// What it asks for.
    pub fn transport(&self) -> Transport {
        self.theirs.transport
    }

    /// The way to the peer, as the peer describes it.
    pub fn path(&self) -> &PathRecord {
        &self.terms.path
    }

    /// What the peer's program added, padded with zeroes to 92 bytes.
    pub fn private_data(&self) -> &[u8] {
        &self.theirs.private_data
    }

    /// Tells the peer that a decision will take a while. That also happens whenever the peer repeats itself.
    ///
    /// # Errors
    /// [`Rejected`](Error::Rejected) or [`Timeout`](Error::Timeout) if the request has lapsed.
    pub fn acknowledge(&self) -> Result<()> {
        self.handle.decide(|exchange, context| exchange.acknowledge(context))
    }

    /// Connects `qp` and tells the peer, with up to 196 bytes for its program. Messages can come at once, so post
    /// receives first. Send only after [`Connection::wait_established`].
    ///
    /// `wishes` is as for a [`Call`](super::Call::wishes), but the peer chooses `retries`.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) for too much data or a QP of another transport, those of
    /// [`QueuePair::connect`], and those of [`Request::acknowledge`]. The request is then rejected.
    pub fn accept<Q: PassiveQp>(
        self,
        qp: &mut Q,
        wishes: &QpAttributes,
        private_data: &[u8],
    ) -> Result<Connection> {
        check_data(private_data, REPLY_DATA)?;
        let Self { handle, terms, theirs } = self;
        if theirs.transport != Q::TRANSPORT {
            handle.decide(|exchange, context| exchange.end(context, reason::BAD_TRANSPORT, &[]))?;
            return Err(Error::Invalid(format!(
                "the peer asks for {:?}, not {:?}",
                theirs.transport,
                Q::TRANSPORT
            )));
        }
        let mut ours = handle.manager.offer(Q::TRANSPORT, qp, wishes, private_data);
        ours.reads_served = ours.reads_served.min(theirs.reads_outstanding);
        ours.reads_outstanding = ours.reads_outstanding.min(theirs.reads_served);
        handle.connect(qp, wishes, &terms, [&ours, &theirs])?;
        let at = handle.manager.service.with(|table, context| table.free_at(context.now, ours.qpn));
        handle.decide(|exchange, _| exchange.reply(ours, at))?;
        Ok(Connection { handle, private_data: theirs.private_data })
    }

    /// Declines, with up to 148 bytes for the peer's program.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) for too much data, which is then left out, and those of [`Request::acknowledge`].
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        check_data(private_data, REJECT_DATA)?;
        self.handle.decide(|exchange, context| exchange.end(context, reason::DECLINED, private_data))
    }
}

/// Where a [`Connection`] stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum State {
    /// We have accepted, and the peer has yet to confirm.
    Accepted,
    /// Both ends may send.
    Established,
    /// We have asked for the end, and the peer has yet to confirm.
    Disconnecting,
    /// It is over, but its packets may still be on their way. Flush the QP.
    TimeWait,
    /// Nothing is left of it.
    Closed,
}

fn state(exchange: &Exchange) -> State {
    match exchange.phase {
        Phase::Requesting | Phase::Deciding | Phase::Replying => State::Accepted,
        Phase::Established => State::Established,
        Phase::Disconnecting => State::Disconnecting,
        Phase::TimeWait => State::TimeWait,
        Phase::Closed => State::Closed,
    }
}

/// The agreement between two QPs. Dropping it disconnects.
///
/// The QP stays the user's, to flush when the connection ends. It can be reset and connected again at once: the
/// manager holds the new request back until the old connection's packets have died out.
#[derive(Debug)]
pub struct Connection {
    handle: Handle,
    private_data: Vec<u8>,
}

impl Connection {
    /// What the peer's program added to its request or its reply, padded with zeroes.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Where it stands.
    pub fn state(&self) -> State {
        let Handle { manager, id } = &self.handle;
        manager.service.look(|table| table.exchanges.get(id).map_or(State::Closed, state))
    }

    /// Sleeps until it has reached `wanted` or a later state, for up to `timeout`. Gives the state that it is in.
    ///
    /// # Errors
    /// [`Driver`](Error::Driver) if the card has failed.
    pub fn wait_for(&self, wanted: State, timeout: Duration) -> Result<State> {
        self.handle.wait(timeout, |exchange| (state(exchange) >= wanted).then_some(()))?;
        Ok(self.state())
    }

    /// Sleeps until the peer has confirmed the connection. It may have ended since.
    ///
    /// # Errors
    /// [`Rejected`](Error::Rejected) or [`Timeout`](Error::Timeout).
    pub fn wait_established(&self, timeout: Duration) -> Result<()> {
        let outcome = self.handle.wait(timeout, |exchange| match exchange.phase {
            _ if exchange.was_established => Some(Ok(())),
            Phase::Replying => None,
            _ => Some(Err(failed(exchange.failure.clone()))),
        });
        outcome?.unwrap_or_else(|| Err(silence(timeout)))
    }

    /// Asks the peer to end the connection. [`State::TimeWait`] follows when it confirms, or has been asked 16 times.
    pub fn disconnect(&self) {
        let Handle { manager, id } = &self.handle;
        manager.service.with(|table, context| {
            table.exchanges.get_mut(id).map(|exchange| exchange.end(context, reason::DECLINED, &[]))
        });
    }
}
