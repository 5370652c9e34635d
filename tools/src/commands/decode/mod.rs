//! `mlx4ctl decode`: the records of a log, or pasted hex, as named fields.

pub mod log;
pub mod paste;
pub mod record;
mod words;

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, StringValueParser, TypedValueParser};
use mlx4_model::layout::queue::cqe;
use mlx4_model::layout::wqe::{self, control, data, link};
use serde_json::json;

use crate::fields::{self, kind::Kind, meaning};
use crate::terminal::{Usage, print, progress, say};
use crate::text;
use record::Record;

const MAX_INPUT: u64 = 64 << 20;
const ENTRY: usize = 32;

/// The first word may be a kind or the input, and the help lists the kinds.
#[derive(Clone)]
struct KindOrInput;

impl TypedValueParser for KindOrInput {
    type Value = String;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        word: &OsStr,
    ) -> Result<String, clap::Error> {
        StringValueParser::new().parse_ref(command, arg, word)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(Kind::value_variants().iter().filter_map(Kind::to_possible_value)))
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// What the hex is. A log needs none, and with one gives only its records of that kind
    #[arg(value_parser = KindOrInput)]
    kind: Option<String>,
    /// The log or the hex, or a file that has it [default: standard input]
    #[arg(value_name = "HEX|FILE")]
    input: Vec<String>,
    /// The transport of a send WQE's QP
    #[arg(long, default_value = "xrc", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(fields::SERVICES.map(|(_, name)| name)).map(service_code))]
    service: u8,
    /// The size of each CQE or EQE, where there are several
    #[arg(long, value_parser = PossibleValuesParser::new(["32", "64"]).try_map(|size| size.parse::<usize>()))]
    entry_bytes: Option<usize>,
    /// The size of each word, where leading zeroes are missing
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=8))]
    word_bytes: Option<u8>,
    /// Take what is missing at the end as zeroes, as in a trace's mailboxes
    #[arg(long)]
    pad: bool,
    /// Also show the fields that are 0
    #[arg(short, long)]
    all: bool,
    /// Print one JSON document, with every field
    #[arg(long)]
    json: bool,
}

fn service_code(name: String) -> u8 {
    fields::SERVICES.iter().find(|(_, known)| known.eq_ignore_ascii_case(&name)).map_or(0, |&(code, _)| code)
}

pub fn run(args: &Args) -> Result<()> {
    let kind = args.kind.as_deref().and_then(|word| Kind::from_str(word, true).ok());
    let words: Vec<_> =
        args.kind.iter().filter(|_| kind.is_none()).chain(&args.input).map(String::as_str).collect();
    let is_file = |name: &str| {
        name == "-" || Path::new(name).exists() || name.contains(['/', '.']) && !name.contains(' ')
    };
    let text = match words[..] {
        [] => {
            progress("paste the log or the hex, then press Ctrl-D");
            text::read(Path::new("-"), MAX_INPUT)?
        }
        [name] if is_file(name) => text::read(Path::new(name), MAX_INPUT)?,
        _ => words.join(" "),
    };
    let text = text::uncoloured(&text);
    let logged = log::records(&text);
    let records = match kind {
        Some(kind) => args.of_kind(kind, logged, &text)?,
        None if logged.is_empty()
            && (words.len() > 1 || words.first().is_some_and(|name| !is_file(name))) =>
        {
            return Err(needs_kind(&format!("{:?} is no file and no kind", words[0])));
        }
        None if logged.is_empty() && bare_hex(&text).lines().count() > 0 => {
            return Err(needs_kind("the input does not say what its hex is"));
        }
        None => logged,
    };
    if records.iter().all(Record::is_blank) {
        let Some(Record { line: Some(line), notes, .. }) = records.first() else {
            bail!(
                "the input has no record of an mlx4 driver; for bare hex, give its kind, as in `mlx4ctl decode cqe`"
            );
        };
        bail!("line {line}: {}", notes.join("; "));
    }
    if args.json {
        return print(format_args!(
            "{:#}",
            json!({ "entries": Vec::from_iter(records.iter().map(Record::json)) })
        ));
    }
    print(describe(&records, kind.is_none(), args.all))
}

/// With `titles`, each record is headed by what it is.
pub fn describe(records: &[Record], titles: bool, all: bool) -> String {
    let entries = records.iter().enumerate().map(|(index, record)| {
        let title = record.title();
        let heading = match (records.len(), record.line) {
            (1, _) if titles => format!("{title}:\n"),
            (1, _) => String::new(),
            (_, Some(line)) => format!("entry {index}: {title}, at line {line}\n"),
            (_, None) => format!("entry {index}:\n"),
        };
        heading + &record.text(all)
    });
    entries.collect::<Vec<_>>().join("\n")
}

fn needs_kind(problem: &str) -> anyhow::Error {
    let kinds: Vec<_> = Kind::value_variants().iter().map(|kind| kind.name()).collect();
    Usage(format!("{problem}; give one of these first: {}", kinds.join(", "))).into()
}

/// The lines that are several words of hex and nothing else.
fn bare_hex(text: &str) -> String {
    let is_hex = |line: &&str| {
        let mut words = line.split([' ', '\t', ',', ':']).filter(|word| !word.is_empty());
        line.len() >= 32 && words.clone().count() > 0 && words.all(|word| paste::digits(word).is_some())
    };
    text::lines(text).filter(is_hex).flat_map(|line| [line, "\n"]).collect()
}

impl Args {
    /// What a log has of one kind, or else the hex in the input.
    fn of_kind(&self, kind: Kind, logged: Vec<Record>, text: &str) -> Result<Vec<Record>> {
        let pasted = |text: &str| -> Result<Vec<Record>> {
            let entries = self.split(kind, paste::parse(text, self.word_bytes.map(usize::from))?)?;
            Ok(entries.into_iter().map(|bytes| Record::whole(kind, self.service, bytes)).collect())
        };
        let has_hex = logged.iter().any(|record| record.kind.is_some() && record.is_whole());
        let (mut wanted, others): (Vec<_>, Vec<_>) =
            logged.into_iter().partition(|record| record.kind == Some(kind) || record.is_blank());
        if wanted.is_empty() && !has_hex {
            return pasted(text);
        } else if let ([], [other, ..]) = (&wanted[..], &others[..]) {
            bail!("the log has no {}, but it has a {}; leave the kind out", kind.name(), other.title());
        }
        // A message that only sums an entry up may be followed by the user's own print of it.
        let bare = bare_hex(text);
        if !has_hex && !bare.is_empty() && wanted.iter().all(|record| record.notes.is_empty()) {
            wanted.extend(pasted(&bare)?);
        }
        Ok(wanted)
    }

    /// The structures in `bytes`, each of its full size.
    fn split(&self, kind: Kind, mut bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let needed = match kind.locate(&bytes) {
            Some((layout, _)) => layout.size,
            None if kind == Kind::SendWqe => {
                let headers = wqe::headers(self.service, control::OPCODE.get(&bytes) as u8);
                let stated = control::SIZE_16.get(&bytes) as usize * 16;
                stated.max(headers.iter().map(|header| header.size).sum())
            }
            None if kind == Kind::SrqWqe => {
                bytes.len().next_multiple_of(data::SIZE).max(link::SIZE + data::SIZE)
            }
            None => bytes.len().next_multiple_of(data::SIZE),
        };
        let given = bytes.len();
        ensure!(
            given >= needed || self.pad,
            "the input is short: it has {given} bytes of {needed}; paste the rest, or give --pad if that is all zeroes"
        );
        bytes.resize(given.max(needed), 0);
        if let (Kind::Cqe, Ok(entry)) = (kind, <&[u8; 64]>::try_from(&bytes[..])) {
            // mlx5 has its opcode in the high half of the last byte, and these are its two for errors.
            let (is_mlx5s, opcode) = (matches!(entry[63] >> 4, 0xd | 0xe), cqe::OPCODE.get(&entry[ENTRY..]));
            ensure!(
                !is_mlx5s || meaning::request(opcode).is_some() || self.entry_bytes.is_some(),
                "this is another card's format: it ends as an mlx5 error CQE does, and mlx4 has no opcode {opcode:#x}"
            );
        }
        if matches!(kind, Kind::Cqe | Kind::Eqe) {
            return self.split_entries(&bytes);
        }
        if kind.locate(&bytes).is_none_or(|(_, part)| part.len() == given) && given > needed {
            say(format_args!("note: only the first {needed} of {given} bytes belong to it"));
            bytes.truncate(needed);
        }
        Ok(vec![bytes])
    }

    /// A 64-byte entry has its content in the second half.
    fn split_entries(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let is_filler = |half: &[u8]| half.iter().all(|&byte| byte == half[0]);
        let size = match (self.entry_bytes, bytes.len()) {
            (Some(size), _) => size,
            (None, 64) if is_filler(&bytes[..ENTRY]) => 64,
            (None, length) if length % 64 != 0 => ENTRY,
            (None, length) => {
                bail!("{length} bytes are ambiguous: entries may have 32 or 64; give --entry-bytes")
            }
        };
        let spare = bytes.len() % size;
        ensure!(spare == 0, "the last entry is short: it has {spare} bytes of {size}");
        Ok(bytes.chunks(size).map(|entry| entry[size - ENTRY..].to_vec()).collect())
    }
}
