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

    /// Where the PCI Express capability starts.
    pub(crate) fn express(&self) -> Result<Option<usize>> {
        /// More than fit, so a chain that loops ends too.
        const MOST_CAPABILITIES: usize = 48;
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
