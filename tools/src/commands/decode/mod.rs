//! `mlx4ctl decode`: pasted hex as named fields.

pub mod paste;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use mlx4_model::layout::wqe::{self, control, data, link};
use serde_json::json;

use crate::fields::{self, kind::Kind};
use crate::terminal::{print, progress, say};
use crate::text;

const MAX_INPUT: u64 = 1 << 20;
const ENTRY: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// What the bytes are
    #[arg(ignore_case = true)]
    kind: Kind,
    /// The hex, or a file that has it [default: standard input]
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
    let text = match &args.input[..] {
        [] => {
            progress("paste the hex, then press Ctrl-D");
            text::read(Path::new("-"), MAX_INPUT)?
        }
        [name]
            if name == "-"
                || Path::new(name).exists()
                || name.contains(['/', '.']) && !name.contains(' ') =>
        {
            text::read(Path::new(name), MAX_INPUT)?
        }
        words => words.join(" "),
    };
    let entries = args.split(paste::parse(&text, args.word_bytes.map(usize::from))?)?;
    let decoded = entries.iter().map(|bytes| (bytes, args.kind.fields(args.service, bytes)));
    if args.json {
        let entries = decoded.map(|(bytes, values)| json!({ "bytes": hex::encode(bytes), "fields": values }));
        return print(format_args!("{:#}", json!({ "entries": entries.collect::<Vec<_>>() })));
    }
    for (index, (_, values)) in decoded.enumerate() {
        if entries.len() > 1 {
            print(format_args!("entry {index}:"))?;
        }
        match fields::table(&values, args.all, 0) {
            table if table.is_empty() => print("every field is 0")?,
            table => print(table.trim_end())?,
        }
    }
    Ok(())
}

impl Args {
    /// The structures in `bytes`, each of its full size.
    fn split(&self, mut bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let needed = match self.kind.locate(&bytes) {
            Some((layout, _)) => layout.size,
            None if self.kind == Kind::SendWqe => {
                let headers = wqe::headers(self.service, control::OPCODE.get(&bytes) as u8);
                let stated = control::SIZE_16.get(&bytes) as usize * 16;
                stated.max(headers.iter().map(|header| header.size).sum())
            }
            None if self.kind == Kind::SrqWqe => {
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
        if matches!(self.kind, Kind::Cqe | Kind::Eqe) {
            return self.split_entries(&bytes);
        }
        if self.kind.locate(&bytes).is_none_or(|(_, part)| part.len() == given) && given > needed {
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
