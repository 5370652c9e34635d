//! One program's event channel: the socket that it holds in place of the kernel's file.
//!
//! Several threads may use a channel at once, and its descriptor must be readable just while an event waits. So:
//!
//! - Each command is one message, with descriptors beside it: a new socket for the answer, the program's end of the
//!   channel, and for a migration its end of the other one.
//! - The answer is an errno, as an `i32`, and then the response.
//! - While events wait, one message lies in the channel. We take it back through the
//!   program's end, with the command that takes the last event.
//! - A migration's other channel is known by the inode of that end.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, recv, recvmsg, send};

use super::abi::Outcome;

/// No command is longer.
const MAX_COMMAND: usize = 512;
const MAX_DESCRIPTORS: usize = 3;
const AT_ONCE: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

pub(super) struct Command {
    pub(super) bytes: Vec<u8>,
    answer_to: OwnedFd,
    /// The program's ends: of this channel, and of any other.
    pub(super) ends: Vec<OwnedFd>,
}

impl Command {
    pub(super) fn answer(self, outcome: Outcome<Vec<u8>>) {
        let errno = outcome.as_ref().map_or_else(|errno| errno.raw_os_error(), |_| 0);
        // A program that has gone needs none.
        let _ = send(
            &self.answer_to,
            &[&errno.to_ne_bytes()[..], &outcome.unwrap_or_default()].concat(),
            AT_ONCE,
        );
    }
}

pub(super) fn inode(end: impl AsFd) -> Option<u64> {
    rustix::fs::fstat(end).ok().map(|status| status.st_ino)
}

pub(super) struct Channel {
    socket: OwnedFd,
    /// Of the program's end, once that has come with a command.
    pub(super) inode: Option<u64>,
    is_readable: bool,
}

impl Channel {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self { socket, inode: None, is_readable: false }
    }

    /// An error ends the channel: the program has closed it, or makes no sense.
    pub(super) fn next_command(&mut self) -> Outcome<Option<Command>> {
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

    pub(super) fn make_readable(&mut self) {
        self.is_readable = self.is_readable || send(&self.socket, &[0], AT_ONCE).is_ok();
    }

    pub(super) fn make_unreadable(&mut self, end: &OwnedFd) {
        if std::mem::take(&mut self.is_readable) {
            let _ = recv(end, &mut [0], RecvFlags::DONTWAIT);
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
