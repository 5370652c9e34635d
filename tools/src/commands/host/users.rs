//! Who would be cut off if a card changed its driver.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use mlx4_vfio::inspect::PciFunction;

use super::{Host, entries};
use crate::machine::attribute;
use crate::text::printable;

/// Which processes have which device files open, as far as we may look.
struct Holders<'a> {
    host: &'a Host,
    open: BTreeSet<(PathBuf, u32)>,
}

impl<'a> Holders<'a> {
    fn find(host: &'a Host) -> Self {
        let mut open = BTreeSet::new();
        for process in entries(host.path("proc")).iter().filter_map(|name| name.parse().ok()) {
            let descriptors = host.path(format!("proc/{process}/fd"));
            let files = entries(&descriptors).into_iter().flat_map(|fd| fs::read_link(descriptors.join(fd)));
            open.extend(files.filter(|file| file.starts_with("/dev")).map(|file| (file, process)));
        }
        Self { host, open }
    }

    fn of(&self, device: &str) -> Vec<String> {
        let name = |&(_, process): &(PathBuf, u32)| {
            let command = attribute(self.host.path(format!("proc/{process}/comm"))).unwrap_or_default();
            format!("process {process} ({}) has {device} open", printable(&command))
        };
        self.open.range((device.into(), 0)..=(device.into(), u32::MAX)).map(name).collect()
    }
}

/// Every interface has a link-local address, so only another kind of IPv6 address counts.
fn has_routes(host: &Host, interface: &str) -> bool {
    /// Two million routes.
    const MAX_TABLE: u64 = 256 << 20;
    const GLOBAL: &str = "00";
    let rows = |table: &str, wanted: &dyn Fn(&[&str]) -> bool| {
        let text =
            File::open(host.path("proc/net").join(table)).map(|file| BufReader::new(file.take(MAX_TABLE)));
        let mut lines = text.into_iter().flat_map(|text| text.lines().map_while(Result::ok));
        lines.any(|line| wanted(&line.split_whitespace().collect::<Vec<_>>()))
    };
    rows("route", &|row| row.first() == Some(&interface))
        || rows("if_inet6", &|row| matches!(row, [_, _, _, GLOBAL, _, name] if *name == interface))
}

/// One line for each use of a card that its kernel driver serves.
pub(super) fn of_kernel_driver(host: &Host, card: &PciFunction) -> Vec<String> {
    through_kernel(&Holders::find(host), card)
}

fn through_kernel(holders: &Holders<'_>, card: &PciFunction) -> Vec<String> {
    let mut uses = Vec::new();
    for interface in entries(card.path().join("net")) {
        if has_routes(holders.host, &interface) {
            uses.push(format!("{interface} has routes"));
        }
        let links = entries(card.path().join("net").join(&interface));
        let uppers = links.iter().filter_map(|link| link.strip_prefix("upper_"));
        uses.extend(uppers.map(|upper| format!("{interface} carries {upper}")));
    }
    for name in
        ["infiniband_verbs", "infiniband_mad"].into_iter().flat_map(|class| entries(card.path().join(class)))
    {
        uses.extend(holders.of(&format!("/dev/infiniband/{name}")));
    }
    uses
}

/// The same for a card on vfio-pci.
pub(super) fn of_vfio(host: &Host, card: &PciFunction) -> Vec<String> {
    through_vfio(&Holders::find(host), card)
}

fn through_vfio(holders: &Holders<'_>, card: &PciFunction) -> Vec<String> {
    let group = fs::read_link(card.path().join("iommu_group")).unwrap_or_default();
    let group = group.file_name().map(|name| Path::new(name).display());
    let groups = group.into_iter().flat_map(|group| [group.to_string(), format!("noiommu-{group}")]);
    let devices = entries(card.path().join("vfio-dev")).into_iter().map(|name| format!("devices/{name}"));
    groups.chain(devices).flat_map(|file| holders.of(&format!("/dev/vfio/{file}"))).collect()
}

/// A few lines on a card's virtual functions, of which it may have 126. Those in use come first.
pub(super) fn of_virtual_functions(host: &Host, card: &PciFunction) -> Vec<String> {
    const MOST_LINES: usize = 6;
    let holders = Holders::find(host);
    let describe = |function: PciFunction| {
        let uses = [through_vfio(&holders, &function), through_kernel(&holders, &function)].concat();
        let driver = function.driver().map_or("no driver".into(), |driver| format!("on {driver}"));
        let state = match &uses[..] {
            [] => format!("{driver}, no user found"),
            [only] => format!("{driver}, {only}"),
            [first, rest @ ..] => format!("{driver}, {first}, and {} more", rest.len()),
        };
        (function, state, uses.is_empty())
    };
    let all: Vec<_> = card.virtual_functions().into_iter().map(describe).collect();
    let mut runs: Vec<_> = all.chunk_by(|one, next| one.1 == next.1).collect();
    runs.sort_by_key(|run| run[0].2);
    let rest = runs.split_off(runs.len().min(MOST_LINES)).concat();
    let line = |run: &[(PciFunction, String, bool)]| match run {
        [(first, state, _), .., (last, ..)] => format!("{first} to {last}: {state}"),
        _ => format!("{}: {}", run[0].0, run[0].1),
    };
    let in_use = rest.iter().filter(|(.., is_idle)| !is_idle).count();
    let more = (!rest.is_empty()).then(|| format!("and {} more, {in_use} of them in use", rest.len()));
    runs.into_iter().map(line).chain(more).collect()
}
