//! An exchange over an RC connection that the connection manager makes, as perftest's `-z` has through `librdmacm`.
//!
//! A thread carries messages between that connection and a socket, so that the rest treats it as any peer.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use mlx4_fabric::cm::{Call, Connection, ConnectionManager, IpHeader, Listener, PortSpace, State};
use mlx4_fabric::sa::{DEFAULT_PKEY, SubnetAdmin};
use mlx4_vfio::{
    CompletionQueue, Device, Gid, OwnedSrq, OwnedSrqConfig, QpAttributes, RcQp, SendQueueConfig, SendRequest,
};
use nix::poll::PollFlags;
use socket2::{Domain, Socket, Type};

use super::arp::Arp;
use super::wait::{SLICE, has_news, within};

/// More than any step of the exchange.
const MESSAGE: u32 = 128;
const DEPTH: u32 = 7;
const TICK: Duration = Duration::from_millis(1);
/// For the last message's acknowledgement, and for each step of connecting.
const PATIENCE: Duration = Duration::from_secs(5);

/// What a meeting needs to know.
#[derive(Clone, Copy)]
pub(super) struct Ends {
    /// This end's address, if it has one.
    pub(super) own: Option<IpAddr>,
    /// An IPv4 address of IPoIB, or a GID. Without one, this is the server.
    pub(super) server: Option<IpAddr>,
    pub(super) port: u16,
}

pub(super) struct Switchboard {
    ends: Ends,
    listener: Option<Listener>,
    manager: ConnectionManager,
    arp: Option<Arp>,
    admin: SubnetAdmin,
}

struct Line {
    qp: RcQp,
    buffers: OwnedSrq,
    cq: CompletionQueue,
}

/// Ends once its socket has been closed.
pub(super) struct Relay(Option<JoinHandle<()>>);

impl Drop for Relay {
    fn drop(&mut self) {
        drop(self.0.take().map(JoinHandle::join));
    }
}

impl Switchboard {
    pub(super) fn new(device: &Device, admin: &SubnetAdmin, ends: Ends) -> Result<Self> {
        let manager = ConnectionManager::new(device, admin.port().number())?;
        let listener =
            ends.server.is_none().then(|| manager.listen(PortSpace::Tcp.service(ends.port))).transpose()?;
        let arp = ends
            .server
            .or(ends.own)
            .is_some_and(|address| address.is_ipv4())
            .then(|| Arp::new(device, admin))
            .transpose()?;
        Ok(Self { ends, listener, manager, arp, admin: admin.clone() })
    }

    pub(super) fn meet(&mut self, device: &Device, timeout: Duration) -> Result<(Socket, Relay)> {
        let (line, connection) = match self.ends.server {
            Some(server) => self.call(device, server, timeout)?,
            None => self.answer(device, timeout)?,
        };
        let (near, far) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
        let work = move || {
            // The other end of the socket sees this as a peer that has hung up.
            line.relay(&connection, &far)
                .unwrap_or_else(|error| log::debug!("the exchange has ended: {error:#}"));
            connection.disconnect();
        };
        Ok((near, Relay(Some(std::thread::Builder::new().name("mlx4-exchange".into()).spawn(work)?))))
    }

    fn answer(&mut self, device: &Device, timeout: Duration) -> Result<(Line, Connection)> {
        let Self { ends, listener, arp, .. } = self;
        let request = within(
            timeout,
            &format!("no client came to port {} of the connection manager", ends.port),
            || {
                if let (Some(arp), Some(IpAddr::V4(own))) = (&mut *arp, ends.own) {
                    arp.answer(own)?;
                }
                Ok(listener.as_ref().map(|listener| listener.next_request(SLICE)).transpose()?.flatten())
            },
        )?;
        let mut line = Line::new(device)?;
        let connection = request.accept(&mut line.qp, &QpAttributes::default(), &[])?;
        connection.wait_established(PATIENCE)?;
        Ok((line, connection))
    }

    fn call(&mut self, device: &Device, server: IpAddr, timeout: Duration) -> Result<(Line, Connection)> {
        let gid = match (&mut self.arp, server) {
            (Some(arp), IpAddr::V4(address)) => {
                let late = format!(
                    "no port on the fabric said that it has {address}, which -z needs to be an address of IPoIB,"
                );
                within(timeout, &late, || arp.ask(address, 4 * SLICE))?
            }
            _ => Gid::from(server),
        };
        let source = self.ends.own.map_or_else(|| self.admin.port().gid(0).map(IpAddr::from), Ok)?;
        let header =
            IpHeader { source: SocketAddr::new(source, self.ends.port), destination: server }.encode(&[]);
        let call = Call::new(self.admin.path(gid, DEFAULT_PKEY)?, PortSpace::Tcp.service(self.ends.port))
            .private_data(&header);
        // The server may not have started yet.
        within(timeout, &format!("no server answered at {server}, port {},", self.ends.port), || {
            let mut line = Line::new(device)?;
            let connection = self.manager.connect(&mut line.qp, call, PATIENCE).inspect_err(|error| {
                log::debug!("{error}");
                std::thread::sleep(4 * SLICE);
            });
            Ok(connection.ok().map(|connection| (line, connection)))
        })
    }
}

impl Line {
    fn new(device: &Device) -> Result<Self> {
        let (pd, cq) = (device.protection_domain()?, device.completion_queue(2 * DEPTH)?);
        let buffers = OwnedSrq::new(&pd, &cq, OwnedSrqConfig::new(DEPTH, MESSAGE))?;
        Ok(Self {
            qp: RcQp::new(&pd, &cq, &buffers, SendQueueConfig::new(DEPTH).max_inline(MESSAGE))?,
            buffers,
            cq,
        })
    }

    fn relay(mut self, connection: &Connection, mut socket: &Socket) -> Result<()> {
        let (mut unacknowledged, mut closed, mut message) = (0, None::<Instant>, [0; MESSAGE as usize]);
        loop {
            // Before the poll, so that the peer's last message is not lost.
            let has_left = connection.state() != State::Established;
            while let Some(completion) = self.cq.poll()? {
                completion.status()?;
                match completion.into_ticket() {
                    Some(ticket) => {
                        socket.write_all(self.buffers.payload(&ticket)?)?;
                        self.buffers.repost(ticket)?;
                    }
                    None => unacknowledged -= 1,
                }
            }
            if has_left || closed.is_some_and(|since| unacknowledged == 0 || since.elapsed() > PATIENCE) {
                return Ok(());
            } else if closed.is_some() {
                std::thread::sleep(TICK);
            } else if has_news([socket.as_fd()], PollFlags::POLLIN, TICK) {
                match socket.read(&mut message)? {
                    0 => closed = Some(Instant::now()),
                    length => {
                        self.qp.post(SendRequest::inline(0, &message[..length]))?;
                        unacknowledged += 1;
                    }
                }
            }
        }
    }
}
