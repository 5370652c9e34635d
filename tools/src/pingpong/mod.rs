//! `mlx4ctl pingpong`: rdma-core's `ibv_xsrq_pingpong`, with its flags and its exchange, so that either end
//! can be the stock program.

mod address;
mod game;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;
use mlx4_vfio::{Device, Mtu};
use serde_json::json;

use crate::card::{CardArgs, Origin};
use crate::link::{Activation, Link, LinkArgs};
use crate::socket::{Listener, Peer};
use crate::terminal::{merge, print, progress};
use address::Address;
use game::Game;

const END: &[u8; 4] = b"END\0";

#[derive(clap::Args)]
pub struct Args {
    /// The server. Without it, this is the server
    host: Option<String>,
    /// The TCP port of the exchange
    #[arg(short, long, default_value_t = 18515)]
    port: u16,
    /// Bytes in each message
    #[arg(short, long, default_value_t = 4096, value_parser = value_parser!(u32).range(1..))]
    size: u32,
    /// The path MTU in bytes
    #[arg(short, long, default_value = "1024", value_parser = parse_mtu)]
    mtu: Mtu,
    /// On the server, how many clients to expect. Several must share one XRC domain, as stock clients on one host do
    #[arg(short, long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    clients: u16,
    /// Round trips for each client
    #[arg(short, long = "num_tests", default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    num_tests: u32,
    /// The service level
    #[arg(short = 'l', long, default_value_t = 0, value_parser = value_parser!(u8).range(..=15))]
    sl: u8,
    /// Sleep on interrupts, and do not spin
    #[arg(short, long)]
    events: bool,
    /// Send a GRH, from this GID of the port
    #[arg(short, long, value_name = "INDEX")]
    gid_idx: Option<u8>,
    /// How long to wait for the other end at each step
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    card: CardArgs,
    #[command(flatten)]
    link: LinkArgs,
}

fn parse_mtu(text: &str) -> Result<Mtu> {
    Ok(Mtu::from_bytes(text.parse()?)?)
}

impl Args {
    fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    fn say(&self, text: impl std::fmt::Display) -> Result<()> {
        if self.json { Ok(()) } else { print(text) }
    }
}

pub fn run(args: &Args) -> Result<()> {
    // The server listens before it boots the card, so that an early client waits and is not refused.
    let meet: Box<dyn Fn() -> Result<Peer>> = match &args.host {
        Some(host) => {
            let addresses = Peer::resolve(host, args.port)?;
            Box::new(move || Peer::connect(&addresses, args.timeout()))
        }
        None => {
            let listener = Listener::bind(args.port)?;
            Box::new(move || listener.accept(args.timeout()))
        }
    };
    let (origin, link, round_trips) =
        args.card.run(|profile| profile, |device, origin| play(args, device, origin, &meet))?;
    if !args.json {
        return print("success");
    }
    let mut document = serde_json::to_value(origin)?;
    merge(&mut document, serde_json::to_value(link)?);
    merge(&mut document, json!({ "mtu": args.mtu.bytes(), "size": args.size, "round_trips": round_trips }));
    print(format_args!("{document:#}"))
}

fn play(
    args: &Args,
    device: &Device,
    origin: Origin,
    meet: &dyn Fn() -> Result<Peer>,
) -> Result<(Origin, Link, u64)> {
    let is_server = args.host.is_none();
    let limit = device.capabilities().max_message_bytes;
    ensure!(args.size <= limit, "--size is {}, but the card's limit is {limit}", args.size);
    args.say(&origin)?;
    let link = args.link.bring_up(device, origin.model, if is_server { 1 } else { 2 })?;
    ensure!(link.activation != Activation::ForcedLoopback, "port {} has no link; check the cable", link.port);
    ensure!(args.mtu <= link.mtu, "--mtu is {}, but the link's is {}", args.mtu.bytes(), link.mtu.bytes());
    args.say(&link)?;

    let mut game = Game::new(device, args, &link, if is_server { args.clients } else { 1 })?;
    let mut peers = Vec::new();
    for index in 0..game.connections() {
        progress("waiting for the other end");
        let (mut peer, local) = (meet()?, game.address(index));
        // The client speaks first, and the server answers once it can receive.
        if !is_server {
            peer.send(&local.encode())?;
        }
        let remote = Address::decode(&peer.receive("its address")?)?;
        ensure!(
            remote.lid != local.lid,
            "both ends have LID {}; give one of them another with --lid",
            local.lid
        );
        game.connect(index, remote)?;
        if is_server {
            peer.send(&local.encode())?;
        }
        args.say(format_args!("   local: {local}\n  remote: {remote}"))?;
        peers.push(peer);
    }
    let round_trips = game.play(is_server)?;

    // Nobody leaves before all have their last message, which may pass through another client's target.
    if !is_server {
        peers[0].send(END)?;
    }
    for peer in &mut peers {
        ensure!(&peer.receive("its END")? == END, "the peer ended with something other than END");
    }
    peers.iter_mut().filter(|_| is_server).try_for_each(|peer| peer.send(END))?;
    Ok((origin, link, round_trips))
}
