//! An exchange over an RC connection that the connection manager makes, as perftest's `-z` has through `librdmacm`.
//!
//! A thread carries messages between that connection and a socket, so that the rest treats it as any peer.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mlx4_fabric::Error;
use mlx4_fabric::cm::{Call, Connection, ConnectionManager, IpHeader, Listener, PortSpace, State};
use mlx4_fabric::sa::{DEFAULT_PKEY, PathRecord, SubnetAdmin};
use mlx4_vfio::{
    CompletionQueue, Device, Gid, OwnedSrq, OwnedSrqConfig, QpAttributes, Qpn, RcQp, SendQueueConfig,
    SendRequest,
};
use nix::poll::PollFlags;
use socket2::{Domain, Socket, Type};

use super::arp::Arp;
use super::wait::{SLICE, has_news, within};
use crate::card::link::Link;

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
    /// An address of the server's port, or its GID. Without one, this is the server.
    pub(super) server: Option<IpAddr>,
    pub(super) port: u16,
}

/// Meets the peer, and for perftest's `-R` connects the test's QPs too.
pub struct Switchboard {
    ends: Ends,
    timeout: Duration,
    /// Those of the test. They end when this does, or the ends meet again.
    connections: Vec<Connection>,
    /// A server's, for connections and for datagram services.
    listeners: Option<[Listener; 2]>,
    /// A client's, once it is known.
    path: Option<PathRecord>,
    source_index: u8,
    manager: ConnectionManager,
    arp: Option<Arp>,
    admin: Option<SubnetAdmin>,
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
    /// There is an `admin` unless the link is Ethernet.
    pub(super) fn new(
        device: &Device,
        link: &Link,
        admin: Option<SubnetAdmin>,
        mut ends: Ends,
        timeout: Duration,
    ) -> Result<Self> {
        let (manager, mut source_index) =
            (ConnectionManager::new(device, link.port)?, link.gid_index().unwrap_or(0));
        let listen = |space: PortSpace| {
            manager
                .listen(space.service(ends.port))
                .with_context(|| format!("listening on port {}", ends.port))
        };
        let listeners = if ends.server.is_none() {
            Some([listen(PortSpace::Tcp)?, listen(PortSpace::Udp)?])
        } else {
            None
        };
        let needs_arp =
            ends.server.or(ends.own).is_some_and(|address| address.is_ipv4() && !address.is_loopback());
        let arp = admin.as_ref().filter(|_| needs_arp).map(|admin| Arp::new(device, admin)).transpose()?;
        if let Some(server) = ends.server.filter(|server| admin.is_none() && !server.is_loopback()) {
            let address = |index| Some((index, IpAddr::from(manager.port().gid(index).ok()?)));
            let mut all = [source_index].into_iter().chain((0..=127).rev()).filter_map(address);
            let found = all.find(|(_, own)| own.is_ipv4() == server.is_ipv4());
            let (index, own) = found.with_context(|| {
                format!("the port has no address from which to reach {server}; give it one with --address")
            })?;
            (source_index, ends.own) = (index, Some(own));
        }
        Ok(Self {
            ends,
            timeout,
            connections: Vec::new(),
            listeners,
            path: None,
            source_index,
            manager,
            arp,
            admin,
        })
    }

    pub(super) fn meet(&mut self, device: &Device) -> Result<(Socket, Relay)> {
        self.connections.clear();
        let mut line = Line::new(device)?;
        let (connection, _) = self.establish(&mut line.qp, &QpAttributes::default())?;
        let (near, far) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
        let work = move || {
            // The other end of the socket sees this as a peer that has hung up.
            line.relay(&connection, &far)
                .unwrap_or_else(|error| log::debug!("the exchange has ended: {error:#}"));
            connection.disconnect();
        };
        Ok((near, Relay(Some(std::thread::Builder::new().name("mlx4-exchange".into()).spawn(work)?))))
    }

    /// It counts only for a client on Ethernet.
    pub fn set_type_of_service(&mut self, tos: u8) {
        self.path.iter_mut().filter(|_| self.admin.is_none()).for_each(|path| path.traffic_class = tos);
    }

    /// Connects one of the test's QPs to the peer's next. A client keeps to the MTU of `wishes`.
    pub fn connect(&mut self, qp: &mut RcQp, wishes: &QpAttributes) -> Result<PathRecord> {
        self.path.iter_mut().for_each(|path| path.mtu = path.mtu.min(wishes.mtu));
        self.establish(qp, wishes).map(|(connection, path)| (self.connections.push(connection), path).1)
    }

    /// A server tells the client of its datagram QP. A client gives the server's, with its key.
    pub fn introduce(&mut self, own: Qpn) -> Result<(PathRecord, Option<(Qpn, u32)>)> {
        if self.listeners.is_some() {
            return Ok((
                self.await_client(|[_, listener]| listener.answer_lookup(own, PortSpace::QKEY, SLICE))?,
                None,
            ));
        }
        self.call(PortSpace::Udp, |manager, call| manager.look_up(call, PATIENCE))
            .map(|(server, path)| (path, Some(server)))
    }

    fn establish(&mut self, qp: &mut RcQp, wishes: &QpAttributes) -> Result<(Connection, PathRecord)> {
        if self.listeners.is_none() {
            return self
                .call(PortSpace::Tcp, |manager, call| manager.connect(qp, call.wishes(*wishes), PATIENCE));
        }
        let request = self.await_client(|[listener, _]| listener.next_request(SLICE))?;
        let (path, connection) = (*request.path(), request.accept(qp, wishes, &[])?);
        Ok(connection.wait_established(PATIENCE).map(|()| (connection, path))?)
    }

    fn await_client<T>(
        &mut self,
        mut attempt: impl FnMut(&[Listener; 2]) -> mlx4_fabric::Result<Option<T>>,
    ) -> Result<T> {
        let Self { ends, listeners, arp, .. } = self;
        within(
            self.timeout,
            &format!("no client came to port {} of the connection manager", ends.port),
            || {
                if let (Some(arp), Some(IpAddr::V4(own))) = (&mut *arp, ends.own) {
                    arp.answer(own)?;
                }
                Ok(listeners.as_ref().map_or(Ok(None), &mut attempt)?)
            },
        )
    }

    fn find_path(&mut self, server: IpAddr) -> Result<PathRecord> {
        let (port, index) = (self.manager.port(), self.source_index);
        let late = format!(
            "no port on the fabric said that it has {server}, which must be an address of the server's port,"
        );
        let gid = match (&mut self.arp, server) {
            _ if server.is_loopback() => return Ok(PathRecord::direct(port, index, port.gid(index)?)?),
            (Some(arp), IpAddr::V4(address)) => within(self.timeout, &late, || arp.ask(address, 4 * SLICE))?,
            _ => Gid::from(server),
        };
        Ok(self
            .admin
            .as_ref()
            .map_or_else(|| PathRecord::direct(port, index, gid), |admin| admin.path(gid, DEFAULT_PKEY))?)
    }

    /// The server may not listen yet, so a call that fails is made again.
    fn call<T>(
        &mut self,
        space: PortSpace,
        mut attempt: impl FnMut(&ConnectionManager, Call<'_>) -> mlx4_fabric::Result<T>,
    ) -> Result<(T, PathRecord)> {
        let (server, port) = (self.ends.server.context("only a client calls")?, self.ends.port);
        let path = self.path.map_or_else(|| self.find_path(server), Ok)?;
        self.path = Some(path);
        let source = SocketAddr::new(
            self.ends.own.unwrap_or(if server.is_loopback() { server } else { path.source.into() }),
            port,
        );
        let header = IpHeader { source, destination: server }.encode(&[]);
        within(self.timeout, &format!("no server answered at {server}, port {port},"), || {
            match attempt(&self.manager, Call::new(path, space.service(port)).private_data(&header)) {
                Ok(value) => Ok(Some((value, path))),
                Err(error @ (Error::Rejected { .. } | Error::Timeout { .. })) => {
                    log::debug!("{error}");
                    std::thread::sleep(SLICE);
                    Ok(None)
                }
                Err(error) => Err(error.into()),
            }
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
