//! This host's memory and cores.

use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use mlx4_vfio::Locator;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use procfs::process::Process;
use procfs::{Current, CurrentSI, FromRead, KernelStats, Meminfo, ProcessCGroups};

use crate::text;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// `--root` can put any file in the place of the kernel's.
const MAX_ATTRIBUTE: u64 = 16 << 20;

/// A file of sysfs or procfs, without the space around it.
pub fn attribute(path: impl AsRef<Path>) -> Option<String> {
    text::read(path.as_ref(), MAX_ATTRIBUTE).ok().map(|text| text.trim().to_owned())
}

/// Of this process's memory, the bytes that are on reserved huge pages, and on transparent ones.
pub fn huge_page_bytes() -> Option<[u64; 2]> {
    let all = Process::myself().and_then(|process| process.smaps_rollup()).ok()?.memory_map_rollup;
    let sizes = &all.iter().next()?.extension.map;
    Some(["Private_Hugetlb", "AnonHugePages"].map(|key| sizes.get(key).copied().unwrap_or(0)))
}

/// The ticks that all cores together have spent in user code, and idle.
#[derive(Clone, Copy)]
pub struct CpuTimes([u64; 2]);

impl CpuTimes {
    pub fn now() -> Option<Self> {
        KernelStats::current().ok().map(|all| Self([all.total.user, all.total.idle]))
    }

    /// In per cent, by perftest's sum, which leaves the kernel's time out.
    pub fn busy_since(self, Self(before): Self) -> f64 {
        let [user, idle] = [0, 1].map(|nth| self.0[nth].saturating_sub(before[nth]) as f64);
        100.0 * user / (user + idle).max(1.0)
    }
}

/// The most that the driver pins for one buffer: a power of two in a huge page, or whole huge pages.
pub fn pinned_for(bytes: u128) -> u128 {
    const HUGE_PAGE: u128 = 2 << 20;
    if bytes < HUGE_PAGE { bytes.next_power_of_two() } else { bytes.next_multiple_of(HUGE_PAGE) }
}

/// What the tightest of this process's control groups has left. Its file cache can be reclaimed.
fn room_in_cgroup(root: &Path) -> Option<u64> {
    let ProcessCGroups(groups) = FromRead::from_file(root.join("proc/self/cgroup")).ok()?;
    let rooms = groups.iter().filter_map(|group| {
        let (mount, limit, usage, cache) = match &group.controllers[..] {
            [] => ("", "memory.max", "memory.current", "file"),
            [only] if only == "memory" => {
                ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache")
            }
            _ => return None,
        };
        let room = |group: &Path| {
            let read = |name| attribute(root.join("sys/fs/cgroup").join(mount).join(group).join(name));
            let [limit, usage] = [limit, usage].map(|name| read(name)?.parse::<u64>().ok());
            let statistics = read("memory.stat")?;
            let cache =
                statistics.lines().find_map(|line| line.strip_prefix(cache)?.strip_prefix(' ')?.parse().ok());
            Some(limit?.saturating_sub(usage?.saturating_sub(cache?)))
        };
        Path::new(group.pathname.trim_start_matches('/')).ancestors().filter_map(room).min()
    });
    rooms.min()
}

/// Pinned memory cannot be swapped, so asking for too much would get some process killed. `flags` would lower it.
pub fn require_memory(buffers: u128, flags: &str) -> Result<()> {
    /// For the card's tables, and for stacks and heaps.
    const BESIDES: u128 = 64 << 20;
    let (needed, host) = (buffers + BESIDES, Meminfo::current().ok());
    let reserved =
        host.as_ref().and_then(|host| Some(host.hugepages_free? * host.hugepagesize?)).unwrap_or(0);
    let mebibytes = needed >> 20;
    if let Some(ordinary) =
        host.and_then(|host| host.mem_available).into_iter().chain(room_in_cgroup("/".as_ref())).min()
    {
        let available = ordinary.saturating_add(reserved) >> 20;
        ensure!(
            mebibytes <= available.into(),
            "the buffers need {mebibytes} MiB, but {available} MiB is available; lower {flags}"
        );
    }
    // Asking, without touching it, meets `ulimit -v` and strict overcommitment now, where it is no abort.
    let mut probe = Vec::<u8>::new();
    let is_granted = usize::try_from(needed).is_ok_and(|needed| probe.try_reserve_exact(needed).is_ok());
    std::hint::black_box(probe);
    ensure!(is_granted, "the buffers need {mebibytes} MiB, which this process may not have; lower {flags}");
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

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_tightest_control_group_counts_and_its_cache_does_not() {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        };
        write("proc/self/cgroup", "0::/job/step\n");
        assert_eq!(room_in_cgroup(root.path()), None);
        for (group, limit) in [("", "9000"), ("job", "1000"), ("job/step", "max")] {
            write(&format!("sys/fs/cgroup/{group}/memory.max"), limit);
            write(&format!("sys/fs/cgroup/{group}/memory.current"), "700");
            write(&format!("sys/fs/cgroup/{group}/memory.stat"), "file_mapped 1\nfile 400\n");
        }
        assert_eq!(room_in_cgroup(root.path()), Some(700));
    }
}
