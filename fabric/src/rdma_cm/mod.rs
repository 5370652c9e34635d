//! What the kernel's `/dev/infiniband/rdma_cm` does for librdmacm, for the programs under `mlx4ctl run`.
//!
//! The card's owner runs one [`Server`] for all of them, on one port. It has their port spaces, connects RC and
//! XRC QPs, finds datagram QPs by SIDR, and joins multicast groups. Addresses are IP's: loopback, which needs nothing, and
//! the port's own, for which it has an interface.
//!
//! It has at most 1024 channels and 16,384 ids, within the bounds of [`cm`](crate::cm) and [`sa`](crate::sa).
//!
//! Linux: `core/ucma.c` and `core/cma.c`.

// Each module imports only from those above it.
mod abi;

mod network;

mod id;

mod core;

mod progress;
mod qp_attr;

mod commands;

#[cfg(test)]
mod tests;

use std::fmt;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use mlx4_vfio::Device;
use mlx4_vfio::share::Listener;

use self::core::Core;
use self::network::Network;
use crate::channel::{Channels, Command};
use crate::error::Result;
use crate::wire::has_known_versions;

/// Datagrams at a time, so that a flood from the wire leaves programs their turn.
const BUDGET: usize = 64;
/// How often it looks for an answer that another thread gets.
const SOON: Duration = Duration::from_millis(1);

/// It works only inside [`Server::serve`]. Dropping it disconnects every connection.
pub struct Server<'a> {
    device: &'a Device,
    channels: Channels,
    core: Core,
}

impl<'a> Server<'a> {
    /// Serves the programs that connect to `listener`.
    ///
    /// On InfiniBand it creates an IPoIB interface for any `addresses` now, which carries packets once a subnet manager has
    /// let the port into the broadcast group. On Ethernet they must be [GIDs of the port](mlx4_vfio::Port::add_gid), and
    /// those that have a subnet get an interface.
    ///
    /// # Errors
    /// Those of [`Device::management_class`], and [`Io`](crate::Error::Io) without the right to create interfaces.
    pub fn new(device: &'a Device, port: u8, listener: Listener, addresses: &[IpNet]) -> Result<Self> {
        Ok(Self {
            device,
            channels: Channels::new(listener),
            core: Core::new(Network::new(device, port, addresses)?),
        })
    }

    /// The name and the link address of its interface, once that carries packets.
    pub fn interface(&self) -> Option<(&str, String)> {
        self.core.network.interface()
    }

    /// How many ids the programs have.
    pub fn ids(&self) -> usize {
        self.core.ids.len()
    }

    /// Answers programs and peers for `time`. Call it again soon: they wait in between.
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if the card has failed, and those of [`Interface::check`](crate::ipoib::Interface::check).
    pub fn serve(&mut self, time: Duration) -> Result<()> {
        let start = Instant::now();
        self.core.network.tend(self.device)?;
        loop {
            let (is_waiting, left) = (self.settle(), time.saturating_sub(start.elapsed()));
            if left.is_zero() {
                return Ok(());
            }
            let news = self
                .channels
                .wait([self.core.network.class.as_fd()], if is_waiting { left.min(SOON) } else { left });
            self.core.context.now = Instant::now();
            for (channel, command) in news {
                match command {
                    Some(command) => self.execute(channel, command),
                    None => self.core.close(channel),
                }
            }
            self.receive()?;
        }
    }

    /// Does what is due, and sends what has come of it. Says whether to look again soon.
    fn settle(&mut self) -> bool {
        self.core.context.now = Instant::now();
        let is_waiting = self.core.tick();
        let Core { context, network, events, .. } = &mut self.core;
        context.flush(|mad| network.class.send(mad));
        events
            .iter()
            .filter(|(_, events)| !events.is_empty())
            .for_each(|(&channel, _)| self.channels.make_readable(channel));
        is_waiting || !context.outbox.is_empty()
    }

    fn execute(&mut self, channel: u64, command: Command) {
        let from = command.ends.get(1).and_then(|other| self.channels.find(other));
        let outcome = self.core.execute(channel, from, &command.bytes);
        for (channel, end) in [Some(channel), from].into_iter().flatten().zip(&command.ends) {
            if self.core.events.get(&channel).is_none_or(|events| events.is_empty()) {
                self.channels.make_unreadable(channel, end);
            }
        }
        command.answer(outcome);
    }

    fn receive(&mut self) -> Result<()> {
        for _ in 0..BUDGET {
            let Some(mad) = self.core.network.class.receive(Duration::ZERO)? else { break };
            if has_known_versions(&mad.bytes) {
                self.core.receive(&mad);
            }
        }
        Ok(())
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        self.channels.numbers().for_each(|channel| self.core.close(channel));
        self.settle();
    }
}

impl fmt::Debug for Server<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("ids", &self.ids()).finish_non_exhaustive()
    }
}
