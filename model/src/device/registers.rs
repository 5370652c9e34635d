//! The registers of BAR0.

use std::time::Duration;

use super::Device;
use crate::figures::register::*;
use crate::layout::command::hcr;
use crate::rules::{self, Checked, advise, require};

const ERROR_BUFFER_END: u64 = ERROR_BUFFER + 4 * ERROR_BUFFER_DWORDS;
const HCR_END: u64 = HCR + hcr::SIZE as u64;

/// The two words that a read takes and a write of 0 gives back.
#[derive(Default)]
pub(super) struct Locks {
    owned: bool,
    pub driver_holds_semaphore: bool,
    pub stranger_holds_semaphore: bool,
    /// How long the semaphore reads all ones after a reset.
    pub waking_takes: Duration,
    pub last_reset: Duration,
}

impl Locks {
    pub fn reset(&mut self, now: Duration) {
        self.last_reset = now;
        (self.owned, self.driver_holds_semaphore) = (false, false);
    }
}

fn unknown() -> rules::Failure {
    rules::REGISTER_ACCESS.broken("no driver is known to use this register so")
}

fn check_width(offset: u64, len: usize) -> Checked<()> {
    require!(
        len == 4 && offset.is_multiple_of(4),
        REGISTER_ACCESS,
        "it takes aligned 32-bit accesses, not {len} bytes"
    );
    Ok(())
}

impl Device {
    pub(super) fn read_register(&mut self, offset: u64, into: &mut [u8]) -> Checked<()> {
        check_width(offset, into.len())?;
        let value: u32 = match offset {
            HCR..HCR_END => self.commands.read((offset - HCR) as usize),
            OWNER => std::mem::replace(&mut self.locks.owned, true).into(),
            SEMAPHORE if self.hca.now < self.locks.last_reset + self.locks.waking_takes => u32::MAX,
            SEMAPHORE if self.locks.stranger_holds_semaphore => 1,
            SEMAPHORE => std::mem::replace(&mut self.locks.driver_holds_semaphore, true).into(),
            HARDWARE_ID => self.hca.figures.identity.hardware_id,
            CLOCK => (self.hca.ticks() >> 32) as u32,
            _ if offset == CLOCK + 4 => self.hca.ticks() as u32,
            ERROR_BUFFER..ERROR_BUFFER_END => self.error_word((offset - ERROR_BUFFER) as usize / 4),
            _ => return Err(unknown()),
        };
        into.copy_from_slice(&value.to_be_bytes());
        Ok(())
    }

    pub(super) fn write_register(&mut self, offset: u64, from: &[u8]) -> Checked<()> {
        check_width(offset, from.len())?;
        let value = from.try_into().map_or(0, u32::from_be_bytes);
        match offset {
            HCR..HCR_END => return self.write_command((offset - HCR) as usize, value),
            OWNER if value == 0 => self.locks.owned = false,
            SEMAPHORE if value == 0 => self.locks.driver_holds_semaphore = false,
            RESET if value & 1 != 0 => {
                advise!(
                    self.hca.log,
                    !self.locks.stranger_holds_semaphore,
                    SEMAPHORE,
                    "a reset while someone else uses the flash"
                );
                self.reset("soft");
            }
            _ if offset & !4 == CLEAR_INTERRUPT => {
                let bits = u64::from(value) << if offset == CLEAR_INTERRUPT { 32 } else { 0 };
                self.hca.bus.intx &= bits >> INTA_PIN & 1 == 0;
            }
            _ => return Err(unknown()),
        }
        Ok(())
    }

    /// A word of the error buffer: a real card's after a CQ overrun, with this firmware's version.
    fn error_word(&self, index: usize) -> u32 {
        let [major, minor, subminor] = self.hca.figures.identity.firmware.map(u32::from);
        let version = major << 28 | minor << 16 | subminor;
        let words = [0x0032_8f6f, 0, version, 0, 0x0032_8f3c, 0x0014_004a, 0x0034_0000, 0x44, 0x804, 0x804];
        words.get(index).copied().filter(|_| self.dead).unwrap_or(0)
    }
}
