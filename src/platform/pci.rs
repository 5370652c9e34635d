//! The standard registers of PCI configuration space. Unlike the card's own, they are little-endian.

use super::Platform;
use crate::error::Result;
use crate::trace::{Event, Tracer};

pub(crate) const DEVICE_ID: usize = 0x02;
pub(crate) const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
pub(crate) const REVISION_AND_CLASS: usize = 0x08;
const FIRST_CAPABILITY: usize = 0x34;
pub(crate) const HEADER_BYTES: usize = 0x40;

pub(crate) const MEMORY_SPACE: u16 = 1 << 1;
pub(crate) const BUS_MASTER: u16 = 1 << 2;
const HAS_CAPABILITIES: u16 = 1 << 4;

const EXPRESS_CAPABILITY: u8 = 0x10;
pub(crate) const EXPRESS_DEVICE_CONTROL: usize = 0x08;
pub(crate) const EXPRESS_LINK_CONTROL: usize = 0x10;

const EXPRESS_REGISTERS: [(&str, usize); 3] =
    [("device_control", EXPRESS_DEVICE_CONTROL), ("device_status", 0x0a), ("link_status", 0x12)];

const EXTENDED_CAPABILITIES: usize = 0x100;
const ERROR_REPORTING: u16 = 0x0001;
const ERROR_REGISTERS: [(&str, usize); 2] = [("uncorrectable_errors", 0x04), ("correctable_errors", 0x10)];

/// More than fit in the first chain, so one that loops ends too.
const MOST_CAPABILITIES: usize = 48;

/// Traced access to one function's configuration.
#[derive(Clone, Copy)]
pub(crate) struct Config<'a> {
    pub(crate) platform: &'a dyn Platform,
    pub(crate) tracer: &'a Tracer,
}

impl Config<'_> {
    pub(crate) fn read<const N: usize>(&self, offset: usize) -> Result<[u8; N]> {
        self.tracer.report(Event::ConfigRead { offset, len: N });
        let mut bytes = [0; N];
        self.platform.config_read(offset, &mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        self.tracer.report(Event::ConfigWrite { offset, data });
        self.platform.config_write(offset, data)
    }

    /// Sets and clears bits of the command register.
    pub(crate) fn command(&self, set: u16, clear: u16) -> Result<()> {
        let old = u16::from_le_bytes(self.read(COMMAND)?);
        self.write(COMMAND, &(old & !clear | set).to_le_bytes())
    }

    /// The registers in which the function notes errors on the bus.
    pub(crate) fn status(&self) -> Result<Vec<(&'static str, u32)>> {
        let word = |offset| self.read(offset).map(|bytes| u32::from(u16::from_le_bytes(bytes)));
        let dword = |offset| self.read(offset).map(u32::from_le_bytes);
        let mut registers = vec![("command", word(COMMAND)?), ("status", word(STATUS)?)];
        let Some(express) = self.express()? else { return Ok(registers) };
        for (name, offset) in EXPRESS_REGISTERS {
            registers.push((name, word(express + offset)?));
        }
        let mut at = EXTENDED_CAPABILITIES;
        for _ in 0..MOST_CAPABILITIES {
            // Some hosts show only the first 256 bytes.
            let header = dword(at).unwrap_or(0);
            if header as u16 == ERROR_REPORTING {
                for (name, offset) in ERROR_REGISTERS {
                    registers.push((name, dword(at + offset)?));
                }
            }
            at = (header >> 20) as usize & !3;
            if header as u16 == ERROR_REPORTING || at < EXTENDED_CAPABILITIES {
                break;
            }
        }
        Ok(registers)
    }

    /// Where the PCI Express capability starts.
    pub(crate) fn express(&self) -> Result<Option<usize>> {
        if u16::from_le_bytes(self.read(STATUS)?) & HAS_CAPABILITIES == 0 {
            return Ok(None);
        }
        let [mut next] = self.read(FIRST_CAPABILITY)?;
        for _ in 0..MOST_CAPABILITIES {
            let at = usize::from(next & !3);
            if at < HEADER_BYTES {
                break;
            }
            match self.read(at)? {
                [EXPRESS_CAPABILITY, _] => return Ok(Some(at)),
                [_, after] => next = after,
            }
        }
        Ok(None)
    }
}
