//! What a figure depends on, apart from the test.

use std::fs;
use std::path::Path;

use mlx4_vfio::{Device, Locator};
use nix::unistd::{SysconfVar, sysconf};
use procfs::{CpuInfo, Current};
use serde::{Deserialize, Serialize};

use crate::card::Origin;
use crate::machine::{attribute, huge_page_bytes};

#[derive(Clone, Serialize, Deserialize)]
pub struct System {
    #[serde(flatten)]
    pub origin: Origin,
    pub doorbell: String,
    pub pcie_link: Option<String>,
    pub iommu: Option<String>,
    pub page_bytes: u64,
    pub pinned_bytes: u64,
    /// Of the process's memory, reserved or transparent.
    pub huge_page_bytes: u64,
    pub cpu: Option<String>,
    pub cpu_governor: Option<String>,
    /// The rate of the counter that gives times and cycles, if it is the CPU's.
    pub counter_mhz: Option<f64>,
    /// Where the timed threads were pinned.
    pub cores: Vec<usize>,
    pub kernel: Option<String>,
    pub mlx4ctl: String,
}

impl System {
    pub fn new(origin: Origin, locator: &Locator, device: &Device) -> Self {
        let function = locator.function().map(|function| function.path());
        Self {
            origin,
            doorbell: if device.has_blueflame() { "BlueFlame" } else { "plain" }.into(),
            pcie_link: function.as_deref().and_then(pcie_link),
            iommu: function
                .and_then(|path| Some(fs::read_link(path.join("iommu")).ok()?.file_name()?.to_str()?.into())),
            page_bytes: sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(0) as u64,
            pinned_bytes: 0,
            huge_page_bytes: 0,
            cpu: CpuInfo::current().ok().and_then(|cpus| cpus.model_name(0).map(Into::into)),
            cpu_governor: attribute("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
            counter_mhz: None,
            cores: Vec::new(),
            kernel: attribute("/proc/sys/kernel/osrelease"),
            mlx4ctl: env!("CARGO_PKG_VERSION").into(),
        }
    }

    /// Once the queues exist. Gives the bytes that are on reserved huge pages.
    pub fn note_memory(&mut self, device: &Device) -> u64 {
        let [reserved, transparent] = huge_page_bytes().unwrap_or_default();
        (self.pinned_bytes, self.huge_page_bytes) = (device.usage().pinned_bytes, reserved + transparent);
        reserved
    }
}

fn pcie_link(function: &Path) -> Option<String> {
    let [speed, width] =
        ["current_link_speed", "current_link_width"].map(|name| attribute(function.join(name)));
    Some(format!("{} x{}", speed?.trim_end_matches(" PCIe"), width?))
}
