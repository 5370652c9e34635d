//! The faults of a host, which the card suffers but cannot cause: its IOMMU's, its resets' and its interrupts'.

use std::ops::RangeInclusive;

use crate::bus::DmaError;
use crate::options::{Fault, strikes};

/// What a host in the same process should fail at. The card carries out the faults of mappings itself.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct HostFaults {
    /// Resets of the function fail.
    pub reset_fails: bool,
    /// MSI-X cannot be enabled.
    pub lacks_msix: bool,
    most_mappings: Option<usize>,
    /// Counts down to the mapping that fails.
    until_refusal: u32,
    /// The same for buffers.
    until_shortage: u32,
    pub(crate) ignores_unmap: bool,
}

impl HostFaults {
    pub(crate) fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::ResetFails(fails) => self.reset_fails = fails,
            Fault::NoMsix => self.lacks_msix = true,
            Fault::MappingLimit(limit) => self.most_mappings = Some(limit as usize),
            Fault::FailMapping(nth) => self.until_refusal = nth,
            Fault::FailBuffer(nth) => self.until_shortage = nth,
            Fault::UnmapIgnored(ignored) => self.ignores_unmap = ignored,
            _ => {}
        }
    }

    /// Whether a later buffer is to be refused, so that the host must ask the card before each.
    pub fn counts_buffers(&self) -> bool {
        self.until_shortage != 0
    }

    pub(crate) fn admit_buffer(&mut self) -> Result<(), DmaError> {
        if strikes(&mut self.until_shortage) { Err(DmaError::Refused) } else { Ok(()) }
    }

    /// Whether one more mapping may join `existing` ones.
    pub(crate) fn admit_mapping(&mut self, existing: usize) -> Result<(), DmaError> {
        match self.most_mappings {
            _ if strikes(&mut self.until_refusal) => Err(DmaError::Refused),
            Some(most) if existing >= most => Err(DmaError::TooMany),
            _ => Ok(()),
        }
    }
}

/// All leave out x86's window for MSI writes. Intel's smallest IOMMUs have 39 bits, and AMD's keep a
/// range below 1 TiB for HyperTransport.
pub(crate) fn iova_ranges(amd: bool) -> Vec<RangeInclusive<u64>> {
    match amd {
        false => vec![0..=0xfedf_ffff, 0xfef0_0000..=(1 << 39) - 1],
        true => vec![0..=0xfedf_ffff, 0xfef0_0000..=0xfc_ffff_ffff, 1 << 40..=(1 << 48) - 1],
    }
}
