//! What a self-test has found. It is saved before each step, so a host that hangs leaves the step's name.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::probes::Skipped;
use crate::card::Origin;
use crate::files::output::Output;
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

/// An earlier report gives way only once the card has opened.
pub(super) struct ReportFile {
    pub(super) output: Output,
    card_has_opened: AtomicBool,
    /// The latest version, until then.
    held: Mutex<Option<String>>,
}

impl ReportFile {
    fn save(&self, text: String) -> Result<()> {
        if self.output.has_earlier() && !self.card_has_opened.load(Relaxed) {
            *self.held.lock().unwrap_or_else(PoisonError::into_inner) = Some(text);
            return Ok(());
        }
        self.output.write(text)
    }

    pub(super) fn note_open_card(&self) {
        self.card_has_opened.store(true, Relaxed);
        if let Some(text) = self.held.lock().unwrap_or_else(PoisonError::into_inner).take() {
            // The end of the step saves again, and reports a failure.
            drop(self.output.write(text));
        }
    }
}

pub(super) struct Report {
    pub(super) file: Arc<ReportFile>,
    pub(super) origin: Option<Origin>,
    steps: Vec<Step>,
}

impl Report {
    pub(super) fn new(output: Output) -> Self {
        let file = Arc::new(ReportFile { output, card_has_opened: false.into(), held: Mutex::default() });
        Self { file, origin: None, steps: Vec::new() }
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
        self.file.save(format!("{document:#}\n"))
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
