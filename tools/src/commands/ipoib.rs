//! `mlx4ctl ipoib`: IP interfaces on a port, for a host whose kernel no longer has the card.

use std::time::Duration;

use anyhow::Result;
use clap::value_parser;
use mlx4_fabric::cm::ConnectionManager;
use mlx4_fabric::ipoib::{Config, Counters, Interface, IpNet, Joining};
use mlx4_fabric::sa::SubnetAdmin;
use mlx4_vfio::Device;

use crate::card::link::{ManagedPortArgs, parse_pkey};
use crate::card::{CardArgs, Origin};
use crate::terminal::{check_interrupt, print, say};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Mode {
    /// Every packet is one datagram, so the MTU is about 2044
    Datagram,
    /// Peers in this mode get a reliable connection, and the MTU is 65520
    Connected,
}

#[derive(clap::Args)]
pub struct Args {
    /// The interface to create
    #[arg(long, value_name = "IFACE")]
    name: String,
    /// How packets travel
    #[arg(long, default_value = "datagram")]
    mode: Mode,
    /// An address for it, such as 10.0.0.1/24. `ip address` works too
    #[arg(long, value_name = "ADDRESS/PREFIX")]
    address: Vec<IpNet>,
    /// Also create IFACE.PKEY, in this partition
    #[arg(long, value_name = "PKEY", value_parser = parse_pkey)]
    child: Vec<u16>,
    /// End a connection that has carried nothing for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 512, value_parser = value_parser!(u32).range(1..))]
    idle: u32,
    #[command(flatten)]
    port: ManagedPortArgs,
    #[command(flatten)]
    card: CardArgs,
}

pub fn run(args: &Args) -> Result<()> {
    args.card.with_management(true).run(|profile| profile, |device, origin| serve(args, device, &origin))
}

fn serve(args: &Args, device: &Device, origin: &Origin) -> Result<()> {
    let port = args.port.await_manager(device)?;
    let admin = SubnetAdmin::new(device, port)?;
    let manager = (args.mode == Mode::Connected).then(|| ConnectionManager::new(device, port)).transpose()?;

    let parent = args
        .address
        .iter()
        .fold(Config::new(&args.name).pkey(args.port.pkey), |config, &address| config.address(address));
    let children =
        args.child.iter().map(|&pkey| Config::new(&format!("{}.{pkey:04x}", args.name)).pkey(pkey));
    let (mut joining, mut interfaces) = (Vec::new(), Vec::new());
    for mut config in [parent].into_iter().chain(children) {
        if let Some(manager) = &manager {
            config = config.connected(manager).idle_time(Duration::from_secs(args.idle.into()));
        }
        joining.push((Joining::new(&admin, config)?, false));
    }
    print(origin)?;
    while check_interrupt().is_ok() {
        let is_ready = |(waiting, has_failed): &mut (Joining, bool)| {
            waiting.is_ready().unwrap_or_else(|error| {
                if !std::mem::replace(has_failed, true) {
                    say(format_args!("{} keeps trying to join its broadcast group: {error}", waiting.name()));
                }
                false
            })
        };
        for (ready, _) in joining.extract_if(.., is_ready) {
            let interface = interfaces.push_mut(ready.finish(device)?);
            print(format_args!(
                "{} is up, with MTU {} and link address {}",
                interface.name(),
                interface.mtu(),
                interface.link_address()
            ))?;
        }
        device.check_health()?;
        interfaces.iter().try_for_each(Interface::check)?;
        std::thread::sleep(Duration::from_millis(20));
    }
    interfaces.iter().try_for_each(|interface| {
        let Counters { sent, sent_connected, received, received_connected, dropped, .. } = interface.counters();
        print(format_args!(
            "{}: sent {sent} packets ({sent_connected} connected), received {received} ({received_connected} connected), dropped {dropped}",
            interface.name()
        ))
    })
}
