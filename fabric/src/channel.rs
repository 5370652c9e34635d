//! The sockets that programs hold in place of the kernel's `rdma_cm` and `umad` files.
//!
//! Several threads may use a channel at once, and its descriptor must be readable just while there is something to read. So:
//!
//! - Each command is one message, with descriptors beside it: a new socket for the answer, the program's end of the
//!   channel, and any other file that it needs.
//! - The answer is an errno, as an `i32`, and then the response.
//! - While there is something to read, one message lies in the channel. We take it back through the program's end, with
//!   the command that takes the last thing.
//! - Another channel is known by the inode of the program's end.

use std::collections::BTreeMap;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use mlx4_vfio::share::Listener;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, recv, recvmsg, send};

use zerocopy::FromBytes;

pub(crate) type Outcome<T = ()> = Result<T, Errno>;

pub(crate) fn require(holds: bool, otherwise: Errno) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// The structure that `bytes` start with.
pub(crate) fn read<T: FromBytes>(bytes: &[u8]) -> Outcome<T> {
    T::read_from_prefix(bytes).map(|(value, _)| value).or(Err(Errno::INVAL))
}

const MOST_CHANNELS: usize = 1024;
/// No command is longer.
const MAX_COMMAND: usize = 512;
const MAX_DESCRIPTORS: usize = 3;
const AT_ONCE: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

pub(crate) struct Command {
    pub(crate) bytes: Vec<u8>,
    answer_to: OwnedFd,
    /// The program's end of this channel, and any other file.
    pub(crate) ends: Vec<OwnedFd>,
}

impl Command {
    pub(crate) fn answer(self, outcome: Outcome<Vec<u8>>) {
        let errno = outcome.as_ref().map_or_else(|errno| errno.raw_os_error(), |_| 0);
        // A program that has gone needs none.
        let _ = send(
            &self.answer_to,
            &[&errno.to_ne_bytes()[..], &outcome.unwrap_or_default()].concat(),
            AT_ONCE,
        );
    }
}

fn inode(end: impl AsFd) -> Option<u64> {
    rustix::fs::fstat(end).ok().map(|status| status.st_ino)
}

#[derive(Debug)]
struct Channel {
    socket: OwnedFd,
    /// Of the program's end, once that has come with a command.
    inode: Option<u64>,
    is_readable: bool,
}

impl Channel {
    fn new(socket: OwnedFd) -> Self {
        Self { socket, inode: None, is_readable: false }
    }

    /// An error ends the channel: the program has closed it, or makes no sense.
    fn next_command(&mut self) -> Outcome<Option<Command>> {
        let (mut bytes, mut space) =
            (vec![0; MAX_COMMAND], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))]);
        let (mut beside, flags) =
            (RecvAncillaryBuffer::new(&mut space), RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
        match recvmsg(&self.socket, &mut [IoSliceMut::new(&mut bytes)], &mut beside, flags) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            outcome => outcome.map(|received| received.bytes),
        }
        .map(|len| bytes.truncate(len))?;
        let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = beside.drain().next() else {
            return Err(Errno::PIPE);
        };
        let (answer_to, ends): (_, Vec<_>) = (descriptors.next().ok_or(Errno::PIPE)?, descriptors.collect());
        self.inode = self.inode.or_else(|| inode(ends.first()?));
        Ok(Some(Command { bytes, answer_to, ends }))
    }
}

/// The channels of one listener, each by a number that is never used again.
#[derive(Debug)]
pub(crate) struct Channels {
    listener: Listener,
    open: BTreeMap<u64, Channel>,
    last_number: u64,
}

impl Channels {
    pub(crate) fn new(listener: Listener) -> Self {
        Self { listener, open: BTreeMap::new(), last_number: 0 }
    }

    pub(crate) fn numbers(&self) -> impl Iterator<Item = u64> {
        self.open.keys().copied()
    }

    /// Sleeps for up to `time`, or until one of `others` is readable. Gives a command of each channel that has one, and
    /// `None` for each that has ended.
    pub(crate) fn wait<'a>(
        &mut self,
        others: impl IntoIterator<Item = BorrowedFd<'a>>,
        time: Duration,
    ) -> Vec<(u64, Option<Command>)> {
        let own = [self.listener.as_fd()]
            .into_iter()
            .chain(self.open.values().map(|channel| channel.socket.as_fd()));
        let mut all: Vec<_> = own.map(|own| PollFd::from_borrowed_fd(own, PollFlags::IN)).collect();
        others.into_iter().for_each(|other| all.push(PollFd::from_borrowed_fd(other, PollFlags::IN)));
        // A signal only means an early look.
        let _ = poll(&mut all, Timespec::try_from(time).ok().as_ref());
        let are_ready: Vec<_> = all.iter().map(|watched| !watched.revents().is_empty()).collect();
        let ready = self.open.iter_mut().zip(&are_ready[1..]).filter(|&(_, &is_ready)| is_ready);
        let news: Vec<_> = ready
            .filter_map(|((&number, channel), _)| Some((number, channel.next_command().transpose()?.ok())))
            .collect();
        news.iter()
            .filter(|(_, command)| command.is_none())
            .for_each(|(number, _)| drop(self.open.remove(number)));
        if are_ready[0] {
            self.admit();
        }
        news
    }

    fn admit(&mut self) {
        let path = self.listener.path().display();
        match self.listener.accept() {
            Ok(socket) if self.open.len() < MOST_CHANNELS => {
                self.last_number += 1;
                self.open.insert(self.last_number, Channel::new(socket));
            }
            Ok(_) => log::warn!("{path}: a program was refused, since {MOST_CHANNELS} channels are open"),
            Err(error) => {
                log::warn!("{path}: {error}");
                // Without a free descriptor the caller stays, and would keep this thread spinning.
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    /// The channel that has this at its other end.
    pub(crate) fn find(&self, end: &OwnedFd) -> Option<u64> {
        let wanted = inode(end)?;
        self.open.iter().find(|(_, channel)| channel.inode == Some(wanted)).map(|(&number, _)| number)
    }

    pub(crate) fn make_readable(&mut self, number: u64) {
        if let Some(channel) = self.open.get_mut(&number).filter(|channel| !channel.is_readable) {
            channel.is_readable = send(&channel.socket, &[0], AT_ONCE).is_ok();
        }
    }

    pub(crate) fn make_unreadable(&mut self, number: u64, end: &OwnedFd) {
        if self.open.get_mut(&number).is_some_and(|channel| std::mem::take(&mut channel.is_readable)) {
            let _ = recv(end, &mut [0], RecvFlags::DONTWAIT);
        }
    }
}
