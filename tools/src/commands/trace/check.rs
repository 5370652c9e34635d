//! `mlx4ctl trace check`: a recorded trace's commands, run again on the model.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use mlx4_model::layout::Kind;
use mlx4_model::{Replay, Verdict};

use crate::fields;
use crate::files::trace::{self, Event};

/// After so many, later ones are mostly consequences.
const MOST_SHOWN: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    /// The trace
    file: PathBuf,
    /// Which card to compare with [default: the one nearest to the trace's firmware]
    #[arg(long, value_parser = ["cx2", "cx3", "cx3pro"])]
    card: Option<String>,
}

/// A command that waits for its recorded reply.
struct Pending {
    us: u64,
    name: String,
    opcode: u16,
    modifiers: (u8, u32),
    in_param: u64,
    input: Vec<u8>,
}

struct Checker<'a, W> {
    replay: Replay,
    out: &'a mut W,
    commands: usize,
    broken: BTreeSet<String>,
    warnings: BTreeSet<String>,
    differences: BTreeSet<String>,
}

impl<W: Write> Checker<'_, W> {
    fn report_rule(&mut self, us: u64, violation: &Event) -> Result<()> {
        let is_warning = matches!(violation, Event::Violation { warning: true, .. });
        let (shown, text) =
            (if is_warning { &mut self.warnings } else { &mut self.broken }, violation.describe_violation());
        if shown.len() < MOST_SHOWN && !shown.contains(&text) {
            writeln!(self.out, "{:11.6} {text}", us as f64 / 1e6)?;
            shown.insert(text);
        }
        Ok(())
    }

    /// Each field is reported once.
    fn report_difference(&mut self, command: &Pending, field: &str, [card, model]: [&str; 2]) -> Result<()> {
        let Pending { us, name, .. } = command;
        if card != model && self.differences.insert(format!("{name} {field}")) {
            writeln!(
                self.out,
                "{:11.6} {name} {field}: the card gave {card}, the model {model}",
                *us as f64 / 1e6
            )?;
        }
        Ok(())
    }

    fn run(&mut self, command: &Pending) -> Result<Verdict> {
        let Pending { us, opcode, modifiers, in_param, ref input, .. } = *command;
        let verdict = self.replay.run(opcode, modifiers, in_param, input);
        self.commands += 1;
        verdict
            .warnings
            .iter()
            .chain(&verdict.violation)
            .try_for_each(|violation| self.report_rule(us, &violation.into()))?;
        Ok(verdict)
    }

    fn unanswered(&mut self, command: &Pending) -> Result<()> {
        let status = self.run(command)?.status;
        self.report_difference(command, "status", ["no reply", &format!("{status:#x}")])
    }

    fn compare(&mut self, command: &Pending, status: u8, out_param: u64, mailbox: &[u8]) -> Result<()> {
        if status == 0 {
            self.replay.follow_port(command.opcode, command.modifiers.1, &command.input, mailbox);
        }
        let verdict = self.run(command)?;
        let mut report = |field: &str, values: [u64; 2]| {
            let [card, model] = values.map(|value| format!("{value:#x}"));
            self.report_difference(command, field, [&card, &model])
        };
        report("status", [status, verdict.status].map(u64::from))?;
        if status != 0 || verdict.status != 0 {
            return Ok(());
        }
        report("out_param", [out_param, verdict.out_param.unwrap_or(out_param)])?;
        let [theirs, ours] = [mailbox, &verdict.mailbox]
            .map(|bytes| fields::output(command.opcode, command.modifiers.0, bytes));
        let comparable =
            theirs.iter().zip(&ours).filter(|(field, _)| field.is_named() && field.kind == Kind::Value);
        for (card, model) in comparable.filter(|(card, model)| card.name == model.name) {
            self.report_difference(command, &card.name, [&card.text, &model.text])?;
        }
        self.replay.adopt(command.opcode, out_param, mailbox);
        Ok(())
    }
}

fn nearest_card(args: &Args) -> Result<&'static str> {
    let mut version = None;
    trace::read(&args.file, |record| {
        version = version.take().or(record.event.firmware_version());
        Ok(())
    })?;
    Ok(match version.and_then(|version| version.split('.').nth(1)?.parse::<u16>().ok()) {
        Some(..10) => "cx2",
        Some(10..30) => "cx3",
        _ => "cx3pro",
    })
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    let card = args.card.clone().map_or_else(|| nearest_card(args).map(String::from), Ok)?;
    let replay = Replay::new(&format!("card={card}").parse()?);
    let mut checker = Checker {
        replay,
        out,
        commands: 0,
        broken: BTreeSet::new(),
        warnings: BTreeSet::new(),
        differences: BTreeSet::new(),
    };
    let mut pending: Option<Pending> = None;
    trace::read(&args.file, |record| match record.event {
        Event::Reply { status, out_param, mailbox, .. } => pending
            .take()
            .map_or(Ok(()), |command| checker.compare(&command, status, out_param.value(), &mailbox.0)),
        Event::Violation { .. } => checker.report_rule(record.us, &record.event),
        Event::Reset { .. } | Event::Command { .. } => {
            pending.take().map_or(Ok(()), |command| checker.unanswered(&command))?;
            match record.event {
                Event::Command { name, opcode, op_modifier, in_modifier, in_param, mailbox } => {
                    let (modifiers, in_param) = ((op_modifier, in_modifier), in_param.value());
                    pending =
                        Some(Pending { us: record.us, name, opcode, modifiers, in_param, input: mailbox.0 });
                }
                _ => checker.replay.reset(),
            }
            Ok(())
        }
        _ => Ok(()),
    })?;
    pending.map_or(Ok(()), |command| checker.unanswered(&command))?;
    let Checker { commands, broken, differences, out, .. } = checker;
    writeln!(
        out,
        "{commands} commands ran on the model of a {card}; replies differ in {} fields",
        differences.len()
    )?;
    ensure!(broken.is_empty(), "the trace breaks the model's rules in {} ways", broken.len());
    Ok(())
}
