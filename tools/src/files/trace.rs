//! The trace format: JSON Lines, a header and then one record a line. `docs/traces.md` describes it.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use mlx4_model::layout::boot::query_fw;
use mlx4_model::layout::command::Command;
use mlx4_model::{Rule, Violation};
use serde::{Deserialize, Serialize};

use crate::files::output::Journal;
use crate::text::{self, printable};

const FORMAT: &str = "mlx4-trace";
const VERSION: u32 = 1;
/// Twice what the largest record takes.
const MAX_LINE: u64 = 16 << 10;

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
    #[serde(default)]
    source: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Microseconds since the trace began.
    pub us: u64,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    ConfigRead {
        offset: usize,
        len: usize,
    },
    ConfigWrite {
        offset: usize,
        data: Hex,
    },
    Reset {
        kind: String,
    },
    Command {
        name: String,
        opcode: u16,
        op_modifier: u8,
        in_modifier: u32,
        in_param: Hex,
        mailbox: Hex,
    },
    Reply {
        opcode: u16,
        status: u8,
        out_param: Hex,
        mailbox: Hex,
    },
    Send {
        qpn: u32,
        service: u8,
        wqe: Hex,
    },
    Receive {
        qpn: u32,
        srqn: Option<u32>,
        wqe: Hex,
    },
    Completion {
        cqn: u32,
        cqe: Hex,
    },
    Stage {
        stage: String,
    },
    Violation {
        rule: String,
        object: String,
        field: Option<String>,
        detail: String,
        /// The card went on.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        warning: bool,
    },
    /// An event that a later writer added.
    #[serde(other)]
    Unknown,
}

impl Event {
    pub fn from_driver(event: &mlx4_vfio::trace::Event<'_>) -> Option<Event> {
        use mlx4_vfio::trace::Event as Driver;
        Some(match *event {
            Driver::ConfigRead { offset, len, .. } => Event::ConfigRead { offset, len },
            Driver::ConfigWrite { offset, data, .. } => Event::ConfigWrite { offset, data: Hex(data.into()) },
            Driver::Reset { kind, .. } => Event::Reset { kind: kind.into() },
            Driver::Command { opcode, op_modifier, in_modifier, in_param, input, .. } => {
                Event::command(opcode, op_modifier, in_modifier, in_param, input)
            }
            Driver::Reply { opcode, status, out_param, output, .. } => {
                Event::reply(opcode, status, out_param, output)
            }
            Driver::Stage { stage, .. } => Event::Stage { stage: stage.to_string() },
            _ => return None,
        })
    }

    pub fn from_model(event: &mlx4_model::Event<'_>) -> Option<Event> {
        use mlx4_model::Event as Model;
        Some(match *event {
            Model::Reset { kind, .. } => Event::Reset { kind: kind.into() },
            Model::Command { opcode, op_modifier, in_modifier, in_param, mailbox, .. } => {
                Event::command(opcode, op_modifier, in_modifier, in_param, mailbox)
            }
            Model::Reply { opcode, status, out_param, mailbox, .. } => {
                Event::reply(opcode, status, out_param, mailbox)
            }
            Model::Send { qpn, service, wqe, .. } => Event::Send { qpn, service, wqe: Hex(wqe.into()) },
            Model::Receive { qpn, srqn, wqe, .. } => Event::Receive { qpn, srqn, wqe: Hex(wqe.into()) },
            Model::Completion { cqn, cqe, .. } => Event::Completion { cqn, cqe: Hex(cqe.into()) },
            Model::Violation(violation) => violation.into(),
            _ => return None,
        })
    }

    /// Whether the driver does not report it too.
    pub fn is_only_the_cards(&self) -> bool {
        !matches!(self, Event::Reset { .. } | Event::Command { .. } | Event::Reply { .. })
    }

    /// If this is the reply to QUERY_FW.
    pub fn firmware_version(&self) -> Option<String> {
        let Event::Reply { opcode, status: 0, mailbox, .. } = self else { return None };
        let [major, minor, subminor] =
            [query_fw::MAJOR, query_fw::MINOR, query_fw::SUBMINOR].map(|field| field.get(&mailbox.0));
        (Command::by_opcode(*opcode)?.name == "QUERY_FW").then(|| format!("{major}.{minor}.{subminor:03}"))
    }

    /// As `model serve` prints one. Empty for any other event.
    pub fn describe_violation(&self) -> String {
        let Event::Violation { rule, object, field, detail, warning } = self else { return String::new() };
        let field = field.as_ref().map(|field| format!(", field {field}")).unwrap_or_default();
        let section = Rule::by_name(rule).map(|rule| format!(" (see docs/hw-notes.md#{})", rule.section));
        let kind = if *warning { "warning:" } else { "broken rule" };
        format!("{kind} {rule}: {object}{field}: {detail}{}", section.unwrap_or_default())
    }

    /// A trace may come from anyone: its commands may have other names, and its texts go to a terminal.
    pub fn tidied(mut self) -> Event {
        if let Event::Command { name, opcode, .. } = &mut self
            && let Some(command) = Command::by_opcode(*opcode)
        {
            *name = command.name.into();
        }
        let texts = match &mut self {
            Event::Reset { kind: text }
            | Event::Command { name: text, .. }
            | Event::Stage { stage: text } => vec![text],
            Event::Violation { rule, object, field, detail, .. } => {
                [rule, object, detail].into_iter().chain(field).collect()
            }
            _ => Vec::new(),
        };
        texts.into_iter().for_each(|text| *text = printable(text));
        self
    }

    fn command(opcode: u16, op_modifier: u8, in_modifier: u32, in_param: u64, mailbox: &[u8]) -> Event {
        let name =
            Command::by_opcode(opcode).map_or_else(|| format!("{opcode:#x}"), |command| command.name.into());
        Event::Command {
            name,
            opcode,
            op_modifier,
            in_modifier,
            in_param: in_param.into(),
            mailbox: Hex::trimmed(mailbox),
        }
    }

    fn reply(opcode: u16, status: u8, out_param: u64, mailbox: &[u8]) -> Event {
        Event::Reply { opcode, status, out_param: out_param.into(), mailbox: Hex::trimmed(mailbox) }
    }
}

impl From<&Violation> for Event {
    fn from(violation: &Violation) -> Event {
        Event::Violation {
            rule: violation.rule.into(),
            object: violation.object.clone(),
            field: violation.field.clone(),
            detail: violation.detail.clone(),
            warning: violation.is_warning,
        }
    }
}

/// Bytes in bus order. A 64-bit value is written so too, since many JSON readers would round it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hex(#[serde(with = "hex")] pub Vec<u8>);

impl Hex {
    /// A mailbox without the zeroes at its end.
    fn trimmed(bytes: &[u8]) -> Hex {
        Hex(bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)].to_vec())
    }

    pub fn value(&self) -> u64 {
        self.0.iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
    }
}

impl From<u64> for Hex {
    fn from(value: u64) -> Hex {
        Hex(value.to_be_bytes().to_vec())
    }
}

/// Writes a trace. Each record reaches the kernel before the call returns.
pub struct Writer {
    /// Gone after a failed write: a trace with a hole would mislead.
    file: Mutex<Option<Journal>>,
    path: PathBuf,
    start: Instant,
    /// Whether each record must also reach the disk.
    durable: bool,
}

impl Writer {
    /// Starts a trace of what `source`, `driver` or `model`, does. A `durable` one outlasts a host that hangs.
    pub fn create(path: &Path, source: &str, durable: bool) -> Result<Writer> {
        let header = Header { format: FORMAT.into(), version: VERSION, source: source.into() };
        let file = Journal::open(path, line(&header)?)
            .with_context(|| format!("cannot write the trace {}", path.display()))?;
        Ok(Writer { file: Mutex::new(Some(file)), path: path.to_owned(), start: Instant::now(), durable })
    }

    pub fn write(&self, event: Event) {
        let mut slot = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(file) = &mut *slot else { return };
        // Only a record that comes before an action can be the last one.
        let sync = self.durable && !matches!(event, Event::Reply { .. });
        let record = Record { us: self.start.elapsed().as_micros() as u64, event };
        if let Err(error) = line(&record).and_then(|line| file.append(&line)) {
            log::warn!("the trace {} ends here: {error}", self.path.display());
            *slot = None;
        } else if sync {
            file.sync();
        }
    }
}

fn line(value: &impl Serialize) -> std::io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}

/// Whether a text that starts so is a trace.
pub fn is_start(text: &str) -> bool {
    text.trim_start().lines().next().is_some_and(|line| line.contains(FORMAT))
}

/// Calls `each` with every record of a trace, which may be a pipe. A last line that a crash cut short is left out.
pub fn read(path: &Path, each: impl FnMut(Record) -> Result<()>) -> Result<()> {
    read_from(text::open(path)?, path, each)
}

pub fn read_from(file: impl Read, path: &Path, mut each: impl FnMut(Record) -> Result<()>) -> Result<()> {
    let name = path.display();
    let mut file =
        BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file));
    let (mut line, mut has_header) = (Vec::new(), false);
    for number in 1_u64.. {
        line.clear();
        (&mut file)
            .take(MAX_LINE)
            .read_until(b'\n', &mut line)
            .with_context(|| format!("cannot read {name}"))?;
        ensure!(
            (line.len() as u64) < MAX_LINE,
            "{name} has a line of over {MAX_LINE} bytes, so it is not a trace"
        );
        if line.ends_with(b"\n") && line.trim_ascii().is_empty() {
            continue;
        } else if !std::mem::replace(&mut has_header, true) {
            let header =
                serde_json::from_slice::<Header>(&line).ok().filter(|header| header.format == FORMAT);
            let advice = "its header and each record need a line of their own, as --trace FILE writes them";
            let version = header.with_context(|| format!("{name} is not a trace: {advice}"))?.version;
            ensure!(
                version == VERSION,
                "{name} has version {version} of the format, and this mlx4ctl reads version {VERSION}"
            );
            continue;
        }
        match serde_json::from_slice(&line) {
            Ok(Record { us, event }) => each(Record { us, event: event.tidied() })?,
            Err(error) if !line.ends_with(b"\n") && !error.is_data() => break,
            Err(error) => {
                return Err(error).with_context(|| format!("line {number} of {name} is not a record"));
            }
        }
    }
    Ok(())
}
