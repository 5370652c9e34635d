//! Bus addresses (IOVAs). All processes of a card share one space, which its owner deals out.

use std::sync::Mutex;

use super::{Buddy, PAGE};
use crate::error::{Error, Result};
use crate::platform::{HUGE_PAGE, Platform};
use crate::sync::lock;

/// Bus addresses are kept below 2^57, the most that an IOMMU translates.
const IOVA_ORDER: u32 = 57;
/// Below this lie a PC's PCI hole, and on other hosts windows whose bus addresses sysfs does not show.
const FOUR_GIB: u64 = 1 << 32;

pub(crate) trait Iovas: Send + Sync {
    /// The address is a multiple of `len` rounded up to a power of two. For a huge page or more, it then moves up to lie
    /// as far into a huge page as `skew` does, in whole pages.
    fn allocate(&self, len: u64, skew: u64) -> Result<u64>;

    fn free(&self, iova: u64, len: u64);
}

pub(crate) struct IovaSpace {
    free: Mutex<Buddy>,
}

impl IovaSpace {
    pub(crate) fn new(platform: &dyn Platform) -> Result<Self> {
        let mut free = Buddy::new(IOVA_ORDER);
        for range in platform.iova_ranges()? {
            // Nothing lies near zero, so an address that was never filled in faults.
            let start = (*range.start()).max(HUGE_PAGE as u64);
            free.add(start..range.end().saturating_add(1).min(1 << IOVA_ORDER));
        }
        Ok(Self { free: Mutex::new(free) })
    }
}

impl Iovas for IovaSpace {
    fn allocate(&self, len: u64, skew: u64) -> Result<u64> {
        let skew = skew_of(skew, len);
        let exhausted =
            Error::Exhausted { what: "bus addresses", fix: "drop large regions, or use smaller ones" };
        choose_iova(&mut lock(&self.free), Buddy::order(skew + len))
            .map(|block| block + skew)
            .ok_or(exhausted)
    }

    fn free(&self, iova: u64, len: u64) {
        let skew = skew_of(iova, len);
        lock(&self.free).free(iova - skew, Buddy::order(skew + len));
    }
}

fn skew_of(address: u64, len: u64) -> u64 {
    if len < HUGE_PAGE as u64 { 0 } else { (address % HUGE_PAGE as u64) & !(PAGE as u64 - 1) }
}

/// The lowest address above 4 GiB, if the IOMMU has any. Hosts have their memory there, and their bridges' 64-bit
/// windows after it. So this also keeps clear of windows that the platform could not learn of.
fn choose_iova(iovas: &mut Buddy, order: u32) -> Option<u64> {
    iovas.allocate_lowest(order, FOUR_GIB).or_else(|| iovas.allocate_lowest(order, 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bus_addresses_rise_from_4_gib_and_lie_below_only_when_they_must() {
        const GIB: u64 = 1 << 30;
        let mut iovas = Buddy::new(IOVA_ORDER);
        // The last is a gap between two bridges' windows, which would be the best fit.
        [GIB..3 * GIB, 4 * GIB..6 * GIB, 65 * GIB..66 * GIB].into_iter().for_each(|range| iovas.add(range));
        let dealt: Vec<_> = std::iter::from_fn(|| choose_iova(&mut iovas, GIB.ilog2())).collect();
        assert_eq!(dealt, [4, 5, 65, 1, 2].map(|gib| gib * GIB));
    }
}
