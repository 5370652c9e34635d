//! `mlx4ctl scale`: what one host of a cluster needs to reach every process of every peer, over RC and XRC.

mod host;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use mlx4_vfio::{Device, Profile};

use crate::card::CardArgs;
use crate::card::link::{Link, LinkArgs};
use crate::commands::report::scale_table;
use crate::machine::require_memory;
use crate::results::{Body, Document, OutputArgs, Point, Recorder, System};
use crate::terminal::{print, progress};
use host::{Host, Shape, Transport};

#[derive(clap::Args)]
pub struct Args {
    /// Numbers of other hosts
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,4,16,64")]
    #[arg(value_parser = value_parser!(u32).range(1..=1 << 20))]
    peers: Vec<u32>,
    /// Numbers of processes on each host
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,4,16")]
    #[arg(value_parser = value_parser!(u32).range(1..=1024))]
    receivers: Vec<u32>,
    /// Messages for each rate; more if that would leave a connection out
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u32).range(1..))]
    messages: u32,
    /// Sends that each QP may have outstanding
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u32).range(1..=8192))]
    tx_depth: u32,
    /// Receives posted on each process's SRQ
    #[arg(long, value_name = "N", default_value_t = 255, value_parser = value_parser!(u32).range(1..=16383))]
    rx_depth: u32,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    card: CardArgs,
    #[command(flatten)]
    link: LinkArgs,
}

impl Args {
    fn shapes(&self) -> impl Iterator<Item = Shape> {
        let (tx_depth, rx_depth) = (self.tx_depth, self.rx_depth);
        self.receivers.iter().flat_map(move |&receivers| {
            self.peers.iter().flat_map(move |&peers| {
                [Transport::Rc, Transport::Xrc].map(|transport| Shape {
                    transport,
                    peers,
                    receivers,
                    tx_depth,
                    rx_depth,
                })
            })
        })
    }

    fn most(&self, need: impl Fn(&Shape) -> u64) -> u64 {
        self.shapes().map(|shape| need(&shape)).max().unwrap_or(0)
    }

    fn profile(&self, least: Profile) -> Profile {
        let enough =
            |least: u32, need: fn(&Shape) -> u64| least.max(self.most(need).try_into().unwrap_or(u32::MAX));
        (least.clone())
            .qps(enough(least.qps, Shape::qps))
            .cqs(enough(least.cqs, |shape| shape.cqs() + 1))
            .translations(enough(least.translations, |shape| shape.bytes() / 2048))
    }
}

pub fn run(args: &Args) -> Result<()> {
    let (recorder, locator) = (Recorder::new(&args.output)?, args.card.locator()?);
    require_memory(args.most(Shape::bytes).into(), "--peers, --receivers or --tx-depth")?;
    let (mut system, mut points) = (None, Vec::new());
    let document = |system: &System, points: &[Point]| {
        Document::new(system.clone(), Body::Scale { points: points.into() })
    };
    let outcome = args.card.run(
        |least| args.profile(least),
        |device, origin| {
            let link = args.link.bring_up(device, origin.model, 1)?;
            let system = system.insert(System::new(origin, &locator, device));
            for shape in args.shapes() {
                progress(format_args!("measuring {shape}"));
                let point = link.explain(device, measure(device, &link, shape, args.messages, system));
                points.push(point.with_context(|| format!("with {shape}"))?);
                recorder.save(|| document(system, &points))?;
            }
            Ok(())
        },
    );
    if let Some(system) = system.as_ref().filter(|_| !args.output.json && !points.is_empty()) {
        print(format_args!("{}\n{}", system.origin, scale_table(&points, system.origin.model)))?;
    }
    recorder.finish(system.map(|system| document(&system, &points)), outcome)
}

fn measure(device: &Device, link: &Link, shape: Shape, messages: u32, system: &mut System) -> Result<Point> {
    let (before, start) = (device.usage(), Instant::now());
    let mut host = Host::new(device, link, shape)?;
    let (setup_seconds, after) = (start.elapsed().as_secs_f64(), device.usage());
    ensure!(
        u64::from(after.qps - before.qps) == shape.qps(),
        "the card has another number of QPs than was planned"
    );
    if after.pinned_bytes > system.pinned_bytes {
        system.note_memory(device);
    }

    let start = Instant::now();
    let messages = crate::files::dump::witness(host.exchange(messages.into()))?;
    let messages_per_second = messages as f64 / start.elapsed().as_secs_f64();
    Ok(Point {
        connection: shape.transport.to_string(),
        peers: shape.peers,
        receivers: shape.receivers,
        qps: after.qps - before.qps,
        srqs: after.srqs - before.srqs,
        cqs: after.cqs - before.cqs,
        context_bytes: after.context_bytes - before.context_bytes,
        ring_bytes: (after.dma_bytes - after.table_bytes) - (before.dma_bytes - before.table_bytes),
        setup_seconds,
        messages,
        messages_per_second,
    })
}
