//! The addresses that PCI routes to a device, and not up to the IOMMU.
//!
//! A switch without ACS sends DMA for such an address to a neighbour. Linux keeps its own drivers out of them
//! (`iova_reserve_pci_windows`), and VFIO leaves that to its user.

use std::fs;
use std::ops::RangeInclusive;
use std::path::Path;

use procfs_core::{FromRead, Iomem};

/// Linux's `IORESOURCE_MEM`, in a resource's flags.
const MEMORY: u64 = 0x200;

type Ranges = Vec<RangeInclusive<u64>>;

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
}

/// A BAR or a bridge's window, from a line of a function's `resource` file. Anyone may read those.
fn resource(line: &str) -> Option<RangeInclusive<u64>> {
    let mut fields = line.split_whitespace().map(hex);
    let (first, last, flags) = (fields.next()??, fields.next()??, fields.next()??);
    (flags & MEMORY != 0).then_some(first..=last)
}

/// Every window that this user can learn of. `functions` is the directory that holds all PCI functions.
pub(super) fn find(functions: &Path, iomem: &Path) -> std::io::Result<Ranges> {
    // A function may be unplugged meanwhile, and a container may hide the kernel's list.
    let text = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    // Only `iomem` has the host bridges' windows, and all but root read zeroes there.
    let ranges = Iomem::from_file(iomem).into_iter().flat_map(|Iomem(ranges)| ranges);
    let buses = ranges.map(|(_, range)| range).filter(|range| range.name.starts_with("PCI Bus "));
    let mut windows: Ranges = buses.map(|bus| bus.address.0..=bus.address.1).collect();
    for function in fs::read_dir(functions)? {
        windows.extend(text(&function?.path().join("resource")).lines().filter_map(resource));
    }
    windows.retain(|window| window.start() < window.end());
    Ok(windows)
}

/// What is left of `ranges` outside `windows`.
pub(super) fn avoid(ranges: Ranges, mut windows: Ranges) -> Ranges {
    windows.sort_by_key(|window| *window.start());
    let mut left = Vec::new();
    for (first, last) in ranges.into_iter().map(RangeInclusive::into_inner) {
        let mut rest = Some(first);
        for window in windows.iter().take_while(|window| *window.start() <= last) {
            let Some(from) = rest else { break };
            if from < *window.start() {
                left.push(from..=window.start() - 1);
            }
            rest = window.end().checked_add(1).map(|after| after.max(from));
        }
        left.extend(rest.filter(|&from| from <= last).map(|from| from..=last));
    }
    left
}

#[cfg(test)]
mod tests {
    use super::*;

    const BRIDGE: &str = "0x0000000000000000 0x0000000000000000 0x0000000000000000\n\
        0x000000000000e000 0x000000000000efff 0x0000000000000101\n\
        0x00000000df100000 0x00000000df1fffff 0x0000000000000200\n\
        0x0000000140000000 0x000000014fffffff 0x0000000000102201\n";
    const CARD: &str = "0x0000000140800000 0x0000000140ffffff 0x000000000014220c\n";

    fn usable(iomem: &str) -> Ranges {
        let root = tempfile::tempdir().unwrap();
        let (functions, list) = (root.path().join("devices"), root.path().join("iomem"));
        for (name, text) in [("0000:00:01.0", BRIDGE), ("0000:01:00.0", CARD)] {
            fs::create_dir_all(functions.join(name)).unwrap();
            fs::write(functions.join(name).join("resource"), text).unwrap();
        }
        fs::write(&list, iomem).unwrap();
        avoid(vec![0..=0xfedf_ffff, 0xfef0_0000..=0x7f_ffff_ffff], find(&functions, &list).unwrap())
    }

    #[test]
    fn root_avoids_the_host_bridges_windows() {
        let iomem = "00100000-7fffffff : System RAM\nc0000000-febfffff : PCI Bus 0000:00\n  \
            df100000-df1fffff : PCI Bus 0000:01\n100000000-8ffffffff : PCI Bus 0000:00\n\
            4000000000-ffffffffffffffff : PCI Bus 0000:80\n";
        let expected = [
            0..=0xbfff_ffff,
            0xfec0_0000..=0xfedf_ffff,
            0xfef0_0000..=0xffff_ffff,
            0x9_0000_0000..=0x3f_ffff_ffff,
        ];
        assert_eq!(usable(iomem), expected);
    }

    #[test]
    fn any_user_avoids_the_bars_and_the_other_bridges_windows() {
        let expected = [
            0..=0xdf0f_ffff,
            0xdf20_0000..=0xfedf_ffff,
            0xfef0_0000..=0x1_3fff_ffff,
            0x1_5000_0000..=0x7f_ffff_ffff,
        ];
        assert_eq!(usable("00000000-00000000 : PCI Bus 0000:00\n"), expected);
    }
}
