//! Memory for DMA, from `mmap`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};

use crate::error::{Error, Result};
use crate::platform::{HUGE_PAGE, HostMemory};

fn failed(len: usize) -> impl FnOnce(io::Error) -> Error {
    Error::io(format!("allocating {len} bytes for DMA"))
}

/// Zeroed memory. Takes reserved huge pages if there are any, and otherwise asks for transparent ones.
pub(crate) fn private(len: usize) -> Result<HostMemory> {
    let huge = len.is_multiple_of(HUGE_PAGE);
    let reserved = huge.then(|| MmapOptions::new().len(len).huge(Some(HUGE_PAGE.ilog2() as u8)).map_anon());
    let (map, skip) = if let Some(Ok(map)) = reserved {
        (MmapRaw::from(map), 0)
    } else {
        // Only an aligned range can be given transparent huge pages.
        let slack = if huge { HUGE_PAGE } else { 0 };
        let map = MmapOptions::new().len(len.saturating_add(slack)).map_anon().map_err(failed(len))?;
        if let Err(error) = map.advise(Advice::HugePage) {
            log::debug!("no transparent huge pages: {error}");
        }
        let skip = if huge { map.as_ptr().addr().wrapping_neg() % HUGE_PAGE } else { 0 };
        (MmapRaw::from(map), skip)
    };
    within(map, skip, len).map_err(failed(len))
}

/// Zeroed memory that another process can map too, by its [file](HostMemory::take_file).
pub(crate) fn shared(len: usize) -> Result<HostMemory> {
    let create = || {
        let file = File::from(memfd_create("mlx4-dma", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(len as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK).map_err(io::Error::from).map(|()| file)
    };
    of_file(create().map_err(failed(len))?, len)
}

/// Maps what [`shared`] made, in this process or another.
pub(crate) fn of_file(file: File, len: usize) -> Result<HostMemory> {
    // An access past the end of a file would kill this process.
    let cannot_shrink = fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    if !cannot_shrink || file.metadata().map_err(failed(len))?.len() < len as u64 {
        return Err(Error::Invalid(format!("the file for DMA is not a sealed memfd of {len} bytes")));
    }
    let memory = MmapOptions::new().len(len).map_raw(&file).and_then(|map| within(map, 0, len));
    Ok(memory.map_err(failed(len))?.with_file(file))
}

fn within(map: MmapRaw, skip: usize, len: usize) -> io::Result<HostMemory> {
    // After a fork, copy-on-write could move our side to pages that the card does not see.
    map.advise(Advice::DontFork)?;
    let start = NonNull::new(map.as_mut_ptr().wrapping_add(skip)).ok_or(io::ErrorKind::AddrNotAvailable)?;
    // SAFETY: the bytes lie in `map`, which is new, and of which no reference is ever formed.
    Ok(unsafe { HostMemory::new(start, len, map) })
}

/// In place of pinning, for a card in software: brings the user's pages in, and fails where pinning would.
pub(crate) fn fault_in(memory: &HostMemory) -> Result<()> {
    use rustix::mm::{Advice, madvise};
    let advice = if memory.is_read_only() { Advice::LinuxPopulateRead } else { Advice::LinuxPopulateWrite };
    // SAFETY: this advice changes no byte and no mapping.
    let populate = |len| unsafe { madvise(memory.start().as_ptr().cast(), len, advice) };
    // With no length, it fails only on a kernel before 5.14, which lacks the advice.
    match memory.is_users && populate(memory.len()).is_err() && populate(0).is_ok() {
        true => Err(Error::io("mapping memory for DMA")(rustix::io::Errno::FAULT)),
        false => Ok(()),
    }
}

/// The kernel makes the copy, so it is no race within the program.
pub(crate) fn peek(memory: &HostMemory, offset: usize, into: &mut [u8]) -> Result<()> {
    let address = memory.start().addr().get().saturating_add(offset) as u64;
    File::open("/proc/self/mem")
        .and_then(|file| file.read_exact_at(into, address))
        .map_err(Error::io("copying a ring"))
}
