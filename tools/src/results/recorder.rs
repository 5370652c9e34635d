//! Saving results as they come, so that a run which is cut short loses only its last step.

use std::path::PathBuf;

use anyhow::Result;

use super::Document;
use crate::files::output::Output;
use crate::terminal::print;

#[derive(clap::Args)]
pub struct OutputArgs {
    /// Print one JSON document
    #[arg(long)]
    pub json: bool,
    /// Save that document, after each step, as perftest_out.json. An earlier one moves to perftest_out.N.json
    #[arg(long = "out_json")]
    out_json: bool,
    /// Save it under this name
    #[arg(long = "out_json_file", value_name = "FILE")]
    out_json_file: Option<PathBuf>,
}

pub struct Recorder {
    prints: bool,
    output: Option<Output>,
}

impl Recorder {
    /// Fails now if the file could not be written later. An old one stays until there is a result.
    pub fn new(args: &OutputArgs) -> Result<Self> {
        let named = args.out_json_file.as_deref();
        let output = (args.out_json || named.is_some()).then(|| Output::new(named, "perftest_out.json"));
        Ok(Self { prints: args.json, output: output.transpose()? })
    }

    /// A pipe or a terminal gets only the final version.
    pub fn save(&self, document: impl Fn() -> Document) -> Result<()> {
        let mut file = self.output.iter().filter(|output| !output.is_stream());
        file.try_for_each(|output| output.write(render(&document())? + "\n"))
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
        let saved = self.output.iter().try_for_each(|output| output.write(render(&document)? + "\n"));
        outcome.and(saved)
    }
}

fn render(document: &Document) -> Result<String> {
    Ok(serde_json::to_string_pretty(document)?)
}
