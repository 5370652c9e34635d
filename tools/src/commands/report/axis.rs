//! Where an axis has its marks, and what they say.

use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::Ranged;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Axis {
    /// From zero.
    Linear,
    /// Marked at powers of ten, and at twice and five times those where there is room.
    Log,
    /// Marked at powers of two.
    Count,
    Bytes,
}

impl Axis {
    pub(super) fn place(self, value: f64) -> f64 {
        match self {
            Self::Linear => value,
            Self::Log => value.log10(),
            Self::Count | Self::Bytes => value.log2(),
        }
    }

    /// The closest marks that enclose `values` and that `fit`.
    pub(super) fn marks(self, values: impl Iterator<Item = f64>, fit: impl Fn(&Marks) -> bool) -> Marks {
        let places = values.map(|value| self.place(value));
        let (low, high) =
            places.fold((f64::MAX, f64::MIN), |(low, high), place| (low.min(place), high.max(place)));
        let even = |low: f64, step: f64| {
            Marks(
                (0..=((high - low) / step).ceil().max(1.0) as u32)
                    .map(|nth| low + f64::from(nth) * step)
                    .collect(),
            )
        };
        if self == Self::Linear {
            let rough = high.max(1e-9) / 6.0;
            let decade = 10_f64.powf(rough.log10().floor());
            return even(
                0.0,
                [1.0, 2.0, 5.0].into_iter().find(|step| step * decade >= rough).unwrap_or(10.0) * decade,
            );
        }
        let fine = (self == Self::Log).then(|| {
            let decades = low.floor() as i32..=high.ceil() as i32 + 1;
            let all: Vec<_> = decades
                .flat_map(|decade| [1_f64, 2.0, 5.0].map(|digit| f64::from(decade) + digit.log10()))
                .collect();
            let first = all.iter().rposition(|&place| place <= low).unwrap_or(0);
            let last = all.iter().position(|&place| place >= high).unwrap_or(0).max(first + 1);
            Marks(all[first..=last].to_vec())
        });
        let coarse = (1..=(high - low) as u32 + 2).map(|step| even(low.floor(), step.into()));
        fine.into_iter()
            .chain(coarse)
            .find(fit)
            .unwrap_or_else(|| even(low.floor(), (high - low).ceil() + 1.0))
    }

    pub(super) fn label(self, place: f64) -> String {
        let (value, unit) = match self {
            Self::Linear => (place, ""),
            Self::Log => (10_f64.powf(place), ""),
            Self::Bytes if place >= 30.0 => ((place - 30.0).exp2(), " GiB"),
            Self::Bytes if place >= 20.0 => ((place - 20.0).exp2(), " MiB"),
            Self::Bytes if place >= 10.0 => ((place - 10.0).exp2(), " KiB"),
            Self::Bytes => (place.exp2(), " B"),
            Self::Count => (place.exp2(), ""),
        };
        // Ten digits hide what logarithms and sums have added.
        let rounded = format!("{value:.9e}").parse().unwrap_or(value);
        if rounded == 0.0 || (1e-4..1e8).contains(&rounded) {
            format!("{rounded}{unit}")
        } else {
            format!("{value:.1e}{unit}")
        }
    }
}

/// An axis that runs from its first mark to its last.
#[derive(Clone)]
pub(super) struct Marks(pub(super) Vec<f64>);

impl Marks {
    /// The least share of the axis between two marks.
    pub(super) fn closest(&self) -> f64 {
        let std::ops::Range { start, end } = self.range();
        self.0.windows(2).map(|pair| (pair[1] - pair[0]) / (end - start)).fold(1.0, f64::min)
    }

    /// In characters.
    pub(super) fn widest(&self, axis: Axis) -> usize {
        self.0.iter().map(|&place| axis.label(place).len()).max().unwrap_or(0)
    }
}

impl Ranged for Marks {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, place: &f64, pixels: (i32, i32)) -> i32 {
        RangedCoordf64::from(self.range()).map(place, pixels)
    }

    fn key_points<Hint: KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        self.0.clone()
    }

    fn range(&self) -> std::ops::Range<f64> {
        self.0[0]..self.0[self.0.len() - 1]
    }
}
