//! `/dev/infiniband/rdma_cm`: a channel on which a `write` does what the kernel's would.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use crate::channel::{Kind, exchange, kind_of};
use crate::errno::{EFAULT, EINVAL, Result, require};

// Every other command has the address of its response first, and no other address or descriptor.
const CREATE_ID: u32 = 0;
const SET_OPTION: u32 = 14;
const MIGRATE_ID: u32 = 18;
/// A command's number, its size, and the room for its response.
const HEADER: usize = 8;
const MAX_RESPONSE: usize = 512;

fn word<const N: usize>(command: &[u8], offset: usize) -> Result<[u8; N]> {
    command.get(offset..).and_then(|rest| rest.first_chunk().copied()).ok_or(EINVAL)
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
        require(kind_of(other) == Some(Kind::RdmaCm), EINVAL).map(|()| ends.push(other))?;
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
