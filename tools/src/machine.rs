//! This host's memory and cores.

use std::fs;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use mlx4_vfio::Locator;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// A file of sysfs or procfs that holds one value.
pub fn attribute(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

/// The value of the first line `key: value` in a file of procfs.
pub fn field(path: impl AsRef<Path>, key: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().to_owned())
}

/// The same for a value in kB, as bytes.
pub fn bytes(path: impl AsRef<Path>, key: &str) -> Option<u64> {
    Some(field(path, key)?.trim_end_matches(" kB").parse::<u64>().ok()? << 10)
}

/// Pinned memory cannot be swapped, so asking for too much would get some process killed. `flags` would lower it.
pub fn require_memory(needed: u128, flags: &str) -> Result<()> {
    let Some(available) = bytes("/proc/meminfo", "MemAvailable") else { return Ok(()) };
    let reserved = field("/proc/meminfo", "HugePages_Free").and_then(|count| count.parse::<u64>().ok());
    let available = available + reserved.unwrap_or(0) * bytes("/proc/meminfo", "Hugepagesize").unwrap_or(0);
    let (needed, available) = (needed >> 20, available >> 20);
    ensure!(
        needed <= available.into(),
        "the buffers need {needed} MiB, but {available} MiB is available; lower {flags}"
    );
    Ok(())
}

/// A list of cores, as the kernel writes one: `0,4-7`.
#[derive(Clone, Debug, PartialEq)]
pub struct Cores(pub Vec<usize>);

impl FromStr for Cores {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut cores = Vec::new();
        for item in text.split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let (first, last): (usize, usize) = (first.trim().parse()?, last.trim().parse()?);
            ensure!(first <= last && last < CpuSet::count(), "{item} is no range of cores");
            cores.extend(first..=last);
        }
        Ok(Self(cores))
    }
}

impl Cores {
    /// Those on the card's NUMA node that this process may use. `None` for a model, or if there are none.
    pub fn near(card: &Locator) -> Option<Self> {
        let Self(mut cores) = attribute(card.function()?.path().join("local_cpulist"))?.parse().ok()?;
        let allowed = sched_getaffinity(THIS_THREAD).ok()?;
        cores.retain(|&core| allowed.is_set(core).unwrap_or(false));
        (!cores.is_empty()).then_some(Self(cores))
    }
}

/// Keeps this thread, and those that it starts, on `cores`.
pub fn pin_to(cores: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    let outcome =
        cores.iter().try_for_each(|&core| set.set(core)).and_then(|()| sched_setaffinity(THIS_THREAD, &set));
    outcome.with_context(|| format!("this process may not run on core {cores:?}"))
}
