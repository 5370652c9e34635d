//! What a file shows, in a form that can be printed or set beside another's.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::text::printable;

/// After so many, more lines of one kind only bury the first.
pub(super) const MOST_SHOWN: usize = 40;

#[derive(Default)]
pub(super) struct Account {
    /// Such as "a dump".
    pub(super) kind: &'static str,
    pub(super) findings: Vec<String>,
    /// What to try, likeliest first.
    steps: Vec<String>,
    /// What two files of the kind are compared by.
    pub(super) facts: BTreeMap<String, String>,
}

/// A string without its quotation marks.
pub(super) fn plain(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| if value.is_null() { "unknown".into() } else { value.to_string() }, printable)
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The first of `lines`, and a count of the rest.
pub(super) fn abridged(mut lines: Vec<String>) -> Vec<String> {
    let more = lines.split_off(lines.len().min(MOST_SHOWN)).len();
    lines.extend((more > 0).then(|| format!("and {more} more")));
    lines
}

impl Account {
    pub(super) fn new(kind: &'static str) -> Self {
        Self { kind, ..Self::default() }
    }

    pub(super) fn find(&mut self, finding: impl Into<String>) {
        self.findings.push(finding.into());
    }

    pub(super) fn advise(&mut self, step: impl Into<String>) {
        let step = step.into();
        if self.steps.len() < MOST_SHOWN && !self.steps.contains(&step) {
            self.steps.push(step);
        }
    }

    /// Takes each value in `value` as a fact, under its path.
    pub(super) fn keep(&mut self, path: &str, value: &Value) {
        let below = |key: &str| format!("{path} {}", printable(key));
        match value {
            Value::Object(fields) => fields.iter().for_each(|(key, value)| self.keep(&below(key), value)),
            Value::Array(items) => {
                (0..).zip(items).for_each(|(nth, item): (u64, _)| self.keep(&below(&nth.to_string()), item))
            }
            _ => drop(self.facts.insert(path.trim().into(), plain(value))),
        }
    }

    pub(super) fn text(&self, name: &str) -> String {
        let indented = |lines: &[String]| {
            lines.iter().flat_map(|text| text.lines()).map(|line| format!("  {line}\n")).collect::<String>()
        };
        let steps = if self.steps.is_empty() {
            "Nothing in it needs mending.\n".into()
        } else {
            format!("Next:\n{}", indented(&self.steps))
        };
        format!("{name} is {}.\n{}{steps}", self.kind, indented(&self.findings))
    }

    pub(super) fn differences(&self, other: &Self) -> Vec<String> {
        let keys: BTreeSet<_> = self.facts.keys().chain(other.facts.keys()).collect();
        let line = |key: &String| {
            let [first, second] =
                [self, other].map(|account| account.facts.get(key).map_or("absent", String::as_str));
            (first != second).then(|| format!("{key}: {first} | {second}"))
        };
        keys.into_iter().filter_map(line).collect()
    }
}
