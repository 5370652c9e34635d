//! `mlx4ctl pingpong`: rdma-core's `ibv_xsrq_pingpong`, with its flags and its exchange, so that either end
//! can be the stock program.

mod address;
mod game;
mod post_mortem;

use anyhow::{Result, ensure};
use clap::value_parser;
use mlx4_vfio::{Device, Gid, Mtu, Profile};
use serde_json::json;

use crate::card::link::{Link, LinkArgs, parse_mtu};
use crate::card::{CardArgs, Origin};
use crate::machine::require_memory;
use crate::peer::{Meeting, PeerArgs};
use crate::terminal::{merge, print};
use address::{Address, RECORD_BYTES};
use game::Game;

const END: &[u8; 4] = b"END\0";

#[derive(clap::Args)]
#[command(infer_long_args = true, mut_arg("gid_index", |arg| arg.visible_short_alias('g').visible_alias("gid-idx")))]
pub struct Args {
    #[command(flatten)]
    peer: PeerArgs,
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

    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    card: CardArgs,
    #[command(flatten)]
    link: LinkArgs,
}

impl Args {
    fn say(&self, text: impl std::fmt::Display) -> Result<()> {
        if self.json { Ok(()) } else { print(text) }
    }
}

/// With room to translate the buffer, whose run of entries is rounded up to a power of two.
fn profile(args: &Args, least: Profile) -> Profile {
    let translations = least.translations.max(args.size / 1024);
    least.translations(translations)
}

pub fn run(args: &Args) -> Result<()> {
    let meeting = args.peer.prepare(&args.card.locator()?)?;
    let (origin, link, round_trips) = args
        .card
        .with_management(meeting.needs_management())
        .run(|least| profile(args, least), |device, origin| play(args, device, origin, &meeting))?;
    if !args.json {
        return print("success");
    }
    let mut document = serde_json::to_value(origin)?;
    merge(&mut document, serde_json::to_value(link)?);
    merge(&mut document, json!({ "mtu": args.mtu.bytes(), "size": args.size, "round_trips": round_trips }));
    print(format_args!("{document:#}"))
}

fn play(args: &Args, device: &Device, origin: Origin, meeting: &Meeting) -> Result<(Origin, Link, u64)> {
    let is_server = args.peer.is_server();
    let limit = device.capabilities().max_message_bytes;
    ensure!(args.size <= limit, "--size is {}, but the card's limit is {limit}", args.size);
    require_memory(args.size.into(), "--size")?;
    args.say(&origin)?;
    let (first, link) = meeting.meet_and_link(device, origin.model, &args.link)?;
    link.check_mtu(args.mtu)?;
    args.say(&link)?;

    let mut game = Game::new(device, args, &link, if is_server { args.clients } else { 1 })?;
    let (mut peers, mut first) = (Vec::new(), Some(first));
    for index in 0..game.connections() {
        let (mut peer, local) = (first.take().map_or_else(|| meeting.meet(&peers), Ok)?, game.address(index));
        // The client speaks first, and the server answers once it can receive.
        if !is_server {
            peer.send(&local.encode())?;
        }
        let remote = Address::decode(&peer.receive(RECORD_BYTES, "its address")?)?;
        link.check_peer(remote.lid, Some(remote.gid).filter(|&gid| gid != Gid::default()))?;
        game.connect(index, remote)?;
        if is_server {
            peer.send(&local.encode())?;
        }
        args.say(format_args!("   local: {local}\n  remote: {remote}"))?;
        peers.push(peer);
    }
    let outcome = game.play(is_server, &peers);
    let outcome = peers.iter().fold(outcome, |outcome, peer| peer.explain(outcome));
    let outcome = outcome.map_err(|error| post_mortem::explain(args, &mut peers, error));
    let round_trips = crate::files::dump::witness(link.explain(device, outcome))?;

    // Nobody leaves before all have their last message, which may pass through another client's target.
    if !is_server {
        peers[0].send(END)?;
    }
    for peer in &mut peers {
        ensure!(peer.receive(END.len(), "its END")? == END, "the peer ended with something other than END");
    }
    peers.iter_mut().filter(|_| is_server).try_for_each(|peer| peer.send(END))?;
    Ok((origin, link, round_trips))
}
