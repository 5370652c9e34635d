//! `mlx4ctl explain`: what a file of ours shows and what to try next, or how two of a kind differ.

mod account;
mod capture;
mod dump;
mod others;
mod selftest;
mod story;

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::commands::report::{runs, tables};
use crate::commands::trace::check::Check;
use crate::commands::trace::diff::Summary;
use crate::files::trace;
use crate::results::{self, Saved};
use crate::terminal::print;
use crate::text::{self, printable};
use account::Account;
use story::Story;

/// Enough to tell the kinds that are read as they come, and so may be of any length.
const HEAD_BYTES: u64 = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// A dump, a self-test's report, a trace, a capture, results, or any other file that mlx4ctl has written
    file: PathBuf,
    /// Another of the same kind, to compare with
    other: Option<PathBuf>,
}

/// What some kinds are compared by, beyond their facts.
enum Detail {
    None,
    Trace(Summary),
    Results(Vec<Saved>),
}

fn read(path: &Path) -> Result<(Account, Detail)> {
    let (mut file, mut head) = (text::open(path)?, Vec::new());
    (&mut file)
        .take(HEAD_BYTES)
        .read_to_end(&mut head)
        .with_context(|| format!("cannot read {}", path.display()))?;
    let whole = head.chain(file);
    if trace::is_start(&text::read_from(&head[..], path, HEAD_BYTES)?) {
        return of_trace(whole, path);
    }
    let outcome = match capture::is_start(&head) {
        true => capture::account(whole).map(|account| (account, Detail::None)),
        false => of_text(&text::read_from(whole, path, results::MAX_BYTES)?, path),
    };
    outcome.with_context(|| format!("cannot explain {}", path.display()))
}

fn of_text(text: &str, path: &Path) -> Result<(Account, Detail)> {
    type Reader = fn(&Value) -> Account;
    const FORMATS: [(&str, Reader); 3] =
        [("mlx4-dump", dump::account), ("mlx4-selftest", selftest::account), ("mlx4-golden", others::golden)];
    let is_json = text.trim_start().starts_with('{');
    let document = match serde_json::from_str::<Value>(text) {
        Err(error) if is_json && FORMATS.iter().any(|(name, _)| text.contains(&format!("\"{name}\""))) => {
            return Err(error).context("it is damaged or cut short");
        }
        document => document.unwrap_or_default(),
    };
    let account = if let Some((_, account)) = FORMATS.iter().find(|(name, _)| document["format"] == *name) {
        let version = &document["version"];
        ensure!(version == 1, "it has version {version} of the format, and this mlx4ctl reads version 1");
        account(&document)
    } else if let Some(account) = others::printed(&document) {
        account
    } else if text.contains("#bytes")
        || ["test_info", "\"mlx4-results\""].iter().any(|mark| text.contains(mark))
    {
        return Ok((of_results(text, path)?, Detail::Results(results::parse(text)?)));
    } else {
        others::of_text(text)?
    };
    Ok((account, Detail::None))
}

fn of_results(text: &str, path: &Path) -> Result<Account> {
    let (mut account, runs) =
        (Account::new("a file of results"), runs::gather(vec![(path.into(), results::parse(text)?)]));
    account.find(tables(&runs));
    if runs.iter().any(|run| !run.document.complete) {
        account.advise("The run was cut short, so run it again for the sizes that it lacks.");
    }
    if runs.iter().any(runs::Run::is_model) {
        account.advise("Run it on a card before you publish a time or a rate.");
    }
    account.advise("`mlx4ctl report` draws its plots, and with --csv makes a sheet of it.");
    Ok(account)
}

fn of_trace(file: impl Read, path: &Path) -> Result<(Account, Detail)> {
    let (mut verdict, mut story, mut summary) = (Vec::new(), Story::default(), Summary::default());
    let mut check = Check::new(None, &mut verdict)?;
    trace::read_from(file, path, |record| {
        story.take(&record.event);
        summary.take(record.event.clone());
        check.take(record)
    })?;
    let (broken, mut account) = (check.finish()?, Account::new("a trace"));
    if broken > 0 {
        account.advise("Mend the first broken rule, since the later ones often follow from it.");
    }
    story.tell(&mut account);
    account.find(String::from_utf8_lossy(&verdict));
    Ok((account, Detail::Trace(summary)))
}

pub fn run(args: &Args) -> Result<()> {
    let name = |path: &Path| printable(&path.display().to_string());
    let (first, detail) = read(&args.file)?;
    let Some(other) = &args.other else { return print(first.text(&name(&args.file)).trim_end()) };
    let (second, other_detail) = read(other)?;
    let names = [name(&args.file), name(other)];
    let mut differences = first.differences(&second);
    match (detail, other_detail) {
        (Detail::Results(ours), Detail::Results(theirs)) => {
            return print(
                tables(&runs::gather(vec![(args.file.clone(), ours), (other.clone(), theirs)])).trim_end(),
            );
        }
        (Detail::Trace(ours), Detail::Trace(theirs)) => {
            let fields = ours.differences(&theirs).into_iter();
            differences.extend(
                fields
                    .map(|(subject, field, [ours, theirs])| format!("{subject} {field}: {ours} | {theirs}")),
            );
        }
        _ => {}
    }
    print(format_args!("{}\n{}", first.text(&names[0]), second.text(&names[1])))?;
    match differences.len() {
        _ if first.kind != second.kind => print("They are of two kinds, so they cannot be compared."),
        0 => print("They do not differ."),
        count => print(format_args!(
            "They differ in {count} places, as {}:\n  {}",
            names.join(" | "),
            differences.join("\n  ")
        )),
    }
}
