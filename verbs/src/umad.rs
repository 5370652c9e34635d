//! `/dev/infiniband/umadN` and `issmN`: channels on which `read`, `write` and `ioctl` do what the kernel's would.
//!
//! `fabric/src/umad/abi.rs` describes the commands.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::channel::{self, Kind, exchange};
use crate::errno::{EFAULT, Errno, Result, require};

const OPEN_UMAD: u32 = 0;
const OPEN_ISSM: u32 = 1;
const IOCTL: u32 = 2;
const WRITE: u32 = 3;
const READ: u32 = 4;

fn command(kind: u32, argument: u32, body: &[u8]) -> Vec<u8> {
    [&kind.to_ne_bytes()[..], &argument.to_ne_bytes(), body].concat()
}

/// `None` unless `name` is one of the two files. Their numbers count the ports from 0.
pub fn open(name: &[u8], flags: c_int) -> Option<Result<OwnedFd>> {
    let (kind, digit) = match name.split_first_chunk()? {
        (b"umad", &[digit @ b'0'..=b'9']) => (OPEN_UMAD, digit),
        (b"issm", &[digit @ b'0'..=b'9']) => (OPEN_ISSM, digit),
        _ => return None,
    };
    let choose_port = |socket: OwnedFd| {
        exchange(&command(kind, (digit - b'0' + 1).into(), &[]), &[socket.as_fd()], &mut []).map(|_| socket)
    };
    Some(channel::open(Kind::Umad, flags).and_then(choose_port))
}

pub fn write(channel: BorrowedFd<'_>, packet: &[u8]) -> Result<usize> {
    let file = memfd_create("umad", MemfdFlags::CLOEXEC)?;
    let len = rustix::io::write(&file, packet)?;
    exchange(&command(WRITE, packet.len().try_into()?, &[]), &[channel, file.as_fd()], &mut []).map(|_| len)
}

/// With `ENOSPC`, `into` still gets the start of the message.
pub fn read(channel: BorrowedFd<'_>, into: &mut [u8]) -> Result<usize> {
    let (file, room) =
        (memfd_create("umad", MemfdFlags::CLOEXEC)?, into.len().try_into().unwrap_or(u32::MAX));
    let outcome = exchange(&command(READ, room, &[]), &[channel, file.as_fd()], &mut []);
    let len = rustix::io::pread(&file, into, 0)?;
    outcome.map(|_| len)
}

/// Whether it is one of RDMA's. The rest are any file's.
pub fn is_own_request(request: usize) -> bool {
    const RDMA_IOCTL_MAGIC: u8 = 0x1b;
    (request >> 8) as u8 == RDMA_IOCTL_MAGIC
}

/// # Safety
/// `argument` has as many bytes as the request says.
pub unsafe fn ioctl(channel: BorrowedFd<'_>, request: usize, argument: *mut u8) -> Result<()> {
    const LONGEST: usize = 64;
    let (number, len) = (request as u8, request >> 16 & 0x3fff);
    require(len <= LONGEST, Errno(libc::ENOTTY))?;
    require(len == 0 || !argument.is_null(), EFAULT)?;
    // SAFETY: the caller vouches for it.
    let body = if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(argument, len) } };
    // A new agent's number is the first field of its request.
    exchange(&command(IOCTL, number.into(), body), &[channel], body).map(drop)
}
