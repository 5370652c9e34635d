//! One end of a connection: whole messages, with descriptors beside them.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::MAX_MESSAGE;
use crate::platform::linux::Uninherited;

/// A welcome has the most: a counter, the container and two parts of a BAR.
const MAX_DESCRIPTORS: usize = 4;

pub(super) fn new_descriptor() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub(super) struct Socket(Uninherited);

/// A message as it came.
#[derive(Default)]
pub(super) struct Packet {
    buffer: Vec<u8>,
    len: usize,
    pub(super) descriptors: Vec<OwnedFd>,
}

impl Packet {
    pub(super) fn decode<T: DeserializeOwned>(&self) -> postcard::Result<T> {
        postcard::from_bytes(&self.buffer[..self.len])
    }
}

impl Socket {
    pub(super) fn new(descriptor: OwnedFd) -> io::Result<Self> {
        Uninherited::new(descriptor).map(Self).map_err(io::Error::other)
    }

    /// `timeout` is for this and for each later send and receive.
    pub(super) fn connect(path: &Path, timeout: Duration) -> io::Result<Self> {
        let socket = Self::new(new_descriptor()?)?;
        socket.set_timeouts(timeout, Some(timeout))?;
        let address = SocketAddrUnix::new(path)?;
        retry_on_intr(|| connect(&socket, &address))?;
        Ok(socket)
    }

    pub(super) fn set_timeouts(&self, send: Duration, receive: Option<Duration>) -> io::Result<()> {
        set_socket_timeout(self, Timeout::Send, Some(send))?;
        Ok(set_socket_timeout(self, Timeout::Recv, receive)?)
    }

    /// The process at the other end, and its user. The first is 0 if it is outside our PID namespace.
    pub(super) fn peer(&self) -> io::Result<(u32, u32)> {
        let peer = getsockopt(self, PeerCredentials)?;
        Ok((peer.pid().cast_unsigned(), peer.uid()))
    }

    pub(super) fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let bytes = postcard::to_allocvec(message).map_err(io::Error::other)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut beside = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            beside.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        retry_on_intr(|| sendmsg(self, &[IoSlice::new(&bytes)], &mut beside, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    /// The end of the connection is an error too.
    pub(super) fn receive(&self, into: &mut Packet) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut beside = RecvAncillaryBuffer::new(&mut space);
        into.buffer.resize(MAX_MESSAGE, 0);
        let buffers = &mut [IoSliceMut::new(&mut into.buffer)];
        into.len = retry_on_intr(|| recvmsg(self, buffers, &mut beside, RecvFlags::CMSG_CLOEXEC))?.bytes;
        into.descriptors.clear();
        for message in beside.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                into.descriptors.extend(descriptors);
            }
        }
        if into.len == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }

    pub(super) fn shut_down(&self, how: Shutdown) {
        // It fails only if the connection has ended already.
        let _ = shutdown(self, how);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
