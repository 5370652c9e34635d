//! The card in software, in this process.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

pub(crate) use mlx4_model::Card;
use mlx4_model::DmaError;

use super::linux::{self, Vectors};
use super::{
    Bar, EventCounter, HostMemory, InterruptHandler, Platform, RemoteBar, no_msix, partly_unmapped,
    too_many_mappings,
};
use crate::error::{Error, Result};
use crate::sync::lock;

const DOORBELL_BAR: u8 = 2;

pub(crate) struct Model {
    card: Card,
    vectors: Mutex<Weak<Vectors>>,
    /// The last process that lent its whole memory. One descriptor serves all its regions.
    last_process: Mutex<Weak<File>>,
    /// What clients map as BAR2, if that is plain memory.
    pub(crate) doorbell_memory: Mutex<Option<File>>,
}

impl Model {
    pub(crate) fn open(card: &Card) -> Result<Self> {
        // An open device always has mappings. A second owner would reset the card under the first.
        if card.census().dma_mappings != 0 {
            return Err(Error::host(
                "the model card is already open",
                "drop every handle of the other device first",
            ));
        }
        let (vectors, last_process, doorbell_memory) = Default::default();
        Ok(Self { card: card.clone(), vectors, last_process, doorbell_memory })
    }

    pub(crate) fn has_virtual_clock(&self) -> bool {
        self.card.has_virtual_clock()
    }

    /// Maps `len` bytes of another process, at `address` in its `/proc/self/mem`.
    pub(crate) fn map_file(&self, iova: u64, len: usize, file: File, address: u64) -> Result<()> {
        let (mut last, inode) =
            (lock(&self.last_process), |file: &File| file.metadata().ok().map(|m| (m.dev(), m.ino())));
        let file =
            last.upgrade().filter(|last| inode(last) == inode(&file)).unwrap_or_else(|| Arc::new(file));
        *last = Arc::downgrade(&file);
        self.map(iova, Arc::new(OtherProcess { file, address, len }))
    }

    fn map(&self, iova: u64, memory: Arc<dyn mlx4_model::HostMemory>) -> Result<()> {
        self.card.map_dma(iova, memory).map_err(|error| match error {
            DmaError::TooMany => too_many_mappings(),
            other => Error::io("mapping memory for DMA")(std::io::Error::other(other)),
        })
    }
}

// SAFETY: the model reaches memory only through its table of mappings, which `open` has found unused.
unsafe impl Platform for Model {
    fn config_read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.card.config_read(offset, into);
        Ok(())
    }

    fn config_write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.card.config_write(offset, from);
        Ok(())
    }

    fn map_bar(&self, index: u8) -> Result<Bar> {
        let len = self.card.bar_size(index);
        if index == DOORBELL_BAR && self.card.wants_doorbell_memory() {
            let memory = Arc::new(linux::memory::shared(len as usize)?);
            *lock(&self.doorbell_memory) = memory.take_file();
            self.card.set_doorbell_memory(memory.clone());
            return Ok(Bar::of_memory(memory));
        }
        Ok(Bar::remote(ModelBar { card: self.card.clone(), index }, len))
    }

    fn map_combining_bar(&self, index: u8, boundary: u64) -> Result<(Bar, Bar)> {
        Ok(self.map_bar(index)?.split(boundary))
    }

    fn reset_function(&self) -> Result<()> {
        if self.card.host_faults().reset_fails {
            return Err(Error::io("resetting the function")(std::io::Error::other("the model's fault")));
        }
        self.card.reset();
        Ok(())
    }

    fn reopen(&mut self) -> Result<()> {
        self.card.reset();
        Ok(())
    }

    fn iova_ranges(&self) -> Result<Vec<RangeInclusive<u64>>> {
        Ok(self.card.iova_ranges())
    }

    /// While the model waits to refuse the nth buffer, it must be asked for each.
    fn packing_limit(&self) -> usize {
        if self.card.host_faults().counts_buffers() { 0 } else { usize::MAX }
    }

    fn allocate(&self, len: usize) -> Result<HostMemory> {
        let refusal = Error::io(format!("allocating {len} bytes for DMA"));
        self.card.admit_buffer().map_err(std::io::Error::other).map_err(refusal)?;
        linux::memory::private(len)
    }

    fn map_dma(&self, iova: u64, memory: &Arc<HostMemory>) -> Result<()> {
        linux::memory::fault_in(memory)?;
        self.map(iova, memory.clone())
    }

    fn unmap_dma(&self, iova: u64, len: usize) -> Result<()> {
        match self.card.unmap_dma(iova, len as u64) {
            unmapped if unmapped == len as u64 => Ok(()),
            unmapped => Err(partly_unmapped(unmapped, iova, len)),
        }
    }

    fn serve_interrupts(&self, count: u8, handler: InterruptHandler) -> Result<Box<dyn Send + Sync>> {
        if count > 0 && self.card.host_faults().lacks_msix {
            return Err(no_msix("the model's fault"));
        }
        let vectors = Vectors::new(count, handler)?;
        for (vector, eventfd) in (0..).zip(&vectors.eventfds) {
            let eventfd = linux::EventFd(eventfd.0.try_clone().map_err(Error::io("duplicating an eventfd"))?);
            self.card.set_interrupt(vector, Some(Box::new(move || eventfd.add(1))));
        }
        *lock(&self.vectors) = Arc::downgrade(&vectors);
        vectors.start()
    }

    fn now(&self) -> Duration {
        self.card.now()
    }

    fn sleep(&self, time: Duration) {
        self.card.sleep(time);
    }

    fn wait_readable(&self, descriptor: BorrowedFd<'_>, timeout: Duration) -> bool {
        if !self.card.has_virtual_clock() {
            return linux::is_readable_within(descriptor, timeout);
        }
        let vectors = lock(&self.vectors).upgrade();
        <dyn Platform>::step_until_readable(self, descriptor, timeout, || {
            vectors.iter().for_each(|all| all.serve(!0))
        })
    }
}

struct ModelBar {
    card: Card,
    index: u8,
}

impl RemoteBar for ModelBar {
    fn read(&self, offset: u64, into: &mut [u8]) {
        self.card.bar_read(self.index, offset, into);
    }

    fn write(&self, offset: u64, from: &[u8]) {
        self.card.bar_write(self.index, offset, from);
    }
}

impl mlx4_model::HostMemory for HostMemory {
    fn size(&self) -> usize {
        self.len()
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        HostMemory::read(self, offset, into);
    }

    fn write(&self, offset: usize, from: &[u8]) {
        if !self.is_read_only() {
            HostMemory::write(self, offset, from);
        }
    }
}

/// Unlike pinned pages, it follows addresses. Once they are unmapped, or the process has ended, accesses do nothing.
struct OtherProcess {
    file: Arc<File>,
    address: u64,
    len: usize,
}

impl mlx4_model::HostMemory for OtherProcess {
    fn size(&self) -> usize {
        self.len
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        let _ = self.file.read_exact_at(into, self.address.wrapping_add(offset as u64));
    }

    /// The last byte goes last, since programs poll on it.
    fn write(&self, offset: usize, from: &[u8]) {
        let (most, last) = from.split_at(from.len().saturating_sub(1));
        for (skip, bytes) in [(0, most), (most.len(), last)] {
            let _ = self.file.write_all_at(bytes, self.address.wrapping_add((offset + skip) as u64));
        }
    }
}
