//! A client's socket, by hand: for speaking to an owner, and for standing between one and a client.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::*;

use crate::rig::{Owner, TIMEOUT};

pub struct Socket(OwnedFd);

#[derive(Default)]
pub struct Message {
    pub bytes: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

impl From<&[u8]> for Message {
    fn from(bytes: &[u8]) -> Self {
        Self { bytes: bytes.into(), descriptors: Vec::new() }
    }
}

impl Socket {
    fn new() -> Self {
        let socket =
            socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(TIMEOUT)).unwrap();
        Self(socket)
    }

    pub fn connect(path: &Path) -> Self {
        let socket = Self::new();
        connect(&socket.0, &SocketAddrUnix::new(path).unwrap()).unwrap();
        socket
    }

    /// Says whether it went. With `flags` it need not wait for room.
    pub fn send(&self, message: &Message, flags: SendFlags) -> bool {
        let descriptors: Vec<_> = message.descriptors.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
        let mut beside = SendAncillaryBuffer::new(&mut space);
        beside.push(SendAncillaryMessage::ScmRights(&descriptors));
        sendmsg(&self.0, &[IoSlice::new(&message.bytes)], &mut beside, flags | SendFlags::NOSIGNAL).is_ok()
    }

    /// `None` at the end of the connection.
    pub fn receive(&self) -> Option<Message> {
        let (mut bytes, mut space) =
            (vec![0; 1 << 16], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))]);
        let mut beside = RecvAncillaryBuffer::new(&mut space);
        let len = recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut beside, RecvFlags::CMSG_CLOEXEC)
            .ok()?
            .bytes;
        bytes.truncate(len);
        let rights = beside.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        (len > 0).then(|| Message { bytes, descriptors: rights.flatten().collect() })
    }

    pub fn ask(&self, bytes: &[u8]) -> Vec<u8> {
        assert!(self.send(&bytes.into(), SendFlags::empty()));
        self.receive().expect("no answer came").bytes
    }
}

/// What to do with a request.
pub enum Verdict {
    Pass,
    /// The owner gets it, and the client hears no more.
    PassAndHangUp,
    HangUp,
}

pub struct Proxy {
    listener: Socket,
    path: PathBuf,
    owner: PathBuf,
}

impl Proxy {
    pub fn before(owner: &Owner) -> Self {
        let (listener, path) = (Socket::new(), owner.directory.path().join("proxy"));
        bind(&listener.0, &SocketAddrUnix::new(&path).unwrap())
            .and_then(|()| listen(&listener.0, 1))
            .unwrap();
        Self { listener, path, owner: owner.server.path().into() }
    }

    pub fn name(&self) -> String {
        format!("shared:{}", self.path.display())
    }

    /// Serves one client, until either end hangs up or both are silent for `patience`. Gives how many requests came.
    pub fn relay(&self, patience: Duration, mut judge: impl FnMut(usize, &mut Message) -> Verdict) -> usize {
        let client = Socket(accept_with(&self.listener.0, SocketFlags::CLOEXEC).unwrap());
        let (owner, mut count) = (Socket::connect(&self.owner), 0);
        loop {
            let mut ends = [&client, &owner].map(|end| PollFd::new(&end.0, PollFlags::IN));
            if poll(&mut ends, Some(&Timespec::try_from(patience).unwrap())) == Ok(0) {
                return count;
            } else if !ends[1].revents().is_empty() {
                let Some(answer) = owner.receive() else { return count };
                client.send(&answer, SendFlags::empty());
            } else if !ends[0].revents().is_empty() {
                let Some(mut request) = client.receive() else { return count };
                count += 1;
                match judge(count - 1, &mut request) {
                    Verdict::Pass if owner.send(&request, SendFlags::empty()) => {}
                    Verdict::PassAndHangUp if owner.send(&request, SendFlags::empty()) => return count,
                    _ => return count,
                }
            }
        }
    }
}
