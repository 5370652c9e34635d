//! Several measurements of one size.

use std::collections::BTreeMap;

use super::Row;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
    pub count: usize,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let (count, &least, &most) = (values.len(), values.first()?, values.last()?);
        Some(Self { least, median: values[(count - 1) / 2].midpoint(values[count / 2]), most, count })
    }

    pub fn times(self, factor: f64) -> Self {
        Self { least: self.least * factor, median: self.median * factor, most: self.most * factor, ..self }
    }
}

impl Row {
    /// Each figure is the median of those of `repeats`, but for the worst sample. Losses and histograms add up.
    pub fn median_of(repeats: &[Row]) -> Row {
        let spread = |figure: fn(&Row) -> Option<f64>| Spread::of(repeats.iter().filter_map(figure));
        let median = |figure| spread(figure).map(|spread| spread.median);
        // Times are never negative, so their bits are in their order.
        let mut buckets = BTreeMap::<u64, u64>::new();
        for &(time, count) in repeats.iter().flat_map(|row| &row.histogram) {
            *buckets.entry(time.to_bits()).or_default() += count;
        }
        Row {
            size: repeats.first().map_or(0, |row| row.size),
            iterations: median(|row| Some(row.iterations as f64)).unwrap_or(0.0) as u64,
            peak: median(|row| row.peak),
            average: median(|row| row.average),
            mpps: median(|row| row.mpps),
            t_min: median(|row| row.t_min),
            t_max: median(|row| row.t_max),
            t_worst: spread(|row| row.t_worst).map(|spread| spread.most),
            t_typical: median(|row| row.t_typical),
            t_avg: median(|row| row.t_avg),
            t_stdev: median(|row| row.t_stdev),
            p99: median(|row| row.p99),
            p99_9: median(|row| row.p99_9),
            tps: median(|row| row.tps),
            t_stdev_exact: median(|row| row.t_stdev_exact),
            cpu_cycles: median(|row| row.cpu_cycles),
            cpu_util: median(|row| row.cpu_util),
            lost: repeats.iter().filter_map(|row| row.lost).reduce(u64::saturating_add),
            range: spread(Row::figure).map(|spread| [spread.least, spread.most]),
            histogram: buckets.into_iter().map(|(time, count)| (f64::from_bits(time), count)).collect(),
            repeats: repeats.iter().map(|row| Row { histogram: Vec::new(), ..row.clone() }).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wild_run_moves_the_range_and_not_the_median() {
        let row = |time: f64| Row {
            t_typical: Some(time),
            t_worst: Some(2.0 * time),
            histogram: vec![(1.0, 2), (time, 1)],
            ..Row::new(8, 3)
        };
        let all = Row::median_of(&[3.0, 90.0, 2.0].map(row));
        assert_eq!((all.t_typical, all.range, all.t_worst), (Some(3.0), Some([2.0, 90.0]), Some(180.0)));
        assert_eq!(all.histogram, [(1.0, 6), (2.0, 1), (3.0, 1), (90.0, 1)]);
        assert_eq!(Row::median_of(&[1.0, 2.0, 4.0, 8.0].map(row)).t_typical, Some(3.0));
    }
}
