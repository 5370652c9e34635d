//! Text as people save it, and as it can safely be shown.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// A file, or standard input for `-`.
pub fn open(path: &Path) -> Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(std::io::stdin()));
    }
    Ok(Box::new(File::open(path).with_context(|| format!("cannot read {}", path.display()))?))
}

/// A file of up to `limit` bytes, or standard input for `-`.
pub fn read(path: &Path, limit: u64) -> Result<String> {
    read_from(open(path)?, path, limit)
}

/// The same for one that is open. It is UTF-8, or the UTF-16 that Windows marks as such.
pub fn read_from(file: impl Read, path: &Path, limit: u64) -> Result<String> {
    let (mut bytes, name) = (Vec::new(), path.display());
    file.take(limit + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= limit, "{name} is too large: the limit is {} MiB", limit >> 20);
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}

/// What a terminal showed, without the codes that coloured it.
pub fn uncoloured(text: &str) -> String {
    anstream::adapter::strip_str(text).to_string()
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
