//! perftest's arithmetic. Times are in ticks of the clock.

/// What a bandwidth test found. Bandwidths are in the unit that the user chose.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Rates {
    pub(super) messages: u64,
    /// Zero if it was not looked for.
    pub(super) peak: f64,
    pub(super) average: f64,
    /// Millions of messages a second.
    pub(super) mpps: f64,
}

impl Rates {
    pub(super) fn is_sane(&self) -> bool {
        [self.peak, self.average, self.mpps].iter().all(|rate| (0.0..1e15).contains(rate))
    }

    /// Both directions together. The count stays this end's.
    pub(super) fn plus(self, other: Self) -> Self {
        let (peak, average, mpps) =
            (self.peak + other.peak, self.average + other.average, self.mpps + other.mpps);
        Self { peak, average, mpps, ..self }
    }
}

/// When some requests were posted, or were seen to complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stamp {
    pub(super) time: u64,
    pub(super) messages: u32,
}

/// The least time that a message took on average, over any stretch from one's post to a later one's completion.
///
/// perftest tries every pair. This starts from the whole run, and moves to the stretch that beats the best
/// so far by most, until none does (Dinkelbach's method).
pub(super) fn best_time(posts: &[Stamp], completions: &[Stamp]) -> Option<f64> {
    let origin = posts.first()?.time;
    let total: f64 = completions.iter().map(|stamp| f64::from(stamp.messages)).sum();
    let since = |stamp: &Stamp| stamp.time.saturating_sub(origin) as f64;
    let mut best = since(completions.last()?) / total;
    loop {
        // A place is a time and a count of messages. Its lag is how far it is behind the best pace.
        let lag = |(time, count): (f64, f64)| time - best * count;
        let (mut posts, mut posted, mut completed) = (posts.iter(), 0.0, 0.0);
        let (mut start, mut gain, mut better) = ((0.0, 0.0), 0.0, best);
        for completion in completions {
            completed += f64::from(completion.messages);
            while posted < completed {
                let post = posts.next()?;
                if lag((since(post), posted)) > lag(start) {
                    start = (since(post), posted);
                }
                posted += f64::from(post.messages);
            }
            let end = (since(completion), completed);
            if lag(start) - lag(end) > gain {
                (gain, better) = (lag(start) - lag(end), (end.0 - start.0) / (end.1 - start.1));
            }
        }
        if better >= best {
            return (best > 0.0).then_some(best);
        }
        best = better;
    }
}

/// perftest leaves out this many of the worst samples.
pub(super) const OUTLIERS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Latencies {
    pub(super) min: f64,
    /// The second worst.
    pub(super) max: f64,
    pub(super) median: f64,
    pub(super) mean: f64,
    /// As perftest has it: each deviation is cut to a whole number first, so it is 0 on a quiet link.
    pub(super) truncated_stdev: f64,
    pub(super) stdev: f64,
    pub(super) p99: f64,
    pub(super) p99_9: f64,
}

impl Latencies {
    /// In units of `unit` ticks. `None` if there are only the outliers.
    pub(super) fn of(sorted: &[u64], unit: f64) -> Option<Self> {
        let count = sorted.len().checked_sub(OUTLIERS).filter(|&count| count > 0)?;
        let at = |index: usize| sorted[index] as f64 / unit;
        let mean_of = |term: &dyn Fn(f64) -> f64| (0..count).map(at).map(term).sum::<f64>() / count as f64;
        let mean = mean_of(&|sample| sample);
        let percentile = |share: f64| at((count as f64 * share).ceil() as usize);
        Some(Self {
            min: at(0),
            max: at(count),
            median: (at((count - 1) / 2) + at(count / 2)) / 2.0,
            mean,
            truncated_stdev: mean_of(&|sample| (sample - mean).trunc().powi(2)).sqrt(),
            stdev: mean_of(&|sample| (sample - mean).powi(2)).sqrt(),
            p99: percentile(0.99),
            p99_9: percentile(0.999),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_two_worst_samples_count_only_for_the_maximum_and_the_percentiles() {
        // The textbook set with a mean of 5 and a deviation of 2, in half round trips.
        let found = Latencies::of(&[4, 8, 8, 8, 10, 10, 14, 18, 200, 2000], 2.0).unwrap();
        let (max, stdev) = (100.0, 2.0);
        let expected = Latencies {
            min: 2.0,
            max,
            median: 4.5,
            mean: 5.0,
            truncated_stdev: stdev,
            stdev,
            p99: max,
            p99_9: max,
        };
        assert_eq!(found, expected);
        assert_eq!(Latencies::of(&[1, 2], 1.0), None);
    }

    #[test]
    fn percentiles_of_a_ramp() {
        let found = Latencies::of(&Vec::from_iter(1..=2002), 1.0).unwrap();
        assert_eq!([found.median, found.p99, found.p99_9, found.max], [1000.5, 1981.0, 1999.0, 2001.0]);
    }

    #[test]
    fn perftests_deviation_loses_all_below_a_unit() {
        let found = Latencies::of(&[50, 50, 150, 150, 900, 900], 100.0).unwrap();
        assert_eq!((found.truncated_stdev, found.stdev), (0.0, 0.5));
    }

    fn stamps(times: &[u64], messages: u32) -> Vec<Stamp> {
        times.iter().map(|&time| Stamp { time, messages }).collect()
    }

    #[test]
    fn the_peak_is_the_best_stretch() {
        // The last four take from 100 to 112.
        let (posts, completions) = (stamps(&[0, 1, 100, 101, 102, 103], 1), stamps(&[90, 110, 112], 2));
        assert_eq!(best_time(&posts, &completions), Some(3.0));
        assert_eq!(best_time(&[], &[]), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_peak_is_what_trying_every_pair_gives(
            steps in prop::collection::vec((1..1000_u64, 1..5000_u64), 1..60),
            list in 1..4_u32,
        ) {
            let (mut posts, mut completions, mut now, mut done) = (Vec::new(), Vec::new(), 0, 0);
            for (gap, flight) in steps {
                now += gap;
                done = u64::max(done, now + flight);
                posts.push(now);
                completions.push(done);
            }
            let pairs = (0..posts.len()).flat_map(|i| (i..posts.len()).map(move |j| (i, j)));
            let expected = pairs
                .map(|(i, j)| (completions[j] - posts[i]) as f64 / ((j - i + 1) as f64 * f64::from(list)))
                .fold(f64::MAX, f64::min);
            let found = best_time(&stamps(&posts, list), &stamps(&completions, list)).unwrap();
            prop_assert!((found - expected).abs() < 1e-6, "{found} for {expected}");
        }
    }
}
