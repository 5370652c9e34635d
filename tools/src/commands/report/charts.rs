//! Which plots some runs give, and what is in each.

use std::collections::{BTreeMap, BTreeSet};

use super::axis::Axis;
use super::measure::Measure;
use super::plot::{Figure, Panel, Series};
use super::runs::Run;
use crate::results::{Body, Point};

const SIZE: (&str, Axis) = ("Message size", Axis::Bytes);

/// Each with the name of its file. One without panels has nothing to show.
pub(super) fn all(runs: &[Run]) -> [(&'static str, Figure); 5] {
    let latencies = [Measure::Latency, Measure::Cycles].map(|measure| against_size(runs, measure));
    [
        ("bandwidth", figure(runs, vec![against_size(runs, Measure::Bandwidth)])),
        ("latency", figure(runs, latencies.into())),
        ("distribution", figure(runs, vec![distribution(runs)])),
        ("comparison", figure(runs, Measure::ALL.map(|measure| ratios(runs, measure)).into())),
        ("scaling", figure(runs, scaling(runs))),
    ]
}

/// Says under the panels what each of their runs was measured on, and the settings in which a panel's runs differ.
fn figure(runs: &[Run], mut panels: Vec<Panel>) -> Figure {
    panels.retain(|panel| !panel.series.is_empty());
    let mut notes = BTreeMap::new();
    for panel in &panels {
        let drawn: BTreeSet<_> = panel.series.iter().flat_map(|series| &series.runs).collect();
        let drawn: Vec<_> = drawn.into_iter().map(|&index| &runs[index]).collect();
        let varying = Run::varying(&drawn);
        for run in drawn {
            let own = run.settings.iter().filter(|(key, _)| varying.contains(key.as_str()));
            let settings: String = own.map(|(key, value)| format!("; {key} {value}")).collect();
            notes.insert(run.index, format!("{}: {}{settings}", run.name, run.provenance()));
        }
    }
    let has_ranges = panels.iter().flat_map(|panel| &panel.series).any(|series| !series.ranges.is_empty());
    let key = has_ranges
        .then(|| "A dot with a bar is the median of several runs, and the bar is their range.".into());
    Figure { panels, notes: notes.into_values().chain(key).collect() }
}

fn series(run: &Run, label: String, points: Vec<(f64, f64)>) -> Series {
    Series { label, runs: vec![run.index], style: run.index, is_dashed: false, points, ranges: Vec::new() }
}

fn against_size(runs: &[Run], measure: Measure) -> Panel {
    let curve = |run: &Run| {
        let figures = measure.of(run);
        let points = figures.iter().map(|(&size, spread)| (size.into(), spread.median)).collect();
        let repeated = figures.iter().filter(|(_, spread)| spread.count > 1);
        let ranges = repeated.map(|(&size, spread)| (size.into(), [spread.least, spread.most])).collect();
        Series { ranges, ..series(run, run.name.clone(), points) }
    };
    let y = if measure == Measure::Bandwidth { Axis::Linear } else { Axis::Log };
    Panel::new(measure.label(), SIZE, y, runs.iter().map(curve).collect())
}

/// Of each run's smallest size.
fn distribution(runs: &[Run]) -> Panel {
    let tail = |run: &Run| {
        let row = run.bench()?.sweep.iter().min_by_key(|row| row.size)?;
        let total: f64 = row.histogram.iter().map(|&(_, count)| count as f64).sum();
        let points = row.histogram.iter().scan(total, |left, &(time, count)| {
            let share = 100.0 * *left / total;
            *left -= count as f64;
            Some((time, share))
        });
        Some(series(run, format!("{}, {} B", run.name, row.size), points.collect()))
    };
    let series = runs.iter().filter_map(tail).collect();
    Panel::new("Messages that took this long or longer, %", ("Latency, µs", Axis::Log), Axis::Log, series)
}

fn ratios(runs: &[Run], measure: Measure) -> Panel {
    let curves = measure.compare(runs).into_iter().map(|pair| {
        let points =
            pair.rows.iter().map(|(size, [before, after])| (f64::from(*size), after.median / before.median));
        let repeated = pair.rows.iter().filter(|(_, spreads)| spreads.iter().any(|spread| spread.count > 1));
        let ranges = repeated.map(|(size, [before, after])| {
            (f64::from(*size), [after.least / before.most, after.most / before.least])
        });
        let label = format!("{} / {}", pair.other.name, pair.base.name);
        Series {
            runs: vec![pair.base.index, pair.other.index],
            ranges: ranges.collect(),
            ..series(pair.other, label, points.collect())
        }
    });
    let curves: Vec<_> = curves.collect();
    let is_wide = curves.iter().flat_map(|curve| &curve.points).any(|point| !(0.1..10.0).contains(&point.1));
    let title = if measure == Measure::Bandwidth { "Ratio of bandwidth" } else { "Ratio of latency" };
    let mut panel = Panel::new(title, SIZE, if is_wide { Axis::Log } else { Axis::Linear }, curves);
    panel.level = Some(1.0);
    panel
}

type Quantity = (&'static str, bool, fn(&Point) -> f64);

fn scaling(runs: &[Run]) -> Vec<Panel> {
    // Each with whether it depends on the card's speed.
    const QUANTITIES: [Quantity; 4] = [
        ("QPs on each host", false, |point| point.qps.into()),
        ("Context and ring memory, MiB", false, |point| {
            (point.context_bytes as f64 + point.ring_bytes as f64) / 1048576.0
        }),
        ("Set-up time, ms", true, |point| point.setup_seconds * 1e3),
        ("Million messages a second", true, |point| point.messages_per_second / 1e6),
    ];
    let mut lines = BTreeMap::<_, (&Run, Vec<&Point>)>::new();
    for (index, run) in runs.iter().enumerate() {
        let Body::Scale { points } = &run.document.body else { continue };
        for point in points {
            lines
                .entry((index, point.receivers, &point.connection))
                .or_insert((run, Vec::new()))
                .1
                .push(point);
        }
    }
    let mut groups: Vec<_> = lines.keys().map(|&(index, receivers, _)| (index, receivers)).collect();
    groups.dedup();
    let has_several = groups.first().map(|group| group.0) != groups.last().map(|group| group.0);
    let on_model = lines.values().any(|(run, _)| run.is_model());

    let panel = |(title, is_timed, value): Quantity| {
        let series = lines.iter().map(|(&(index, receivers, connection), (run, points))| {
            let mut points: Vec<_> =
                points.iter().map(|point| (f64::from(point.peers), value(point))).collect();
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
            let prefix = if has_several { format!("{}: ", run.name) } else { String::new() };
            let style = groups.binary_search(&(index, receivers)).unwrap_or(0);
            let label = format!("{prefix}{connection}, {receivers} per host");
            Series { is_dashed: connection == "RC", style, ..series(run, label, points) }
        });
        let y = if title.starts_with("Million") { Axis::Linear } else { Axis::Log };
        let title = format!("{title}{}", if is_timed && on_model { " (the model's)" } else { "" });
        Panel::new(&title, ("Peers", Axis::Count), y, series.collect())
    };
    QUANTITIES.map(panel).into()
}
