//! The one seam between the driver and the system under it. A port implements [`Platform`], and gives it to
//! [`OpenOptions::open_on`](crate::OpenOptions::open_on).
//!
//! Above this module the driver needs only `std`'s collections, locks and descriptors. Sharing a card between
//! processes is the exception: that is written for Linux.
//!
//! Linux: the PCI core and the DMA API. Notes: `docs/hw-notes.md#bus-addresses`.

mod counter;
pub(crate) mod linux;
mod memory;
mod mmio;
#[cfg(feature = "model")]
pub(crate) mod model;
pub(crate) mod pci;
mod seam;
#[cfg(feature = "model")]
pub(crate) mod served;
pub(crate) mod sysfs;
pub(crate) mod vfio;

pub use counter::EventCounter;
pub(crate) use memory::HUGE_PAGE;
pub use memory::HostMemory;
pub(crate) use mmio::Doorbell;
pub use mmio::{Bar, RemoteBar};
pub use seam::{InterruptHandler, Platform, Wake};

use crate::error::Error;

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
fn cautious_iova_ranges() -> Vec<std::ops::RangeInclusive<u64>> {
    vec![0..=0xfedf_ffff, 0xfef0_0000..=(1 << 39) - 1]
}

pub(crate) fn unshared_memory() -> Error {
    Error::Unsupported("a card in another process cannot reach memory that the caller allocated".into())
}

fn partly_unmapped(unmapped: u64, iova: u64, len: usize) -> Error {
    Error::Invalid(format!("only {unmapped} of {len} bytes at {iova:#x} were unmapped"))
}
