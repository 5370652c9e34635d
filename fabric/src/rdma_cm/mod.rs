//! What the kernel's `/dev/infiniband/rdma_cm` does for librdmacm, for the programs under `mlx4ctl run`.
//!
//! The card's owner runs one [`Server`] for all of them, on one InfiniBand port. It has their port spaces, connects RC and
//! XRC QPs, finds datagram QPs by SIDR, and joins multicast groups. Addresses are IP's: loopback, which needs nothing, and
//! those of an IPoIB interface of its own.
//!
//! It has at most 1024 channels and 16,384 ids, within the bounds of [`cm`](crate::cm) and [`sa`](crate::sa). While any
//! program has an id, it is the port's one connection manager.
//!
//! Linux: `core/ucma.c` and `core/cma.c`.

// Each module imports only from those above it.
mod abi;

mod channel;
mod network;

mod id;

mod core;

mod progress;
mod qp_attr;

mod commands;

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use mlx4_vfio::share::Listener;
use mlx4_vfio::{Device, ManagementClass};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use self::channel::{Channel, Command, inode};
use self::core::Core;
use self::network::Network;
use crate::cm::message::CLASS;
use crate::error::Result;
use crate::ipoib::Interface;
use crate::wire::has_known_versions;

const MOST_CHANNELS: usize = 1024;
/// Datagrams at a time, so that a flood from the wire leaves programs their turn.
const BUDGET: usize = 64;
/// How often it looks for an answer that another thread gets.
const SOON: Duration = Duration::from_millis(1);

/// It works only inside [`Server::serve`]. Dropping it disconnects every connection.
pub struct Server<'a> {
    device: &'a Device,
    listener: Listener,
    channels: BTreeMap<u64, Channel>,
    next_channel: u64,
    core: Core,
    /// Only while it is needed, since a port has one, and a client may want it for a manager of its own.
    class: Option<ManagementClass>,
}

impl<'a> Server<'a> {
    /// Serves the programs that connect to `listener`. With `addresses`, it creates an IPoIB interface for them now, which
    /// carries packets once a subnet manager has let the port into the broadcast group.
    ///
    /// # Errors
    /// Those of [`Device::management_class`], and [`Io`](crate::Error::Io) without the right to create interfaces.
    pub fn new(device: &'a Device, port: u8, listener: Listener, addresses: &[IpNet]) -> Result<Self> {
        let core = Core::new(Network::new(device, port, addresses)?);
        Ok(Self { device, listener, channels: BTreeMap::new(), next_channel: 0, core, class: None })
    }

    /// Its interface, once that carries packets.
    pub fn interface(&self) -> Option<&Interface> {
        self.core.network.interface()
    }

    /// How many ids the programs have.
    pub fn ids(&self) -> usize {
        self.core.ids.len()
    }

    /// Answers programs and peers for `time`. Call it again soon: they wait in between.
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if the card has failed, and those of [`Interface::check`].
    pub fn serve(&mut self, time: Duration) -> Result<()> {
        let start = Instant::now();
        self.core.network.tend(self.device)?;
        loop {
            let (is_waiting, left) = (self.settle(), time.saturating_sub(start.elapsed()));
            if left.is_zero() {
                return Ok(());
            }
            let (has_caller, has_datagram, ready) =
                self.sleep(if is_waiting { left.min(SOON) } else { left });
            self.core.context.now = Instant::now();
            if has_caller {
                self.admit();
            }
            ready.into_iter().for_each(|channel| self.attend(channel));
            if has_datagram {
                self.receive()?;
            }
        }
    }

    /// Does what is due, and sends what has come of it. Says whether to look again soon.
    fn settle(&mut self) -> bool {
        self.core.context.now = Instant::now();
        let is_waiting = self.core.tick();
        self.class.iter().for_each(|class| self.core.context.flush(class));
        for (number, _) in self.core.events.iter().filter(|(_, events)| !events.is_empty()) {
            self.channels.get_mut(number).into_iter().for_each(Channel::make_readable);
        }
        let has_unsent = !self.core.context.outbox.is_empty();
        self.class
            .take_if(|_| self.core.ids.is_empty() && self.core.table.exchanges.is_empty() && !has_unsent);
        is_waiting || has_unsent
    }

    /// Gives whether a program calls, whether a datagram waits, and the channels that have something.
    fn sleep(&self, time: Duration) -> (bool, bool, Vec<u64>) {
        let others = self.channels.values().map(AsFd::as_fd).chain(self.class.iter().map(AsFd::as_fd));
        let watch = |descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN);
        let mut all: Vec<_> = [self.listener.as_fd()].into_iter().chain(others).map(watch).collect();
        // A signal only means an early look.
        let _ = poll(&mut all, Timespec::try_from(time).ok().as_ref());
        let mut are_ready = all.iter().map(|watched| !watched.revents().is_empty());
        let has_caller = are_ready.next() == Some(true);
        let ready = self.channels.keys().copied().filter(|_| are_ready.next() == Some(true)).collect();
        (has_caller, are_ready.next() == Some(true), ready)
    }

    fn admit(&mut self) {
        match self.listener.accept() {
            Ok(socket) if self.channels.len() < MOST_CHANNELS => {
                self.next_channel += 1;
                self.channels.insert(self.next_channel, Channel::new(socket));
            }
            Ok(_) => log::warn!("rdma_cm: a program was refused, since {MOST_CHANNELS} channels are open"),
            Err(error) => {
                log::warn!("rdma_cm: {error}");
                // Without a free descriptor the caller stays, and would keep this thread spinning.
                std::thread::sleep(SOON);
            }
        }
    }

    fn attend(&mut self, number: u64) {
        match self.channels.get_mut(&number).map_or(Ok(None), Channel::next_command) {
            Ok(command) => command.into_iter().for_each(|command| self.execute(number, command)),
            Err(_) => {
                self.channels.remove(&number);
                self.core.close(number);
            }
        }
    }

    fn execute(&mut self, number: u64, command: Command) {
        let other = command.ends.get(1).and_then(inode);
        let from = other.and_then(|other| {
            Some(*self.channels.iter().find(|(_, channel)| channel.inode == Some(other))?.0)
        });
        let outcome = self.open_class().and_then(|()| self.core.execute(number, from, &command.bytes));
        for (number, end) in [Some(number), from].into_iter().flatten().zip(&command.ends) {
            if self.core.events.get(&number).is_none_or(|events| events.is_empty()) {
                self.channels.get_mut(&number).into_iter().for_each(|channel| channel.make_unreadable(end));
            }
        }
        command.answer(outcome);
    }

    fn open_class(&mut self) -> Result<(), Errno> {
        if self.class.is_none() {
            let class = self.device.management_class(self.core.network.port.number(), CLASS);
            self.class =
                Some(class.inspect_err(|error| log::warn!("rdma_cm: {error}")).or(Err(Errno::BUSY))?);
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<()> {
        for _ in 0..BUDGET {
            let Some(mad) = self.class.as_ref().map_or(Ok(None), |class| class.receive(Duration::ZERO))?
            else {
                break;
            };
            if has_known_versions(&mad.bytes) {
                self.core.receive(&mad);
            }
        }
        Ok(())
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        std::mem::take(&mut self.channels).into_keys().for_each(|channel| self.core.close(channel));
        self.settle();
    }
}

impl fmt::Debug for Server<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("listener", &self.listener)
            .field("ids", &self.ids())
            .finish_non_exhaustive()
    }
}
