//! A client's end of the socket, and what it does when the owner or the card has gone.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::Shutdown;
use serde::de::DeserializeOwned;

use super::protocol::{Hello, MAGIC, MAX_EVENTS, Request, Status, VERSION};
use super::socket::{Packet, Socket};
use super::wire_error::WireError;
use crate::error::{Error, Result};
use crate::event::{Cause, Event, Failure, Listeners};
use crate::platform::sysfs::quoted;
use crate::platform::vfio::Lent;
use crate::sync::lock;

/// The owner may be booting the card, or waiting its 60 s for another process's command and then for ours.
const PATIENCE: Duration = Duration::from_secs(130);

/// Asks the owner at `socket` what its clients hold.
///
/// # Errors
/// [`Error::Host`] if no owner is there, or if it refuses.
pub fn status(socket: impl AsRef<Path>) -> Result<Status> {
    greet(socket.as_ref(), true).map(|(_, status, _)| status)
}

pub(super) fn greet<T: DeserializeOwned>(
    path: &Path,
    only_asks_status: bool,
) -> Result<(Socket, T, Vec<OwnedFd>)> {
    let (shown, mut packet) = (path.display(), Packet::default());
    let unreachable = |cause: io::Error| match cause.kind() {
        ErrorKind::PermissionDenied => Error::host(
            format!("you may not connect to {shown}"),
            "run as the user of the card's owner, or as root",
        ),
        ErrorKind::WouldBlock => {
            Error::host(format!("the owner at {shown} does not answer"), "see its output")
        }
        _ => Error::host(
            format!("no card is shared at {shown} ({cause})"),
            format!("start an owner with `mlx4ctl share --socket {}`", quoted(&path.to_string_lossy())),
        ),
    };
    let socket = Socket::connect(path, PATIENCE).map_err(unreachable)?;
    let ((_, owner), user) = (socket.peer().map_err(unreachable)?, rustix::process::geteuid());
    // An owner reaches its clients' memory.
    if !user.is_root() && owner != 0 && owner != user.as_raw() {
        return Err(Error::host(
            format!("the owner at {shown} belongs to user {owner}"),
            "run as that user, or as root",
        ));
    }
    // An owner that refuses may have hung up already. The kernel then reports that once, before the reason.
    let _ = socket.send(&Hello { magic: MAGIC, version: VERSION, only_asks_status }, &[]);
    match socket.receive(&mut packet) {
        Err(error) if error.kind() == ErrorKind::ConnectionReset => socket.receive(&mut packet),
        outcome => outcome,
    }
    .map_err(unreachable)?;
    match packet.decode::<Result<T, String>>() {
        Ok(Ok(answer)) => Ok((socket, answer, packet.descriptors)),
        Ok(Err(reason)) => Err(Error::host(format!("the owner at {shown} refuses"), reason)),
        Err(_) => Err(Error::host(format!("what listens at {shown} is no card's owner"), "check the path")),
    }
}

pub(crate) struct Connection {
    socket: Socket,
    /// Held from a request to its answer.
    answer: Mutex<Packet>,
    /// Held from asking for events to announcing them, so that they stay in order.
    fetching: Mutex<()>,
    /// The client has ended the connection itself.
    is_leaving: AtomicBool,
    pub(super) lent: Option<Lent>,
    pub(super) listeners: Arc<Listeners>,
    pub(super) failure: Arc<Failure>,
}

impl Connection {
    pub(super) fn new(socket: Socket, lent: Option<Lent>, listeners: Arc<Listeners>) -> Self {
        let (answer, fetching, is_leaving, failure) = Default::default();
        Self { socket, answer, fetching, is_leaving, lent, listeners, failure }
    }

    pub(super) fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.exchange(request, &[]).map(|(answer, _)| answer)
    }

    /// Gives the answer, and the descriptor that came with it.
    pub(super) fn exchange<T: DeserializeOwned>(
        &self,
        request: &Request,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(T, Option<OwnedFd>)> {
        let mut packet = lock(&self.answer);
        self.failure.check()?;
        let received = self.socket.send(request, descriptors).and_then(|()| self.socket.receive(&mut packet));
        let cause =
            match received.and_then(|()| packet.decode::<Result<T, WireError>>().map_err(io::Error::other)) {
                Ok(Ok(answer)) => return Ok((answer, packet.descriptors.pop())),
                Ok(Err(WireError::Fatal(words))) => Cause::Crashed(words),
                Ok(Err(WireError::NotResponding)) => Cause::NotResponding,
                Ok(Err(error)) => return Err(error.into()),
                Err(error) => {
                    log::debug!("the connection to the owner has failed: {error}");
                    if error.kind() != ErrorKind::WouldBlock {
                        self.await_clean_up();
                    }
                    Cause::OwnerGone
                }
            };
        self.let_go(cause);
        self.failure.check().and(Err(Error::OwnerGone))
    }

    /// For a request that has no answer. If it is lost, the next one that has will say why.
    pub(super) fn post(&self, request: &Request) {
        let _ = self.socket.send(request, &[]);
    }

    pub(super) fn fetch_events(&self) {
        let _turn = lock(&self.fetching);
        while let Ok(events) = self.call::<Vec<Event>>(&Request::TakeEvents) {
            for &event in &events {
                log::log!(event.level(), "{event}");
                match event {
                    // The answer is the cause, and letting go announces it.
                    Event::Fatal => drop(self.call::<()>(&Request::CheckHealth)),
                    _ => self.listeners.announce(event),
                }
            }
            if events.len() < MAX_EVENTS {
                break;
            }
        }
    }

    /// The client's one thread. `counter` is readable while the owner has events for it.
    pub(super) fn listen(&self, counter: &OwnedFd) {
        // With no flags, the socket wakes only for its end.
        let mut watched =
            [PollFd::new(counter, PollFlags::IN), PollFd::new(&self.socket, PollFlags::empty())];
        while !self.is_leaving.load(SeqCst) && self.failure.check().is_ok() {
            let _ = poll(&mut watched, None);
            if watched.iter().any(|descriptor| !descriptor.revents().is_empty()) {
                // A card's failure is told before the owner's end, so this comes first in either case.
                self.fetch_events();
            }
        }
    }

    /// Asks the owner to clean up, and waits until it has. The card then touches this process no more.
    fn await_clean_up(&self) {
        self.socket.shut_down(Shutdown::Write);
        let (socket, timeout) = (self.socket.as_fd(), Timespec::try_from(PATIENCE).ok());
        let _ = retry_on_intr(|| poll(&mut [PollFd::new(&socket, PollFlags::empty())], timeout.as_ref()));
    }

    /// Ends this process's hold on the card, so that a new owner can start, and ends every wait.
    fn let_go(&self, cause: Cause) {
        let mut is_news = false;
        self.failure.record(|| {
            self.lent.iter().for_each(Lent::let_go);
            self.socket.shut_down(Shutdown::Both);
            is_news = !self.is_leaving.load(SeqCst);
            cause
        });
        if is_news {
            self.listeners.announce(Event::Fatal);
        }
    }

    /// Ends the connection in order. The error is that of a card or an owner that had failed before.
    pub(crate) fn leave(&self) -> Result<()> {
        let outcome = self.failure.check();
        self.is_leaving.store(true, SeqCst);
        self.await_clean_up();
        self.let_go(Cause::OwnerGone);
        outcome
    }
}
