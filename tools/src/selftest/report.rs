//! What a self-test has found. It is saved before each step, so a host that hangs leaves the step's name.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::json;

use super::probes::Skipped;
use crate::card::Origin;
use crate::machine::attribute;
use crate::terminal::{check_interrupt, print};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Verdict {
    Running,
    Passed,
    Failed,
    Skipped,
}

#[derive(Serialize)]
struct Step {
    part: &'static str,
    name: &'static str,
    verdict: Verdict,
    detail: String,
}

pub(super) struct Report<'a> {
    path: &'a Path,
    pub(super) origin: Option<Origin>,
    steps: Vec<Step>,
}

impl<'a> Report<'a> {
    pub(super) fn new(path: &'a Path) -> Self {
        Self { path, origin: None, steps: Vec::new() }
    }

    fn save(&self) -> Result<()> {
        let document = json!({
            "format": "mlx4-selftest",
            "version": 1,
            "mlx4ctl": env!("CARGO_PKG_VERSION"),
            "kernel": attribute("/proc/sys/kernel/osrelease"),
            "card": self.origin,
            "steps": self.steps,
        });
        let write = |mut file: File| writeln!(file, "{document:#}").map(|()| drop(file.sync_all()));
        File::create(self.path)
            .and_then(write)
            .with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Runs one step, and says whether it passed. Only Ctrl-C, or a report that cannot be written, is an error.
    pub(super) fn step(
        &mut self,
        part: &'static str,
        name: &'static str,
        work: impl FnOnce() -> Result<String>,
    ) -> Result<bool> {
        self.steps.push(Step { part, name, verdict: Verdict::Running, detail: String::new() });
        self.save()?;
        let outcome = work();
        check_interrupt()?;
        let (verdict, label, detail) = match outcome {
            Ok(detail) => (Verdict::Passed, "ok", detail),
            Err(error) if error.is::<Skipped>() => (Verdict::Skipped, "skipped", error.to_string()),
            Err(error) => (Verdict::Failed, "FAILED", format!("{error:#}")),
        };
        print(format!("{label:8}{part:9}{name:22}{detail}").trim_end())?;
        self.steps.pop();
        self.steps.push(Step { part, name, verdict, detail });
        self.save().map(|()| verdict == Verdict::Passed)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.steps.iter().any(|step| step.name == name)
    }

    pub(super) fn count(&self, verdict: Verdict) -> usize {
        self.steps.iter().filter(|step| step.verdict == verdict).count()
    }
}
