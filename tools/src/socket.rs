//! The TCP connection over which two hosts agree on their queues. Every wait ends, and notices Ctrl-C.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::terminal::check_interrupt;

const SLICE: Duration = Duration::from_millis(20);

/// Repeats `attempt` until it gives something, or fails with `late` after `timeout`.
fn within<T>(
    timeout: Duration,
    late: impl Fn() -> String,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        check_interrupt()?;
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        ensure!(start.elapsed() < timeout, "{} within {timeout:?}", late());
        std::thread::sleep(SLICE);
    }
}

pub struct Listener(TcpListener, u16);

impl Listener {
    /// On every address of the host.
    pub fn bind(port: u16) -> Result<Self> {
        let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))
            .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)));
        let listener = listener.with_context(|| format!("listening on TCP port {port}"))?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener, port))
    }

    pub fn accept(&self, timeout: Duration) -> Result<Peer> {
        within(
            timeout,
            || format!("no client came to TCP port {}", self.1),
            || match self.0.accept() {
                Ok((stream, _)) => Peer::new(stream, timeout).map(Some),
                Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
                Err(error) => Err(error).context("accepting a client"),
            },
        )
    }
}

pub struct Peer {
    stream: TcpStream,
    timeout: Duration,
}

impl Peer {
    pub fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
        Ok((host, port).to_socket_addrs().with_context(|| format!("looking up {host:?}"))?.collect())
    }

    /// Keeps trying, since the server may not have started yet.
    pub fn connect(addresses: &[SocketAddr], timeout: Duration) -> Result<Self> {
        let attempt = |address| TcpStream::connect_timeout(address, Duration::from_secs(1)).ok();
        let late = || format!("no server answered at {addresses:?}");
        Self::new(within(timeout, late, || Ok(addresses.iter().find_map(attempt)))?, timeout)
    }

    fn new(stream: TcpStream, timeout: Duration) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(SLICE))?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Self { stream, timeout })
    }

    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.stream.write_all(bytes).context("writing to the peer")
    }

    /// `what` is for errors.
    pub fn receive<const N: usize>(&mut self, what: &str) -> Result<[u8; N]> {
        let (mut bytes, mut filled) = ([0; N], 0);
        within(
            self.timeout,
            || format!("the peer did not send {what}"),
            || {
                match self.stream.read(&mut bytes[filled..]) {
                    Ok(0) => bail!("the peer hung up before it sent {what}"),
                    Ok(count) => filled += count,
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted
                        ) => {}
                    Err(error) => return Err(error).with_context(|| format!("reading {what} from the peer")),
                }
                Ok((filled == N).then_some(bytes))
            },
        )
    }
}
