//! `/dev/infiniband/rdma_cm`: a socket to the card's owner, on which a `write` does what the kernel's would.
//!
//! `fabric/src/rdma_cm/channel.rs` describes the messages.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use mlx4_vfio::share::{RDMA_CM_SUFFIX, SOCKET_VARIABLE};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::*;

use crate::errno::{EINVAL, EIO, Errno, Result, require, say};

const PATIENCE: Duration = Duration::from_secs(30);
const EFAULT: Errno = Errno(libc::EFAULT);

// Every other command has the address of its response first, and no other address or descriptor.
const CREATE_ID: u32 = 0;
const SET_OPTION: u32 = 14;
const MIGRATE_ID: u32 = 18;
/// A command's number, its size, and the room for its response.
const HEADER: usize = 8;
const MAX_RESPONSE: usize = 512;

/// A bit for each descriptor that has been a channel. Its pages cost nothing until one is set.
static OPENED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];

fn bit(descriptor: c_int) -> Option<(&'static AtomicU64, u64)> {
    Some((OPENED.get(usize::try_from(descriptor).ok()? / 64)?, 1 << (descriptor % 64)))
}

/// For any other descriptor this is one load.
#[inline(always)]
pub fn is_channel(descriptor: c_int) -> bool {
    bit(descriptor).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0 && is_still_channel(descriptor))
}

/// Nothing tells of a `close`, so the number may be another file's by now.
#[cold]
fn is_still_channel(descriptor: c_int) -> bool {
    // SAFETY: it is only asked for its peer.
    let peer = getpeername(unsafe { BorrowedFd::borrow_raw(descriptor) });
    let peer = peer.ok().flatten().and_then(|peer| SocketAddrUnix::try_from(peer).ok());
    let is_ours = peer
        .is_some_and(|peer| peer.path_bytes().is_some_and(|path| path.ends_with(RDMA_CM_SUFFIX.as_bytes())));
    bit(descriptor).filter(|_| !is_ours).map(|(word, bit)| word.fetch_and(!bit, Relaxed));
    is_ours
}

pub fn open(flags: c_int) -> Result<c_int> {
    let mut path = std::env::var_os(SOCKET_VARIABLE).ok_or(Errno(libc::ENODEV))?;
    path.push(RDMA_CM_SUFFIX);
    let socket = socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    set_socket_timeout(&socket, Timeout::Send, Some(PATIENCE))?;
    if let Err(error) =
        SocketAddrUnix::new(&path).and_then(|address| retry_on_intr(|| connect(&socket, &address)))
    {
        say(format_args!(
            "no rdma_cm at {} ({error}); the card's owner has one only on InfiniBand",
            path.display()
        ));
        return Err(Errno(libc::ENODEV));
    }
    rustix::io::ioctl_fionbio(&socket, flags & libc::O_NONBLOCK != 0)?;
    let (word, bit) = bit(socket.as_raw_fd()).ok_or(Errno(libc::EMFILE))?;
    word.fetch_or(bit, Relaxed);
    Ok(socket.into_raw_fd())
}

fn word<const N: usize>(command: &[u8], offset: usize) -> Result<[u8; N]> {
    command.get(offset..).and_then(|rest| rest.first_chunk().copied()).ok_or(EINVAL)
}

/// Gives the length of the response.
fn exchange(command: &[u8], ends: &[BorrowedFd<'_>], response: &mut [u8]) -> Result<usize> {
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

/// Gives `EAGAIN` if no event waits.
///
/// # Safety
/// `channel` is one, and the addresses in `command` are good, as librdmacm's are.
pub unsafe fn write(channel: c_int, command: &[u8]) -> Result<()> {
    let (number, room) = (u32::from_ne_bytes(word(command, 0)?), u16::from_ne_bytes(word(command, 6)?));
    let address = |command: &[u8], offset| {
        let address = u64::from_ne_bytes(word(command, HEADER + offset)?) as usize;
        require(address != 0, EFAULT).map(|()| std::ptr::with_exposed_provenance_mut::<u8>(address))
    };
    let (mut command, mut ends) = (command.to_vec(), vec![channel]);
    if number == SET_OPTION {
        let (mut value, len) = ([0; 8], u32::from_ne_bytes(word(&command, HEADER + 20)?) as usize);
        // SAFETY: the command gives the value's address and size.
        unsafe { value.as_mut_ptr().copy_from(address(&command, 0)?, len.min(value.len())) };
        command[HEADER..][..value.len()].copy_from_slice(&value);
    } else if number == MIGRATE_ID {
        let other = c_int::from_ne_bytes(word(&command, HEADER + 12)?);
        require(is_channel(other), EINVAL).map(|()| ends.push(other))?;
    }
    // SAFETY: both are open.
    let ends: Vec<_> = ends.into_iter().map(|end| unsafe { BorrowedFd::borrow_raw(end) }).collect();
    let mut response = [0; MAX_RESPONSE];
    let len = exchange(&command, &ends, &mut response)?.min(room.into());
    if len != 0 {
        let into = address(&command, if number == CREATE_ID { 8 } else { 0 })?;
        // SAFETY: the command gives the room that is there.
        unsafe { into.copy_from(response.as_ptr(), len) };
    }
    Ok(())
}
