//! `mlx4ctl cmd`: firmware commands by hand.

use std::io::{BufRead, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mlx4_model::layout::command::{COMMANDS, Command};
use mlx4_vfio::Stage;
use mlx4_vfio::inspect::{Call, Console};

use super::{guard, stage_parser};
use crate::card::CardArgs;
use crate::fields;
use crate::terminal::{check_interrupt, print, say};
use crate::text;

const MAX_SCRIPT: u64 = 1 << 20;
/// The reply of a command whose layout is not known.
const UNKNOWN_REPLY: usize = 256;
pub const SYNTAX: &str = "\
A line is one of these. Numbers are decimal, or hex after 0x; # starts a comment.
  NAME|OPCODE [IN_MODIFIER] [op=N] [param=N] [FIELD=N]... [hex=MAILBOX]
  alloc BYTES      zeroed memory for the card; $ then stands for its bus address
  sleep MS
  help [NAME]      the commands, or the fields of one's mailbox
  quit";

#[derive(clap::Args)]
pub struct Args {
    /// Lines to run [default: a prompt, or standard input]
    #[arg(value_name = "LINE", conflicts_with = "script")]
    lines: Vec<String>,
    /// Run the lines of this file. The first one that fails ends it
    #[arg(short = 'f', long, value_name = "FILE")]
    script: Option<PathBuf>,
    /// Hold the card after this stage
    #[arg(long, value_name = "STAGE", default_value = "ports", value_parser = stage_parser())]
    stop_after: Stage,
    /// Also show the fields that are 0, and the bits that have no name
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    card: CardArgs,
}

enum Step {
    Nothing,
    Quit,
    Help(Option<&'static Command>),
    Allocate(usize),
    Sleep(Duration),
    Run { opcode: u16, op_modifier: u8, call: Call },
}

fn number<T: TryFrom<u64>>(word: &str, memory: Option<u64>) -> Result<T> {
    let value = match word.to_lowercase().strip_prefix("0x") {
        _ if word == "$" => Some(memory.context("$ needs an earlier alloc")?),
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => word.parse().ok(),
    };
    value
        .with_context(|| format!("{word:?} is not a number"))?
        .try_into()
        .ok()
        .with_context(|| format!("{word} is too large"))
}

/// `memory` is the address that the last `alloc` gave.
fn parse(line: &str, memory: Option<u64>) -> Result<Step> {
    let words: Vec<_> = line.split('#').next().unwrap_or_default().split_whitespace().collect();
    let Some((first, rest)) = words.split_first() else { return Ok(Step::Nothing) };
    let unknown = |name: &str| format!("there is no command {name:?}; `help` lists them");
    Ok(match (first.to_lowercase().as_str(), rest) {
        ("quit" | "exit", []) => Step::Quit,
        ("help", []) => Step::Help(None),
        ("help", [name]) => Step::Help(Some(Command::by_name(name).with_context(|| unknown(name))?)),
        ("alloc", [bytes]) => Step::Allocate(number(bytes, None)?),
        ("sleep", [time]) => Step::Sleep(Duration::from_millis(number::<u32>(time, None)?.into())),
        ("alloc" | "sleep", _) => bail!("{first} takes one number"),
        _ => {
            let opcode = guard::opcode(first).or_else(|| number(first, None).ok());
            parse_call(opcode.with_context(|| unknown(first))?, rest, memory)?
        }
    })
}

fn parse_call(opcode: u16, words: &[&str], memory: Option<u64>) -> Result<Step> {
    let (mut op_modifier, mut in_modifier, mut param, mut input) = (0, None, None, Vec::new());
    let mut settings = Vec::new();
    for word in words {
        match word.split_once('=').map(|(key, value)| (key.to_lowercase(), value)) {
            None if in_modifier.is_none() => in_modifier = Some(number(word, None)?),
            None => bail!("{word:?} is a second modifier; other values need a name, as in op=1"),
            Some((key, value)) if key == "op" => op_modifier = number(value, None)?,
            Some((key, value)) if key == "param" => param = Some(number(value, memory)?),
            Some((key, value)) if key == "hex" => {
                input =
                    hex::decode(value.trim_start_matches("0x")).context("hex= takes whole bytes of hex")?;
            }
            Some(setting) => settings.push(setting),
        }
    }
    ensure!(op_modifier < 16, "op= has four bits");
    let command = Command::by_opcode(opcode);
    let layout = command.and_then(|command| command.input(op_modifier, in_modifier.unwrap_or(0)));
    if param.is_none() {
        input.resize(input.len().max(layout.map_or(0, |layout| layout.size)), 0);
    }
    ensure!(
        param.is_none() || input.is_empty() && settings.is_empty(),
        "param= and a mailbox exclude each other"
    );
    let known = layout.map(|layout| layout.fields()).unwrap_or_default();
    for (key, value) in settings {
        let found = known.iter().find(|(name, _)| *name == key);
        let (_, field) =
            found.with_context(|| format!("its mailbox has no field {key:?}; `help NAME` lists them"))?;
        if field.is_run() {
            let run = hex::decode(value.trim_start_matches("0x"))
                .with_context(|| format!("{key} takes hex bytes"))?;
            ensure!(run.len() <= field.bytes(&input).len(), "{value} does not fit in {key}");
            field.set_run(&mut input, &run);
        } else {
            // An address keeps its place in the word, whose low bits hold something else.
            let wanted = number::<u64>(value, memory)? >> fields::shift(*field);
            field.set(&mut input, wanted);
            let is_whole = field.get(&input) << fields::shift(*field) == number::<u64>(value, memory)?;
            ensure!(is_whole, "{value} does not fit in {key}");
        }
    }
    guard::check(opcode, op_modifier, &input, param.is_some())?;
    let output =
        command.map_or(UNKNOWN_REPLY, |command| command.output(op_modifier).map_or(0, |layout| layout.size));
    let call = Call::new(opcode).op_modifier(op_modifier).in_modifier(in_modifier.unwrap_or(0));
    Ok(Step::Run {
        opcode,
        op_modifier,
        call: call.in_param(param.unwrap_or(0)).input(input).output_bytes(output),
    })
}

struct Shell<'a> {
    console: &'a Console,
    memory: Option<u64>,
    all: bool,
}

impl Shell<'_> {
    /// Says whether to go on.
    fn run(&mut self, line: &str) -> Result<bool> {
        check_interrupt()?;
        match parse(line, self.memory)? {
            Step::Nothing => {}
            Step::Quit => return Ok(false),
            Step::Help(None) => {
                let names: Vec<_> = COMMANDS.iter().map(|command| command.name).collect();
                print(format_args!(
                    "{SYNTAX}\n\n{}",
                    names.chunks(6).map(|row| row.join(" ")).collect::<Vec<_>>().join("\n")
                ))?;
            }
            Step::Help(Some(command)) => {
                let fields = command.input(0, 0).map(|layout| layout.fields()).unwrap_or_default();
                let names: Vec<_> = fields.iter().map(|(name, _)| name.as_str()).collect();
                let mailbox = if names.is_empty() { "no mailbox".into() } else { names.join(" ") };
                print(format_args!("{} is {:#x}, and takes {mailbox}", command.name, command.opcode))?;
            }
            Step::Allocate(bytes) => {
                print(format_args!("$ = {:#x}", self.memory.insert(self.console.allocate(bytes)?)))?
            }
            Step::Sleep(time) => {
                let slice = Duration::from_millis(10);
                for _ in 0..time.div_duration_f64(slice).ceil() as u64 {
                    check_interrupt()?;
                    self.console.sleep(slice);
                }
            }
            Step::Run { opcode, op_modifier, call } => {
                let reply = self.console.call(&call)?;
                let name = Command::by_opcode(opcode)
                    .map_or_else(|| format!("{opcode:#x}"), |known| known.name.into());
                let mut values = fields::output(opcode, op_modifier, &reply.output);
                values.retain(|value| self.all || value.is_named());
                match fields::table(&values, self.all, 2) {
                    _ if reply.output.is_empty() => {
                        print(format_args!("{name}: ok, out_param {:#x}", reply.out_param))
                    }
                    table => print(format_args!("{name}: ok\n{table}").to_string().trim_end()),
                }?;
            }
        }
        Ok(true)
    }

    /// A failure is only reported. Lines are read on a thread, so that Ctrl-C can end the wait.
    fn prompt(&mut self) -> Result<()> {
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            let input = std::io::stdin().lock().take(MAX_SCRIPT);
            input.split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        loop {
            write!(std::io::stderr(), "mlx4> ")?;
            let line = loop {
                check_interrupt()?;
                match lines.recv_timeout(Duration::from_millis(100)) {
                    Ok(line) => break line,
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
            };
            match self.run(&String::from_utf8_lossy(&line)) {
                Ok(true) => {}
                Ok(false) => return Ok(()),
                Err(error) => say(format_args!("{error:#}")),
            }
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let script = match &args.script {
        Some(path) => Some(text::read(path, MAX_SCRIPT)?),
        None if !args.lines.is_empty() => Some(args.lines.join("\n")),
        None if std::io::stdin().is_terminal() => None,
        None => Some(text::read("-".as_ref(), MAX_SCRIPT)?),
    };
    let lines = || (1..).zip(script.iter().flat_map(|script| text::lines(script)));
    let context = |number, line: &str| format!("line {number}, {:?}", line.trim());
    // A slip in the last line must not leave the first ones done.
    for (number, line) in lines() {
        parse(line, Some(0)).with_context(|| context(number, line))?;
    }
    args.card.hold(
        args.stop_after,
        |_| (),
        |console, _| {
            let mut shell = Shell { console, memory: None, all: args.all };
            for (number, line) in lines() {
                if !shell.run(line).with_context(|| context(number, line))? {
                    break;
                }
            }
            if script.is_none() { shell.prompt() } else { Ok(()) }
        },
    )
}
