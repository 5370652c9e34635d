//! `mlx4ctl report`: saved results as tables and plots.

mod charts;
mod plot;
mod tables;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
pub use tables::scale_table;

use crate::files::output::Output;
use crate::results::{Bench, Body, Document, Row, System, load};
use crate::terminal::print;
use crate::text::printable;

#[derive(clap::Args)]
pub struct Args {
    /// What `bench`, `scale` or perftest saved with --out_json. Later runs are compared with the first
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Where the plots go. An earlier NAME.svg moves to NAME.N.svg
    #[arg(short, long, value_name = "DIRECTORY", default_value = "mlx4-plots")]
    out: PathBuf,
    /// Print only the tables
    #[arg(long, conflicts_with = "out")]
    no_plots: bool,
}

struct Run {
    name: String,
    document: Document,
}

impl Run {
    fn bench(&self) -> Option<&Bench> {
        match &self.document.body {
            Body::Bench(bench) => Some(bench),
            Body::Scale { .. } => None,
        }
    }

    fn is_model(&self) -> bool {
        self.document.system.as_ref().is_some_and(|system| system.origin.model)
    }

    /// What it was measured on, in one line.
    fn provenance(&self) -> String {
        let Some(System { origin, doorbell, pcie_link, cpu, .. }) = &self.document.system else {
            return format!("perftest on {}", self.bench().map_or("", |bench| &bench.test_info.device));
        };
        let card = match origin.model {
            true => "a software model, not a card".into(),
            false => format!("{}, firmware {}", origin.device, origin.firmware),
        };
        let cut = (!self.document.complete).then(|| "cut short".into());
        let parts = [Some(card), pcie_link.clone(), Some(format!("{doorbell} doorbells")), cpu.clone(), cut];
        parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    /// perftest saves one size to a file, so its files of one test and different sizes are one run.
    fn absorb(&mut self, next: &Self) -> bool {
        let (None, None) = (&self.document.system, &next.document.system) else { return false };
        let (Body::Bench(ours), Some(theirs)) = (&mut self.document.body, next.bench()) else { return false };
        let [this, that] = [&ours.test_info, &theirs.test_info]
            .map(|info| (&info.test, &info.connection, &info.device, info.qps, info.unit));
        let is_new = |row: &Row| ours.sweep.iter().all(|known| known.size != row.size);
        let belongs = this == that && theirs.sweep.iter().all(is_new);
        if belongs {
            ours.sweep.extend(theirs.sweep.iter().cloned());
            ours.sweep.sort_by_key(|row| row.size);
        }
        belongs
    }
}

/// What is compared between runs.
#[derive(Clone, Copy, PartialEq)]
enum Measure {
    Bandwidth,
    Latency,
}

impl Measure {
    fn label(self) -> &'static str {
        if self == Self::Bandwidth { "Average bandwidth, Gb/s" } else { "Typical latency, µs" }
    }

    /// By size. A run for a time has no median, so there the mean stands in.
    fn of(self, run: &Run) -> Vec<(f64, f64)> {
        let Some(Bench { test_info, sweep, .. }) = run.bench() else { return Vec::new() };
        let value = |row: &Row| match self {
            Self::Bandwidth => row.average.map(|rate| rate * test_info.unit.bytes_a_second() * 8.0 / 1e9),
            Self::Latency => row.t_typical.or(row.t_avg),
        };
        sweep.iter().filter_map(|row| Some((row.size.into(), value(row)?))).collect()
    }

    /// The first run that has this measure, and each later one with its ratios to that.
    fn compare(self, runs: &[Run]) -> Vec<Comparison<'_>> {
        let mut measured =
            runs.iter().map(|run| (run, self.of(run))).filter(|(_, values)| !values.is_empty());
        let Some((base, before)) = measured.next() else { return Vec::new() };
        let pair =
            |(size, after): (f64, f64)| Some([size, before.iter().find(|old| old.0 == size)?.1, after]);
        measured
            .map(|(other, after)| Comparison {
                base,
                other,
                rows: after.into_iter().filter_map(pair).collect(),
            })
            .collect()
    }
}

struct Comparison<'a> {
    base: &'a Run,
    other: &'a Run,
    /// Each size that both have, and their values.
    rows: Vec<[f64; 3]>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut runs: Vec<Run> = Vec::new();
    for path in &args.files {
        let is_unique = args.files.iter().filter(|other| other.file_stem() == path.file_stem()).count() == 1;
        let name = path.file_stem().filter(|_| is_unique).map_or(&**path, Path::new).display().to_string();
        let run = Run { name: printable(&name), document: load(path)? };
        if !runs.last_mut().is_some_and(|last| last.absorb(&run)) {
            runs.push(run);
        }
    }
    runs.iter().try_for_each(|run| print(tables::of_run(run)))?;
    for measure in [Measure::Bandwidth, Measure::Latency] {
        measure
            .compare(&runs)
            .iter()
            .try_for_each(|comparison| print(tables::of_comparison(measure, comparison)))?;
    }
    if args.no_plots {
        return Ok(());
    }
    for (name, figure) in charts::all(&runs) {
        let (path, svg) = (args.out.join(format!("{name}.svg")), figure.draw()?);
        fs::create_dir_all(&args.out).with_context(|| format!("cannot write {}", path.display()))?;
        Output::new(None, &path)?.write(svg)?;
        print(format_args!("wrote {}", path.display()))?;
    }
    Ok(())
}
