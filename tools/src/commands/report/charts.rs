//! Which plots some runs give, and what is in each.

use std::collections::BTreeMap;

use super::plot::{Axis, Figure, Panel, Series};
use super::{Measure, Run};
use crate::results::{Body, Point};

/// Each with the name of its file.
pub(super) fn all(runs: &[Run]) -> Vec<(&'static str, Figure)> {
    let measures = [Measure::Bandwidth, Measure::Latency];
    let mut figures = vec![
        ("bandwidth", figure(runs, vec![against_size(runs, Measure::Bandwidth)])),
        ("latency", figure(runs, vec![against_size(runs, Measure::Latency)])),
        ("distribution", figure(runs, vec![distribution(runs)])),
        ("comparison", figure(runs, measures.map(|measure| ratios(runs, measure)).into())),
        ("scaling", figure(runs, scaling(runs))),
    ];
    figures.retain(|(_, figure)| !figure.panels.is_empty());
    figures
}

/// Says under the panels what each of their runs was measured on.
fn figure(runs: &[Run], mut panels: Vec<Panel>) -> Figure {
    panels.iter_mut().for_each(Panel::drop_what_cannot_be_drawn);
    panels.retain(|panel| !panel.series.is_empty());
    let is_drawn = |run: &&Run| {
        panels.iter().flat_map(|panel| &panel.series).any(|series| series.runs.contains(&run.name))
    };
    let notes =
        runs.iter().filter(is_drawn).map(|run| format!("{}: {}", run.name, run.provenance())).collect();
    Figure { panels, notes }
}

fn series(run: &Run, colour: usize, label: String, points: Vec<(f64, f64)>) -> Series {
    Series { label, runs: vec![run.name.clone()], colour, is_dashed: false, points }
}

fn against_size(runs: &[Run], measure: Measure) -> Panel {
    let series =
        runs.iter().zip(0..).map(|(run, colour)| series(run, colour, run.name.clone(), measure.of(run)));
    let y = if measure == Measure::Latency { Axis::Log } else { Axis::Linear };
    Panel::new(measure.label(), ("Message size", Axis::Bytes), y, series.collect())
}

/// Of each run's smallest size.
fn distribution(runs: &[Run]) -> Panel {
    let tail = |(run, colour): (&Run, usize)| {
        let row = run.bench()?.sweep.first()?;
        let total: f64 = row.histogram.iter().map(|&(_, count)| count as f64).sum();
        let points = row.histogram.iter().scan(total, |left, &(time, count)| {
            let share = 100.0 * *left / total;
            *left -= count as f64;
            Some((time, share))
        });
        Some(series(run, colour, format!("{}, {} B", run.name, row.size), points.collect()))
    };
    let series = runs.iter().zip(0..).filter_map(tail).collect();
    Panel::new("Messages that took this long or longer, %", ("Latency, µs", Axis::Log), Axis::Log, series)
}

fn ratios(runs: &[Run], measure: Measure) -> Panel {
    let series = measure.compare(runs).into_iter().zip(1..).map(|(pair, colour)| {
        let points = pair.rows.iter().map(|&[size, before, after]| (size, after / before)).collect();
        let (base, other) = (pair.base.name.clone(), pair.other.name.clone());
        Series {
            label: format!("{other} / {base}"),
            runs: vec![base, other],
            colour,
            is_dashed: false,
            points,
        }
    });
    let title = if measure == Measure::Bandwidth { "Ratio of bandwidth" } else { "Ratio of latency" };
    Panel::new(title, ("Message size", Axis::Bytes), Axis::Count, series.collect())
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
            let colour = groups.iter().position(|&group| group == (index, receivers)).unwrap_or(0);
            let label = format!("{prefix}{connection}, {receivers} per host");
            Series { is_dashed: connection == "RC", ..series(run, colour, label, points) }
        });
        let y = if title.starts_with("Million") { Axis::Linear } else { Axis::Log };
        let title = format!("{title}{}", if is_timed && on_model { " (the model's)" } else { "" });
        Panel::new(&title, ("Peers", Axis::Count), y, series.collect())
    };
    QUANTITIES.map(panel).into()
}
