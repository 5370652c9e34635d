//! The tree that the library shows a program in place of `/sys/class/infiniband` and `/dev/infiniband`.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mlx4_vfio::{
    Device, Error, Event, EventStream, Gid, LinkLayer, Locator, PhysicalState, Port, PortInfo, PortState,
    RoceVersion,
};

const DEVICE: &str = "sys/class/infiniband/mlx4_0";
/// A link that comes up raises no event until it is ACTIVE.
const PERIOD: Duration = Duration::from_secs(1);

pub struct Files<'a> {
    device: &'a Device,
    root: PathBuf,
    events: EventStream,
    /// What each file holds.
    written: HashMap<String, String>,
    /// If a port is not ACTIVE.
    next_look: Option<Instant>,
}

/// In groups of four digits.
fn colons(bytes: &[u8]) -> String {
    bytes.chunks(2).map(hex::encode).collect::<Vec<_>>().join(":")
}

impl<'a> Files<'a> {
    pub fn new(device: &'a Device, root: &Path, locator: &Locator) -> Result<Self> {
        let (events, written) = (device.event_stream()?, HashMap::new());
        let mut files = Self { device, root: std::path::absolute(root)?, events, written, next_look: None };
        let identity = device.identity();
        for (name, text) in [
            ("node_type", "1: CA".into()),
            ("node_desc", format!("MT{} ConnectX Mellanox Technologies", identity.device_id)),
            ("fw_ver", identity.firmware.to_string()),
            ("hw_rev", format!("{:x}", identity.hardware_version)),
            ("hca_type", format!("MT{}", identity.device_id)),
            ("board_id", identity.board_id.clone()),
            ("node_guid", colons(&identity.node_guid.to_be_bytes())),
            ("sys_image_guid", colons(&identity.system_image_guid.to_be_bytes())),
            ("../../infiniband_verbs/uverbs0/ibdev", "mlx4_0".into()),
        ] {
            files.write(name, text)?;
        }
        // Programs look there for the card's NUMA node.
        if let Some(function) = locator.function() {
            symlink(format!("/sys/bus/pci/devices/{function}"), root.join(DEVICE).join("device"))?;
        }
        let mut names = vec!["uverbs0".to_owned(), "rdma_cm".into()];
        files.write("../../infiniband_mad/abi_version", "5".into())?;
        for (port, kind) in
            (1..=device.capabilities().ports).flat_map(|port| [(port, "umad"), (port, "issm")])
        {
            let name = names.push_mut(format!("{kind}{}", port - 1));
            files.write(&format!("../../infiniband_mad/{name}/ibdev"), "mlx4_0".into())?;
            files.write(&format!("../../infiniband_mad/{name}/port"), port.to_string())?;
        }
        // UCX ignores a device whose file is no character device.
        fs::create_dir_all(root.join("dev/infiniband"))?;
        for name in names {
            symlink("/dev/null", root.join("dev/infiniband").join(name))?;
        }
        files.write_ports(true).map(|()| files)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Brings the ports' files up to date, if they may have changed.
    pub fn refresh(&mut self) -> Result<()> {
        let concerns_port = |event: &Event| {
            matches!(
                event,
                Event::PortActive(_) | Event::PortDown(_) | Event::PortChanged(_) | Event::Lost(_)
            )
        };
        let has_changed = std::iter::from_fn(|| self.events.next_event()).filter(concerns_port).count() > 0;
        if has_changed || self.next_look.is_some_and(|time| time <= Instant::now()) {
            self.write_ports(has_changed)
        } else {
            Ok(())
        }
    }

    /// A reader sees the old text or the new, and never a part.
    fn write(&mut self, name: &str, text: String) -> Result<()> {
        if self.written.get(name) != Some(&text) {
            let (path, new) = (self.root.join(DEVICE).join(name), self.root.join("new"));
            let replace = || {
                fs::create_dir_all(path.parent().unwrap_or(&path))?;
                fs::write(&new, format!("{text}\n")).and_then(|()| fs::rename(&new, &path))
            };
            replace().with_context(|| format!("writing {}", path.display()))?;
            self.written.insert(name.into(), text);
        }
        Ok(())
    }

    fn write_ports(&mut self, with_tables: bool) -> Result<()> {
        self.next_look = None;
        for number in 1..=self.device.capabilities().ports {
            let port = self.device.port(number)?;
            let info = port.query()?;
            self.next_look =
                self.next_look.or((info.state != PortState::Active).then(|| Instant::now() + PERIOD));
            let tables = if with_tables { tables(&port, &info)? } else { Vec::new() };
            for (name, text) in
                attributes(&info).into_iter().map(|(name, text)| (name.to_owned(), text)).chain(tables)
            {
                self.write(&format!("ports/{number}/{name}"), text)?;
            }
        }
        Ok(())
    }
}

/// In the words of Linux's `core/sysfs.c`.
fn attributes(info: &PortInfo) -> [(&'static str, String); 9] {
    let physical = match info.physical_state {
        PhysicalState::Training => "PortConfigurationTraining".into(),
        PhysicalState::Recovering => "LinkErrorRecovery".into(),
        PhysicalState::Other(_) => "<unknown>".into(),
        state => format!("{state:?}"),
    };
    let speed = match info.lane_gbps {
        _ if info.is_fdr10 => "FDR10",
        14.0 => "FDR",
        10.0 => "QDR",
        5.0 => "DDR",
        _ => "SDR",
    };
    [
        ("state", format!("{}: {}", info.state as u8, info.state)),
        ("phys_state", format!("{}: {physical}", info.physical_state.code())),
        ("lid", format!("{:#x}", info.lid)),
        ("lid_mask_count", info.lmc.to_string()),
        ("sm_lid", format!("{:#x}", info.manager_lid)),
        ("sm_sl", info.manager_service_level.to_string()),
        ("cap_mask", format!("{:#010x}", info.capability_mask)),
        ("rate", format!("{} Gb/sec ({}X {speed})", f32::from(info.width) * info.lane_gbps, info.width)),
        ("link_layer", format!("{:?}", info.link_layer)),
    ]
}

/// The P_Keys, and the GIDs up to the first empty one after those in use.
fn tables(port: &Port, info: &PortInfo) -> Result<Vec<(String, String)>> {
    let is_ethernet = info.link_layer == LinkLayer::Ethernet;
    let mut files: Vec<_> = (0..)
        .zip(port.pkeys()?)
        .map(|(index, pkey)| (format!("pkeys/{index}"), format!("{pkey:#06x}")))
        .collect();
    for index in 0..info.gid_table_len as u8 {
        let gid = match port.gid(index) {
            Err(Error::Port { .. }) => None,
            outcome => Some(outcome?),
        };
        files.push((format!("gids/{index}"), colons(&gid.unwrap_or(Gid([0; 16])).0)));
        if gid.is_none() {
            break;
        }
        let is_v2 = is_ethernet && port.roce_address(index)?.version == RoceVersion::V2;
        files.push((format!("gid_attrs/types/{index}"), if is_v2 { "RoCE v2" } else { "IB/RoCE v1" }.into()));
    }
    Ok(files)
}
