//! The command register: the go and toggle bits, completion by polling or by event, and injected faults.

use std::time::Duration;

use super::Device;
use crate::firmware::{Call, Reply};
use crate::layout::command::{Command, Op, hcr, status};
use crate::layout::queue::{command_event, event};
use crate::observer::Event;
use crate::options::Fault;
use crate::rules::{self, Checked, Failure, require};

const LAST_DWORD: usize = hcr::SIZE - 4;

pub(crate) struct CommandRegister {
    bytes: [u8; hcr::SIZE],
    /// When the posted command runs. One that hangs leaves the go bit set and nothing due.
    due: Option<Duration>,
    pub faults: Vec<Fault>,
    /// The commands posted since the card was made.
    pub count: u64,
}

impl CommandRegister {
    /// It starts with arbitrary contents, but with the go and toggle bits clear.
    pub fn at_power_on() -> CommandRegister {
        let mut bytes = [0x5a; hcr::SIZE];
        bytes[LAST_DWORD..].copy_from_slice(&0x6314_4526_u32.to_be_bytes());
        CommandRegister { bytes, due: None, faults: Vec::new(), count: 0 }
    }

    /// Faults that have not struck yet outlast a reset, since a driver begins with one.
    pub fn reset(&mut self) {
        (self.bytes, self.due) = ([0; hcr::SIZE], None);
    }

    pub fn read(&self, offset: usize) -> u32 {
        self.bytes[offset..].first_chunk().map_or(0, |&dword| u32::from_be_bytes(dword))
    }

    /// Counts a command against the faults that wait for it, and takes one that is due.
    fn take_fault(&mut self, posted: u16) -> Option<Fault> {
        let due = self.faults.extract_if(.., |fault| match fault {
            Fault::Fail { opcode, nth, .. } | Fault::Hang { opcode, nth } if *opcode == posted => {
                *nth = nth.saturating_sub(1);
                *nth == 0
            }
            _ => false,
        });
        due.last()
    }
}

impl Device {
    pub(super) fn write_command(&mut self, offset: usize, value: u32) -> Checked<()> {
        let register = &mut self.commands;
        require!(
            !hcr::GO.is_set(&register.bytes),
            COMMAND_BUSY,
            "{} has not ended",
            Call::parse(&register.bytes)
        );
        let mut bytes = register.bytes;
        bytes[offset..][..4].copy_from_slice(&value.to_be_bytes());
        let toggled = hcr::TOGGLE.get(&bytes) != hcr::TOGGLE.get(&register.bytes);
        register.bytes = bytes;
        if hcr::GO.is_set(&bytes) {
            // Firmware does not see a command with the wrong toggle.
            require!(
                toggled,
                COMMAND_TOGGLE in hcr::TOGGLE,
                "it must be 1 after a reset, and then alternate"
            );
            let timing = self.hca.figures.timing;
            let takes = match Command::by_opcode(hcr::OPCODE.get(&bytes) as u16).map(|command| command.op) {
                Some(Op::RunFw) => timing.run_fw,
                Some(Op::InitHca) => timing.init_hca,
                Some(Op::MapIcm) => timing.map_icm,
                _ => Duration::ZERO,
            };
            register.due = Some(self.hca.now + takes);
            register.count += 1;
        }
        Ok(())
    }

    pub(super) fn command_due(&self) -> Option<Duration> {
        self.commands.due
    }

    pub(super) fn run_command(&mut self) {
        let now = self.hca.now;
        if self.commands.due.take_if(|due| *due <= now).is_none() {
            return;
        }
        let call = Call::parse(&self.commands.bytes);
        let Call { opcode, op_modifier, in_modifier, in_param, .. } = call;
        let input = call.input(&self.hca);
        let mailbox = input.as_deref().unwrap_or_default();
        self.hca.log.tell(Event::Command { opcode, op_modifier, in_modifier, in_param, mailbox });
        let outcome = match self.commands.take_fault(opcode) {
            Some(Fault::Fail { status, .. }) => Err(Failure::Code(status)),
            Some(_) => return,
            None if self.waits_for_semaphore(call) => return,
            None => input.and_then(|input| call.execute(&mut self.hca, &mut self.qps, &input)),
        };
        let status = outcome.as_ref().map_or_else(Failure::status, |_| status::OK);
        let reply = self.hca.note(outcome, call).unwrap_or_default();
        self.finish_command(call, status, &reply);
    }

    /// Firmware needs the flash semaphore to start, and waits for it for ever.
    fn waits_for_semaphore(&mut self, call: Call) -> bool {
        let starts = call.command().is_ok_and(|command| command.op == Op::RunFw);
        if starts && self.locks.driver_holds_semaphore {
            self.hca.log.record(
                rules::SEMAPHORE.broken("a read of the semaphore since the reset took it").about(call),
            );
        }
        starts && (self.locks.driver_holds_semaphore || self.locks.stranger_holds_semaphore)
    }

    fn finish_command(&mut self, call: Call, status: u8, reply: &Reply) {
        let (hca, register) = (&mut self.hca, &mut self.commands.bytes);
        let out_param = reply.immediate.unwrap_or(0);
        hca.log.tell(Event::Reply { opcode: call.opcode, status, out_param, mailbox: &reply.mailbox });
        hcr::GO.set(register, false);
        hcr::STATUS.set(register, status);
        if let Some(immediate) = reply.immediate {
            hcr::OUT_PARAM.set(register, immediate);
        }
        if !hcr::EVENT.is_set(register) {
            return;
        }
        if !hca.is_mapped(event::COMMAND) {
            let failure = rules::COMMAND_ORDER.broken("MAP_EQ has given command events no EQ");
            return hca.log.record(failure.in_field(hcr::EVENT).about(call));
        }
        let mut entry = hca.eqe(event::COMMAND);
        for (field, value) in [
            (command_event::OPCODE, call.opcode.into()),
            (command_event::TOKEN, hcr::TOKEN.get(register)),
            (command_event::IN_MODIFIER, call.in_modifier.into()),
            (command_event::STATUS, status.into()),
            (command_event::OUT_PARAM, hcr::OUT_PARAM.get(register)),
        ] {
            field.set(&mut entry, value);
        }
        hca.raise(entry);
    }
}
