//! The one seam between the driver and what it runs on: configuration space, BARs, DMA mapping,
//! interrupts and time. A port to another system implements [`Platform`] and changes nothing above it.

mod locator;
mod memory;
mod mmio;
#[cfg(feature = "model")]
mod model;
pub(crate) mod pci;
#[cfg(feature = "model")]
mod served;
mod sysfs;
mod vfio;

use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub use locator::Locator;
pub(crate) use memory::{HUGE_PAGE, HostMemory};
pub(crate) use mmio::{Bar, Doorbell};
pub use sysfs::PciFunction;
pub(crate) use vmm_sys_util::eventfd::EventFd;

use crate::error::{Error, Result};

/// One PCI function, held exclusively.
pub(crate) trait Platform: Send + Sync {
    fn config_read(&self, offset: usize, into: &mut [u8]) -> Result<()>;

    fn config_write(&self, offset: usize, from: &[u8]) -> Result<()>;

    fn map_bar(&self, index: u8) -> Result<Bar>;

    /// In place of [`Platform::map_bar`]: the BAR up to `boundary`, and the rest of it with write combining.
    fn map_combining_bar(&self, index: u8, boundary: u64) -> Result<(Bar, Bar)> {
        Ok(self.map_bar(index)?.split(boundary))
    }

    /// Resets the function by PCI's own means, and restores its configuration.
    fn reset_function(&self) -> Result<()>;

    /// Lets go of the function and takes it again, which restores the configuration that it first had.
    /// No BAR, DMA mapping or interrupt may exist.
    fn reopen(&mut self) -> Result<()>;

    /// The bus addresses that mappings may use: those that the IOMMU translates, and no PCI bridge claims.
    fn iova_ranges(&self) -> Result<Vec<RangeInclusive<u64>>>;

    /// Comes before each buffer is dealt out, also from memory that is mapped already. A host may ration them.
    fn admit_buffer(&self, _len: usize) -> Result<()> {
        Ok(())
    }

    /// Zeroed memory of a kind that [`Platform::map_dma`] takes.
    fn allocate(&self, len: usize) -> Result<HostMemory> {
        HostMemory::private(len)
    }

    /// Lets the card read and write all of `memory` at `iova`, and keeps it alive until it is unmapped.
    fn map_dma(&self, iova: u64, memory: &Arc<HostMemory>) -> Result<()>;

    /// Undoes exactly one [`Platform::map_dma`].
    fn unmap_dma(&self, iova: u64, len: usize) -> Result<()>;

    /// Enables MSI-X, with vector `i` signalling `vectors[i]`.
    fn enable_interrupts(&self, vectors: &[EventFd]) -> Result<()>;

    /// A monotonic clock with an arbitrary start.
    fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }

    fn sleep(&self, time: Duration) {
        std::thread::sleep(time);
    }

    /// Sleeps until an interrupt's handler makes `descriptor` readable, and says whether it is. It may return
    /// early. Where time stands still for the handler, `handle_interrupts` does its work.
    fn await_readable(
        &self,
        descriptor: BorrowedFd<'_>,
        timeout: Duration,
        _handle_interrupts: &dyn Fn(),
    ) -> bool {
        is_readable_within(descriptor, timeout)
    }
}

impl dyn Platform + '_ {
    /// Repeats `probe` until it gives a value or an error, or gives `None` once `timeout` has passed.
    pub(crate) fn wait<T>(
        &self,
        timeout: Duration,
        mut probe: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        const SHORTEST_NAP: Duration = Duration::from_micros(10);
        const LONGEST_NAP: Duration = Duration::from_millis(50);
        let start = self.now();
        loop {
            // The clock is read first, so that a stalled thread still gets a last look.
            let waited = self.now().saturating_sub(start);
            match probe()? {
                None if waited < timeout => self.sleep((waited / 8).clamp(SHORTEST_NAP, LONGEST_NAP)),
                outcome => return Ok(outcome),
            }
        }
    }
}

/// In real time. A signal ends the wait early.
pub(crate) fn is_readable_within(descriptor: BorrowedFd<'_>, timeout: Duration) -> bool {
    let timeout = PollTimeout::try_from(timeout.as_nanos().div_ceil(1_000_000)).unwrap_or(PollTimeout::MAX);
    poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], timeout).is_ok_and(|ready| ready > 0)
}

fn too_many_mappings() -> Error {
    Error::host(
        "VFIO allows no more DMA mappings",
        "use fewer large regions, or raise /sys/module/vfio_iommu_type1/parameters/dma_entry_limit",
    )
}

fn no_msix(cause: impl std::fmt::Display) -> Error {
    Error::host(format!("MSI-X could not be enabled ({cause})"), "open the device without interrupts")
}

/// What to assume of an IOMMU that does not say: 39 address bits, less x86's window for MSI writes.
fn cautious_iova_ranges() -> Vec<RangeInclusive<u64>> {
    vec![0..=0xfedf_ffff, 0xfef0_0000..=(1 << 39) - 1]
}
