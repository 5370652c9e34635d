//! Text as people save it, and as it can safely be shown.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)
}

/// A file of up to `limit` bytes, or standard input for `-`. Windows' UTF-16 is taken too.
pub fn read(path: &Path, limit: u64) -> Result<String> {
    let (mut bytes, name) = (Vec::new(), path.display());
    let outcome = match path.to_str() {
        Some("-") => std::io::stdin().take(limit + 1).read_to_end(&mut bytes),
        _ => File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes)),
    };
    outcome.with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= limit, "{name} is too large: the limit is {} MiB", limit >> 20);
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    Ok(match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        all => String::from_utf8_lossy(without_bom(all)).into(),
    })
}

/// Lines may end in LF, CRLF or CR.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split('\n').flat_map(|line| line.trim_end_matches('\r').split('\r'))
}

/// One line with nothing that a terminal would obey or XML forbid.
pub fn printable(text: &str) -> String {
    escape(text, &[])
}

/// The same for text that has a layout.
pub fn printable_lines(text: &str) -> String {
    escape(text, &['\n', '\t'])
}

/// Escapes as JSON does, so that a JSON document keeps its meaning.
fn escape(text: &str, kept: &[char]) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        if (letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}')) && !kept.contains(&letter) {
            shown += &format!("\\u{:04x}", u32::from(letter));
        } else {
            shown.push(letter);
        }
    }
    shown
}

/// One word of a command that the user may paste into a shell.
pub fn quoted(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    shlex::Quoter::new().allow_nul(true).quote(&word).unwrap_or_default().into_owned()
}
