//! The top level of a document: JSON, or the lines of older perftests that only look like it.

use std::fmt;

use anyhow::{Result, anyhow, bail};
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// In order. A key may come more than once.
pub(super) type Sections = Vec<(String, Value)>;

/// An object, or a list of them.
struct Documents(Vec<Sections>);

impl<'de> Visitor<'de> for Documents {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        Ok(Self(vec![std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>()?]))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(Self(documents)) = list.next_element()? {
            self.0.extend(documents);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Documents {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self(Vec::new()))
    }
}

pub(super) fn starts(text: &str) -> bool {
    let text = text.trim_start_matches([' ', '\t']);
    text.strip_prefix('[').map_or(text, str::trim_start).starts_with('{')
}

/// The documents at the start of `text`, which is on line `first` of its file, and their length.
pub(super) fn read(text: &str, first: usize) -> Result<(Vec<Sections>, usize)> {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter();
    let error = match stream.next().transpose() {
        Ok(documents) => {
            return Ok((documents.map_or(Vec::new(), |Documents(all)| all), stream.byte_offset()));
        }
        Err(error) => error,
    };
    let (line, column) = (first + error.line().saturating_sub(1), error.column());
    match read_loosely(text) {
        _ if error.is_eof() => bail!("it is cut short: its JSON ends at line {line} with a brace still open"),
        Ok((sections, length)) => Ok((vec![sections], length)),
        Err(None) => bail!("it is cut short: the brace of line {first} is never closed"),
        Err(Some(nth)) if first + nth > line => bail!("line {} is damaged or cut short", first + nth),
        Err(_) => {
            let message = error.to_string();
            let problem = message.rsplit_once(" at line ").map_or(&*message, |(problem, _)| problem);
            Err(anyhow!("its JSON has a syntax error at line {line}, column {column}: {problem}"))
        }
    }
}

/// Debian 12's perftest, among others, leaves out quotation marks and ends each line with a comma. The error is the
/// index of a line that is not of that form, or none if the text ends too soon.
fn read_loosely(text: &str) -> Result<(Sections, usize), Option<usize>> {
    let (mut sections, mut open, mut length) = (Vec::new(), None::<(String, Map<_, _>)>, 0);
    for (nth, line) in text.split_inclusive('\n').enumerate() {
        length += line.len();
        let line = line.trim().trim_end_matches(',');
        let pair =
            line.split_once(':').map(|(key, value)| (key.trim().trim_matches('"').to_owned(), value.trim()));
        match (line, pair, &mut open) {
            ("{", ..) if nth == 0 => {}
            ("", ..) => {}
            ("}", _, None) => return Ok((sections, length)),
            ("}", ..) => sections.extend(open.take().map(|(name, fields)| (name, Value::Object(fields)))),
            (_, Some((name, "{")), None) if nth > 0 => open = Some((name, Map::new())),
            (_, Some((key, value)), Some((_, fields))) if !value.contains(['{', '}']) => {
                let value = match serde_json::from_str(value) {
                    Ok(value) => value,
                    Err(_) if matches!(value, "nan" | "-nan" | "inf") => Value::Null,
                    Err(_) if value.contains([',', '"']) => return Err(Some(nth)),
                    Err(_) => value.into(),
                };
                if fields.insert(key, value).is_some() {
                    return Err(Some(nth));
                }
            }
            _ => return Err(Some(nth)),
        }
    }
    Err(None)
}
