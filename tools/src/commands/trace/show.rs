//! `mlx4ctl trace show`.

use std::collections::HashSet;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use mlx4_model::layout::queue::cqe;

use super::explain;
use crate::fields::{self, Value};
use crate::files::trace::{self, Event};

#[derive(clap::Args)]
pub struct Args {
    /// The trace
    file: PathBuf,
    /// Also show the fields that are 0, and the junk in replies
    #[arg(short, long)]
    all: bool,
    /// Say what each kind of step is for, and leave out the times, and repeats of steps that create nothing
    #[arg(short, long)]
    explain: bool,
}

/// The kind of step, its line, and its fields. A reply's layout depends on its command's `op_modifier`.
fn describe(event: &Event, op_modifier: u8) -> (&str, String, Vec<Value>) {
    match event {
        Event::ConfigRead { offset, len } => {
            ("config", format!("config read {offset:#x}, {len} bytes"), Vec::new())
        }
        Event::ConfigWrite { offset, data } => {
            ("config", format!("config write {offset:#x}: {}", hex::encode(&data.0)), Vec::new())
        }
        Event::Reset { kind } => (kind, format!("{kind} reset"), Vec::new()),
        Event::Stage { stage } => ("stage", format!("end of stage {stage}"), Vec::new()),
        Event::Command { name, opcode, op_modifier, in_modifier, in_param, mailbox } => (
            name,
            format!(
                "{name} op_modifier={op_modifier} in_modifier={in_modifier:#x} in_param={:#x}",
                in_param.value()
            ),
            fields::input(*opcode, *op_modifier, *in_modifier, &mailbox.0),
        ),
        Event::Reply { opcode, status, out_param, mailbox } => (
            "reply",
            format!("-> status={status:#04x} out_param={:#x}", out_param.value()),
            if *status == 0 { fields::output(*opcode, op_modifier, &mailbox.0) } else { Vec::new() },
        ),
        Event::Send { qpn, service, wqe } => (
            "send",
            format!("send on {} QP {qpn:#x}", fields::service_name(*service)),
            fields::send(*service, &wqe.0),
        ),
        Event::Receive { qpn, srqn, wqe } => {
            let from = srqn.map(|srqn| format!(" from SRQ {srqn:#x}")).unwrap_or_default();
            ("receive", format!("receive on QP {qpn:#x}{from}"), fields::receive(srqn.is_some(), &wqe.0))
        }
        Event::Completion { cqn, cqe } => {
            ("completion", format!("completion on CQ {cqn:#x}"), fields::structure("", &cqe::LAYOUT, &cqe.0))
        }
        Event::Violation { .. } => ("violation", event.describe_violation(), Vec::new()),
        Event::Unknown => ("unknown", "an event that this mlx4ctl does not know".into(), Vec::new()),
    }
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    let (mut last_modifier, mut seen, mut is_hidden) = (0, HashSet::new(), false);
    trace::read(&args.file, |record| {
        if let Event::Command { op_modifier, .. } = record.event {
            last_modifier = op_modifier;
        }
        let (step, title, mut values) = describe(&record.event, last_modifier);
        if !args.all && matches!(step, "reply" | "completion") {
            values.retain(Value::is_named);
        }
        if !args.explain {
            return Ok(write!(
                out,
                "{:11.6} {title}\n{}",
                record.us as f64 / 1e6,
                fields::table(&values, args.all, 16)
            )?);
        }
        let is_first = seen.insert(step.to_owned());
        if step != "reply" {
            is_hidden = !is_first
                && ["config", "MAP_", "MAD_IFC", "QUERY_", "SW2HW_EQ"]
                    .iter()
                    .any(|start| step.starts_with(start));
        }
        if let Some(text) = explain::of(step).filter(|_| is_first) {
            writeln!(out, "\n# {text}")?;
        }
        // The later entries of a page list are like the first.
        values.truncate(if step.starts_with("MAP_") { 3 } else { usize::MAX });
        if !is_hidden {
            write!(out, "{title}\n{}", fields::table(&values, args.all, 4))?;
        }
        Ok(())
    })
}
