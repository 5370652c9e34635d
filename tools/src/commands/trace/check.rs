//! `mlx4ctl trace check`: a recorded trace's commands, run again on the model.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use mlx4_model::layout::Kind;
use mlx4_model::{Options, Replay, Verdict};

use super::xrc::Rules;
use crate::fields;
use crate::files::trace::{self, Event, Record};

/// After so many, later ones are mostly consequences.
const MOST_SHOWN: usize = 100;
/// Far more records than come before any driver's QUERY_FW.
const MOST_HELD: usize = 4096;
const NEWEST: &str = "cx3pro";

#[derive(clap::Args)]
pub struct Args {
    /// The trace, or - for standard input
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

struct Checker<W> {
    replay: Replay,
    xrc: Rules,
    pending: Option<Pending>,
    out: W,
    commands: usize,
    broken: BTreeSet<String>,
    warnings: BTreeSet<String>,
    differences: BTreeSet<String>,
}

impl<W: Write> Checker<W> {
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

impl<W: Write> Checker<W> {
    fn take(&mut self, Record { us, event }: Record) -> Result<()> {
        if matches!(event, Event::Reset { .. } | Event::Command { .. }) {
            self.pending.take().map_or(Ok(()), |command| self.unanswered(&command))?;
        }
        self.xrc.take(&event).iter().try_for_each(|finding| self.report_rule(us, finding))?;
        match event {
            Event::Reply { status, out_param, mailbox, .. } => {
                let command = self.pending.take();
                command.map_or(Ok(()), |command| {
                    self.compare(&command, status, out_param.value(), &mailbox.0)
                })?;
            }
            Event::Violation { .. } => self.report_rule(us, &event)?,
            Event::Command { name, opcode, op_modifier, in_modifier, in_param, mailbox } => {
                let (modifiers, in_param) = ((op_modifier, in_modifier), in_param.value());
                self.pending = Some(Pending { us, name, opcode, modifiers, in_param, input: mailbox.0 });
            }
            Event::Reset { .. } => self.replay.reset(),
            _ => {}
        }
        Ok(())
    }
}

/// Checks a trace as it is read. The first records wait until the firmware's version tells which card to model.
pub struct Check<W> {
    checker: Checker<W>,
    card: Option<String>,
    held: Vec<Record>,
}

impl<W: Write> Check<W> {
    pub fn new(card: Option<&str>, out: W) -> Result<Self> {
        let (xrc, pending, commands, broken, warnings, differences) = Default::default();
        let replay = Replay::new(&Options::default());
        let checker = Checker { replay, xrc, pending, out, commands, broken, warnings, differences };
        let mut check = Self { checker, card: None, held: Vec::new() };
        card.map_or(Ok(()), |card| check.choose(card)).map(|()| check)
    }

    fn choose(&mut self, card: &str) -> Result<()> {
        self.checker.replay = Replay::new(&format!("card={card}").parse()?);
        self.card = Some(card.into());
        self.held.drain(..).try_for_each(|record| self.checker.take(record))
    }

    pub fn take(&mut self, record: Record) -> Result<()> {
        if self.card.is_some() {
            return self.checker.take(record);
        }
        let version = record.event.firmware_version();
        self.held.push(record);
        match version.and_then(|version| version.split('.').nth(1)?.parse::<u16>().ok()) {
            Some(..10) => self.choose("cx2"),
            Some(10..30) => self.choose("cx3"),
            None if self.held.len() < MOST_HELD => Ok(()),
            _ => self.choose(NEWEST),
        }
    }

    /// Gives the number of broken rules.
    pub fn finish(mut self) -> Result<usize> {
        if self.card.is_none() {
            self.choose(NEWEST)?;
        }
        let (mut checker, card) = (self.checker, self.card.unwrap_or_default());
        checker.pending.take().map_or(Ok(()), |command| checker.unanswered(&command))?;
        let Checker { commands, broken, differences, mut out, .. } = checker;
        writeln!(
            out,
            "{commands} commands ran on the model of a {card}; replies differ in {} fields",
            differences.len()
        )?;
        Ok(broken.len())
    }
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    let (mut check, mut has_commands) = (Check::new(args.card.as_deref(), out)?, false);
    trace::read(&args.file, |record| {
        has_commands |= matches!(record.event, Event::Command { .. });
        check.take(record)
    })?;
    let broken = check.finish()?;
    ensure!(broken == 0, "the trace breaks the model's rules in {broken} ways");
    ensure!(has_commands, "the trace has no command to check");
    Ok(())
}
