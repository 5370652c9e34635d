//! `mlx4ctl info`: the card and its ports, under the names that `ibv_devinfo` and `ibstat` use.

use std::fmt::Write;
use std::time::Duration;

use anyhow::Result;
use mlx4_vfio::{Device, PhysicalState, PortInfo};
use serde_json::{Value, json};

use crate::card::CardArgs;
use crate::card::link::{LINK_WAIT, await_links};
use crate::terminal::{merge, print};

#[derive(clap::Args)]
pub struct Args {
    /// Add the card's limits, and what bring-up took
    #[arg(short, long)]
    verbose: bool,
    /// Opening resets the card, so wait this long for its links to come back
    #[arg(long, value_name = "SECONDS", default_value_t = LINK_WAIT.as_secs() as u16)]
    wait: u16,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    card: CardArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let (origin, mut fields) =
        args.card.run(|profile| profile, |device, origin| Ok((origin, describe(device, args)?)))?;
    if args.json {
        let mut document = serde_json::to_value(origin)?;
        merge(&mut document, fields.take());
        return print(format_args!("{document:#}"));
    }
    let mut text = format!("{origin}\n");
    render(&mut text, &fields, 0)?;
    print(text.trim_end())
}

fn render(text: &mut String, fields: &Value, indent: usize) -> std::fmt::Result {
    const VALUE_COLUMN: usize = 28;
    for (name, value) in fields.as_object().into_iter().flatten() {
        let label = format!("{:indent$}{name}:", "");
        match value {
            Value::Array(items) => items.iter().try_for_each(|item| render(text, item, indent + 4))?,
            Value::Object(_) => writeln!(text, "{label}").and_then(|()| render(text, value, indent + 4))?,
            Value::String(string) => writeln!(text, "{label:VALUE_COLUMN$}{string}")?,
            other => writeln!(text, "{label:VALUE_COLUMN$}{other}")?,
        }
    }
    Ok(())
}

fn guid(value: u64) -> String {
    [48, 32, 16, 0].map(|shift| format!("{:04x}", value >> shift & 0xffff)).join(":")
}

fn describe(device: &Device, args: &Args) -> Result<Value> {
    let (identity, caps) = (device.identity(), device.capabilities());
    let mut fields = json!({
        "transport": "InfiniBand (0)",
        "fw_ver": identity.firmware.to_string(),
        "node_guid": guid(identity.node_guid),
        "sys_image_guid": guid(identity.system_image_guid),
        "vendor_id": format!("{:#06x}", identity.vendor_oui),
        "vendor_part_id": identity.device_id,
        "hw_ver": format!("0x{:X}", identity.hardware_version),
        "board_id": identity.board_id,
        "phys_port_cnt": caps.ports,
    });
    if args.verbose {
        merge(&mut fields, limits(device));
    }

    await_links(device, Duration::from_secs(args.wait.into()))?;
    let ports = (1..=caps.ports).map(|number| Ok(describe_port(number, &device.port(number)?.query()?)));
    let ports = ports.collect::<Result<Vec<_>>>()?;
    merge(&mut fields, json!({ "ports": ports }));
    Ok(fields)
}

/// The card's own limits. Linux shows its profile's for the counts of objects.
fn limits(device: &Device) -> Value {
    let caps = device.capabilities();
    let milliseconds = |time: &Duration| (time.as_secs_f64() * 1e4).round() / 10.0;
    let stages: serde_json::Map<_, _> =
        device.stages().iter().map(|(stage, time)| (stage.to_string(), milliseconds(time).into())).collect();
    json!({
        "features": caps.features.iter_names().map(|(name, _)| name).collect::<Vec<_>>().join(" "),
        "max_qp": caps.max_qps,
        "max_qp_wr": caps.max_send_depth,
        "max_sge": caps.max_buffers,
        "max_cq": caps.max_cqs,
        "max_cqe": caps.max_cq_capacity,
        "max_mr": caps.max_regions,
        "max_pd": caps.max_pds,
        "max_xrcd": caps.max_xrc_domains,
        "max_qp_rd_atom": caps.max_responder_reads,
        "max_qp_init_rd_atom": caps.max_requester_reads,
        "max_srq": caps.max_srqs,
        "max_srq_wr": caps.max_srq_depth,
        "max_srq_sge": caps.max_buffers.saturating_sub(1),
        "max_msg_sz": caps.max_message_bytes,
        "pinned_bytes": device.usage().pinned_bytes,
        "bring_up_ms": stages,
    })
}

fn describe_port(number: u8, info: &PortInfo) -> Value {
    let physical = match info.physical_state {
        PhysicalState::Training => "PortConfigurationTraining".into(),
        PhysicalState::Recovering => "LinkErrorRecovery".into(),
        other => format!("{other:?}"),
    };
    json!({
           "port": number,
           "state": format!("PORT_{} ({})", info.state, info.state as u8),
           "phys_state": physical,
           "rate": (f32::from(info.width) * info.lane_gbps) as u32,
           "max_mtu": info.max_mtu.bytes(),
           "active_mtu": info.active_mtu.bytes(),
           "sm_lid": info.manager_lid,
           "port_lid": info.lid,
           "port_lmc": info.lmc,
           "port_cap_flags": format!("{:#010x}", info.capability_mask),
           "port_guid": guid(info.guid),
    "mac": info.mac.map_or("none".into(), |mac| mac.to_string()),
           "link_layer": format!("{:?}", info.link_layer),
           "supports": match (info.can_infiniband, info.can_ethernet) {
               (true, true) => "InfiniBand, Ethernet",
               (true, false) => "InfiniBand",
               (false, _) => "Ethernet",
           },
       })
}
