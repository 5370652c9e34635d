//! Results for a spreadsheet: one table, with a row for each size or point of each run.

use anyhow::Result;

use super::runs::Run;
use crate::results::{Body, Point, Row};
use crate::text::printable;

const SETTINGS: [&str; 10] = [
    "test",
    "Device",
    "firmware",
    "Connection_type",
    "Link_type",
    "Mtu",
    "Number_of_qps",
    "TX_depth",
    "Max_inline_data",
    "doorbell",
];

/// The factor makes Gb/s of the run's unit.
type Figure = (&'static str, fn(&Row, f64) -> Option<f64>);

const FIGURES: [Figure; 21] = [
    ("bytes", |row, _| Some(row.size.into())),
    ("iterations", |row, _| Some(row.iterations as f64)),
    ("repeats", |row, _| Some(row.measurements().len() as f64)),
    ("peak_gbps", |row, factor| row.peak.filter(|&peak| peak > 0.0).map(|peak| peak * factor)),
    ("average_gbps", |row, factor| Some(row.average? * factor)),
    ("lowest_gbps", |row, factor| Some(row.average.and(row.range)?[0] * factor)),
    ("highest_gbps", |row, factor| Some(row.average.and(row.range)?[1] * factor)),
    ("mpps", |row, _| row.mpps),
    ("t_min", |row, _| row.t_min),
    ("t_typical", |row, _| row.t_typical),
    ("t_lowest", |row, _| row.range.filter(|_| row.average.is_none()).map(|[least, _]| least)),
    ("t_highest", |row, _| row.range.filter(|_| row.average.is_none()).map(|[_, most]| most)),
    ("t_avg", |row, _| row.t_avg),
    ("t_stdev", |row, _| row.t_stdev_exact.or(row.t_stdev)),
    ("percentile_99", |row, _| row.p99),
    ("percentile_99.9", |row, _| row.p99_9),
    ("t_second_worst", |row, _| row.t_max),
    ("t_worst", |row, _| row.worst()),
    ("cpu_cycles", |row, _| row.cpu_cycles),
    ("cpu_util", |row, _| row.cpu_util),
    ("lost", |row, _| row.lost.map(|lost| lost as f64)),
];

type Quantity = (&'static str, fn(&Point) -> f64);

const QUANTITIES: [Quantity; 10] = [
    ("peers", |point| point.peers.into()),
    ("receivers", |point| point.receivers.into()),
    ("qps", |point| point.qps.into()),
    ("srqs", |point| point.srqs.into()),
    ("cqs", |point| point.cqs.into()),
    ("context_bytes", |point| point.context_bytes as f64),
    ("ring_bytes", |point| point.ring_bytes as f64),
    ("setup_seconds", |point| point.setup_seconds),
    ("messages", |point| point.messages as f64),
    ("messages_per_second", |point| point.messages_per_second),
];

/// How the first line starts.
pub const START: &str = "run,file,model,complete,";

/// A spreadsheet takes what starts with an apostrophe as text, and not as a formula, a number or a date.
fn text(cell: &str) -> String {
    let (shown, bare) = (printable(cell), cell.trim());
    let is_formula = bare.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    let is_number = bare.contains(|letter: char| letter.is_ascii_digit())
        && !bare.contains(|letter: char| letter.is_alphabetic() && !"eE".contains(letter));
    let is_truth = ["true", "false"].iter().any(|word| bare.eq_ignore_ascii_case(word));
    // Some spreadsheets divide at semicolons, whatever the file's own separator.
    let shown = shown.replace(';', "\\u003b");
    if is_formula || is_number || is_truth { format!("'{shown}") } else { shown }
}

pub(super) fn csv(runs: &[Run]) -> Result<String> {
    let has_benches = runs.iter().any(|run| run.bench().is_some());
    let has_points = runs.iter().any(|run| run.bench().is_none());
    let figures = if has_benches { &FIGURES[..] } else { &[] };
    let quantities = if has_points { &QUANTITIES[..] } else { &[] };
    let mut sheet = csv::Writer::from_writer(Vec::new());
    let titles = figures.iter().map(|(title, _)| *title).chain(quantities.iter().map(|(title, _)| *title));
    sheet.write_record(START.split_terminator(',').chain(SETTINGS).chain(["time_unit"]).chain(titles))?;

    for run in runs {
        let mut write = |nth: usize, row: Option<(&Row, f64)>, point: Option<&Point>| {
            let file = &run.files[nth.min(run.files.len() - 1)];
            let head =
                [text(&run.name), text(file), run.is_model().to_string(), run.document.complete.to_string()];
            let settings = SETTINGS.map(|key| match (run.settings.get(key), point) {
                (_, Some(point)) if key == "Connection_type" => text(&point.connection),
                (Some(value), _) if value.parse::<u32>().is_ok_and(|number| number.to_string() == *value) => {
                    value.clone()
                }
                (value, _) => value.map(|value| text(value)).unwrap_or_default(),
            });
            let is_timed = row.is_some_and(|(row, _)| row.average.is_none());
            let unit = if !is_timed {
                ""
            } else if run.is_in_cycles() {
                "cycles"
            } else {
                "usec"
            };
            let numbers = figures.iter().map(|(_, figure)| row.and_then(|(row, factor)| figure(row, factor)));
            let numbers = numbers.chain(quantities.iter().map(|(_, quantity)| point.map(quantity)));
            let numbers = numbers.map(|number| number.map(|number| number.to_string()).unwrap_or_default());
            sheet.write_record(head.into_iter().chain(settings).chain([unit.into()]).chain(numbers))
        };
        match &run.document.body {
            Body::Scale { points } => points.iter().try_for_each(|point| write(0, None, Some(point)))?,
            Body::Bench(bench) => {
                let factor = bench.test_info.unit.in_gigabits();
                bench
                    .sweep
                    .iter()
                    .enumerate()
                    .try_for_each(|(nth, row)| write(nth, Some((row, factor)), None))?;
            }
        }
    }
    Ok(String::from_utf8(sheet.into_inner().map_err(|error| error.into_error())?)?)
}
