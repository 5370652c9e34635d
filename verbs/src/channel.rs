//! The sockets to the card's owner that stand in for the kernel's `rdma_cm` and `umad` files.
//!
//! `fabric/src/channel.rs` describes the messages.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use mlx4_vfio::share::{RDMA_CM_SUFFIX, SOCKET_VARIABLE, UMAD_SUFFIX};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::*;

use crate::errno::{EIO, Errno, Result, require, say};

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    RdmaCm,
    Umad,
}

impl Kind {
    fn suffix(self) -> &'static str {
        if self == Self::RdmaCm { RDMA_CM_SUFFIX } else { UMAD_SUFFIX }
    }
}

/// A bit for each descriptor that has been a channel. Its pages cost nothing until one is set.
static OPENED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];

fn bit(descriptor: c_int) -> Option<(&'static AtomicU64, u64)> {
    Some((OPENED.get(usize::try_from(descriptor).ok()? / 64)?, 1 << (descriptor % 64)))
}

/// For any other descriptor this is one load.
#[inline(always)]
pub fn kind_of(descriptor: c_int) -> Option<Kind> {
    bit(descriptor).filter(|(word, bit)| word.load(Relaxed) & bit != 0).and_then(|_| ask_kind(descriptor))
}

/// Nothing tells of a `close`, so the number may be another file's by now.
#[cold]
fn ask_kind(descriptor: c_int) -> Option<Kind> {
    // SAFETY: it is only asked for its peer.
    let peer = getpeername(unsafe { BorrowedFd::borrow_raw(descriptor) });
    let peer = peer.ok().flatten().and_then(|peer| SocketAddrUnix::try_from(peer).ok());
    let path = peer.as_ref().and_then(SocketAddrUnix::path_bytes).unwrap_or_default();
    let kind = [Kind::RdmaCm, Kind::Umad].into_iter().find(|kind| path.ends_with(kind.suffix().as_bytes()));
    bit(descriptor).filter(|_| kind.is_none()).map(|(word, bit)| word.fetch_and(!bit, Relaxed));
    kind
}

pub fn open(kind: Kind, flags: c_int) -> Result<OwnedFd> {
    let mut path = std::env::var_os(SOCKET_VARIABLE).ok_or(Errno(libc::ENODEV))?;
    path.push(kind.suffix());
    let socket = socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    set_socket_timeout(&socket, Timeout::Send, Some(PATIENCE))?;
    if let Err(error) =
        SocketAddrUnix::new(&path).and_then(|address| retry_on_intr(|| connect(&socket, &address)))
    {
        say(format_args!(
            "nothing serves {} ({error}); the card's owner must be `mlx4ctl share` or `run`",
            path.display()
        ));
        return Err(Errno(libc::ENODEV));
    }
    rustix::io::ioctl_fionbio(&socket, flags & libc::O_NONBLOCK != 0)?;
    let (word, bit) = bit(socket.as_raw_fd()).ok_or(Errno(libc::EMFILE))?;
    word.fetch_or(bit, Relaxed);
    Ok(socket)
}

/// Gives the length of the response. `ends` are the channel and any other file.
pub fn exchange(command: &[u8], ends: &[BorrowedFd<'_>], response: &mut [u8]) -> Result<usize> {
    let (own, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let (descriptors, mut space) =
        ([&[theirs.as_fd()], ends].concat(), [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))]);
    let mut beside = SendAncillaryBuffer::new(&mut space);
    beside.push(SendAncillaryMessage::ScmRights(&descriptors));
    // The program may have made the channel non-blocking, which is only meant for events.
    let patience = Timespec::try_from(PATIENCE).ok();
    retry_on_intr(|| poll(&mut [PollFd::new(&ends[0], PollFlags::OUT)], patience.as_ref()))?;
    retry_on_intr(|| sendmsg(ends[0], &[IoSlice::new(command)], &mut beside, SendFlags::NOSIGNAL))
        .or(Err(EIO))?;
    drop(theirs);
    set_socket_timeout(&own, Timeout::Recv, Some(PATIENCE))?;
    let mut errno = [0; size_of::<c_int>()];
    let len = retry_on_intr(|| {
        rustix::io::readv(&own, &mut [IoSliceMut::new(&mut errno), IoSliceMut::new(response)])
    });
    let len = len.ok().and_then(|len| len.checked_sub(errno.len())).ok_or(EIO)?;
    require(errno == [0; _], Errno(c_int::from_ne_bytes(errno))).map(|()| len)
}
