//! Reading results: ours or perftest's, as JSON or as printed, and as many as a file holds.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::printed::Printed;
use super::sections::{self, Sections};
use super::{Bench, Body, Document, FORMAT, Row, TestInfo, Unit, VERSION};
use crate::text;

pub const MAX_BYTES: u64 = 64 << 20;
/// What a host's figures depend on. The rest of a [`System`](super::System) follows from the test.
const HOST_SETTINGS: [&str; 10] = [
    "model",
    "firmware",
    "doorbell",
    "pcie_link",
    "iommu",
    "page_bytes",
    "cpu",
    "cpu_governor",
    "kernel",
    "mlx4ctl",
];

/// One run of a file.
pub struct Saved {
    pub document: Document,
    /// All that the file says of how it was measured, by its own keys.
    pub settings: BTreeMap<String, String>,
}

pub fn load(path: &Path) -> Result<Vec<Saved>> {
    parse(&text::read(path, MAX_BYTES)?).with_context(|| format!("cannot use {}", path.display()))
}

pub fn parse(text: &str) -> Result<Vec<Saved>> {
    let mut text = text::uncoloured(text).replace("\r\n", "\n").replace('\r', "\n");
    text.retain(|letter| !matches!(letter, '\u{feff}' | '\u{200b}'));
    let (mut runs, mut printed, mut rest, mut line) = (Vec::new(), Printed::default(), &text[..], 1);
    while !rest.is_empty() {
        let length = if sections::starts(rest) {
            runs.extend(printed.finish().map(|(info, rows)| assemble(info, rows)).transpose()?);
            let (documents, length) = sections::read(rest, line)?;
            for sections in documents {
                runs.extend(
                    from_sections(sections).with_context(|| format!("in what starts at line {line}"))?,
                );
            }
            length
        } else {
            let first = rest.split_inclusive('\n').next().unwrap_or(rest);
            let ended = printed.take(first).with_context(|| format!("line {line}"))?;
            runs.extend(ended.map(|(info, rows)| assemble(info, rows)).transpose()?);
            first.len()
        };
        line += rest[..length].matches('\n').count();
        rest = &rest[length..];
    }
    runs.extend(printed.finish().map(|(info, rows)| assemble(info, rows)).transpose()?);
    ensure!(
        !runs.is_empty(),
        "it holds no results of mlx4ctl or perftest; save some with --out_json, or keep what the test prints"
    );
    Ok(runs)
}

fn settings_of<'a>(pairs: impl IntoIterator<Item = (&'a String, &'a Value)>) -> BTreeMap<String, String> {
    let known = pairs.into_iter().filter(|(_, value)| !value.is_null());
    known
        .map(|(key, value)| (key.clone(), value.as_str().map_or_else(|| value.to_string(), String::from)))
        .collect()
}

fn from_sections(sections: Sections) -> Result<Vec<Saved>> {
    if sections.iter().any(|(key, value)| key == "format" && value == FORMAT) {
        return Ok(vec![from_ours(sections.into_iter().collect())?]);
    }
    // Results belong to the settings before them, unless the keys have been sorted.
    let (mut runs, mut info, mut rows) = (Vec::new(), None, Vec::new());
    for (key, value) in sections {
        match (&*key, value) {
            ("test_info", Value::Object(next)) => {
                if let Some(earlier) = info.replace(next) {
                    runs.push(from_perftest(earlier, std::mem::take(&mut rows))?);
                }
            }
            ("results", Value::Array(several)) => rows.extend(several),
            ("results", row) => rows.push(row),
            _ => {}
        }
    }
    if info.is_some() || !rows.is_empty() {
        runs.push(from_perftest(info.unwrap_or_default(), rows)?);
    }
    Ok(runs)
}

fn from_ours(fields: Map<String, Value>) -> Result<Saved> {
    let version = fields.get("version").unwrap_or(&Value::Null);
    ensure!(
        version == VERSION,
        "it has version {version} of the format, and this mlx4ctl reads version {VERSION}"
    );
    let info = fields.get("test_info").and_then(Value::as_object).into_iter().flatten();
    let settings =
        settings_of(fields.iter().filter(|(key, _)| HOST_SETTINGS.contains(&key.as_str())).chain(info));
    let document = Document::deserialize(Value::Object(fields))?;
    ensure!(document.system.is_some(), "it does not say what it was measured on");
    Ok(Saved { document, settings })
}

fn from_perftest(mut info: Map<String, Value>, results: Vec<Value>) -> Result<Saved> {
    ensure!(!results.is_empty(), "it has settings but no results, so it is cut short");
    let (mut rows, mut unit) = (Vec::new(), None);
    restore_numbers(&mut info);
    for mut result in results {
        result.as_object_mut().into_iter().for_each(restore_numbers);
        ensure!(
            result.get("MsgSize").is_some(),
            "it has no message size, which perftest leaves out with --output"
        );
        let row = Row::deserialize(result)?;
        ensure!(row.figure().is_some(), "it has no average for {} bytes, so it is cut short", row.size);
        if let Some(found) = unit_of(&row)? {
            ensure!(
                unit.replace(found).is_none_or(|earlier| earlier == found),
                "its bandwidths are in two units"
            );
        }
        rows.push(row);
    }
    info.extend(unit.map(|unit| ("bandwidth_unit".into(), unit.to_string().into())));
    assemble(info, rows)
}

/// Other programs save a count as `4096.0` or as `"4096"`, and what is missing as null.
fn restore_numbers(fields: &mut Map<String, Value>) {
    fields.retain(|_, value| !value.is_null());
    for (_, value) in fields.iter_mut().filter(|(key, _)| *key != "Device") {
        let quoted = value.as_str().and_then(|text| text.parse::<serde_json::Number>().ok()?.as_f64());
        if let Some(number) = value.as_f64().or(quoted) {
            *value = if number == number as i64 as f64 { (number as i64).into() } else { number.into() };
        }
    }
}

/// perftest's JSON does not name its unit, but the message rate tells, since the two differ by a factor of 119.
fn unit_of(row: &Row) -> Result<Option<Unit>> {
    let Some(average) = row.average else { return Ok(None) };
    let mpps = row.mpps.context("it has no MsgRate, which tells MiB/s from Gb/s, so it is cut short")?;
    let fits = |unit: Unit| {
        let each = 1e6 * f64::from(row.size) / unit.bytes_a_second();
        // Both figures are rounded.
        (average - mpps * each).abs() <= 0.25 * average + 0.005 + 5e-7 * each
    };
    match [Unit::Mebibytes, Unit::Gigabits].map(fits) {
        [true, false] => Ok(Some(Unit::Mebibytes)),
        [false, true] => Ok(Some(Unit::Gigabits)),
        // Only Gb/s get more than two decimals.
        [true, true] if average < 0.1 => Ok(Some(if format!("{average:.2}").parse() == Ok(average) {
            Unit::Mebibytes
        } else {
            Unit::Gigabits
        })),
        _ => bail!(
            "{mpps} Mpps of {} bytes do not tell whether BW_average, {average}, is in MiB/s or Gb/s",
            row.size
        ),
    }
}

fn assemble(info: Map<String, Value>, sweep: Vec<Row>) -> Result<Saved> {
    let settings = settings_of(&info);
    let test_info = TestInfo::deserialize(Value::Object(info)).context("its settings are damaged")?;
    let body = Body::Bench(Bench { test_info, results: None, sweep }.into());
    let document = Document { format: FORMAT.into(), version: VERSION, complete: true, system: None, body };
    Ok(Saved { document, settings })
}
