//! One class of management datagrams, in the hands of the user.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::Agent;
use crate::eq::Signal;
use crate::error::{Error, Result};
use crate::ids::Qpn;
use crate::platform::is_readable_within;
use crate::sync::lock;

/// How many datagrams wait for a class's owner. Later ones are dropped, as on a busy link.
const BACKLOG: usize = 256;

/// A management datagram (MAD), with the port at its other end.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mad {
    /// All of it, from the common header on.
    pub bytes: [u8; 256],
    /// The other port's LID.
    pub lid: u16,
    /// The QP there.
    pub qpn: Qpn,
    /// The service level.
    pub service_level: u8,
    /// The partition, by its place in this port's P_Key table.
    pub pkey_index: u8,
}

impl Mad {
    /// For `lid`'s QP0 or QP1, whichever serves the class in `bytes`.
    pub fn to(lid: u16, bytes: [u8; 256]) -> Self {
        let qpn = Qpn::from_word(super::Kind::of_class(bytes[1]) as u32);
        Self { bytes, lid, qpn, service_level: 0, pkey_index: 0 }
    }

    /// Back the way that this one came.
    #[must_use]
    pub fn reply(&self, bytes: [u8; 256]) -> Self {
        Self { bytes, ..*self }
    }

    setters! {
        /// Sets the service level, from 0 (the default) to 15.
        service_level: u8,
        /// Sets the partition. The default is 0.
        pkey_index: u8,
    }
}

pub(super) struct Inbox {
    waiting: VecDeque<Mad>,
    signal: Arc<Signal>,
}

impl Inbox {
    pub(super) fn push(&mut self, mad: Mad) {
        if self.waiting.len() < BACKLOG {
            self.waiting.push_back(mad);
            self.wake();
        }
    }

    pub(super) fn wake(&self) {
        self.signal.wake();
    }
}

/// Sends and receives one class of MADs on one port: through QP0 for subnet management, and otherwise through QP1.
/// [`Device::management_class`](crate::Device::management_class) gives it.
///
/// It gets all of its class that the firmware does not answer. So a subnet manager and performance queries are
/// served whatever its owner does. Its descriptor is readable while a datagram waits; do not read that.
pub struct ManagementClass {
    agent: Arc<Agent>,
    port: u8,
    class: u8,
    signal: Arc<Signal>,
}

impl ManagementClass {
    pub(crate) fn new(agent: &Arc<Agent>, port: u8, class: u8) -> Result<Self> {
        let (mut state, signal) = (lock(&agent.state), Arc::new(Signal::new()?));
        state.qp(port, class)?;
        if state.inboxes.contains_key(&(port, class)) {
            return Err(Error::Port {
                port,
                problem: format!("already has an owner for management class {class:#04x}"),
            });
        }
        state.inboxes.insert((port, class), Inbox { waiting: VecDeque::new(), signal: signal.clone() });
        Ok(Self { agent: agent.clone(), port, class, signal })
    }

    /// Its number, which is the second byte of each datagram.
    pub fn class(&self) -> u8 {
        self.class
    }

    /// Sends one datagram. Nothing tells whether it arrives.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) if it is of another class, [`OutOfRange`](Error::OutOfRange) for a bad
    /// address, and [`Post`](Error::Post) while 64 earlier ones have not left.
    pub fn send(&self, mad: &Mad) -> Result<()> {
        if mad.bytes[1] != self.class {
            return Err(Error::Invalid(format!(
                "a datagram of class {:#04x} was given to class {:#04x}",
                mad.bytes[1], self.class
            )));
        }
        lock(&self.agent.state).qp(self.port, self.class)?.send(mad)
    }

    /// Takes the oldest datagram, and sleeps for up to `timeout` if there is none yet.
    ///
    /// # Errors
    /// [`Fatal`](Error::Fatal) or [`NotResponding`](Error::NotResponding) if the card has failed.
    pub fn receive(&self, timeout: Duration) -> Result<Option<Mad>> {
        self.agent.health.so_far()?;
        is_readable_within(self.as_fd(), timeout);
        let mut state = lock(&self.agent.state);
        self.agent.health.so_far()?;
        let Some(inbox) = state.inboxes.get_mut(&(self.port, self.class)) else { return Ok(None) };
        if inbox.waiting.len() <= 1 {
            self.signal.clear();
        }
        Ok(inbox.waiting.pop_front())
    }
}

impl AsFd for ManagementClass {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

impl Drop for ManagementClass {
    fn drop(&mut self) {
        lock(&self.agent.state).inboxes.remove(&(self.port, self.class));
    }
}

debug_by!(ManagementClass: class);
