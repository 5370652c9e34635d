//! Saving results as they come, so that a run which is cut short loses only its last step.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::Document;
use crate::terminal::print;

#[derive(clap::Args)]
pub struct OutputArgs {
    /// Print one JSON document
    #[arg(long)]
    pub json: bool,
    /// Save that document, after each step, as perftest_out.json
    #[arg(long = "out_json")]
    out_json: bool,
    /// Save it under this name
    #[arg(long = "out_json_file", value_name = "FILE")]
    out_json_file: Option<PathBuf>,
}

pub struct Recorder {
    prints: bool,
    path: Option<PathBuf>,
    /// Where each version is written before it replaces the last. A pipe or a terminal gets only the final one.
    draft: Option<PathBuf>,
}

impl Recorder {
    /// Fails now if the file could not be written later. An old one stays until there is a result.
    pub fn new(args: &OutputArgs) -> Result<Self> {
        let path = args.out_json_file.clone().or_else(|| args.out_json.then(|| "perftest_out.json".into()));
        let path = path.map(|path| fs::canonicalize(&path).unwrap_or(path));
        let mut draft = None;
        if let Some(path) = &path {
            ensure!(!path.is_dir(), "cannot write {}: it is a directory", path.display());
            if path.is_file() || !path.exists() {
                let name = draft.insert(path.with_added_extension(format!("{}.part", std::process::id())));
                let probe = fs::write(&name, "").and_then(|()| fs::remove_file(&name));
                probe.with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        Ok(Self { prints: args.json, path, draft })
    }

    pub fn save(&self, document: &Document) -> Result<()> {
        let (Some(path), Some(draft)) = (&self.path, &self.draft) else { return Ok(()) };
        let outcome = fs::write(draft, render(document)? + "\n").and_then(|()| fs::rename(draft, path));
        outcome
            .inspect_err(|_| drop(fs::remove_file(draft)))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Saves and prints whatever a run has found, and passes its `outcome` on.
    pub fn finish(&self, document: Option<Document>, outcome: Result<()>) -> Result<()> {
        let Some(mut document) = document.filter(|document| outcome.is_ok() || !document.is_empty()) else {
            return outcome;
        };
        document.complete = outcome.is_ok();
        if self.prints {
            print(render(&document)?)?;
        }
        let saved = match (&self.path, &self.draft) {
            (Some(path), None) => Ok(fs::write(path, render(&document)? + "\n")?),
            _ => self.save(&document),
        };
        outcome.and(saved)
    }
}

fn render(document: &Document) -> Result<String> {
    Ok(serde_json::to_string_pretty(document)?)
}
