//! `mlx4ctl path`: a path record, under the names that `saquery` uses.

use std::net::Ipv6Addr;

use anyhow::Result;
use mlx4_fabric::sa::SubnetAdmin;
use mlx4_vfio::Gid;
use serde_json::json;

use crate::card::CardArgs;
use crate::card::link::ManagedPortArgs;
use crate::terminal::{merge, print};

#[derive(clap::Args)]
pub struct Args {
    /// The far port's GID [default: this port's own]
    gid: Option<Ipv6Addr>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    port: ManagedPortArgs,
    #[command(flatten)]
    card: CardArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let (origin, path) = args.card.with_management(true).run(
        |profile| profile,
        |device, origin| {
            let admin = SubnetAdmin::new(device, args.port.await_manager(device)?)?;
            let gid = args.gid.map_or_else(|| admin.port().gid(0), |gid| Ok(Gid(gid.octets())))?;
            Ok((origin, admin.path(gid, args.port.pkey)?))
        },
    )?;
    let fields = json!({
        "dgid": path.destination.to_string(),
        "sgid": path.source.to_string(),
        "dlid": path.destination_lid,
        "slid": path.source_lid,
        "flow_label": path.flow_label,
        "hop_limit": path.hop_limit,
        "tclass": path.traffic_class,
        "pkey": format!("{:#06x}", path.pkey),
        "sl": path.service_level,
        "mtu": path.mtu.bytes(),
        "rate": path.rate,
        "pkt_life": path.packet_life,
    });
    if args.json {
        let mut document = serde_json::to_value(origin)?;
        merge(&mut document, fields);
        return print(format_args!("{document:#}"));
    }
    print(origin)?;
    let mut fields = fields.as_object().into_iter().flatten();
    fields.try_for_each(|(name, value)| {
        print(format_args!("{:12}{}", format!("{name}:"), value.to_string().trim_matches('"')))
    })
}
