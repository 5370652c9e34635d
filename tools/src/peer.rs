//! The TCP connection over which two hosts agree on their queues. Every wait ends, and notices Ctrl-C.

use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use mlx4_fabric::ipoib::{Config, Interface, IpNet};
use mlx4_fabric::sa::SubnetAdmin;
use mlx4_vfio::{Device, Locator};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, recv};
use socket2::{Domain, Socket, Type};

use crate::card::link::{Activation, Link, LinkArgs};
use crate::terminal::{Usage, check_interrupt, progress, say};

const SLICE: Duration = Duration::from_millis(50);

#[derive(Clone, clap::Args)]
pub struct PeerArgs {
    /// The server. Without it, this is the server
    host: Option<String>,
    /// The TCP port of the exchange
    #[arg(short, long, default_value_t = 18515, value_parser = value_parser!(u16).range(1..))]
    port: u16,
    /// This end's address for the exchange [default: a server listens on every interface, or with a model on loopback]
    #[arg(long = "bind_source_ip", value_name = "ADDRESS")]
    bind_source_ip: Option<IpAddr>,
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
    pub fn prepare(&self, card: &Locator) -> Result<Meeting> {
        let Self { host, port, bind_source_ip: source, .. } = self;
        let place = if let Some(host) = host {
            let addresses = (host.as_str(), *port).to_socket_addrs();
            let mut addresses: Vec<_> = addresses.with_context(|| format!("looking up {host:?}"))?.collect();
            if let Some(source) = *source {
                addresses.retain(|address| address.is_ipv4() == source.is_ipv4());
                ensure!(
                    !addresses.is_empty(),
                    Usage(format!("{host:?} has no address of the family of {source}"))
                );
                self.bound(source, 0).with_context(|| format!("--bind_source_ip cannot use {source}"))?;
            }
            Place::Server(addresses)
        } else {
            Place::Here(self.listen(card)?)
        };
        Ok(Meeting { place, args: self.clone() })
    }

    /// Whoever connects may use the test's memory, so a model, which no other host can reach, admits only this one.
    fn listen(&self, card: &Locator) -> Result<Vec<TcpListener>> {
        let port = self.port;
        let listen = |address: IpAddr| {
            let socket = self.bound(address, port).and_then(|socket| {
                socket.listen(libc::SOMAXCONN)?;
                socket.set_nonblocking(true).map(|()| TcpListener::from(socket))
            });
            socket.with_context(|| format!("listening on TCP port {port} of {address}"))
        };
        let over_ipoib = self.ipoib.map(|net| net.addr()).filter(|_| card.is_model());
        if let Some(address) = self.bind_source_ip.or(over_ipoib) {
            Ok(vec![listen(address)?])
        } else if card.is_model() {
            let first = listen(Ipv4Addr::LOCALHOST.into())?;
            Ok([first].into_iter().chain(listen(Ipv6Addr::LOCALHOST.into())).collect())
        } else {
            let listener =
                listen(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into()))?;
            say(format_args!(
                "listening on TCP port {port} of every interface, as perftest does; --bind_source_ip chooses one"
            ));
            Ok(vec![listener])
        }
    }

    fn bound(&self, address: IpAddr, port: u16) -> io::Result<Socket> {
        let place = SocketAddr::new(address, port);
        let socket = Socket::new(Domain::for_address(place), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        // That interface is made once the card has booted. The option serves both families.
        socket.set_freebind_v4(self.ipoib.is_some_and(|net| net.addr() == address))?;
        socket.bind(&place.into()).map(|()| socket)
    }

    fn connect(&self, server: SocketAddr) -> io::Result<TcpStream> {
        const WAIT: Duration = Duration::from_secs(1);
        let Some(source) = self.bind_source_ip else { return TcpStream::connect_timeout(&server, WAIT) };
        let socket = self.bound(source, 0)?;
        socket.connect_timeout(&server.into(), WAIT).map(|()| socket.into())
    }
}

enum Place {
    Here(Vec<TcpListener>),
    Server(Vec<SocketAddr>),
}

pub struct Meeting {
    place: Place,
    args: PeerArgs,
}

impl Meeting {
    pub fn needs_management(&self) -> bool {
        self.args.ipoib.is_some()
    }

    /// Gives up if one of the `earlier` peers hangs up.
    pub fn meet(&self, earlier: &[Peer]) -> Result<Peer> {
        progress("waiting for the other end");
        let timeout = self.args.timeout();
        let stream = match &self.place {
            Place::Here(listeners) => {
                within(timeout, &format!("no client came to TCP port {}", self.args.port), || {
                    earlier.iter().try_for_each(Peer::check)?;
                    let sockets = listeners.iter().map(AsFd::as_fd);
                    has_news(sockets, PollFlags::POLLIN, SLICE);
                    let mut attempts = listeners.iter().map(TcpListener::accept);
                    let accepted = attempts.find(|attempt| {
                        !attempt.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
                    });
                    Ok(accepted.transpose().context("accepting a client")?.map(|(stream, _)| stream))
                })
            }
            // The server may not have started yet.
            Place::Server(addresses) => {
                within(timeout, &format!("no server answered at {addresses:?}"), || {
                    Ok(addresses.iter().find_map(|&address| self.args.connect(address).ok()).or_else(|| {
                        std::thread::sleep(SLICE);
                        None
                    }))
                })
            }
        }?;
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Peer::new(stream, timeout))
    }

    /// The peer comes first unless it is met over the link, since a link may need the other end's card to be
    /// running, and that may start much later.
    pub fn meet_and_link(&self, device: &Device, on_model: bool, args: &LinkArgs) -> Result<(Peer, Link)> {
        if let Some(address) = self.args.ipoib {
            let link = args.await_manager(device, self.args.timeout())?;
            let interface = Interface::start(
                device,
                &SubnetAdmin::new(device, link.port)?,
                Config::new("mlx4ib%d").address(address),
            )?;
            return Ok((Peer { _carrier: Some(Carrier(interface)), ..self.meet(&[])? }, link));
        }
        let (peer, lid) = (self.meet(&[])?, if self.args.is_server() { 1 } else { 2 });
        let link = args.bring_up_while(device, on_model, lid, &|| peer.check())?;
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

/// Whether any of `sockets` has one of `events`, or has failed, within `wait`.
fn has_news<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    events: PollFlags,
    wait: Duration,
) -> bool {
    let mut sockets: Vec<_> = sockets.into_iter().map(|socket| PollFd::new(socket, events)).collect();
    poll(&mut sockets, PollTimeout::try_from(wait).unwrap_or(PollTimeout::MAX)).is_ok_and(|ready| ready > 0)
}

/// The peer has closed the connection, as it does when it dies.
#[derive(Debug)]
pub enum HungUp {
    InMidRun,
    Before(String),
}

impl fmt::Display for HungUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InMidRun => f.write_str("the peer hung up in the middle of the test"),
            Self::Before(what) => write!(f, "the peer hung up before it sent {what}"),
        }
    }
}

impl std::error::Error for HungUp {}

#[derive(PartialEq)]
pub enum Sign {
    Silent,
    HasWritten,
    HungUp,
}

pub struct Peer {
    socket: std::fs::File,
    timeout: Duration,
    /// When the last message to it began.
    pub last_sent: Instant,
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
        Self { socket: socket.into().into(), timeout, last_sent: Instant::now(), _carrier: None }
    }

    /// Two ends in one process.
    pub fn pair(timeout: Duration) -> Result<[Self; 2]> {
        Ok(<[_; 2]>::from(UnixStream::pair()?).map(|socket| Self::new(socket, timeout)))
    }

    /// Waits up to `wait` for a sign, and reads nothing.
    pub fn sign(&self, wait: Duration) -> Sign {
        if !has_news([self.socket.as_fd()], PollFlags::POLLIN, wait) {
            return Sign::Silent;
        }
        match recv(self.socket.as_raw_fd(), &mut [0], MsgFlags::MSG_PEEK) {
            Ok(1) => Sign::HasWritten,
            _ => Sign::HungUp,
        }
    }

    /// Even if it wrote something first.
    pub fn has_hung_up(&self) -> bool {
        has_news([self.socket.as_fd()], PollFlags::from_bits_retain(libc::POLLRDHUP), Duration::ZERO)
    }

    /// For a time at which the peer has no reason to leave.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.has_hung_up(), HungUp::InMidRun);
        Ok(())
    }

    /// For the run itself. Requests fail when their peer has gone, and then that is the news.
    pub fn explain<T>(&self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(error) if error.is::<HungUp>() => Err(HungUp::InMidRun.into()),
            Err(error) if check_interrupt().is_ok() && self.has_hung_up() => {
                Err(error.context(HungUp::InMidRun))
            }
            outcome => outcome,
        }
    }

    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.last_sent = Instant::now();
        self.socket.write_all(bytes).map_err(|error| match self.has_hung_up() {
            true => HungUp::InMidRun.into(),
            false => anyhow::Error::new(error).context("writing to the peer"),
        })
    }

    /// `what` is for errors.
    pub fn receive(&mut self, len: usize, what: &str) -> Result<Vec<u8>> {
        let (mut bytes, mut filled) = (vec![0; len], 0);
        within(self.timeout, &format!("the peer did not send {what}"), || {
            match self.sign(SLICE) {
                Sign::Silent => {}
                Sign::HasWritten => filled += self.socket.read(&mut bytes[filled..])?,
                Sign::HungUp => bail!(HungUp::Before(what.into())),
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
