//! Preparing a host: `list`, `doctor`, `bind`, `unbind` and `borrow`.

pub mod bind;
pub mod borrow;
pub mod doctor;
mod users;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use mlx4_vfio::Locator;
use mlx4_vfio::inspect::PciFunction;
use mlx4_vfio::share::{self, Status};
use serde_json::json;

use crate::machine::attribute;
use crate::terminal::{Usage, print};

const VFIO: &str = "vfio-pci";

#[derive(Clone, clap::Args)]
pub struct Host {
    /// The directory that has the host's sys, proc and dev, for looking at a copy of them
    #[arg(long, value_name = "DIRECTORY", default_value = "/")]
    root: PathBuf,
}

impl Host {
    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.join(name)
    }

    fn cards(&self) -> Vec<PciFunction> {
        PciFunction::cards(&self.path("sys"))
    }

    /// The card with this address, or the host's only one.
    fn card(&self, address: Option<&str>) -> Result<PciFunction> {
        if let Some(address) = address {
            return PciFunction::at(&self.path("sys"), address)
                .map_err(|error| Usage(error.to_string()).into());
        }
        match &self.cards()[..] {
            [] => bail!("this host has no ConnectX-2 or ConnectX-3"),
            [only] => Ok(only.clone()),
            all => bail!(
                "name one of the cards: {}",
                all.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
            ),
        }
    }
}

/// The owner at one of the card's default sockets, if there is one: a few words on it, or why it will not say.
fn owner_of(card: &PciFunction) -> Option<mlx4_vfio::Result<String>> {
    let socket = card.to_string().parse::<Locator>().ok()?.owner()?.default_socket();
    let describe = |Status { pid, clients, .. }| {
        format!("process {pid} shares it at {}, and has {} attached", socket.display(), clients.len())
    };
    Some(share::status(&socket).map(describe))
}

/// The names in a directory, in order.
fn entries(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

fn product(card: &PciFunction) -> &'static str {
    match card.id().map_or(0, |(_, device)| device) {
        0x1003 => "ConnectX-3",
        0x1007 => "ConnectX-3 Pro",
        ..0x1000 => "in flash recovery",
        _ => "ConnectX-2",
    }
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: Host,
}

pub fn list(args: &ListArgs) -> Result<()> {
    let mut on_vfio = 0..;
    let cards = args.host.cards().into_iter().map(|card| {
        let (driver, (vendor, device)) = (card.driver(), card.id().unwrap_or_default());
        json!({
            "address": card.to_string(),
            "id": format!("{vendor:04x}:{device:04x}"),
            "card": product(&card),
            "driver": driver,
            "name": on_vfio.by_ref().take(usize::from(driver.as_deref() == Some(VFIO))).next().map(|nth| format!("mlx4_{nth}")),
            "iommu_group": card.iommu_group().ok(),
            "numa_node": attribute(card.path().join("numa_node")).and_then(|node| node.parse::<u32>().ok()),
            "interfaces": entries(card.path().join("net")),
        })
    });
    let cards: Vec<_> = cards.collect();
    if args.json {
        return print(format_args!("{:#}", json!({ "cards": cards })));
    } else if cards.is_empty() {
        return print("this host has no ConnectX-2 or ConnectX-3; `-d model` runs without one");
    }
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    table.set_header(["Address", "Id", "Card", "Driver", "Name", "Group", "Node", "Interfaces"]);
    for card in cards {
        table.add_row(card.as_object().into_iter().flatten().map(|(_, value)| match value {
            serde_json::Value::Null => "-".into(),
            other => other.to_string().replace(['"', '[', ']'], ""),
        }));
    }
    print(table.trim_fmt())
}
