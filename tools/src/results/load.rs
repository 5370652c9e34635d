//! Reading results: ours, or perftest's.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::{Bench, Body, Document, FORMAT, Row, TestInfo, Unit, VERSION};

const MAX_BYTES: u64 = 64 << 20;

pub fn load(path: &Path) -> Result<Document> {
    parse(&crate::text::read(path, MAX_BYTES)?).with_context(|| format!("cannot use {}", path.display()))
}

fn parse(text: &str) -> Result<Document> {
    match serde_json::from_str::<Value>(text) {
        Ok(ours) if ours["format"] == FORMAT => {
            let version = &ours["version"];
            ensure!(
                version == VERSION,
                "it has version {version} of the format, and this mlx4ctl reads version {VERSION}"
            );
            let document: Document = serde_json::from_value(ours)?;
            ensure!(document.system.is_some(), "it does not say what it was measured on");
            Ok(document)
        }
        Ok(theirs) => {
            let sections =
                ["test_info", "results"].into_iter().filter_map(|key| theirs.get(key)?.as_object());
            from_perftest(sections.flatten().map(|(key, value)| (key.clone(), value.clone())).collect())
        }
        Err(error) if text.contains(FORMAT) => Err(error).context("it is damaged or cut short"),
        Err(_) => from_perftest(text.lines().filter_map(loose_pair).collect()),
    }
}

/// Debian 12's perftest, among others, writes `key: value,` lines that only look like JSON.
fn loose_pair(line: &str) -> Option<(String, Value)> {
    let (key, value) = line.split_once(':')?;
    let value = value.trim().trim_end_matches(',');
    Some((key.trim().trim_matches('"').into(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}

fn from_perftest(fields: Map<String, Value>) -> Result<Document> {
    if !fields.contains_key("test") {
        bail!("it holds no results of mlx4ctl or perftest; save some with --out_json");
    }
    ensure!(
        fields.contains_key("MsgSize"),
        "it has no message size, which perftest leaves out with --output"
    );
    let fields = Value::Object(fields);
    let (mut test_info, row): (TestInfo, Row) =
        (serde_json::from_value(fields.clone())?, serde_json::from_value(fields)?);
    // The file does not name its unit, but the two differ by a factor of 119.
    if let (Some(average), Some(mpps)) = (row.average, row.mpps) {
        let in_gigabits = mpps * 1e6 * f64::from(row.size) / Unit::Gigabits.bytes_a_second();
        test_info.unit = if average < 10.0 * in_gigabits { Unit::Gigabits } else { Unit::Mebibytes };
    }
    let mut bench = Bench { test_info, ..Bench::default() };
    bench.push(row);
    let body = Body::Bench(bench.into());
    Ok(Document { format: FORMAT.into(), version: VERSION, complete: true, system: None, body })
}
