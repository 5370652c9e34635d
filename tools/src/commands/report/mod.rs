//! `mlx4ctl report`: saved results as tables and plots.

mod axis;
mod charts;
mod measure;
mod plot;
pub mod runs;
pub mod sheet;
mod tables;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
pub use tables::{all as tables, scale_table};

use crate::files::output::Output;
use crate::results::{Body, Saved, load};
use crate::terminal::print;

#[derive(clap::Args)]
pub struct Args {
    /// What `bench`, `scale` or perftest saved with --out_json, or printed. Later runs are compared with the first
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Where the plots go. An earlier NAME.svg moves to NAME.N.svg
    #[arg(short, long, value_name = "DIRECTORY", default_value = "mlx4-plots")]
    out: PathBuf,
    /// Print only the tables
    #[arg(long, conflicts_with = "out")]
    no_plots: bool,
    /// Print only one table of all the runs, as CSV
    #[arg(long, conflicts_with = "out")]
    csv: bool,
    /// perftest ran with -C, so its latencies are CPU cycles, which its files do not say
    #[arg(short = 'C', long, visible_alias = "report-cycles")]
    cycles: bool,
    /// Turn latencies in cycles into microseconds, at this rate of the CPU
    #[arg(long, value_name = "MHZ", value_parser = parse_mhz)]
    cpu_mhz: Option<f64>,
}

fn parse_mhz(text: &str) -> Result<f64> {
    let mhz = text.parse()?;
    ensure!((10.0..=100_000.0).contains(&mhz), "a CPU runs at 10 to 100000 MHz");
    Ok(mhz)
}

impl Args {
    /// Our own JSON is always in microseconds.
    fn settle_unit(&self, Saved { document, settings }: &mut Saved) {
        let (Body::Bench(bench), None) = (&mut document.body, &document.system) else { return };
        let is_perftests = !settings.contains_key("doorbell") && !settings.contains_key("model");
        let is_latency = bench.sweep.iter().all(|row| row.average.is_none());
        let in_cycles = settings.remove("time_unit").is_some() || self.cycles && is_perftests && is_latency;
        match self.cpu_mhz {
            Some(mhz) if in_cycles => bench.sweep.iter_mut().for_each(|row| row.divide_times(mhz)),
            None if in_cycles => drop(settings.insert("time_unit".into(), "cycles".into())),
            _ => {}
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut files =
        args.files.iter().map(|path| Ok((path.clone(), load(path)?))).collect::<Result<Vec<_>>>()?;
    files.iter_mut().flat_map(|(_, saved)| saved).for_each(|saved| args.settle_unit(saved));
    let runs = runs::gather(files);
    if args.csv {
        return print(sheet::csv(&runs)?.trim_end_matches('\n'));
    }
    print(tables(&runs))?;
    if args.no_plots {
        return Ok(());
    }
    for (name, figure) in charts::all(&runs) {
        let path = args.out.join(format!("{name}.svg"));
        if figure.panels.is_empty() {
            // It would pass for a plot of these runs.
            Output::retire(&path)?;
            continue;
        }
        let svg = figure.draw()?;
        fs::create_dir_all(&args.out).with_context(|| format!("cannot write {}", path.display()))?;
        Output::new(None, &path)?.write(svg)?;
        print(format_args!("wrote {}", path.display()))?;
    }
    Ok(())
}
