//! Who would be cut off if a card changed its driver.

use std::fs;
use std::path::Path;

use mlx4_vfio::inspect::PciFunction;

use super::{Host, entries};
use crate::machine::attribute;

/// The processes that have a device file open, as far as we may look.
fn holders(host: &Host, device: &str) -> Vec<String> {
    let holds = |process: &String| {
        let descriptors = host.path(format!("proc/{process}/fd"));
        entries(&descriptors)
            .iter()
            .any(|fd| fs::read_link(descriptors.join(fd)).is_ok_and(|to| to == Path::new(device)))
    };
    let name = |process| {
        let command = attribute(host.path(format!("proc/{process}/comm"))).unwrap_or_default();
        format!("process {process} ({command}) has {device} open")
    };
    entries(host.path("proc"))
        .into_iter()
        .filter(|name| name.parse::<u32>().is_ok())
        .filter(holds)
        .map(name)
        .collect()
}

/// Every interface has a link-local address, so only another kind of IPv6 address counts.
fn has_routes(host: &Host, interface: &str) -> bool {
    const GLOBAL: &str = "00";
    let rows = |table: &str, wanted: &dyn Fn(&[&str]) -> bool| {
        let text = fs::read_to_string(host.path("proc/net").join(table)).unwrap_or_default();
        text.lines().any(|line| wanted(&line.split_whitespace().collect::<Vec<_>>()))
    };
    rows("route", &|row| row.first() == Some(&interface))
        || rows("if_inet6", &|row| matches!(row, [_, _, _, GLOBAL, _, name] if *name == interface))
}

/// One line for each use of a card that its kernel driver serves.
pub(super) fn of_kernel_driver(host: &Host, card: &PciFunction) -> Vec<String> {
    let mut uses = Vec::new();
    for interface in entries(card.path().join("net")) {
        if has_routes(host, &interface) {
            uses.push(format!("{interface} has routes"));
        }
        let links = entries(card.path().join("net").join(&interface));
        let uppers = links.iter().filter_map(|link| link.strip_prefix("upper_"));
        uses.extend(uppers.map(|upper| format!("{interface} carries {upper}")));
    }
    for name in
        ["infiniband_verbs", "infiniband_mad"].into_iter().flat_map(|class| entries(card.path().join(class)))
    {
        uses.extend(holders(host, &format!("/dev/infiniband/{name}")));
    }
    uses
}

/// The same for a card on vfio-pci.
pub(super) fn of_vfio(host: &Host, card: &PciFunction) -> Vec<String> {
    let group = card.iommu_group().ok();
    let files = group
        .into_iter()
        .chain(entries(card.path().join("vfio-dev")).into_iter().map(|name| format!("devices/{name}")));
    files.flat_map(|file| holders(host, &format!("/dev/vfio/{file}"))).collect()
}
