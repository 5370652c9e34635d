//! The file in which `bench` and `scale` save what they measured. `docs/benchmarks.md` describes it.

mod load;
mod printed;
mod recorder;
mod sections;
mod spread;
mod system;

use std::fmt;

pub use load::{MAX_BYTES, Saved, load, parse};
pub use recorder::{OutputArgs, Recorder};
use serde::{Deserialize, Serialize};
pub use spread::Spread;
pub use system::System;

const FORMAT: &str = "mlx4-results";
const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Document {
    format: String,
    version: u32,
    /// Otherwise the run was cut short, and this is what it had finished.
    pub complete: bool,
    /// perftest's files have none.
    #[serde(flatten)]
    pub system: Option<System>,
    #[serde(flatten)]
    pub body: Body,
}

impl Document {
    pub fn new(system: System, body: Body) -> Self {
        Self { format: FORMAT.into(), version: VERSION, complete: false, system: Some(system), body }
    }

    fn is_empty(&self) -> bool {
        match &self.body {
            Body::Bench(bench) => bench.sweep.is_empty(),
            Body::Scale { points } => points.is_empty(),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Body {
    Bench(Box<Bench>),
    Scale { points: Vec<Point> },
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Bench {
    pub test_info: TestInfo,
    /// The last size, where scripts for perftest look for it.
    results: Option<Row>,
    pub sweep: Vec<Row>,
}

impl Bench {
    pub fn push(&mut self, row: Row) {
        self.put(self.sweep.len(), row);
    }

    /// In place of the row at `index`, or after the last.
    pub fn put(&mut self, index: usize, row: Row) {
        if index + 1 >= self.sweep.len() {
            self.results = Some(Row { histogram: Vec::new(), repeats: Vec::new(), ..row.clone() });
        }
        match self.sweep.get_mut(index) {
            Some(earlier) => *earlier = row,
            None => self.sweep.push(row),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Unit {
    #[default]
    #[serde(rename = "MiB/sec")]
    Mebibytes,
    #[serde(rename = "Gb/sec")]
    Gigabits,
}

impl Unit {
    pub fn bytes_a_second(self) -> f64 {
        match self {
            Self::Mebibytes => f64::from(1 << 20),
            Self::Gigabits => 1e9 / 8.0,
        }
    }

    pub fn in_gigabits(self) -> f64 {
        self.bytes_a_second() / Self::Gigabits.bytes_a_second()
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Gigabits { "Gb/sec" } else { "MiB/sec" })
    }
}

/// The keys with capitals are perftest's.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TestInfo {
    pub test: String,
    #[serde(rename = "Device")]
    pub device: String,
    #[serde(rename = "Number_of_qps")]
    pub qps: u32,
    #[serde(rename = "Transport_type")]
    pub transport: String,
    #[serde(rename = "Connection_type")]
    pub connection: String,
    #[serde(rename = "Using_SRQ")]
    pub srq: String,
    #[serde(rename = "TX_depth")]
    pub tx_depth: u32,
    #[serde(rename = "RX_depth")]
    pub rx_depth: u32,
    #[serde(rename = "Post_List")]
    pub post_list: u32,
    #[serde(rename = "CQ_Moderation")]
    pub cq_moderation: u32,
    #[serde(rename = "Mtu")]
    pub mtu: u32,
    #[serde(rename = "Link_type")]
    pub link_type: String,
    #[serde(rename = "Max_inline_data")]
    pub inline: u32,
    #[serde(rename = "Outstand_reads")]
    pub reads: u32,
    #[serde(rename = "GID_index", skip_serializing_if = "Option::is_none")]
    pub gid_index: Option<i32>,
    pub service_level: u8,
    pub mr_per_qp: bool,
    pub threads: u32,
    /// How often the whole test was to run.
    pub repeats: u32,
    pub events: bool,
    pub verified: bool,
    pub loopback: bool,
    #[serde(rename = "bandwidth_unit")]
    pub unit: Unit,
}

/// One size. Times are in microseconds.
#[serde_with::skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Row {
    #[serde(rename = "MsgSize")]
    pub size: u32,
    #[serde(rename = "n_iterations")]
    pub iterations: u64,
    #[serde(rename = "BW_peak")]
    pub peak: Option<f64>,
    #[serde(rename = "BW_average")]
    pub average: Option<f64>,
    #[serde(rename = "MsgRate")]
    pub mpps: Option<f64>,
    pub t_min: Option<f64>,
    /// The second worst, as perftest has it.
    pub t_max: Option<f64>,
    pub t_worst: Option<f64>,
    pub t_typical: Option<f64>,
    pub t_avg: Option<f64>,
    pub t_stdev: Option<f64>,
    #[serde(rename = "percentile_99")]
    pub p99: Option<f64>,
    #[serde(rename = "percentile_99.9")]
    pub p99_9: Option<f64>,
    #[serde(rename = "tps_average")]
    pub tps: Option<f64>,
    pub t_stdev_exact: Option<f64>,
    pub cpu_cycles: Option<f64>,
    #[serde(rename = "CPU_util")]
    pub cpu_util: Option<f64>,
    pub lost: Option<u64>,
    /// The least and the most [`figure`](Self::figure) of `repeats`.
    pub range: Option<[f64; 2]>,
    /// The measurements that this row has the medians of.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub repeats: Vec<Row>,
    /// The upper bound of each bucket that has samples, and their count.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub histogram: Vec<(f64, u64)>,
}

impl Row {
    pub fn new(size: u32, iterations: u64) -> Self {
        Self { size, iterations, ..Self::default() }
    }

    /// The one that runs are compared by. A run for a time has no median, so there the mean stands in.
    pub fn figure(&self) -> Option<f64> {
        self.average.or(self.t_typical).or(self.t_avg)
    }

    /// perftest does not keep it.
    pub fn worst(&self) -> Option<f64> {
        self.t_worst.or(self.histogram.last().map(|&(time, _)| time))
    }

    pub fn measurements(&self) -> &[Row] {
        if self.repeats.is_empty() { std::slice::from_ref(self) } else { &self.repeats }
    }

    /// Those that perftest keeps.
    pub fn divide_times(&mut self, divisor: f64) {
        let Self { t_min, t_max, t_typical, t_avg, t_stdev, p99, p99_9, .. } = self;
        [t_min, t_max, t_typical, t_avg, t_stdev, p99, p99_9]
            .into_iter()
            .flatten()
            .for_each(|time| *time /= divisor);
    }
}

/// What one host needs to reach all of its peers over one transport.
#[derive(Clone, Serialize, Deserialize)]
pub struct Point {
    pub connection: String,
    pub peers: u32,
    pub receivers: u32,
    pub qps: u32,
    pub srqs: u32,
    pub cqs: u32,
    pub context_bytes: u64,
    pub ring_bytes: u64,
    pub setup_seconds: f64,
    pub messages: u64,
    pub messages_per_second: f64,
}
