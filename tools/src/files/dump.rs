//! The bug-report bundle: `mlx4ctl dump`, and what any run writes when it fails or gets SIGUSR1.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;
use mlx4_vfio::inspect::{IcmTable, Inspector, Record, Snapshot};
use serde_json::{Value, json};

use crate::fields::kind::Kind;
use crate::files::output::Output;
use crate::files::trace::{self, Event};
use crate::machine::attribute;
use crate::terminal::{check_interrupt, say};
use crate::text::quoted;

const LAST_EVENTS: usize = 128;

/// One process drives one card, and signals and failures find it here.
#[derive(Default)]
struct BlackBox {
    device: String,
    events: VecDeque<trace::Record>,
    /// Kept apart, since bring-up soon leaves the last events.
    firmware: Option<String>,
    at_failure: Option<Value>,
}

static BOX: LazyLock<Mutex<BlackBox>> = LazyLock::new(Mutex::default);
static SAVED: Mutex<Vec<Result<PathBuf>>> = Mutex::new(Vec::new());
static INSPECTOR: LazyLock<Inspector> = LazyLock::new(Inspector::new);
static START: LazyLock<Instant> = LazyLock::new(Instant::now);

fn black_box() -> MutexGuard<'static, BlackBox> {
    BOX.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts afresh for a card that is about to be opened.
pub fn begin(device: String) -> Inspector {
    *black_box() = BlackBox { device, ..BlackBox::default() };
    INSPECTOR.clone()
}

pub fn remember(event: Event) {
    let mut black_box = black_box();
    black_box.firmware = event.firmware_version().or(black_box.firmware.take());
    if black_box.events.len() == LAST_EVENTS {
        black_box.events.pop_front();
    }
    black_box.events.push_back(trace::Record { us: START.elapsed().as_micros() as u64, event });
}

/// Passes `outcome` on. If it is the first failure, the card's state is kept, so call this before its queues are dropped.
pub fn witness<T>(outcome: Result<T>) -> Result<T> {
    if let (Err(error), Ok(())) = (&outcome, check_interrupt())
        && black_box().at_failure.is_none()
    {
        let bundle = bundle(&format!("{error:#}"));
        black_box().at_failure.get_or_insert(bundle);
    }
    outcome
}

fn bundle(reason: &str) -> Value {
    // Before the snapshot, whose own commands would push the others out.
    let mut bundle = {
        let BlackBox { device, events, firmware, .. } = &*black_box();
        json!({
            "format": "mlx4-dump",
            "version": 1,
            "reason": reason,
            "device": device,
            "arguments": std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>(),
            "versions": {
                "mlx4ctl": env!("CARGO_PKG_VERSION"),
                "firmware": firmware,
                "kernel": attribute("/proc/sys/kernel/osrelease"),
                "architecture": std::env::consts::ARCH,
            },
            "last_events": events,
        })
    };
    bundle["card"] = INSPECTOR.snapshot().map_or(Value::Null, |snapshot| describe(&snapshot));
    bundle
}

fn describe(snapshot: &Snapshot) -> Value {
    let hex = |value: u64| format!("{value:#x}");
    let status = snapshot.pci_status.iter().map(|&(name, value)| (name.to_owned(), hex(value.into()).into()));
    json!({
        "error_buffer": snapshot.error_buffer.iter().map(|word| format!("{word:08x}")).collect::<Vec<_>>(),
        "pci": status.collect::<serde_json::Map<_, _>>(),
        "iova_map": snapshot.mappings.iter().map(|range| json!({ "iova": hex(range.start), "bytes": range.end - range.start })).collect::<Vec<_>>(),
        "icm": snapshot.tables.iter().map(describe_table).collect::<Vec<_>>(),
        "records": snapshot.records.iter().map(describe_record).collect::<Vec<_>>(),
        "records_omitted": snapshot.omitted,
    })
}

pub fn describe_table(table: &IcmTable) -> Value {
    let IcmTable { name, address, entries, entry_bytes, .. } = table;
    json!({ "name": name, "address": format!("{address:#x}"), "entries": entries, "entry_bytes": entry_bytes })
}

fn describe_record(record: &Record) -> Value {
    let subject = record.subject.to_string();
    let mut entry = json!({ "kind": subject, "number": record.number });
    match (&record.reply, Kind::from_str(&subject, false)) {
        (Err(error), _) => entry["error"] = json!(error),
        (Ok(bytes), kind) => {
            entry["bytes"] = hex::encode(bytes).into();
            let fields = kind.map(|kind| kind.fields(0, bytes)).unwrap_or_default().into_iter();
            let named = fields.filter(|field| !field.is_zero() && field.is_named());
            entry["fields"] = named.map(|field| (field.name, Value::from(field.text))).collect();
        }
    }
    if !record.ring.is_empty() {
        entry["ring"] = rows(&record.ring).into();
    }
    entry
}

/// Lines that `mlx4ctl decode` takes. As in `hexdump`, a star stands for repeats of the line before it.
fn rows(ring: &[u8]) -> Vec<String> {
    const ROW: usize = 64;
    let (mut lines, mut previous) = (Vec::new(), None);
    for (index, row) in ring.chunks(ROW).enumerate() {
        if previous.replace(row) != Some(row) || (index + 1) * ROW >= ring.len() {
            lines.push(format!(
                "{:06x}: {}",
                index * ROW,
                row.chunks(4).map(hex::encode).collect::<Vec<_>>().join(" ")
            ));
        } else if lines.last().is_some_and(|last| last != "*") {
            lines.push("*".into());
        }
    }
    lines
}

/// Never replaces an earlier report, unless its name was given.
fn save(bundle: &Value, path: Option<&Path>) -> Result<PathBuf> {
    let mut names = (1..).map(|nth| PathBuf::from(format!("mlx4-dump-{}-{nth}.json", std::process::id())));
    let output = Output::new(path, names.find(|name| !name.exists()).unwrap_or_default())?;
    output.write(format!("{bundle:#}\n"))?;
    Ok(output.path().into())
}

pub fn write_now(reason: &str, path: Option<&Path>) -> Result<PathBuf> {
    save(&bundle(reason), path)
}

/// Writes what [`witness`] kept, if the run got as far as touching the card.
pub fn write_failure(path: Option<&Path>) {
    let bundle = black_box().at_failure.take();
    if let Some(bundle) = bundle.filter(|bundle| bundle["last_events"][0].is_object()) {
        let saved = save(&bundle, path);
        SAVED.lock().unwrap_or_else(PoisonError::into_inner).push(saved);
    }
}

/// Says where those went. It comes after the error, so that the first line has the cause.
pub fn announce_failures() {
    SAVED.lock().unwrap_or_else(PoisonError::into_inner).drain(..).for_each(announce);
}

fn announce(saved: Result<PathBuf>) {
    match saved {
        Ok(path) => say(format_args!(
            "note: {} has the card's state, for a bug report; `mlx4ctl explain {}` reads it",
            path.display(),
            quoted(Path::new(if path.to_string_lossy().starts_with('-') { "." } else { "" }).join(&path))
        )),
        Err(error) => log::warn!("{error:#}"),
    }
}

/// Starts the thread that writes a bundle on each SIGUSR1.
pub fn listen(path: Option<PathBuf>) -> Result<()> {
    // A failure is too late to learn that its dump has nowhere to go.
    path.iter().try_for_each(|path| Output::new(Some(path), path).map(drop))?;
    let mut signals = signal_hook::iterator::Signals::new([signal_hook::consts::SIGUSR1])?;
    let work = move || signals.forever().for_each(|_| announce(write_now("SIGUSR1", path.as_deref())));
    std::thread::Builder::new().name("mlx4-dump".into()).spawn(work)?;
    Ok(())
}
