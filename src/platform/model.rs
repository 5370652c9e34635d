//! The card in software, in this process.

use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

pub(super) use mlx4_model::Card;
use mlx4_model::DmaError;

use super::mmio::RemoteBar;
use super::{Bar, EventFd, HostMemory, Platform, is_readable_within, no_msix, too_many_mappings};
use crate::error::{Error, Result};

const DOORBELL_BAR: u8 = 2;

pub(super) struct Model {
    card: Card,
}

impl Model {
    pub(super) fn open(card: &Card) -> Result<Self> {
        // An open device always has mappings. A second owner would reset the card under the first.
        if card.census().dma_mappings != 0 {
            return Err(Error::host(
                "the model card is already open",
                "drop every handle of the other device first",
            ));
        }
        Ok(Self { card: card.clone() })
    }
}

impl Platform for Model {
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
            let memory = Arc::new(HostMemory::private(len as usize)?);
            self.card.set_doorbell_memory(memory.clone());
            return Ok(Bar::in_memory(memory));
        }
        Ok(Bar::remote(ModelBar { card: self.card.clone(), index }, len))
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

    fn admit_buffer(&self, len: usize) -> Result<()> {
        let refusal =
            |error| Error::io(format!("allocating {len} bytes for DMA"))(std::io::Error::other(error));
        self.card.admit_buffer().map_err(refusal)
    }

    fn map_dma(&self, iova: u64, memory: &Arc<HostMemory>) -> Result<()> {
        self.card.map_dma(iova, memory.clone()).map_err(|error| match error {
            DmaError::TooMany => too_many_mappings(),
            other => Error::io("mapping memory for DMA")(std::io::Error::other(other)),
        })
    }

    fn unmap_dma(&self, iova: u64, len: usize) -> Result<()> {
        match self.card.unmap_dma(iova, len as u64) {
            unmapped if unmapped == len as u64 => Ok(()),
            unmapped => {
                Err(Error::Invalid(format!("only {unmapped} of {len} bytes at {iova:#x} were unmapped")))
            }
        }
    }

    fn enable_interrupts(&self, vectors: &[EventFd]) -> Result<()> {
        if self.card.host_faults().lacks_msix {
            return Err(no_msix("the model's fault"));
        }
        for (vector, event) in (0..).zip(vectors) {
            let event = event.try_clone().map_err(Error::io("duplicating an eventfd"))?;
            // A full counter is as signalled as it can be.
            self.card.set_interrupt(vector, Some(Box::new(move || drop(event.write(1)))));
        }
        Ok(())
    }

    fn now(&self) -> Duration {
        self.card.now()
    }

    fn sleep(&self, time: Duration) {
        self.card.sleep(time);
    }

    fn await_readable(
        &self,
        descriptor: BorrowedFd<'_>,
        timeout: Duration,
        handle_interrupts: &dyn Fn(),
    ) -> bool {
        if !self.card.has_virtual_clock() {
            return is_readable_within(descriptor, timeout);
        }
        let outcome = <dyn Platform>::wait(self, timeout, || {
            handle_interrupts();
            Ok(is_readable_within(descriptor, Duration::ZERO).then_some(()))
        });
        matches!(outcome, Ok(Some(())))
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
        HostMemory::write(self, offset, from);
    }
}
