//! Results for a terminal.

use comfy_table::{CellAlignment, Table, presets};

use super::measure::{Comparison, Measure};
use super::runs::Run;
use crate::results::{Bench, Body, Point, Row, Spread, TestInfo};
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

fn bench_table(run: &Run, bench: &Bench) -> String {
    let (unit, time) = (bench.test_info.unit, if run.is_in_cycles() { "cycles" } else { "µs" });
    // Each with its number of decimals.
    let mut columns: Vec<Column> = vec![
        ("Bytes".into(), 0, |row| Some(row.size.into())),
        ("Messages".into(), 0, |row| Some(row.iterations as f64)),
        (format!("Peak, {unit}"), 2, |row| row.peak.filter(|&peak| peak > 0.0)),
        (format!("Average, {unit}"), 2, |row| row.average),
        ("Mpps".into(), 6, |row| row.mpps),
        (format!("Min, {time}"), 2, |row| row.t_min),
        ("Typical".into(), 2, |row| row.t_typical),
        (format!("Mean, {time}"), 2, |row| row.t_avg),
        ("99%".into(), 2, |row| row.p99),
        ("99.9%".into(), 2, |row| row.p99_9),
        ("2nd worst".into(), 2, |row| row.t_max),
        ("Worst".into(), 2, Row::worst),
        ("Runs".into(), 0, |row| row.range.map(|_| row.repeats.len() as f64)),
        ("Lowest".into(), 2, |row| row.range.map(|[least, _]| least)),
        ("Highest".into(), 2, |row| row.range.map(|[_, most]| most)),
        ("CPU cycles".into(), 0, |row| row.cpu_cycles),
        ("CPU, %".into(), 2, |row| row.cpu_util),
        ("Lost".into(), 0, |row| row.lost.filter(|&lost| lost > 0).map(|lost| lost as f64)),
    ];
    columns.retain(|(.., value)| bench.sweep.iter().any(|row| value(row).is_some()));
    let cell = |row: &Row, (_, digits, value): &Column| match value(row) {
        Some(small) if *digits == 2 && small > 0.0 && small < 0.1 => format!("{small:.6}"),
        Some(value) => format!("{value:.digits$}"),
        None => "-".into(),
    };
    let mut rows: Vec<_> = bench.sweep.iter().collect();
    rows.sort_by_key(|row| row.size);
    let rows = rows.into_iter().map(|row| columns.iter().map(|column| cell(row, column)).collect());
    table(columns.iter().map(|(name, ..)| name.clone()), rows, run.is_model())
}

fn of_run(run: &Run) -> String {
    let (what, table) = match &run.document.body {
        Body::Scale { points } => ("RC against XRC".into(), scale_table(points, run.is_model())),
        Body::Bench(bench) => {
            let TestInfo { test, connection, .. } = &bench.test_info;
            let test = if test.is_empty() { "an unnamed test".into() } else { test.replace('_', " ") };
            (
                if connection.is_empty() { test } else { format!("{test} over {connection}") },
                bench_table(run, bench),
            )
        }
    };
    let mut files = run.files.clone();
    files.dedup();
    let joined = if files.len() > 1 {
        format!("\nJoined from {}", printable(&files.join(", ")))
    } else {
        String::new()
    };
    format!("{}: {} ({}){joined}\n{table}\n", run.name, printable(&what), printable(&run.provenance()))
}

fn of_comparison(measure: Measure, comparison: &Comparison<'_>) -> String {
    let Comparison { base, other, rows } = comparison;
    let caveats: String =
        comparison.caveats().iter().map(|caveat| format!("{}.\n", printable(caveat))).collect();
    let title = format!("{}: {} against {}\n{caveats}", measure.label(), other.name, base.name);
    if rows.is_empty() {
        return format!("{title}They have no size in common.\n");
    }
    let heading = ["Bytes", &base.name, &other.name, "Ratio"].map(String::from);
    let figure = |&Spread { least, median, most, count }: &Spread| match count {
        1 => format!("{median:.4}"),
        _ => format!("{median:.4} ({least:.4} to {most:.4})"),
    };
    let row = |(size, [before, after]): &(u32, [Spread; 2])| {
        let ratio =
            if before.median > 0.0 { format!("{:.2}", after.median / before.median) } else { "-".into() };
        vec![size.to_string(), figure(before), figure(after), ratio]
    };
    format!("{title}{}\n", table(heading, rows.iter().map(row), base.is_model() || other.is_model()))
}

/// Each run, and then each beside the first of its kind.
pub fn all(runs: &[Run]) -> String {
    let mut parts: Vec<_> = runs.iter().map(of_run).collect();
    for measure in Measure::ALL {
        parts.extend(measure.compare(runs).iter().map(|comparison| of_comparison(measure, comparison)));
    }
    let has = |measure: Measure| runs.iter().any(|run| !measure.of(run).is_empty());
    if has(Measure::Latency) && has(Measure::Cycles) {
        parts.push("Cycles are not compared with microseconds; --cpu-mhz converts them.\n".into());
    }
    parts.join("\n")
}
