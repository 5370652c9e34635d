//! Results for a terminal.

use comfy_table::{CellAlignment, Table, presets};

use super::{Comparison, Measure, Run};
use crate::results::{Bench, Body, Point, Row};
use crate::text::printable;

const CAVEAT: &str = "\nTimes and rates are a software model's, and not a card's.";

fn table(
    heading: impl IntoIterator<Item = String>,
    rows: impl Iterator<Item = Vec<String>>,
    on_model: bool,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(heading.into_iter().collect::<Vec<_>>()).add_rows(rows);
    table.column_iter_mut().for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt() + if on_model { CAVEAT } else { "" }
}

pub fn scale_table(points: &[Point], on_model: bool) -> String {
    let heading =
        ["Receivers", "Peers", "", "QPs", "CQs", "Contexts, KiB", "Rings, KiB", "Set-up, ms", "Messages/s"];
    let row = |point: &Point| {
        vec![
            point.receivers.to_string(),
            point.peers.to_string(),
            printable(&point.connection),
            point.qps.to_string(),
            point.cqs.to_string(),
            format!("{:.1}", point.context_bytes as f64 / 1024.0),
            (point.ring_bytes >> 10).to_string(),
            format!("{:.1}", point.setup_seconds * 1e3),
            format!("{:.0}", point.messages_per_second),
        ]
    };
    table(heading.map(String::from), points.iter().map(row), on_model)
}

type Column = (String, usize, fn(&Row) -> Option<f64>);

fn bench_table(bench: &Bench, on_model: bool) -> String {
    let unit = bench.test_info.unit;
    // Each with its number of decimals.
    let mut columns: Vec<Column> = vec![
        ("Bytes".into(), 0, |row| Some(row.size.into())),
        ("Messages".into(), 0, |row| Some(row.iterations as f64)),
        (format!("Peak, {unit}"), 2, |row| row.peak.filter(|&peak| peak > 0.0)),
        (format!("Average, {unit}"), 2, |row| row.average),
        ("Mpps".into(), 6, |row| row.mpps),
        ("Min, µs".into(), 2, |row| row.t_min),
        ("Typical".into(), 2, |row| row.t_typical),
        ("Mean, µs".into(), 2, |row| row.t_avg),
        ("99%".into(), 2, |row| row.p99),
        ("99.9%".into(), 2, |row| row.p99_9),
        ("Max".into(), 2, |row| row.t_max),
        ("CPU cycles".into(), 0, |row| row.cpu_cycles),
        ("Lost".into(), 0, |row| row.lost.filter(|&lost| lost > 0).map(|lost| lost as f64)),
    ];
    columns.retain(|(.., value)| bench.sweep.iter().any(|row| value(row).is_some()));
    let cell = |row: &Row, (_, digits, value): &Column| {
        value(row).map_or("-".into(), |value| format!("{value:.digits$}"))
    };
    let rows = bench.sweep.iter().map(|row| columns.iter().map(|column| cell(row, column)).collect());
    table(columns.iter().map(|(name, ..)| name.clone()), rows, on_model)
}

pub(super) fn of_run(run: &Run) -> String {
    let (what, table) = match &run.document.body {
        Body::Scale { points } => ("RC against XRC".into(), scale_table(points, run.is_model())),
        Body::Bench(bench) => {
            let what =
                format!("{} over {}", bench.test_info.test.replace('_', " "), bench.test_info.connection);
            (what, bench_table(bench, run.is_model()))
        }
    };
    format!("{}: {} ({})\n{table}\n", run.name, printable(&what), printable(&run.provenance()))
}

pub(super) fn of_comparison(measure: Measure, Comparison { base, other, rows }: &Comparison<'_>) -> String {
    let title = format!("{}: {} against {}", measure.label(), other.name, base.name);
    if rows.is_empty() {
        return format!("{title}\nThey have no size in common.\n");
    }
    let heading = ["Bytes", &base.name, &other.name, "Ratio"].map(String::from);
    let row = |&[size, before, after]: &[f64; 3]| {
        let ratio = if before > 0.0 { format!("{:.2}", after / before) } else { "-".into() };
        vec![size.to_string(), format!("{before:.4}"), format!("{after:.4}"), ratio]
    };
    format!("{title}\n{}\n", table(heading, rows.iter().map(row), base.is_model() || other.is_model()))
}
