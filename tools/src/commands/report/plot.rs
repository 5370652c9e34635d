//! Line plots as SVG: up to two panels a row, with a legend and notes under them.

use std::collections::HashSet;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::axis::{Axis, Marks};
use crate::text::printable;

/// The first seven are Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [RGBColor; 12] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(110, 50, 170),
    RGBColor(150, 170, 0),
    RGBColor(190, 0, 60),
    RGBColor(140, 140, 140),
    RGBColor(110, 70, 30),
];
const FONT: &str = "sans-serif";
const WIDTH: u32 = 960;
const LEFT: i32 = 68;
const LINE: i32 = 20;
/// The most that a character of a label takes, on average.
const LETTER: usize = 8;
const LEGEND_COLUMNS: usize = 4;
/// More points than this are a curve, and get no dots.
const MAX_DOTS: usize = 32;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub(super) struct Series {
    pub(super) label: String,
    /// The indices of the runs that it comes from.
    pub(super) runs: Vec<usize>,
    /// Which colour and which shape of dot. No two have the same colour.
    pub(super) style: usize,
    pub(super) is_dashed: bool,
    pub(super) points: Vec<(f64, f64)>,
    /// At some places on the x axis, the least and the most of several measurements.
    pub(super) ranges: Vec<(f64, [f64; 2])>,
}

impl Series {
    /// Beyond the chosen ones, hues step round by the golden angle.
    fn colour(&self) -> RGBAColor {
        let (hue, shade) = ((self.style as f64 * 0.381_966).fract(), [0.3, 0.62, 0.45][self.style % 3]);
        COLOURS.get(self.style).map_or_else(|| HSLColor(hue, 0.75, shade).to_rgba(), Color::to_rgba)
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

    fn dot(&self, page: &Area<'_>, (x, y): (i32, i32)) -> Result<()> {
        let corners: &[(i32, i32)] = match self.style % 5 {
            0 => return Ok(page.draw(&Circle::new((x, y), 4, self.colour().filled()))?),
            1 => &[(-3, -3), (3, -3), (3, 3), (-3, 3)],
            2 => &[(0, -5), (5, 4), (-5, 4)],
            3 => &[(0, -5), (5, 0), (0, 5), (-5, 0)],
            _ => &[(0, 5), (5, -4), (-5, -4)],
        };
        let corners: Vec<_> = corners.iter().map(|(right, down)| (x + right, y + down)).collect();
        Ok(page.draw(&Polygon::new(corners, self.colour().filled()))?)
    }

    fn whisker(&self, page: &Area<'_>, [(x, low), (_, high)]: [(i32, i32); 2]) -> Result<()> {
        let ends = vec![(x - 4, low), (x + 4, low), (x, low), (x, high), (x - 4, high), (x + 4, high)];
        Ok(page.draw(&PathElement::new(ends, self.colour().stroke_width(1)))?)
    }
}

pub(super) struct Panel {
    title: String,
    x: (&'static str, Axis),
    y: Axis,
    /// A height that gets a line of its own.
    pub(super) level: Option<f64>,
    pub(super) series: Vec<Series>,
}

impl Panel {
    /// A logarithm of zero has no place, and neither has what a damaged file may hold.
    pub(super) fn new(title: &str, x: (&'static str, Axis), y: Axis, mut series: Vec<Series>) -> Self {
        let fits = |axis, value: f64| (1e-12..1e18).contains(&value) || axis == Axis::Linear && value == 0.0;
        for Series { points, ranges, .. } in &mut series {
            points.retain(|point| fits(x.1, point.0) && fits(y, point.1));
            ranges.retain(|(at, ends)| fits(x.1, *at) && ends.iter().all(|&end| fits(y, end)));
        }
        series.retain(|series| !series.points.is_empty());
        Self { title: title.into(), x, y, level: None, series }
    }

    fn draw(&self, page: &Area<'_>, area: &Area<'_>) -> Result<()> {
        let ((x_title, x), y, (width, height)) = (self.x, self.y, area.dim_in_pixel());
        let points = || self.series.iter().flat_map(|series| &series.points);
        let ends = self.series.iter().flat_map(|series| &series.ranges).flat_map(|(_, ends)| *ends);
        let heights = points().map(|point| point.1).chain(ends).chain(self.level);
        let ys = y.marks(heights, |marks| marks.closest() * f64::from(height - 100) >= 24.0);
        let gutter = (LETTER * ys.widest(y) + 12).max(56) as u32;
        let has_room = |marks: &Marks| {
            marks.closest() * f64::from(width - gutter - 48) >= (LETTER * marks.widest(x) + 12) as f64
        };
        let xs = x.marks(points().map(|point| point.0), has_room);
        let mut chart = ChartBuilder::on(area)
            .caption(&self.title, (FONT, 20))
            .margin(12)
            .margin_right(36)
            .x_label_area_size(44)
            .y_label_area_size(gutter)
            .build_cartesian_2d(xs.clone(), ys)?;
        chart
            .configure_mesh()
            .x_desc(x_title)
            .x_label_formatter(&|&place| x.label(place))
            .y_label_formatter(&|&place| y.label(place))
            .label_style((FONT, 15))
            .light_line_style(TRANSPARENT)
            .bold_line_style(BLACK.mix(0.12))
            .draw()?;
        if let Some(level) = self.level {
            let ends =
                [xs.range().start, xs.range().end].map(|end| chart.backend_coord(&(end, y.place(level))));
            page.draw(&PathElement::new(ends, BLACK.mix(0.6)))?;
        }
        let on_page = |&(right, up): &(f64, f64)| chart.backend_coord(&(x.place(right), y.place(up)));
        for series in &self.series {
            let places: Vec<_> = series.points.iter().map(on_page).collect();
            series
                .ranges
                .iter()
                .try_for_each(|&(at, ends)| series.whisker(page, ends.map(|end| on_page(&(at, end)))))?;
            places
                .iter()
                .filter(|_| places.len() <= MAX_DOTS)
                .try_for_each(|&place| series.dot(page, place))?;
            series.stroke(page, places)?;
        }
        Ok(())
    }
}

/// Lines of at most `width` characters, broken at spaces where there are any.
fn wrap(text: &str, width: usize) -> Vec<String> {
    let (letters, mut lines): (Vec<_>, _) = (printable(text).chars().collect(), Vec::new());
    let mut rest = &letters[..];
    while rest.len() > width {
        let end = rest[..width].iter().rposition(|&letter| letter == ' ').map_or(width, |space| space + 1);
        lines.push(rest[..end].iter().collect());
        rest = &rest[end..];
    }
    lines.push(rest.iter().collect());
    lines
}

pub(super) struct Figure {
    pub(super) panels: Vec<Panel>,
    pub(super) notes: Vec<String>,
}

impl Figure {
    pub(super) fn draw(&self) -> Result<String> {
        const KEY: usize = 38;
        let (room, mut seen) = (WIDTH as usize - LEFT as usize, HashSet::new());
        let all =
            self.panels.iter().flat_map(|panel| &panel.series).filter(|series| seen.insert(&series.label));
        let legend: Vec<_> = all.map(|series| (series, wrap(&series.label, (room - KEY) / LETTER))).collect();
        let longest =
            legend.iter().flat_map(|(_, lines)| lines).map(|line| line.chars().count()).max().unwrap_or(0);
        let across = (room / (KEY + 16 + LETTER * longest)).clamp(1, LEGEND_COLUMNS);
        let pitch = LINE * legend.iter().map(|(_, lines)| lines.len()).max().unwrap_or(1) as i32;
        let notes: Vec<_> = self.notes.iter().flat_map(|note| wrap(note, room * 8 / (7 * LETTER))).collect();
        let (columns, rows) = (self.panels.len().min(2), self.panels.len().div_ceil(2));
        let panels_end = rows as i32 * if columns == 1 { 480 } else { 320 };
        let notes_start = panels_end + pitch * legend.len().div_ceil(across) as i32 + LINE / 2;
        let height = notes_start + LINE * notes.len() as i32 + LINE / 2;

        let mut svg = String::new();
        {
            let page = SVGBackend::with_string(&mut svg, (WIDTH, height as u32)).into_drawing_area();
            page.fill(&WHITE)?;
            let areas = page.split_vertically(panels_end).0.split_evenly((rows, columns));
            self.panels.iter().zip(&areas).try_for_each(|(panel, area)| panel.draw(&page, area))?;
            for (nth, (series, lines)) in legend.into_iter().enumerate() {
                let (x, y) = (
                    LEFT + (nth % across * room / across) as i32,
                    panels_end + pitch * (nth / across) as i32,
                );
                series.stroke(&page, vec![(x, y + 6), (x + 31, y + 6)])?;
                if series.points.len() <= MAX_DOTS {
                    series.dot(&page, (x + 16, y + 6))?;
                }
                for (line, nth) in lines.iter().zip(0..) {
                    page.draw_text(line, &(FONT, 16).into(), (x + KEY as i32, y + LINE * nth))?;
                }
            }
            let grey = TextStyle::from((FONT, 15)).color(&RGBColor(80, 80, 80));
            for (note, nth) in notes.iter().zip(0..) {
                page.draw_text(note, &grey, (LEFT, notes_start + LINE * nth))?;
            }
            page.present()?;
        }
        Ok(svg)
    }
}
