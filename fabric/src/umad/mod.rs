//! What the kernel's `/dev/infiniband/umadN` and `issmN` do for libibumad, for the programs under `mlx4ctl run`.
//!
//! The card's owner runs one [`Server`] for all of them, on all its InfiniBand ports. It deals datagrams out to their
//! agents, repeats requests, and does RMPP in both directions. `docs/fabric.md` has its bounds.
//!
//! Linux: `core/user_mad.c`.

// Each module imports only from those above it.
mod abi;
mod rmpp;

mod agents;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use mlx4_vfio::share::Listener;
use mlx4_vfio::{Device, LinkLayer, Mad, ManagementPort, PostError};
use rustix::io::Errno;

use self::abi::{Header, Registration, command, ioctl};
use self::agents::{Agents, LONGEST, TIMER_STEP};
use crate::channel::{Channels, Command, Outcome, read, require};
use crate::error::Result;
use crate::service::{TICK, Worker};
use crate::wire::Bytes;

/// Datagrams at a time, so that a flood from the wire leaves programs their turn.
const BUDGET: usize = 64;

/// It runs one thread until it is dropped, or the card fails.
pub struct Server {
    _worker: Worker,
}

impl Server {
    /// Serves the programs that connect to `listener`.
    ///
    /// # Errors
    /// Those of [`Device::management_port`].
    pub fn start(device: &Device, listener: Listener) -> Result<Self> {
        let mut ports = BTreeMap::new();
        for number in 1..=device.capabilities().ports {
            if device.port(number)?.link_layer() == LinkLayer::InfiniBand {
                ports.insert(
                    number,
                    Port { wire: device.management_port(number)?, agents: Agents::new(), manager: None },
                );
            }
        }
        let mut state = State { channels: Channels::new(listener), ports, opened: HashMap::new() };
        Ok(Self { _worker: Worker::start("mlx4-umad", move || state.step().is_ok())? })
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}

struct Port {
    wire: ManagementPort,
    agents: Agents,
    /// The channel that has `issm` open.
    manager: Option<u64>,
}

struct State {
    channels: Channels,
    ports: BTreeMap<u8, Port>,
    /// The port of each channel.
    opened: HashMap<u64, u8>,
}

impl State {
    fn step(&mut self) -> Result<()> {
        let time = if self.ports.values().any(|port| port.agents.has_timers()) { TIMER_STEP } else { TICK };
        let news = self.channels.wait(self.ports.values().map(|port| port.wire.as_fd()), time);
        self.ports.values_mut().for_each(|port| port.agents.context.now = Instant::now());
        for (channel, command) in news {
            match command {
                Some(command) => {
                    let outcome = self.execute(channel, &command);
                    command.answer(outcome);
                }
                None => self.close(channel)?,
            }
        }
        for Port { wire, agents, .. } in self.ports.values_mut() {
            for _ in 0..BUDGET {
                let Some(mad) = wire.receive(Duration::ZERO)? else { break };
                if !agents.receive(&mad) {
                    wire.decline(&mad).unwrap_or_else(|error| log::debug!("umad: {error}"));
                }
            }
            agents.tick();
            agents.context.flush(|mad| wire.send(mad));
            let unread = agents.inboxes.iter().filter(|(_, inbox)| inbox.first().is_some());
            unread.for_each(|(&channel, _)| self.channels.make_readable(channel));
        }
        Ok(())
    }

    fn close(&mut self, channel: u64) -> Result<()> {
        let Some(port) = self.opened.remove(&channel).and_then(|number| self.ports.get_mut(&number)) else {
            return Ok(());
        };
        port.agents.close(channel);
        Ok(port
            .manager
            .take_if(|manager| *manager == channel)
            .map_or(Ok(()), |_| port.wire.set_is_manager(false))?)
    }

    fn execute(&mut self, channel: u64, Command { bytes, ends, .. }: &Command) -> Outcome<Vec<u8>> {
        let ([kind, argument], body) = (read::<[u32; 2]>(bytes)?, &bytes[size_of::<[u32; 2]>()..]);
        if matches!(kind, command::OPEN_UMAD | command::OPEN_ISSM) && !self.opened.contains_key(&channel) {
            let port = u8::try_from(argument)
                .ok()
                .and_then(|number| self.ports.get_mut(&number))
                .ok_or(Errno::NXIO)?;
            if kind == command::OPEN_ISSM {
                require(port.manager.is_none(), Errno::AGAIN)?;
                port.wire.set_is_manager(true).or(Err(Errno::IO))?;
                port.manager = Some(channel);
            }
            self.opened.insert(channel, port.wire.number());
            return Ok(Vec::new());
        }
        let Port { wire, agents, .. } =
            self.opened.get(&channel).and_then(|number| self.ports.get_mut(number)).ok_or(Errno::INVAL)?;
        let file = || ends.get(1).and_then(|file| file.try_clone().ok()).map(File::from).ok_or(Errno::INVAL);
        match (kind, argument) {
            (command::IOCTL, ioctl::REGISTER_AGENT | ioctl::REGISTER_AGENT2) => {
                return agents
                    .register(channel, Registration::read(argument, body)?)
                    .map(|id| id.to_ne_bytes().into());
            }
            (command::IOCTL, ioctl::UNREGISTER_AGENT) => agents.unregister(channel, read(body)?),
            (command::IOCTL, ioctl::ENABLE_PKEY) => Ok(()),
            (command::WRITE, len) => {
                require(len as usize <= size_of::<Header>() + LONGEST, Errno::INVAL)?;
                let mut packet = vec![0; len as usize];
                file()?.read_exact_at(&mut packet, 0).or(Err(Errno::INVAL))?;
                agents.write(channel, &packet, |mad| send_now(wire, mad))
            }
            (command::READ, room) => {
                let inbox = agents.inboxes.entry(channel).or_default();
                let packet = inbox.first().ok_or(Errno::AGAIN)?;
                // Of a message that does not fit, the program gets the first MAD, whose header has the length.
                let (fits, least) = (packet.len() <= room as usize, size_of::<Header>() + size_of::<Bytes>());
                require(fits || least <= room as usize, Errno::INVAL)?;
                file()?
                    .write_all_at(if fits { packet } else { &packet[..least] }, 0)
                    .or(Err(Errno::NOMEM))?;
                require(fits, Errno::NOSPC).map(|()| inbox.remove_first())?;
                ends.first()
                    .filter(|_| inbox.first().is_none())
                    .inspect(|end| self.channels.make_unreadable(channel, end));
                Ok(())
            }
            _ => Err(Errno::NOTTY),
        }
        .map(|()| Vec::new())
    }
}

/// Says whether the QP had room.
fn send_now(wire: &ManagementPort, mad: &Mad) -> Outcome<bool> {
    match wire.send(mad) {
        Ok(()) => Ok(true),
        Err(mlx4_vfio::Error::Post(PostError::QueueFull)) => Ok(false),
        Err(error) => {
            log::info!("umad: {error}");
            Err(Errno::INVAL)
        }
    }
}
