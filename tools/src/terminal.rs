//! Results, progress and Ctrl-C.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::text::printable_lines;

/// Prints a result. A reader that has gone, as `head` does, is no failure.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{}", printable_lines(&text.to_string())) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("writing to standard output"),
    }
}

/// Prints to standard error. If that fails, there is nowhere left to say so.
pub fn say(text: impl Display) {
    drop(writeln!(io::stderr(), "{}", printable_lines(&text.to_string())));
}

/// Tells someone who is watching what the wait is for.
pub fn progress(text: impl Display) {
    if io::stderr().is_terminal() {
        say(text);
    }
}

/// Flags that make no sense together. The exit status is then 2, as for those that clap refuses.
#[derive(Debug)]
pub struct Usage(pub String);

impl Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Makes the first SIGINT or SIGTERM fail [`check_interrupt`], so that the card is shut down in order.
/// The second ends the process.
pub fn catch_interrupts() -> Result<()> {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, 1, INTERRUPTED.clone())?;
        signal_hook::flag::register(signal, INTERRUPTED.clone())?;
    }
    Ok(())
}

pub fn check_interrupt() -> Result<()> {
    ensure!(!INTERRUPTED.load(Relaxed), "interrupted");
    Ok(())
}

/// Adds the keys of one JSON object to another.
pub fn merge(into: &mut Value, from: Value) {
    if let (Value::Object(into), Value::Object(from)) = (into, from) {
        into.extend(from);
    }
}
