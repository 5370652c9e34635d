//! All of a port's management datagrams, for a service that deals them out to programs.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::directed::Packet;
use super::readers::Backlog;
use super::service::Agent;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::event::{Event, Subscription};
use crate::mad::{LID_ROUTED, Mad};

/// Sends any class of MADs on one InfiniBand port, and gets all that the firmware does not answer. It is what a subnet
/// manager needs. [`Device::management_port`](crate::Device::management_port) gives it.
///
/// Unlike a [`ManagementClass`](crate::ManagementClass), it moves the hop pointer of a directed route as Linux does, and
/// takes a route of no hops to the port's own agent. Its descriptor is readable while a datagram waits; do not read that.
#[doc(alias = "ib_mad")]
pub struct ManagementPort {
    agent: Arc<Agent>,
    context: Arc<Context>,
    port: u8,
    is_manager: bool,
    channel: Subscription,
}

impl ManagementPort {
    pub(crate) fn new(agent: Arc<Agent>, context: &Arc<Context>, port: u8) -> Result<Self> {
        let counter = context.platform.event_counter()?;
        agent.with_state(|state| {
            state.qp(port, LID_ROUTED)?;
            if state.all_datagrams.contains_key(&port) {
                return Err(Error::Port {
                    port,
                    problem: "already has a reader for all its management datagrams".into(),
                });
            }
            state.all_datagrams.insert(port, Backlog::new(counter.clone()));
            Ok(())
        })?;
        let channel = context.listeners.subscribe(counter, false);
        Ok(Self { agent, context: context.clone(), port, is_manager: false, channel })
    }

    /// Its port.
    pub fn number(&self) -> u8 {
        self.port
    }

    /// Sends one datagram.
    ///
    /// # Errors
    /// [`Port`](Error::Port) for a directed route that does not start here, and as for
    /// [`ManagementClass::send`](crate::ManagementClass::send).
    pub fn send(&self, mad: &Mad) -> Result<()> {
        self.agent.with_state(|state| state.send_routed(self.port, mad))
    }

    /// Takes the oldest datagram, and sleeps for up to `timeout` if there is none yet.
    ///
    /// # Errors
    /// [`Fatal`](Error::Fatal) or [`NotResponding`](Error::NotResponding) if the card has failed.
    pub fn receive(&self, timeout: Duration) -> Result<Option<Mad>> {
        self.context.wait_readable(self.as_fd(), timeout)?;
        self.agent.with_state(|state| Ok(state.all_datagrams.get_mut(&self.port).and_then(Backlog::pop)))
    }

    /// For a datagram that nobody here is for. A Get or a Set is answered as not supported, unless its class has an owner.
    ///
    /// # Errors
    /// As for [`ManagementPort::send`].
    pub fn decline(&self, mad: &Mad) -> Result<()> {
        let Some(refusal) = Packet::of(mad).refusal() else { return Ok(()) };
        self.agent.with_state(|state| match state.readers.has(self.port, mad.class()) {
            true => Ok(()),
            false => state.send_routed(self.port, &mad.reply(zerocopy::transmute!(refusal))),
        })
    }

    /// Shows other subnet managers whether one runs here. Dropping this takes that back.
    ///
    /// # Errors
    /// If a command fails.
    #[doc(alias = "issm")]
    pub fn set_is_manager(&mut self, is_manager: bool) -> Result<()> {
        self.agent.with_state(|state| {
            state.hca.set_is_manager(self.port, is_manager)?;
            state.hca.events.drained(|dispatch| dispatch.announce(Event::PortChanged(self.port)));
            Ok(())
        })?;
        self.is_manager = is_manager;
        Ok(())
    }
}

impl AsFd for ManagementPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for ManagementPort {
    fn drop(&mut self) {
        // It fails only with the card.
        drop(self.is_manager.then(|| self.set_is_manager(false)));
        drop(self.agent.with_state(|state| Ok(state.all_datagrams.remove(&self.port))));
    }
}

debug_by!(ManagementPort: number);
