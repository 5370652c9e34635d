//! The connection over which two hosts agree on their queues: TCP, or one of the fabric's own.

mod arp;
mod cm;
mod wait;

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use mlx4_fabric::ipoib::{Config, Interface, IpNet};
use mlx4_fabric::sa::SubnetAdmin;
use mlx4_vfio::{Device, Locator};
use nix::libc;
use nix::poll::PollFlags;
use nix::sys::socket::{MsgFlags, recv};
use socket2::{Domain, Socket, Type};

use crate::card::link::{Activation, Link, LinkArgs};
use crate::failure::HungUp;
use crate::terminal::{Usage, check_interrupt, progress, say};
pub use cm::Switchboard;
use cm::{Ends, Relay};
use wait::{SLICE, has_news, within};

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
        let Self { host, bind_source_ip: source, .. } = self;
        let place = if let Some(host) = host {
            let mut addresses = self.look_up(host)?;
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

    fn look_up(&self, host: &str) -> Result<Vec<SocketAddr>> {
        Ok((host, self.port).to_socket_addrs().with_context(|| format!("looking up {host:?}"))?.collect())
    }

    /// For an exchange through the fabric's connection manager, and not over TCP.
    pub fn prepare_for_cm(&self) -> Result<Meeting> {
        let addresses = self.host.as_deref().map(|host| self.look_up(host)).transpose()?;
        let server = addresses.and_then(|all| all.into_iter().min_by_key(SocketAddr::is_ipv6));
        // Connecting a datagram socket sends nothing. It only asks the kernel's routes.
        let routed = server.filter(SocketAddr::is_ipv4).and_then(|server| {
            let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
            socket.connect(server).and_then(|()| socket.local_addr()).ok().map(|own| own.ip())
        });
        let own = self.bind_source_ip.or(self.ipoib.map(|net| net.addr())).or(routed);
        let place = Place::Fabric(Ends { own, server: server.map(|server| server.ip()), port: self.port });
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
    Fabric(Ends),
}

pub struct Meeting {
    place: Place,
    args: PeerArgs,
}

impl Meeting {
    pub fn needs_management(&self) -> bool {
        self.args.ipoib.is_some() || matches!(self.place, Place::Fabric(_))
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
            Place::Fabric(_) => bail!("an exchange through the connection manager has only one peer"),
        }?;
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Peer::new(stream, timeout))
    }

    /// The peer comes first unless it is met over the link, since a link may need the other end's card to be
    /// running, and that may start much later.
    pub fn meet_and_link(&self, device: &Device, on_model: bool, args: &LinkArgs) -> Result<(Peer, Link)> {
        if self.needs_management() {
            let is_direct = matches!(self.place, Place::Fabric(_)) && args.is_ethernet(device)?;
            let link = if is_direct {
                args.bring_up(device, on_model, 1)
            } else {
                args.await_manager(device, self.args.timeout())
            }?;
            ensure!(link.activation != Activation::ForcedLoopback, link.why_unlinked(device));
            let admin = (!is_direct).then(|| SubnetAdmin::new(device, link.port)).transpose()?;
            let mut carrier = Carrier { switchboard: None, interface: None, admin };
            if let Place::Fabric(ends) = self.place {
                if let (Ends { own: None, server: None, .. }, Some(admin)) = (ends, &carrier.admin) {
                    let gid = admin.port().gid(0)?;
                    say(format_args!(
                        "a client names this host as {gid}; --bind_source_ip gives it an IPv4 address too"
                    ));
                }
                carrier.switchboard =
                    Some(Switchboard::new(device, &link, carrier.admin.clone(), ends, self.args.timeout())?);
            } else if let Some((address, admin)) = self.args.ipoib.zip(carrier.admin.as_ref()) {
                let config = Config::new("mlx4ib%d").address(address);
                carrier.interface = Some(Interface::start(device, admin, config)?);
            }
            return Ok((self.meet_over(device, Some(carrier))?, link));
        }
        let (peer, lid) = (self.meet(&[])?, if self.args.is_server() { 1 } else { 2 });
        let link = args.bring_up_while(device, on_model, lid, &|| peer.check())?;
        ensure!(link.activation != Activation::ForcedLoopback, link.why_unlinked(device));
        Ok((peer, link))
    }

    /// Hangs up, and meets the peer anew, as when both ends are started again.
    pub fn meet_again(&self, device: &Device, Peer { socket, relay, carrier, .. }: Peer) -> Result<Peer> {
        drop((socket, relay));
        self.meet_over(device, carrier)
    }

    fn meet_over(&self, device: &Device, mut carrier: Option<Carrier>) -> Result<Peer> {
        let timeout = self.args.timeout();
        let Some(switchboard) = carrier.as_mut().and_then(|carrier| carrier.switchboard.as_mut()) else {
            return Ok(Peer { carrier, ..self.meet(&[])? });
        };
        progress("waiting for the other end");
        let (socket, relay) = switchboard.meet(device)?;
        Ok(Peer { relay: Some(relay), carrier, ..Peer::new(socket, timeout) })
    }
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
    /// When the last message to it began.
    pub last_sent: Instant,
    /// After the socket, so that they carry the farewell.
    relay: Option<Relay>,
    carrier: Option<Carrier>,
}

/// What an exchange over the card itself needs.
struct Carrier {
    switchboard: Option<Switchboard>,
    interface: Option<Interface>,
    admin: Option<SubnetAdmin>,
}

impl Drop for Carrier {
    /// Waits, for a while, until TCP has had its last word.
    fn drop(&mut self) {
        let Some(interface) = &self.interface else { return };
        for _ in 0..20 {
            let before = interface.counters();
            std::thread::sleep(4 * SLICE);
            if interface.counters() == before {
                break;
            }
        }
    }
}

impl Peer {
    fn new(socket: impl Into<OwnedFd>, timeout: Duration) -> Self {
        Self { socket: socket.into().into(), timeout, last_sent: Instant::now(), relay: None, carrier: None }
    }

    /// A port has only one, so whoever else needs it shares that of the exchange.
    pub fn admin(&self) -> Option<&SubnetAdmin> {
        self.carrier.as_ref()?.admin.as_ref()
    }

    pub fn switchboard(&mut self) -> Result<&mut Switchboard> {
        self.carrier
            .as_mut()
            .and_then(|carrier| carrier.switchboard.as_mut())
            .context("the peer was not met through the connection manager")
    }

    pub fn is_over_cm(&self) -> bool {
        self.relay.is_some()
    }

    /// What it has written next, which stays unread.
    pub fn next_byte(&self) -> Option<u8> {
        let mut byte = [0];
        let peeked = recv(self.socket.as_raw_fd(), &mut byte, MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT);
        (peeked == Ok(1)).then_some(byte[0])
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
        self.next_byte().map_or(Sign::HungUp, |_| Sign::HasWritten)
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
