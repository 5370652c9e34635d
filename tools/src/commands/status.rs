//! `mlx4ctl status`: what an owner's clients hold.

use std::path::PathBuf;

use anyhow::Result;
use mlx4_vfio::Locator;
use mlx4_vfio::share::{self, Status};
use serde_json::json;

use crate::machine::attribute;
use crate::terminal::print;
use crate::text::printable;

#[derive(clap::Args)]
pub struct Args {
    /// The card, or shared:PATH [default: the one card on vfio-pci, or the model on a host without a ConnectX]
    #[arg(short, long)]
    device: Option<Locator>,
    /// The owner's socket
    #[arg(long, value_name = "PATH", conflicts_with = "device")]
    socket: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let socket = match &args.socket {
        Some(socket) => socket.clone(),
        None => {
            let card = args.device.clone().map_or_else(Locator::discover, Ok)?;
            card.owner().filter(|_| card.shared_socket().is_none()).unwrap_or(card).default_socket()
        }
    };
    let Status { pid, device, is_model, clients, objects, pinned_bytes, owner_pinned_bytes, .. } =
        share::status(&socket)?;
    if args.json {
        let document = json!({
            "device": device, "model": is_model, "socket": socket.to_string_lossy(), "pid": pid,
            "clients": clients, "objects": objects, "pinned_bytes": pinned_bytes, "owner_pinned_bytes": owner_pinned_bytes,
        });
        return print(format_args!("{document:#}"));
    }
    let kind = if is_model { " (a software model, not a card)" } else { "" };
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    table.set_header(["Process", "Command", "Objects", "Pinned KiB"]);
    for client in clients {
        let command = printable(&attribute(format!("/proc/{}/comm", client.pid)).unwrap_or_default());
        table.add_row([
            client.pid.to_string(),
            command,
            client.objects.to_string(),
            (client.pinned_bytes >> 10).to_string(),
        ]);
    }
    table.add_row(["all".into(), String::new(), objects.to_string(), (pinned_bytes >> 10).to_string()]);
    print(format_args!(
        "device:     {device}{kind}\nowner:      process {pid}, at {}, with {} KiB pinned\n{}",
        socket.display(),
        owner_pinned_bytes >> 10,
        table.trim_fmt()
    ))
}
