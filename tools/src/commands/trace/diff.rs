//! `mlx4ctl trace diff`.
//!
//! Two drivers make different numbers of objects in different orders, so records are not paired.
//! They are sorted into subjects, such as the RST2INIT of an XRC target, and each field is compared
//! by the set of values that it takes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use mlx4_model::layout::command::Command;
use mlx4_model::layout::context::{QP_CONTEXT, mpt, qpc, srqc};
use mlx4_model::layout::{Kind, wqe};

use crate::fields::{self, Value};
use crate::files::trace::{self, Event};
use crate::text;

/// The field under which a subject that only one trace has is reported.
const WHOLE: &str = "(issued)";
const MAX_VALUES_SHOWN: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// The trace to compare with
    reference: PathBuf,
    /// The traces to compare
    #[arg(required = true)]
    traces: Vec<PathBuf>,
    /// Differences to accept: `SUBJECTS FIELDS REASON` a line. A line that explains nothing is an error too
    #[arg(long, value_name = "FILE")]
    known: Option<PathBuf>,
}

/// The values of each field of each subject.
#[derive(Default)]
pub struct Summary {
    subjects: BTreeMap<String, BTreeMap<String, BTreeSet<String>>>,
    /// Only RST2INIT tells a target from an initiator.
    roles: HashMap<u32, String>,
}

impl Summary {
    fn of(path: &Path) -> Result<Summary> {
        let mut summary = Summary::default();
        trace::read(path, |record| {
            summary.take(record.event);
            Ok(())
        })?;
        Ok(summary)
    }

    fn role(&self, qpn: u32) -> &str {
        self.roles.get(&qpn).map_or("unknown", String::as_str)
    }

    pub fn take(&mut self, event: Event) {
        match event {
            Event::Command { name, opcode, op_modifier, in_modifier, in_param, mut mailbox } => {
                let mut values = fields::input(opcode, op_modifier, in_modifier, &mailbox.0);
                values.push(Value::new("op_modifier", Kind::Value, op_modifier.into()));
                // Elsewhere it is an address.
                if matches!(&*name, "MAP_EQ" | "ARM_SRQ") {
                    values.push(Value::new("in_param", Kind::Value, in_param.value()));
                }
                mailbox.0.resize(mailbox.0.len().max(QP_CONTEXT + qpc::SIZE), 0);
                let qpn = in_modifier & 0xff_ffff;
                let subject = match &*name {
                    "SW2HW_MPT" => format!("{name}/{}", region_role(&mailbox.0)),
                    "SW2HW_SRQ" if srqc::CQN.is_set(&mailbox.0) => format!("{name}/xrc"),
                    "SW2HW_SRQ" => format!("{name}/plain"),
                    "CONF_SPECIAL_QP" => name,
                    _ if name.ends_with("_QP") && Command::by_opcode(opcode).is_some() => {
                        if name == "RST2INIT_QP" {
                            self.roles.insert(qpn, qp_role(&mailbox.0[QP_CONTEXT..]));
                        }
                        if self.role(qpn).starts_with("xrc") {
                            // That bit of a number is no accident: a poller routes by it.
                            let remote = qpc::REMOTE_QPN.get(&mailbox.0[QP_CONTEXT..]);
                            let numbers = [("qpn.bit_23", qpn.into()), ("remote_qpn.bit_23", remote)];
                            let numbers = numbers.into_iter().take(1 + usize::from(name == "INIT2RTR_QP"));
                            values.extend(
                                numbers
                                    .map(|(field, number)| Value::new(field, Kind::Value, number >> 23 & 1)),
                            );
                        }
                        format!("{name}/{}", self.role(qpn))
                    }
                    _ => name,
                };
                self.add(subject, values);
            }
            Event::Send { qpn, service, wqe } => {
                let opcode = wqe::control::OPCODE.get(&wqe.0);
                let local =
                    matches!(opcode as u8, wqe::opcode::FAST_REGISTER | wqe::opcode::LOCAL_INVALIDATE);
                let role = if local { "local" } else { self.role(qpn) };
                self.add(format!("send-{opcode:#04x}/{role}"), fields::send(service, &wqe.0));
            }
            Event::Receive { qpn, srqn, wqe } => {
                let queue = if srqn.is_some() { "srq" } else { "rq" };
                self.add(
                    format!("receive-{queue}/{}", self.role(qpn)),
                    fields::receive(srqn.is_some(), &wqe.0),
                );
            }
            _ => {}
        }
    }

    /// Of an address or a number, only whether it is ever set is kept.
    fn add(&mut self, subject: String, values: Vec<Value>) {
        let fields = self.subjects.entry(subject).or_default();
        for value in values {
            let (is_zero, seen) = (value.is_zero(), fields.entry(value.name).or_default());
            if value.kind == Kind::Value || is_zero && seen.is_empty() {
                seen.insert(value.text);
            } else if !is_zero {
                *seen = BTreeSet::from(["set".into()]);
            }
        }
    }

    /// Each subject and field that differs, with its values here and in `other`.
    pub fn differences<'a>(&'a self, other: &'a Summary) -> Vec<(&'a str, &'a str, [String; 2])> {
        let mut differences = Vec::new();
        for subject in self.subjects.keys().chain(other.subjects.keys()).collect::<BTreeSet<_>>() {
            let sides = [self.subjects.get(subject), other.subjects.get(subject)];
            let [Some(ours), Some(theirs)] = sides else {
                differences.push((
                    &**subject,
                    WHOLE,
                    sides.map(|side| if side.is_some() { "yes" } else { "no" }.into()),
                ));
                continue;
            };
            for field in ours.keys().chain(theirs.keys()).collect::<BTreeSet<_>>() {
                if ours.get(field) != theirs.get(field) {
                    differences.push((subject, field, [ours.get(field), theirs.get(field)].map(list)));
                }
            }
        }
        differences
    }
}

fn list(values: Option<&BTreeSet<String>>) -> String {
    let Some(values) = values else { return "absent".into() };
    let shown: Vec<&str> =
        values.iter().map(|value| value.get(..24).unwrap_or(value)).take(MAX_VALUES_SHOWN).collect();
    shown.join(",") + if values.len() > MAX_VALUES_SHOWN { ",..." } else { "" }
}

fn qp_role(context: &[u8]) -> String {
    let service = qpc::SERVICE.get(context) as u8;
    let role = match service {
        wqe::service::XRC if qpc::XRCD.is_set(context) => "-target",
        wqe::service::XRC => "-initiator",
        wqe::service::MLX => "",
        _ if qpc::FAST_REGISTER.is_set(context) => "-fast",
        _ if qpc::USES_SRQ.is_set(context) => "-srq",
        _ => "",
    };
    fields::service_name(service) + role
}

fn region_role(context: &[u8]) -> &'static str {
    match (mpt::PHYSICAL.is_set(context), mpt::FAST_REGISTER.is_set(context)) {
        _ if !mpt::REGION.is_set(context) => "window",
        (true, _) => "physical",
        (_, true) => "fast",
        _ => "paged",
    }
}

const MAX_KNOWN: u64 = 1 << 20;

/// A line of the list of known differences.
struct Known {
    line: usize,
    subjects: String,
    fields: String,
    used: bool,
}

impl Known {
    fn read(path: &Path) -> Result<Vec<Known>> {
        let text = text::read(path, MAX_KNOWN)?;
        let lines = (1..)
            .zip(text::lines(&text))
            .filter(|(_, text)| !text.trim().is_empty() && !text.trim_start().starts_with('#'));
        lines
            .map(|(line, text)| match text.split_whitespace().collect::<Vec<_>>()[..] {
                [subjects, fields, _, ..] => {
                    Ok(Known { line, subjects: subjects.into(), fields: fields.into(), used: false })
                }
                _ => anyhow::bail!("line {line} of {} needs subjects, fields and a reason", path.display()),
            })
            .collect()
    }

    /// A line that starts with `NAME:` is only for the trace of that name.
    fn explains(&self, trace: &Path, subject: &str, field: &str) -> bool {
        let (applies, subjects) = match self.subjects.split_once(':') {
            Some((name, subjects)) => (trace.file_stem().is_some_and(|stem| stem == name), subjects),
            None => (true, &*self.subjects),
        };
        applies && matches(subjects, subject) && matches(&self.fields, field)
    }
}

/// Whether a name is among some patterns, which commas divide and which may each have one `*`.
fn matches(patterns: &str, name: &str) -> bool {
    patterns.split(',').any(|pattern| match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == name,
    })
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    let mut known = args.known.as_deref().map(Known::read).transpose()?.unwrap_or_default();
    let reference = Summary::of(&args.reference)?;
    let mut unexplained = 0;
    for path in &args.traces {
        let summary = Summary::of(path)?;
        let shared = reference.subjects.iter().filter(|(subject, _)| summary.subjects.contains_key(*subject));
        let (subjects, fields) =
            shared.fold((0, 0), |(subjects, fields), (_, own)| (subjects + 1, fields + own.len()));
        let (first, second) = (args.reference.display(), path.display());
        writeln!(out, "{first} | {second}: {fields} fields of {subjects} subjects compared")?;
        for (subject, field, [theirs, ours]) in reference.differences(&summary) {
            match known.iter_mut().find(|known| known.explains(path, subject, field)) {
                Some(known) => known.used = true,
                None => {
                    unexplained += 1;
                    writeln!(out, "  {subject:28} {field:28} {theirs} | {ours}")?;
                }
            }
        }
    }
    ensure!(unexplained == 0, "the traces differ in {unexplained} places");
    let idle: Vec<_> = known.iter().filter(|known| !known.used).map(|known| known.line.to_string()).collect();
    ensure!(
        idle.is_empty(),
        "these lines of the known differences explain nothing; remove them: {}",
        idle.join(", ")
    );
    Ok(())
}
