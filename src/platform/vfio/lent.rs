//! A card that another process owns, through the descriptors that it has lent.
//!
//! Whoever holds the container can map its own memory, and whoever holds a BAR's file can map doorbells. The card is
//! reset only when the last of those has gone, so a client must be able to let go at any time.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use memmap2::{Advice, MmapOptions};

use super::{explain_map, ioctl};
use crate::error::{Error, Result};
use crate::platform::linux::Uninherited;
use crate::platform::{Bar, HostMemory};
use crate::sync::lock;

/// Where a part of BAR2 lies in its file: the offset, and the length.
pub(crate) type Extent = (u64, u64);

struct Held {
    container: Uninherited,
    mapped: BTreeMap<u64, Arc<HostMemory>>,
}

pub(crate) struct Lent {
    held: Mutex<Option<Held>>,
    /// The UAR pages, and then the BlueFlame registers if the owner has them.
    pub(crate) bars: Vec<Bar>,
}

impl Lent {
    pub(crate) fn new(container: OwnedFd, parts: impl Iterator<Item = (OwnedFd, Extent)>) -> Result<Self> {
        let map = |(file, (offset, len)): (OwnedFd, Extent)| {
            let map = MmapOptions::new().offset(offset).len(len as usize).map_raw(file.as_raw_fd())?;
            map.advise(Advice::DontFork).map(|()| Bar::of_mmap(map, ()))
        };
        let bars =
            parts.map(map).collect::<Result<_, _>>().map_err(Error::io("mapping the owner's doorbells"))?;
        let held = Held { container: Uninherited::new(container)?, mapped: BTreeMap::new() };
        Ok(Self { held: Mutex::new(Some(held)), bars })
    }

    /// The kernel pins the caller's pages, and charges the caller's limit, so the owner cannot do this for a client.
    pub(crate) fn map_dma(&self, iova: u64, memory: &Arc<HostMemory>) -> Result<()> {
        let mut held = lock(&self.held);
        let Held { container, mapped } = held.as_mut().ok_or(Error::OwnerGone)?;
        ioctl::map_dma(container.as_fd(), iova, memory)
            .map_err(|errno| explain_map(errno, mapped, memory))?;
        mapped.insert(iova, memory.clone());
        Ok(())
    }

    pub(crate) fn unmap_dma(&self, iova: u64, len: usize) -> Result<()> {
        let Some(Held { container, mapped }) = &mut *lock(&self.held) else { return Ok(()) };
        ioctl::unmap_dma(container.as_fd(), iova, len).map(|_| drop(mapped.remove(&iova)))
    }

    /// Ends the card's access to this process, and this process's hold on the card. Doorbells then ring in plain memory.
    pub(crate) fn let_go(&self) {
        let Some(Held { container, mapped }) = lock(&self.held).take() else { return };
        for (iova, memory) in mapped {
            if let Err(error) = ioctl::unmap_dma(container.as_fd(), iova, memory.len()) {
                log::error!("{error}");
            }
        }
        self.bars.iter().for_each(Bar::replace_with_memory);
    }
}
