//! Line plots as SVG: up to two panels a row, with a legend and notes under them.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

use crate::text::printable;

/// Okabe and Ito's colours, which the colour-blind can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];
const FONT: &str = "sans-serif";
const WIDTH: u32 = 960;
const LINE: i32 = 20;
const LEGEND_COLUMNS: usize = 4;
/// More points than this are a curve, and get no dots.
const MAX_DOTS: usize = 32;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Axis {
    /// From zero.
    Linear,
    /// Marked at powers of ten.
    Log,
    /// Marked at powers of two.
    Count,
    Bytes,
}

impl Axis {
    fn place(self, value: f64) -> f64 {
        match self {
            Self::Linear => value,
            Self::Log => value.log10(),
            Self::Count | Self::Bytes => value.log2(),
        }
    }

    /// Places for marks, which enclose `values`.
    fn marks(self, values: impl Iterator<Item = f64>) -> Vec<f64> {
        let places = values.map(|value| self.place(value));
        let (low, high) =
            places.fold((f64::MAX, f64::MIN), |(low, high), place| (low.min(place), high.max(place)));
        let (low, step) = match self {
            Self::Linear => {
                let rough = high.max(1e-9) / 5.0;
                let decade = 10_f64.powf(rough.log10().floor());
                (
                    0.0,
                    [1.0, 2.0, 5.0].into_iter().find(|step| step * decade >= rough).unwrap_or(10.0) * decade,
                )
            }
            _ => (low.floor(), ((high.ceil() - low.floor()) / 12.0).ceil().max(1.0)),
        };
        (0..=((high - low) / step).ceil().max(1.0) as u32).map(|nth| low + f64::from(nth) * step).collect()
    }

    fn label(self, place: f64) -> String {
        let (value, unit) = match self {
            Self::Linear => (place, ""),
            Self::Log => (10_f64.powf(place), ""),
            Self::Bytes if place >= 20.0 => ((place - 20.0).exp2(), " MiB"),
            Self::Bytes if place >= 10.0 => ((place - 10.0).exp2(), " KiB"),
            Self::Bytes => (place.exp2(), " B"),
            Self::Count => (place.exp2(), ""),
        };
        format!("{}{unit}", format!("{value:.9}").trim_end_matches('0').trim_end_matches('.'))
    }
}

/// An axis that runs from its first mark to its last.
struct Marks(Vec<f64>);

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

pub(super) struct Series {
    pub(super) label: String,
    /// The names of the runs that it comes from.
    pub(super) runs: Vec<String>,
    pub(super) colour: usize,
    pub(super) is_dashed: bool,
    pub(super) points: Vec<(f64, f64)>,
}

impl Series {
    fn colour(&self) -> RGBColor {
        COLOURS[self.colour % COLOURS.len()]
    }

    /// Through places on the page.
    fn stroke(&self, page: &Area<'_>, points: Vec<(i32, i32)>) -> Result<()> {
        let pen = self.colour().stroke_width(2);
        match self.is_dashed {
            true => page.draw(&plotters::element::DashedPathElement::new(points, 7, 5, pen))?,
            false => page.draw(&PathElement::new(points, pen))?,
        }
        Ok(())
    }
}

pub(super) struct Panel {
    title: String,
    x: (&'static str, Axis),
    y: Axis,
    pub(super) series: Vec<Series>,
}

impl Panel {
    pub(super) fn new(title: &str, x: (&'static str, Axis), y: Axis, series: Vec<Series>) -> Self {
        Self { title: title.into(), x, y, series }
    }

    /// A logarithm of zero has no place, and neither has what a damaged file may hold.
    pub(super) fn drop_what_cannot_be_drawn(&mut self) {
        let fits = |value: f64| (1e-12..1e18).contains(&value);
        self.series.iter_mut().for_each(|series| series.points.retain(|&(x, y)| fits(x) && fits(y)));
        self.series.retain(|series| !series.points.is_empty());
    }

    fn draw(&self, page: &Area<'_>, area: &Area<'_>) -> Result<()> {
        let ((x_title, x), y) = (self.x, self.y);
        let points = || self.series.iter().flat_map(|series| &series.points);
        let [xs, ys] = [x.marks(points().map(|point| point.0)), y.marks(points().map(|point| point.1))];
        let mut chart = ChartBuilder::on(area)
            .caption(&self.title, (FONT, 20))
            .margin(12)
            .margin_right(32)
            .x_label_area_size(44)
            .y_label_area_size(56)
            .build_cartesian_2d(Marks(xs), Marks(ys))?;
        chart
            .configure_mesh()
            .x_desc(x_title)
            .x_label_formatter(&|&place| x.label(place))
            .y_label_formatter(&|&place| y.label(place))
            .label_style((FONT, 15))
            .light_line_style(TRANSPARENT)
            .bold_line_style(BLACK.mix(0.12))
            .draw()?;
        for series in &self.series {
            let places =
                series.points.iter().map(|point| chart.backend_coord(&(x.place(point.0), y.place(point.1))));
            let places: Vec<_> = places.collect();
            for &place in places.iter().filter(|_| places.len() <= MAX_DOTS) {
                page.draw(&Circle::new(place, 3, series.colour().filled()))?;
            }
            series.stroke(page, places)?;
        }
        Ok(())
    }
}

pub(super) struct Figure {
    pub(super) panels: Vec<Panel>,
    pub(super) notes: Vec<String>,
}

impl Figure {
    pub(super) fn draw(&self) -> Result<String> {
        let mut legend: Vec<&Series> = Vec::new();
        for series in self.panels.iter().flat_map(|panel| &panel.series) {
            legend.extend(legend.iter().all(|known| known.label != series.label).then_some(series));
        }
        let longest = legend.iter().map(|series| series.label.len()).max().unwrap_or(0);
        let across = (WIDTH as usize / (60 + 8 * longest)).clamp(1, LEGEND_COLUMNS);
        let (columns, rows) = (self.panels.len().min(2), self.panels.len().div_ceil(2));
        let panels_end = rows as i32 * if columns == 1 { 480 } else { 320 };
        let notes_start = panels_end + LINE * legend.len().div_ceil(across) as i32 + LINE / 2;
        let height = notes_start + LINE * self.notes.len() as i32 + LINE / 2;

        let mut svg = String::new();
        {
            let page = SVGBackend::with_string(&mut svg, (WIDTH, height as u32)).into_drawing_area();
            page.fill(&WHITE)?;
            let areas = page.split_vertically(panels_end).0.split_evenly((rows, columns));
            self.panels.iter().zip(&areas).try_for_each(|(panel, area)| panel.draw(&page, area))?;
            for (nth, series) in legend.into_iter().enumerate() {
                let (x, y) = (
                    68 + (nth % across * (WIDTH as usize - 68) / across) as i32,
                    panels_end + LINE * (nth / across) as i32,
                );
                series.stroke(&page, vec![(x, y + 6), (x + 31, y + 6)])?;
                page.draw_text(&printable(&series.label), &(FONT, 16).into(), (x + 38, y))?;
            }
            for (note, nth) in self.notes.iter().zip(0..) {
                page.draw_text(
                    &printable(note),
                    &TextStyle::from((FONT, 15)).color(&RGBColor(80, 80, 80)),
                    (68, notes_start + LINE * nth),
                )?;
            }
            page.present()?;
        }
        Ok(svg)
    }
}
