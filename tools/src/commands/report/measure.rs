//! What is plotted and compared between runs.

use std::collections::BTreeMap;

use super::runs::Run;
use crate::results::{Bench, Spread};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Measure {
    Bandwidth,
    Latency,
    /// A latency that cannot be set beside one in microseconds.
    Cycles,
}

pub(super) struct Comparison<'a> {
    pub(super) base: &'a Run,
    pub(super) other: &'a Run,
    /// Each size that both have, and their figures.
    pub(super) rows: Vec<(u32, [Spread; 2])>,
}

impl Measure {
    pub(super) const ALL: [Self; 3] = [Self::Bandwidth, Self::Latency, Self::Cycles];

    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Bandwidth => "Average bandwidth, Gb/s",
            Self::Latency => "Typical latency, µs",
            Self::Cycles => "Typical latency, cycles",
        }
    }

    /// By size, over all the rows and repeats of each.
    pub(super) fn of(self, run: &Run) -> BTreeMap<u32, Spread> {
        let Some(Bench { test_info, sweep, .. }) = run.bench() else { return BTreeMap::new() };
        let latency = if run.is_in_cycles() { Self::Cycles } else { Self::Latency };
        let mut figures = BTreeMap::<_, Vec<_>>::new();
        for row in
            sweep.iter().filter(|row| self == if row.average.is_some() { Self::Bandwidth } else { latency })
        {
            figures
                .entry(row.size)
                .or_default()
                .extend(row.measurements().iter().filter_map(|row| row.figure()));
        }
        let factor = if self == Self::Bandwidth { test_info.unit.in_gigabits() } else { 1.0 };
        figures
            .into_iter()
            .filter_map(|(size, figures)| Some((size, Spread::of(figures)?.times(factor))))
            .collect()
    }

    /// The first run that has this measure, beside each later one.
    pub(super) fn compare(self, runs: &[Run]) -> Vec<Comparison<'_>> {
        let mut measured =
            runs.iter().map(|run| (run, self.of(run))).filter(|(_, values)| !values.is_empty());
        let Some((base, before)) = measured.next() else { return Vec::new() };
        let pair = |(size, after)| Some((size, [*before.get(&size)?, after]));
        measured
            .map(|(other, after)| Comparison {
                base,
                other,
                rows: after.into_iter().filter_map(pair).collect(),
            })
            .collect()
    }
}

impl Comparison<'_> {
    /// Why the ratio may not be of like with like.
    pub(super) fn caveats(&self) -> Vec<String> {
        let Self { base, other, .. } = self;
        let differences: Vec<_> = other
            .differences(base)
            .map(|[key, ours, theirs]| format!("{key} ({ours} against {theirs})"))
            .collect();
        let unlike =
            (!differences.is_empty()).then(|| format!("The runs differ in {}", differences.join(", ")));
        let bare = [base, other].into_iter().filter(|run| !run.settings.contains_key("test"));
        let has_median = |run: &Run| {
            run.bench().is_some_and(|bench| bench.sweep.first().is_some_and(|row| row.t_typical.is_some()))
        };
        let mixed = (has_median(base) != has_median(other))
            .then(|| "One is a median, and the other the mean of a run for a time".into());
        let bare =
            bare.map(|run| format!("{} has no banner, so its test and settings are unknown", run.name));
        unlike.into_iter().chain(bare).chain(mixed).collect()
    }
}
