//! What the records of a trace, or a dump's last ones, say of how a run went.

use std::collections::BTreeMap;

use mlx4_model::layout::queue::{cqe, cqe_opcode};
use mlx4_vfio::Syndrome;

use super::account::{Account, MOST_SHOWN};
use crate::fields::meaning;
use crate::files::trace::Event;

#[derive(Default)]
pub(super) struct Story {
    firmware: Option<String>,
    stage: Option<String>,
    /// The action that has had no answer yet.
    open: Option<String>,
    refusals: Vec<String>,
    hangs: Vec<String>,
    /// By syndrome.
    errors: BTreeMap<u8, u64>,
}

impl Story {
    pub(super) fn take(&mut self, event: &Event) {
        self.firmware = event.firmware_version().or(self.firmware.take());
        match event {
            Event::Stage { stage } => self.stage = Some(stage.clone()),
            Event::Command { name, in_modifier, .. } => {
                let earlier = self.open.replace(format!("{name} ({in_modifier:#x})"));
                self.hangs.extend(earlier.filter(|_| self.hangs.len() < MOST_SHOWN));
            }
            Event::Reply { status, .. } => {
                let command = self.open.take().filter(|_| *status != 0 && self.refusals.len() < MOST_SHOWN);
                let verdict = |command| {
                    format!(
                        "{command} failed with status {status:#04x}: {}",
                        meaning::status((*status).into())
                    )
                };
                self.refusals.extend(command.map(verdict));
            }
            Event::Completion { cqe: entry, .. }
                if cqe::OPCODE.get(&entry.0) == u64::from(cqe_opcode::ERROR) =>
            {
                *self.errors.entry(cqe::SYNDROME.get(&entry.0) as u8).or_default() += 1;
            }
            _ => {}
        }
    }

    pub(super) fn tell(self, account: &mut Account) {
        account.facts.extend(self.firmware.map(|version| ("firmware".into(), version)));
        if let Some(stage) = self.stage {
            account.find(format!("The last stage of bring-up to end was {stage}."));
            account.facts.insert("last stage".into(), stage);
        }
        for command in self.hangs.into_iter().chain(self.open) {
            account.find(format!(
                "{command} got no reply: the firmware or the host hung there, or the run was ended."
            ));
            account.advise("Look for IOMMU faults in the kernel's log, and run `mlx4ctl selftest`, which tries each way of booting.");
            account.facts.insert(command, "no reply".into());
        }
        for refusal in self.refusals {
            account.find(format!("{refusal}."));
            account.advise("Run it again with --like-linux and --trace FILE; `mlx4ctl trace check FILE` names a rule that a command breaks.");
            account.facts.insert(refusal, "yes".into());
        }
        for (code, count) in self.errors {
            account.find(format!("{count} completions failed with {}.", Syndrome::from_code(code)));
            account.advise("`mlx4ctl trace show` has each failed completion, after the WQE that caused it.");
            account.facts.insert(format!("completions with syndrome {code:#04x}"), count.to_string());
        }
    }
}
