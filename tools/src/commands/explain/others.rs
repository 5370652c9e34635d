//! The files that hold no verdict of their own: golden bytes, what `--json` prints, plots, sheets, pages and logs.

use anyhow::{Result, bail};
use serde_json::Value;

use super::account::{Account, abridged, list, plain};
use crate::commands::decode;
use crate::commands::report::sheet;
use crate::text::{self, printable};

pub(super) fn golden(file: &Value) -> Account {
    let mut account = Account::new("a set of golden structures");
    for structure in list(&file["structures"]) {
        let about = plain(&structure["about"]);
        account.find(format!("{}: {about}", plain(&structure["kind"])));
        let fields = list(&structure["fields"]).iter();
        account.facts.extend(
            fields.map(|field| (format!("{about}, {}", plain(&field["name"])), plain(&field["value"]))),
        );
    }
    account.advise("Give your own bytes to `mlx4ctl decode KIND`, and compare the fields.");
    account
}

/// Known by a key that only its command prints.
pub(super) fn printed(document: &Value) -> Option<Account> {
    const KINDS: [(&str, &str); 8] = [
        ("misrouted", "what `xrc --json` printed"),
        ("round_trips", "what `pingpong --json` printed"),
        ("node_guid", "what `info --json` printed"),
        ("stages", "what `boot --json` printed"),
        ("entries", "what `decode --json` printed"),
        ("clients", "what `status --json` printed"),
        ("cards", "what `list --json` or `doctor --json` printed"),
        ("dgid", "what `path --json` printed"),
    ];
    let mut account = Account::new(KINDS.iter().find(|(key, _)| document.get(key).is_some())?.1);
    account.keep("", document);
    let top = document.as_object()?.iter().map(|(key, value)| match value {
        Value::Array(items) => format!("{}: {} of them", printable(key), items.len()),
        _ => format!("{}: {}", printable(key), plain(value)),
    });
    account.findings = abridged(top.collect());
    if ["misrouted", "corrupt"].iter().any(|key| document[key].as_u64() > Some(0)) {
        account.advise("Messages went astray or were damaged. Run `mlx4ctl selftest`, and send its report.");
    }
    let checks = list(&document["cards"]).iter().filter_map(|card| card["checks"].as_object()).flatten();
    for (name, check) in checks.filter(|(_, check)| check["fix"].is_string()) {
        account.advise(format!("{}: {}; {}", printable(name), plain(&check["found"]), plain(&check["fix"])));
    }
    Some(account)
}

/// Two of these differ in the lines that only one has.
fn of_lines<'a>(kind: &'static str, lines: impl Iterator<Item = &'a str>) -> Account {
    let lines: Vec<_> = lines.map(|line| printable(line.trim())).filter(|line| !line.is_empty()).collect();
    let mut account = Account::new(kind);
    account.facts.extend(lines.iter().map(|line| (line.clone(), "present".into())));
    account.findings = abridged(lines);
    account
}

pub(super) fn of_text(text: &str) -> Result<Account> {
    let (start, text) = (text.trim_start(), text::uncoloured(text));
    let records = decode::log::records(&text);
    let (mut account, step) = if start.starts_with("<svg") {
        // Marks on the axes start with a digit.
        let words = text::lines(&text).filter(|line| line.starts_with(char::is_alphabetic));
        (
            of_lines("a plot", words),
            "Open it in a browser. `mlx4ctl report` prints its figures from the results.",
        )
    } else if start.starts_with(sheet::START) {
        (of_lines("a sheet of results", text::lines(&text)), "Open it in a spreadsheet.")
    } else if start.starts_with('.') && text.contains("\n.TH mlx4ctl") {
        (
            of_lines("a man page", text::lines(&text).filter(|line| line.starts_with(".TH"))),
            "Read it with `man -l`.",
        )
    } else if !records.is_empty() {
        let entries = decode::describe(&records, true, false);
        (of_lines("a log", entries.lines()), "`mlx4ctl decode` gives all of its records in full.")
    } else if ["vfio-pci", "the job ended: ", "(a software model, not a card)", "mlx4ctl"]
        .iter()
        .any(|mark| text.contains(mark))
    {
        let errors = text::lines(&text).filter(|line| line.starts_with("error: "));
        let last = text::lines(text.trim_end()).last();
        (
            of_lines("a log", errors.chain(last.filter(|line| !line.starts_with("error: ")))),
            "Each error in it says what to do.",
        )
    } else {
        bail!("it is no file that mlx4ctl writes");
    };
    account.advise(step);
    Ok(account)
}
