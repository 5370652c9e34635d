//! `mlx4ctl trace show`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use super::decode::{self, Value};
use super::format::{self, Event};

#[derive(clap::Args)]
pub struct Args {
    /// The trace
    file: PathBuf,
    /// Also show the fields that are 0
    #[arg(short, long)]
    all: bool,
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    // A reply's layout depends on its command's op modifier.
    let mut last_modifier = 0;
    format::read(&args.file, |record| {
        let (title, values): (String, Vec<Value>) = match record.event {
            Event::ConfigRead { offset, len } => {
                (format!("config read {offset:#x}, {len} bytes"), Vec::new())
            }
            Event::ConfigWrite { offset, data } => {
                (format!("config write {offset:#x}: {}", hex::encode(data.0)), Vec::new())
            }
            Event::Reset { kind } => (format!("{kind} reset"), Vec::new()),
            Event::Command { name, opcode, op_modifier, in_modifier, in_param, mailbox } => {
                last_modifier = op_modifier;
                let in_param = in_param.value();
                (
                    format!(
                        "{name} op_modifier={op_modifier} in_modifier={in_modifier:#x} in_param={in_param:#x}"
                    ),
                    decode::input(opcode, op_modifier, &mailbox.0),
                )
            }
            Event::Reply { opcode, status, out_param, mailbox } => (
                format!("-> status={status:#04x} out_param={:#x}", out_param.value()),
                if status == 0 { decode::output(opcode, last_modifier, &mailbox.0) } else { Vec::new() },
            ),
            Event::Send { qpn, service, wqe } => (
                format!("send on {} QP {qpn:#x}", decode::service_name(service)),
                decode::send(service, &wqe.0),
            ),
            Event::Receive { qpn, srqn, wqe } => {
                let from = srqn.map(|srqn| format!(" from SRQ {srqn:#x}")).unwrap_or_default();
                (format!("receive on QP {qpn:#x}{from}"), decode::receive(srqn.is_some(), &wqe.0))
            }
            Event::Violation { rule, object, field, detail } => {
                let field = field.map(|field| format!(", field {field}")).unwrap_or_default();
                (format!("broken rule {rule}: {object}{field}: {detail}"), Vec::new())
            }
            Event::Unknown => ("an event that this mlx4ctl does not know".into(), Vec::new()),
        };
        writeln!(out, "{:11.6} {title}", record.us as f64 / 1e6)?;
        for value in values.iter().filter(|value| args.all || !value.is_zero()) {
            writeln!(out, "{:15} {} = {}", "", value.name, value.text)?;
        }
        Ok(())
    })
}
