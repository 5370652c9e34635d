//! An Ethernet port's other traffic, in the hands of the user.

use std::collections::btree_map::Entry;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::readers::Backlog;
use super::service::Agent;
use super::state::not_ethernet;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::event::Subscription;

/// Sends and receives an Ethernet port's frames that are not RoCE. [`Device::frames`](crate::Device::frames) gives it.
///
/// Each is copied, so this serves a host's incidental traffic and no fast path. It gets those for the port's MAC,
/// broadcasts, and IPv6's groups for all nodes and for the port's addresses, but no question that the driver has answered.
/// Its descriptor is readable while one waits; do not read that.
pub struct Frames {
    agent: Arc<Agent>,
    context: Arc<Context>,
    port: u8,
    mtu: u16,
    channel: Subscription,
}

impl Frames {
    pub(crate) fn new(agent: Option<Arc<Agent>>, context: &Arc<Context>, port: u8) -> Result<Self> {
        let (agent, own) = agent.zip(context.ethernet(port)).ok_or_else(|| not_ethernet(port))?;
        let counter = context.platform.event_counter()?;
        agent.with_state(|state| match state.frames.entry(port) {
            Entry::Occupied(_) => {
                Err(Error::Port { port, problem: "already has a reader for its frames".into() })
            }
            Entry::Vacant(place) => Ok(_ = place.insert(Backlog::new(counter.clone()))),
        })?;
        let channel = context.listeners.subscribe(counter, false);
        Ok(Self { agent, context: context.clone(), port, mtu: own.mtu(), channel })
    }

    /// The longest IP packet that fits in a frame.
    pub fn mtu(&self) -> u16 {
        self.mtu
    }

    /// Sends one frame, from its destination up to its checksum.
    ///
    /// # Errors
    /// [`OutOfRange`](Error::OutOfRange) for a bad length, and [`Post`](Error::Post) while 64 earlier ones have not left.
    pub fn send(&self, frame: &[u8]) -> Result<()> {
        self.agent.with_state(|state| state.ethernet(self.port)?.send(frame))
    }

    /// Takes the oldest frame, with any tag, and sleeps for up to `timeout` if there is none yet.
    ///
    /// # Errors
    /// [`Fatal`](Error::Fatal) or [`NotResponding`](Error::NotResponding) if the card has failed.
    pub fn receive(&self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.context.wait_readable(self.as_fd(), timeout)?;
        self.agent.with_state(|state| Ok(state.frames.get_mut(&self.port).and_then(Backlog::pop)))
    }
}

impl AsFd for Frames {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for Frames {
    fn drop(&mut self) {
        drop(self.agent.with_state(|state| Ok(state.frames.remove(&self.port))));
    }
}

debug_by!(Frames: mtu);
