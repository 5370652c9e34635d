//! What a test shows and saves: perftest's heading and columns, and the results document.

use std::collections::HashMap;
use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use mlx4_vfio::Mtu;

use super::bandwidth::Tally;
use super::crew::Crew;
use super::exchange::Record;
use super::flags::{Args, Figure, Style, name};
use super::latency::Samples;
use super::plan::{Length, Plan, Verb};
use super::statistics::{Latencies, OUTLIERS, Rates};
use super::watch::Clock;
use crate::card::link::Link;
use crate::machine::CpuTimes;
use crate::results::{Bench, Body, Document, Recorder, Row, System, TestInfo, Unit};
use crate::terminal::{print, say};

const RULE: &str = "---------------------------------------------------------------------------------------";

/// What was measured at one size.
pub(super) enum Flight {
    /// Without a tally, the rates are the peer's.
    Bandwidth(Rates, Option<Tally>),
    Latency(Samples),
}

impl Style {
    pub(super) fn unit(&self) -> Unit {
        if self.gbits { Unit::Gigabits } else { Unit::Mebibytes }
    }
}

pub(super) struct Sheet<'a> {
    args: &'a Args,
    clock: &'a Clock,
    link: &'a Link,
    recorder: &'a Recorder,
    system: System,
    bench: Bench,
    /// With `--repeat`, each size's place in the sweep, and its rows so far.
    repeats: HashMap<u32, (usize, Vec<Row>)>,
    /// When the size that is running began, if `--cpu_util` wants to know.
    cpu_times: Option<CpuTimes>,
}

impl<'a> Sheet<'a> {
    pub(super) fn new(
        args: &'a Args,
        clock: &'a Clock,
        link: &'a Link,
        recorder: &'a Recorder,
        system: System,
    ) -> Self {
        Self {
            args,
            clock,
            link,
            recorder,
            system,
            bench: Bench::default(),
            repeats: HashMap::new(),
            cpu_times: None,
        }
    }

    fn show(&self, text: impl std::fmt::Display) -> Result<()> {
        if self.args.output.json || self.args.style.only.is_some() { Ok(()) } else { print(text) }
    }

    pub(super) fn document(&self) -> Document {
        Document::new(self.system.clone(), Body::Bench(self.bench.clone().into()))
    }

    /// Once the queues exist. `is_cut` says that the MTU has cut the sizes.
    pub(super) fn begin(
        &mut self,
        plan: &Plan,
        (mtu, is_cut): (Mtu, bool),
        crew: &Crew<'_>,
        records: [&[Record]; 2],
    ) -> Result<()> {
        let Args { style, queues, .. } = self.args;
        self.cpu_times = (style.cpu_util && plan.length.count().is_none()).then(CpuTimes::now).flatten();
        if !self.bench.test_info.test.is_empty() {
            return Ok(());
        }
        let reserved_bytes = self.system.note_memory(crew.device);
        ensure!(
            reserved_bytes >= self.system.pinned_bytes / 2 || !queues.use_hugepages,
            "--use_hugepages: too few are reserved; raise /proc/sys/vm/nr_hugepages to {}",
            self.system.pinned_bytes.div_ceil(2 << 20)
        );
        self.system.counter_mhz =
            self.clock.counts_cycles().then_some((self.clock.ticks_per_second / 1e6).round());
        self.system.cores.clone_from(&crew.cores);
        self.bench.test_info = self.test_info(plan, mtu);

        let info = &self.bench.test_info;
        let mut text = format!(
            "{}\n{}\n{RULE}\n{:20}{}\n",
            self.system.origin,
            self.link,
            "",
            info.test.replace('_', " ")
        );
        for (label, value) in [
            ("Number of qps", plan.qps.to_string()),
            ("Threads", plan.threads.to_string()),
            ("Connection type", info.connection.clone()),
            ("Using SRQ", info.srq.clone()),
            ("TX depth", plan.tx_depth.to_string()),
            ("RX depth", plan.rx_depth.to_string()),
            ("CQ Moderation", plan.cq_mod.to_string()),
            ("Mtu", format!("{}[B]", mtu.bytes())),
            ("Max inline data", format!("{}[B]", plan.inline)),
            ("Outstand reads", plan.reads.to_string()),
            ("Doorbell", self.system.doorbell.clone()),
        ] {
            writeln!(text, " {label:16}: {value}")?;
        }
        writeln!(text, "{RULE}")?;
        for (end, records) in ["local", "remote"].into_iter().zip(records) {
            records.iter().try_for_each(|record| writeln!(text, " {end} address: {record}"))?;
        }
        if is_cut {
            let note =
                format!("A UD message is one packet, so the largest size is the MTU, {} bytes.", mtu.bytes());
            writeln!(text, " {note}")?;
            style.only.inspect(|_| say(note));
        }
        if self.system.origin.model {
            let caveat = "Each figure is the software model's, and not a card's.";
            writeln!(text, " {caveat}")?;
            style.only.inspect(|_| say(caveat));
        }
        self.show(format_args!("{text}{RULE}\n{}", self.heading(plan)))
    }

    fn test_info(&self, plan: &Plan, mtu: Mtu) -> TestInfo {
        let verb = match plan.verb {
            Verb::Send => "Send".into(),
            Verb::Write => "RDMA_Write".into(),
            Verb::Read => "RDMA_Read".into(),
            Verb::Atomic(operation) => format!("Atomic_{}", name(operation)),
        };
        let manner = [(plan.bidirectional, "Bidirectional_"), (plan.post_list > 1, "Post_List_")];
        let manner: String = manner.into_iter().filter_map(|(holds, word)| holds.then_some(word)).collect();
        let cast = if plan.group.is_some() { "Multicast_" } else { "" };
        TestInfo {
            test: format!("{verb}_{manner}{}_{cast}Test", if plan.is_latency { "Latency" } else { "BW" }),
            device: self.system.origin.device.clone(),
            qps: plan.qps,
            transport: "IB".into(),
            connection: name(plan.connection),
            srq: if plan.use_srq { "ON" } else { "OFF" }.into(),
            tx_depth: plan.tx_depth,
            rx_depth: plan.rx_depth,
            post_list: plan.post_list,
            cq_moderation: plan.cq_mod,
            mtu: mtu.bytes(),
            link_type: if self.link.roce.is_some() { "Ethernet" } else { "IB" }.into(),
            inline: plan.inline,
            reads: plan.reads.into(),
            gid_index: self.link.gid_index().map(i32::from),
            service_level: self.args.path.sl,
            mr_per_qp: plan.mr_per_qp,
            threads: plan.threads,
            repeats: plan.repeats,
            events: plan.events,
            verified: plan.verify,
            loopback: self.args.loopback,
            unit: self.args.style.unit(),
        }
    }

    fn heading(&self, plan: &Plan) -> String {
        let style = &self.args.style;
        let (rate, time) = (style.unit(), if style.cycles { "cycles" } else { "usec" });
        let columns = match plan.length {
            _ if !plan.is_latency => {
                format!(" #bytes     #iterations    BW peak[{rate}]    BW average[{rate}]   MsgRate[Mpps]")
            }
            Length::Time { .. } => format!(" #bytes        #iterations       t_avg[{time}]    tps average"),
            Length::Messages(_) => format!(
                " #bytes #iterations    t_min[{time}]    t_max[{time}]  t_typical[{time}]    t_avg[{time}]    \
                 t_stdev[{time}]   99% percentile[{time}]   99.9% percentile[{time}] "
            ),
        };
        let columns = columns + if self.cpu_times.is_some() { "    CPU_Util[%]" } else { "" };
        columns + if style.cpu_cycles { "   CPU[cycles/msg]" } else { "" }
    }

    /// Shows one size, and saves all so far.
    pub(super) fn add(&mut self, plan: &Plan, size: u32, flight: Flight) -> Result<()> {
        let (mut row, mut line) = match flight {
            Flight::Bandwidth(rates, tally) => self.bandwidth_row(size, rates, tally),
            Flight::Latency(samples) => self.latency_row(plan, size, samples)?,
        };
        if let Some((before, now)) = self.cpu_times.and_then(|before| Some((before, CpuTimes::now()?))) {
            (row.cpu_util, self.cpu_times) = (Some(now.busy_since(before)), Some(now));
            write!(line, "     {:<6.2}", now.busy_since(before))?;
        }
        if self.args.style.cpu_cycles {
            write!(
                line,
                "        {:<9}",
                row.cpu_cycles.map_or("-".into(), |cycles| format!("{cycles:.1}"))
            )?;
        }
        self.show(format_args!("{line}{}", if self.system.origin.model { "  (model)" } else { "" }))?;
        if let Some(lost) = row.lost.filter(|&lost| lost > 0) {
            say(format_args!("warning: {lost} messages of {size} bytes were lost, and are not counted"));
        }
        if plan.repeats == 1 {
            self.show_only(&row)?;
            self.bench.push(row);
        } else {
            let (index, rows) = self.repeats.entry(size).or_insert((self.bench.sweep.len(), Vec::new()));
            rows.push(row);
            self.bench.put(*index, Row::median_of(rows));
        }
        self.recorder.save(|| self.document())
    }

    /// For `--output`.
    fn show_only(&self, row: &Row) -> Result<()> {
        let value = match self.args.style.only {
            None => return Ok(()),
            Some(Figure::Bandwidth) => row.average,
            Some(Figure::MessageRate) => row.mpps,
            Some(Figure::Latency) => row.t_avg,
        };
        print(format_args!("{:.6}", value.unwrap_or_default()))
    }

    pub(super) fn end(&self) -> Result<()> {
        self.show(RULE)?;
        let mark = if self.system.origin.model { "  (model)" } else { "" };
        for row in &self.bench.sweep {
            let (Some([least, most]), Some(median)) = (row.range, row.figure()) else { continue };
            let (size, runs) = (row.size, row.repeats.len());
            let (what, unit) = match (row.average, row.t_typical) {
                (Some(_), _) => ("BW average", self.args.style.unit().to_string()),
                (_, typical) => (if typical.is_some() { "t_typical" } else { "t_avg" }, "usec".into()),
            };
            self.show(format_args!(
                " median of {runs} runs at {size} bytes: {what} {median:.2} {unit}, from {least:.2} to {most:.2}{mark}"
            ))?;
            self.show_only(row)?;
        }
        Ok(())
    }

    fn cycles_each(&self, busy: u64, messages: u64) -> Option<f64> {
        (self.clock.counts_cycles() && messages > 0).then(|| busy as f64 / messages as f64)
    }

    fn bandwidth_row(&self, size: u32, rates: Rates, tally: Option<Tally>) -> (Row, String) {
        let Rates { messages, peak, average, mpps } = rates;
        let digits = if self.args.style.gbits && average < 0.1 { 6 } else { 2 };
        let line = format!(" {size:<10} {messages:<14} {peak:<19.digits$} {average:<21.digits$} {mpps:<9.6}");
        let row = Row {
            peak: Some(peak),
            average: Some(average),
            mpps: Some(mpps),
            cpu_cycles: tally.as_ref().and_then(|tally| self.cycles_each(tally.busy, tally.handled)),
            lost: tally.map(|tally| tally.lost),
            ..Row::new(size, messages)
        };
        (row, line)
    }

    fn latency_row(&self, plan: &Plan, size: u32, mut samples: Samples) -> Result<(Row, String)> {
        let (style, count) = (&self.args.style, samples.histogram.len());
        let legs = if plan.is_ping_pong() { 2.0 } else { 1.0 };
        let microsecond = legs * self.clock.ticks_per_second / 1e6;
        let (shown, unit) = if style.cycles { (legs, "cycles") } else { (microsecond, "usec") };
        let buckets = samples.histogram.iter_recorded();
        let histogram = buckets.map(|bucket| {
            ((bucket.value_iterated_to() as f64 / microsecond * 1e4).round() / 1e4, bucket.count_at_value())
        });
        let row = Row { histogram: histogram.collect(), ..Row::new(size, count) };

        let iterations = match plan.length {
            Length::Messages(iterations) => iterations,
            Length::Time { whole, margin } => {
                ensure!(count > 0, "no round trip ended in the measured time; use a longer --duration");
                let time = whole - 2 * margin;
                let (each, tps) =
                    (self.clock.ticks(time) as f64 / count as f64, count as f64 / time.as_secs_f64());
                let line = format!(" {size:<13} {count:<17} {:<14.2} {tps:<11.2}", each / shown);
                let cpu_cycles = self.cycles_each(samples.busy, count);
                return Ok((
                    Row { t_avg: Some(each / microsecond), tps: Some(tps), cpu_cycles, ..row },
                    line,
                ));
            }
        };
        let list = |ticks: &[u64]| -> Result<()> {
            print(format_args!("#, {unit}"))?;
            ticks
                .iter()
                .zip(1..)
                .try_for_each(|(&time, nth)| print(format_args!("{nth}, {:.4}", time as f64 / shown)))
        };
        if style.unsorted {
            list(&samples.ticks)?;
        }
        samples.ticks.sort_unstable();
        if style.sorted {
            list(&samples.ticks[..samples.ticks.len().saturating_sub(OUTLIERS)])?;
        }
        if style.sorted || style.unsorted {
            self.show(format_args!("{RULE}\n{}", self.heading(plan)))?;
        }
        let summary = |unit| Latencies::of(&samples.ticks, unit).context("there are too few samples");
        let Latencies { min, max, median, mean, truncated_stdev, p99, p99_9, .. } = summary(shown)?;
        let line = format!(
            " {size:<7} {iterations:<13} {min:<14.2} {max:<12.2} {median:<18.2} {mean:<14.2} \
             {truncated_stdev:<15.2} {p99:<22.2} {p99_9:<7.2}"
        );
        let saved = summary(microsecond)?;
        let row = Row {
            iterations,
            t_min: Some(saved.min),
            t_max: Some(saved.max),
            t_worst: samples.ticks.last().map(|&ticks| ticks as f64 / microsecond),
            t_typical: Some(saved.median),
            t_avg: Some(saved.mean),
            t_stdev: Some(saved.truncated_stdev),
            t_stdev_exact: Some(saved.stdev),
            p99: Some(saved.p99),
            p99_9: Some(saved.p99_9),
            cpu_cycles: self.cycles_each(samples.busy, iterations),
            ..row
        };
        Ok((row, line))
    }
}
