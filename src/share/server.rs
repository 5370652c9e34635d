//! Admitting clients. Each has a thread of the owner to itself, so a slow or stuck one delays no other.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::net::{Shutdown, SocketFlags, accept_with};

use super::Listener;
use super::protocol::{ClientStatus, Hello, MAGIC, Status, VERSION};
use super::serve::{Client, Holdings, Offer, borrow_all};
use super::socket::{Packet, Socket};
use crate::error::{Error, Result};
use crate::sync::lock;

/// At one time. A [`Status`] of so many fits in a message.
const MAX_CONNECTIONS: usize = 1024;
/// For a hello to come, and for an answer to be taken. A client asks one thing at a time, so only one that has stopped
/// reading can make the owner wait to send.
const PATIENCE: Duration = Duration::from_secs(10);

/// With its process, and its holdings once it has attached.
type Connection = (Arc<Socket>, u32, Weak<Holdings>);

struct Shared {
    offer: Offer,
    /// By the order of their arrival.
    connections: Mutex<BTreeMap<u64, Connection>>,
    is_stopping: AtomicBool,
}

/// Serves a card's clients until it is dropped. [`Device::share`](crate::Device::share) gives it.
///
/// It keeps the card running. Dropping it destroys the clients' objects, and each client then gets
/// [`Error::OwnerGone`].
pub struct Server {
    shared: Arc<Shared>,
    listener: Arc<Listener>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub(crate) fn start(listener: Listener, offer: Offer) -> Result<Self> {
        let shared = Arc::new(Shared { offer, connections: Mutex::default(), is_stopping: false.into() });
        let listener = Arc::new(listener);
        let (ours, socket) = (shared.clone(), listener.clone());
        let thread =
            std::thread::Builder::new().name("mlx4-share".into()).spawn(move || ours.accept(&socket));
        Ok(Self { shared, listener, thread: Some(thread.map_err(Error::io("starting the owner's thread"))?) })
    }

    /// Its socket.
    pub fn path(&self) -> &Path {
        self.listener.path()
    }

    /// What its clients hold now.
    pub fn status(&self) -> Status {
        self.shared.status()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, SeqCst);
        self.listener.socket.shut_down(Shutdown::Both);
        drop(self.thread.take().map(JoinHandle::join));
    }
}

debug_by!(Server: path);

impl Shared {
    fn accept(&self, listener: &Listener) {
        std::thread::scope(|scope| {
            for order in (0..).take_while(|_| !self.is_stopping.load(SeqCst)) {
                let accepted = accept_with(&listener.socket, SocketFlags::CLOEXEC).map_err(io::Error::from);
                let started = accepted.and_then(Socket::new).map(Arc::new).and_then(|socket| {
                    socket.set_timeouts(PATIENCE, Some(PATIENCE))?;
                    let pid = match self.admit(&socket) {
                        Ok(pid) => pid,
                        Err(reason) => return socket.send(&Err::<(), _>(reason), &[]),
                    };
                    lock(&self.connections).insert(order, (socket.clone(), pid, Weak::new()));
                    let forget = move || drop(lock(&self.connections).remove(&order));
                    let serve = move || {
                        let end = self.serve(order, &socket);
                        log::debug!("process {pid} has gone: {end:?}");
                        // The client sees the end only now, when the card has let go of it.
                        forget();
                    };
                    let thread =
                        std::thread::Builder::new().name("mlx4-client".into()).spawn_scoped(scope, serve);
                    thread.map(drop).inspect_err(|_| forget())
                });
                if let (Err(error), false) = (started, self.is_stopping.load(SeqCst)) {
                    log::warn!("a client could not be served: {error}");
                    // If descriptors have run out, the same connection is still waiting.
                    std::thread::sleep(Duration::from_millis(50));
                }
            }
            lock(&self.connections).values().for_each(|(socket, ..)| socket.shut_down(Shutdown::Read));
        });
    }

    /// Gives the peer's process, or the reason to refuse it.
    fn admit(&self, socket: &Socket) -> Result<u32, String> {
        let ((pid, user), own) =
            (socket.peer().map_err(|error| error.to_string())?, rustix::process::geteuid().as_raw());
        if user != 0 && user != own {
            Err(format!("it admits only root and its own user, {own}, since a client has all of the card"))
        } else if lock(&self.connections).len() >= MAX_CONNECTIONS {
            Err(format!("it has {MAX_CONNECTIONS} clients, which is its limit"))
        } else {
            Ok(pid)
        }
    }

    fn serve(&self, order: u64, socket: &Socket) -> io::Result<()> {
        let (mut packet, refuse) =
            (Packet::default(), |reason: String| socket.send(&Err::<(), _>(reason), &[]));
        socket.receive(&mut packet)?;
        let (mut client, welcome, descriptors) = match packet.decode() {
            Ok(Hello { magic: MAGIC, version: VERSION, only_asks_status: true }) => {
                return socket.send(&Ok::<_, String>(self.status()), &[]);
            }
            Ok(Hello { magic: MAGIC, version: VERSION, .. }) => match Client::new(&self.offer, socket) {
                Ok(attached) => attached,
                Err(error) => return refuse(error.to_string()),
            },
            Ok(Hello { magic: MAGIC, version, .. }) => {
                return refuse(format!(
                    "it speaks version {VERSION} of the protocol, not {version}; use one release for both"
                ));
            }
            _ => return refuse("that is no hello of mlx4-vfio".into()),
        };
        lock(&self.connections).entry(order).and_modify(|entry| entry.2 = Arc::downgrade(&client.holdings));
        socket.send(&Ok::<_, String>(welcome), &borrow_all(&descriptors))?;
        drop((packet, descriptors));
        // An idle client is no fault.
        socket.set_timeouts(PATIENCE, None)?;
        Err(client.serve())
    }

    fn status(&self) -> Status {
        let Offer { hca, device, is_model, .. } = &self.offer;
        let attached: Vec<_> = lock(&self.connections)
            .values()
            .filter_map(|(_, pid, holdings)| Some((*pid, holdings.upgrade()?)))
            .collect();
        let describe = |(pid, holdings): (u32, Arc<Holdings>)| ClientStatus {
            pid,
            objects: holdings.session.object_count() as u64,
            pinned_bytes: holdings.pinned_bytes.load(Relaxed),
        };
        Status {
            pid: std::process::id(),
            device: device.clone(),
            is_model: *is_model,
            clients: attached.into_iter().map(describe).collect(),
            objects: hca.objects_of_clients.load(Relaxed),
            pinned_bytes: hca.bytes_of_clients.load(Relaxed),
            owner_pinned_bytes: hca.firmware.dma.pinned_bytes(),
        }
    }
}
