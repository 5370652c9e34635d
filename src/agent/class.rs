//! One class of management datagrams, in the hands of the user.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::service::Management;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::event::Subscription;
use crate::mad::{CONNECTION_MANAGEMENT, Mad};

/// Sends and receives one class of MADs on one port: through QP0 for subnet management, and otherwise through QP1.
/// [`Device::management_class`](crate::Device::management_class) gives it.
///
/// It gets all of its class that the firmware does not answer. So a subnet manager and performance queries are
/// served whatever its owner does. Its descriptor is readable while a datagram waits; do not read that.
#[doc(alias("umad", "ib_mad_agent"))]
pub struct ManagementClass {
    agent: Arc<dyn Management>,
    context: Arc<Context>,
    port: u8,
    class: u8,
    channel: Subscription,
}

impl ManagementClass {
    pub(crate) fn new(
        agent: Arc<dyn Management>,
        context: &Arc<Context>,
        port: u8,
        class: u8,
    ) -> Result<Self> {
        let channel = context.listeners.subscribe(agent.open(port, class)?, false);
        Ok(Self { agent, context: context.clone(), port, class, channel })
    }

    /// Its number, which is the second byte of each datagram.
    pub fn class(&self) -> u8 {
        self.class
    }

    /// Sends one datagram. Nothing tells whether it arrives. On Ethernet it waits in the driver until its MAC is known.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) if it is of another class, [`OutOfRange`](Error::OutOfRange) for a bad
    /// address, and [`Post`](Error::Post) while 64 earlier ones have not left.
    pub fn send(&self, mad: &Mad) -> Result<()> {
        if mad.class() != self.class {
            return Err(Error::Invalid(format!(
                "a datagram of class {:#04x} was given to class {:#04x}",
                mad.class(),
                self.class
            )));
        }
        self.agent.send(self.port, mad)
    }

    /// For the connection manager's class, which each process of a shared card can have: says whether requests for
    /// `service` are to come here. Those that nobody claims go to the first process that has the class, and all get the rest.
    ///
    /// # Errors
    /// [`Port`](Error::Port) if another process has the service, and [`Invalid`](Error::Invalid) for another class.
    pub fn claim_service(&self, service: u64, is_wanted: bool) -> Result<()> {
        if self.class != CONNECTION_MANAGEMENT {
            return Err(Error::Invalid(format!("class {:#04x} has no services", self.class)));
        }
        self.agent.claim(self.port, service, is_wanted)
    }

    /// Takes the oldest datagram, and sleeps for up to `timeout` if there is none yet.
    ///
    /// # Errors
    /// [`Fatal`](Error::Fatal) or [`NotResponding`](Error::NotResponding) if the card has failed.
    pub fn receive(&self, timeout: Duration) -> Result<Option<Mad>> {
        self.context.wait_readable(self.as_fd(), timeout)?;
        self.agent.take(self.port, self.class)
    }
}

impl AsFd for ManagementClass {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for ManagementClass {
    fn drop(&mut self) {
        self.agent.close(self.port, self.class);
    }
}

debug_by!(ManagementClass: class);
