//! The tables that perftest and `bench` print, with or without their banner.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Row, Unit};

/// A banner's labels, and their keys in JSON.
const SETTINGS: [(&str, &str); 21] = [
    ("Dual-port", "Dual_port"),
    ("Device", "Device"),
    ("Number of qps", "Number_of_qps"),
    ("Transport type", "Transport_type"),
    ("Connection type", "Connection_type"),
    ("Using SRQ", "Using_SRQ"),
    ("PCIe relax order", "PCIe_relax_order"),
    ("ibv_wr* API", "ibv_wr_API"),
    ("TX depth", "TX_depth"),
    ("RX depth", "RX_depth"),
    ("Recv Post List", "Recv_Post_List"),
    ("Post List", "Post_List"),
    ("CQ Moderation", "CQ_Moderation"),
    ("Mtu", "Mtu"),
    ("Link type", "Link_type"),
    ("GID index", "GID_index"),
    ("Max inline data", "Max_inline_data"),
    ("Outstand reads", "Outstand_reads"),
    ("rdma_cm QPs", "rdma_cm_QPs"),
    ("Threads", "threads"),
    ("Doorbell", "doorbell"),
];
/// The same for columns, without their units.
const COLUMNS: [(&str, &str); 16] = [
    ("#bytes", "MsgSize"),
    ("#iterations", "n_iterations"),
    ("BW peak", "BW_peak"),
    ("BW average", "BW_average"),
    ("MsgRate", "MsgRate"),
    ("t_min", "t_min"),
    ("t_max", "t_max"),
    ("t_typical", "t_typical"),
    ("t_avg", "t_avg"),
    ("t_stdev", "t_stdev"),
    ("99% percentile", "percentile_99"),
    ("99.9% percentile", "percentile_99.9"),
    ("tps average", "tps_average"),
    ("CPU_Util", "CPU_util"),
    ("CPU", "cpu_cycles"),
    ("#sl", "sl"),
];

/// A run's settings, and its rows.
pub(super) type Table = (Map<String, Value>, Vec<Row>);

#[derive(Default)]
struct Heading {
    /// The words that a mailer or a launcher has put before each line.
    prefix: usize,
    /// A spreadsheet has saved it.
    has_commas: bool,
    /// Empty for a column that is of no use here.
    keys: Vec<&'static str>,
    unit: Option<Unit>,
    in_cycles: bool,
}

#[derive(Default)]
pub(super) struct Printed {
    settings: Map<String, Value>,
    heading: Option<Heading>,
    rows: Vec<Row>,
    /// Between the list of `-H` or `-U` and the next heading.
    is_in_list: bool,
}

fn words(line: &str, has_commas: bool) -> Vec<&str> {
    let is_gap =
        |letter: char| letter.is_whitespace() || "|;\"".contains(letter) || has_commas && letter == ',';
    line.split(is_gap).filter(|word| !word.is_empty()).collect()
}

fn is_numeric(word: &str) -> bool {
    word.starts_with(|letter: char| letter.is_ascii_digit())
        && word.chars().all(|letter| letter.is_ascii_digit() || ".,".contains(letter))
}

impl Heading {
    fn parse(line: &str) -> Result<Self> {
        let has_commas = line.contains(',');
        let words = words(line, has_commas);
        let prefix = words.iter().position(|word| word.contains("#bytes")).unwrap_or(0);
        let (mut heading, mut rest) =
            (Self { prefix, has_commas, ..Self::default() }, words[prefix..].iter().peekable());
        while let Some(&first) = rest.next() {
            let first = first.find("#bytes").map_or(first, |at| &first[at..]);
            let is_half = matches!(first, "BW" | "99%" | "99.9%" | "tps" | "MsgRate");
            let title = rest.next_if(|_| is_half).map_or(first.into(), |second| format!("{first} {second}"));
            let (name, unit) = title
                .split_once('[')
                .map_or((&*title, ""), |(name, unit)| (name, unit.trim_end_matches(']')));
            let key = COLUMNS
                .iter()
                .find(|(label, _)| label.eq_ignore_ascii_case(name))
                .map_or("", |(_, key)| *key);
            match (key, unit) {
                // Older perftests print MB for MiB.
                ("BW_average", "MiB/sec" | "MB/sec") => heading.unit = Some(Unit::Mebibytes),
                ("BW_average", "Gb/sec") => heading.unit = Some(Unit::Gigabits),
                ("t_typical" | "t_avg", "usec" | "cycles") => heading.in_cycles = unit == "cycles",
                ("BW_average" | "t_typical" | "t_avg", _) => {
                    bail!("the column {title:?} has no unit that perftest prints")
                }
                _ => {}
            }
            heading.keys.push(key);
        }
        Ok(heading)
    }

    fn row(&self, cells: &[&str], is_last: bool) -> Result<Row> {
        let (given, wanted) = (cells.len(), self.keys.len());
        ensure!(
            given == wanted,
            "it has {given} figures under {wanted} headings, so it is wrapped, damaged or cut short"
        );
        let decimals = |cell: &str| cell.split_once('.').map_or(0, |(_, digits)| digits.len());
        if let (true, [.., before, last]) = (is_last, cells) {
            let least = if self.keys.last() == Some(&"MsgRate") { 6 } else { 2 };
            ensure!(
                decimals(last) >= least || decimals(before) < 2,
                "the file ends in {last}, which seems cut short; if that is the whole figure, end its line"
            );
        }
        let mut fields = Map::new();
        for (&key, &cell) in
            self.keys.iter().zip(cells).filter(|(_, cell)| !matches!(**cell, "-" | "nan" | "-nan" | "inf"))
        {
            let number = cell.parse::<serde_json::Number>().ok();
            fields.insert(
                key.into(),
                number.with_context(|| format!("{cell:?} is not a number as perftest prints them"))?.into(),
            );
        }
        let row = Row::deserialize(Value::Object(fields))?;
        ensure!(row.figure().is_some(), "it has no average and no typical latency");
        Ok(row)
    }
}

impl Printed {
    /// Takes a line with its ending. Gives the table that it ends.
    pub(super) fn take(&mut self, line: &str) -> Result<Option<Table>> {
        if line.contains("#bytes") {
            let ended = self.finish();
            (self.heading, self.is_in_list) = (Some(Heading::parse(line)?), false);
            return Ok(ended);
        }
        let (prefix, has_commas) =
            self.heading.as_ref().map_or((0, false), |heading| (heading.prefix, heading.has_commas));
        let all = words(line, has_commas);
        // A prefix that the heading lacks, or has alone, must not hide a row.
        let skipped = all.iter().take(prefix.max(1)).take_while(|word| !is_numeric(word)).count();
        let skipped = if skipped > 0 && all.len() > prefix { skipped.max(prefix) } else { 0 };
        let cells = all[skipped..].strip_suffix(&["(model)"]).unwrap_or(&all[skipped..]);
        let is_row = cells.iter().take(2).all(|cell| is_numeric(cell))
            && cells.len() > usize::from(skipped > prefix || self.rows.is_empty());
        self.is_in_list |= line.contains("#, usec") || line.contains("#, cycles");
        match &self.heading {
            _ if self.is_in_list && cells.len() <= 2 => {}
            Some(heading) if is_row => {
                self.rows.push(heading.row(cells, !line.ends_with('\n'))?);
                self.settings.extend((all.last() == Some(&"(model)")).then(|| ("model".into(), true.into())));
            }
            None if is_row && cells.len() >= 4 && cells.iter().all(|cell| is_numeric(cell)) => {
                bail!("its figures come before any heading; keep the line that starts with #bytes")
            }
            _ => return Ok(self.banner(line, &all)),
        }
        Ok(None)
    }

    /// A title or a setting starts the next run.
    fn banner(&mut self, line: &str, words: &[&str]) -> Option<Table> {
        let verb = words
            .iter()
            .position(|word| ["Send", "RDMA", "Atomic"].iter().any(|verb| word.starts_with(verb)));
        if let Some(start) = verb.filter(|_| words.last() == Some(&"Test")) {
            let ended = self.finish();
            self.settings = Map::from_iter([("test".into(), words[start..].join("_").into())]);
            return ended;
        }
        let (parts, mut ended): (Vec<_>, _) = (line.split(':').collect(), None);
        for pair in parts.windows(2) {
            let label = pair[0].split_whitespace().collect::<Vec<_>>().join(" ");
            let key = SETTINGS.iter().find(|(known, _)| label.ends_with(known));
            if let (Some((_, key)), Some(value)) = (key, pair[1].split_whitespace().next()) {
                ended = ended.or(self.finish());
                let value = value.trim_end_matches("[B]");
                self.settings.insert((*key).into(), value.parse::<u32>().map_or(value.into(), Value::from));
            }
        }
        ended
    }

    /// The table so far, if it has a row. Its settings go with it.
    pub(super) fn finish(&mut self) -> Option<Table> {
        let heading = self.heading.as_ref().filter(|_| !self.rows.is_empty())?;
        let mut settings = std::mem::take(&mut self.settings);
        settings.extend(heading.unit.map(|unit| ("bandwidth_unit".into(), unit.to_string().into())));
        settings.extend(heading.in_cycles.then(|| ("time_unit".into(), "cycles".into())));
        Some((settings, std::mem::take(&mut self.rows)))
    }
}
