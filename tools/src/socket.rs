//! The TCP connection over which two hosts agree on their queues. Every wait ends, and notices Ctrl-C.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use mlx4_fabric::ipoib::{Config, Interface, IpNet};
use mlx4_fabric::sa::SubnetAdmin;
use mlx4_vfio::Device;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, recv};

use crate::link::{Activation, Link, LinkArgs};
use crate::terminal::{check_interrupt, progress};

const SLICE: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct PeerArgs {
    /// The server. Without it, this is the server
    host: Option<String>,
    /// The TCP port of the exchange
    #[arg(short, long, default_value_t = 18515, value_parser = value_parser!(u16).range(1..))]
    port: u16,
    /// How long to wait for the other end at each step
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
    /// Carry the exchange over IPoIB on the card itself, from this address, such as 10.0.0.1/24. Needs root
    #[arg(long, value_name = "ADDRESS/PREFIX")]
    ipoib: Option<IpNet>,
}

impl PeerArgs {
    pub fn is_server(&self) -> bool {
        self.host.is_none()
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    /// Before the card boots, so that an early client waits and is not refused.
    pub fn prepare(&self) -> Result<Meeting> {
        let Self { host, port, .. } = self;
        let place = if let Some(host) = host {
            let addresses = (host.as_str(), *port).to_socket_addrs();
            Place::Server(addresses.with_context(|| format!("looking up {host:?}"))?.collect())
        } else {
            let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, *port))
                .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port)));
            let listener = listener.with_context(|| format!("listening on TCP port {port}"))?;
            listener.set_nonblocking(true)?;
            Place::Here(listener, *port)
        };
        Ok(Meeting { place, timeout: self.timeout(), ipoib: self.ipoib })
    }
}

enum Place {
    Here(TcpListener, u16),
    Server(Vec<SocketAddr>),
}

pub struct Meeting {
    place: Place,
    timeout: Duration,
    ipoib: Option<IpNet>,
}

impl Meeting {
    pub fn needs_management(&self) -> bool {
        self.ipoib.is_some()
    }

    pub fn meet(&self) -> Result<Peer> {
        progress("waiting for the other end");
        let stream = match &self.place {
            Place::Here(listener, port) => {
                within(self.timeout, &format!("no client came to TCP port {port}"), || {
                    match is_readable(listener.as_fd(), SLICE).then(|| listener.accept()) {
                        Some(Err(error)) if error.kind() != ErrorKind::WouldBlock => {
                            Err(error).context("accepting a client")
                        }
                        accepted => Ok(accepted.and_then(Result::ok).map(|(stream, _)| stream)),
                    }
                })
            }
            // The server may not have started yet.
            Place::Server(addresses) => {
                within(self.timeout, &format!("no server answered at {addresses:?}"), || {
                    let attempt = |address| TcpStream::connect_timeout(address, Duration::from_secs(1)).ok();
                    Ok(addresses.iter().find_map(attempt).or_else(|| {
                        std::thread::sleep(SLICE);
                        None
                    }))
                })
            }
        }?;
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(self.timeout))?;
        Ok(Peer::new(stream, self.timeout))
    }

    /// The peer comes first unless it is met over the link, since a link may need the other end's card to be
    /// running, and that may start much later.
    pub fn meet_and_link(&self, device: &Device, on_model: bool, args: &LinkArgs) -> Result<(Peer, Link)> {
        if let Some(address) = self.ipoib {
            let link = args.await_manager(device, self.timeout)?;
            let interface = Interface::start(
                device,
                &SubnetAdmin::new(device, link.port)?,
                Config::new("mlx4ib%d").address(address),
            )?;
            return Ok((Peer { _carrier: Some(Carrier(interface)), ..self.meet()? }, link));
        }
        let peer = self.meet()?;
        let link =
            args.bring_up(device, on_model, if matches!(self.place, Place::Here(..)) { 1 } else { 2 })?;
        ensure!(
            link.activation != Activation::ForcedLoopback,
            "port {} has no link; check the cable",
            link.port
        );
        Ok((peer, link))
    }
}

/// Repeats `attempt`, which waits a little, until it gives something. Fails with `late` after `timeout`.
fn within<T>(timeout: Duration, late: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        check_interrupt()?;
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        ensure!(start.elapsed() < timeout, "{late} within {timeout:?}");
    }
}

fn is_readable(descriptor: BorrowedFd<'_>, wait: Duration) -> bool {
    let wait = PollTimeout::try_from(wait).unwrap_or(PollTimeout::MAX);
    poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], wait).is_ok_and(|ready| ready > 0)
}

#[derive(PartialEq)]
pub enum Sign {
    Silent,
    HasWritten,
    HungUp,
}

pub struct Peer {
    socket: std::fs::File,
    timeout: Duration,
    /// After the socket, so that it carries the farewell.
    _carrier: Option<Carrier>,
}

struct Carrier(Interface);

impl Drop for Carrier {
    /// Waits, for a while, until TCP has had its last word.
    fn drop(&mut self) {
        for _ in 0..20 {
            let before = self.0.counters();
            std::thread::sleep(4 * SLICE);
            if self.0.counters() == before {
                break;
            }
        }
    }
}

impl Peer {
    fn new(socket: impl Into<OwnedFd>, timeout: Duration) -> Self {
        Self { socket: socket.into().into(), timeout, _carrier: None }
    }

    /// Two ends in one process.
    pub fn pair(timeout: Duration) -> Result<[Self; 2]> {
        Ok(<[_; 2]>::from(UnixStream::pair()?).map(|socket| Self::new(socket, timeout)))
    }

    /// Waits up to `wait` for a sign, and reads nothing.
    pub fn sign(&self, wait: Duration) -> Sign {
        if !is_readable(self.socket.as_fd(), wait) {
            return Sign::Silent;
        }
        match recv(self.socket.as_raw_fd(), &mut [0], MsgFlags::MSG_PEEK) {
            Ok(1) => Sign::HasWritten,
            _ => Sign::HungUp,
        }
    }

    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.socket.write_all(bytes).context("the peer hung up")
    }

    /// `what` is for errors.
    pub fn receive(&mut self, len: usize, what: &str) -> Result<Vec<u8>> {
        let (mut bytes, mut filled) = (vec![0; len], 0);
        within(self.timeout, &format!("the peer did not send {what}"), || {
            match self.sign(SLICE) {
                Sign::Silent => {}
                Sign::HasWritten => filled += self.socket.read(&mut bytes[filled..])?,
                Sign::HungUp => bail!("the peer hung up before it sent {what}"),
            }
            Ok((filled == len).then_some(()))
        })?;
        Ok(bytes)
    }
}

/// The stock programs' records are hexadecimal fields of fixed widths, with colons between them.
pub fn hex_fields(text: &str, widths: &[usize]) -> Result<Vec<u128>> {
    ensure!(text.split(':').map(str::len).eq(widths.iter().copied()), "the fields have the wrong widths");
    let number = |field: &str| u128::from_str_radix(field, 16).ok().filter(|_| !field.starts_with('+'));
    text.split(':')
        .map(|field| number(field).with_context(|| format!("{field:?} is not hexadecimal")))
        .collect()
}
