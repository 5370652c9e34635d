//! What the firmware says about itself: QUERY_FW and QUERY_ADAPTER.

use std::fmt;

use zerocopy::big_endian::{U16, U32, U64};

use super::Clock;
use super::smp::{Attribute, NodeInfo};
use crate::cmd::opcode::{QUERY_ADAPTER, QUERY_FW};
use crate::cmd::{Command, Commands, ErrorBuffer};
use crate::error::{Error, Result};
use crate::platform::Platform;

/// Revision 2 has other port commands, and is older than XRC.
const INTERFACE_REVISION: u16 = 3;

layout! {
    struct QueryFw[0x100] {
        /// In units of 4 KiB.
        0x00 => pages: U16,
        0x02 => major: U16,
        0x04 => subminor: U16,
        0x06 => minor: U16,
        0x0a => interface_revision: U16,
        0x30 => error_buffer_offset: U64,
        0x38 => error_buffer_words: U32,
        /// It counts 64-bit BARs.
        0x3c => u8 { error_buffer_bar[7:6] },
        0x50 => clock_offset: U64,
        0x58 => u8 { clock_bar[7:6] },
    }
}

layout! {
    struct QueryAdapter[0x100] {
        0x20 => vendor_signature: U16,
        0x40 => topspin_board_id: [u8; 64],
        /// Text, with each dword's bytes reversed.
        0xf0 => board_id: [[u8; 4]; 4],
    }
}

/// The version of a card's firmware, such as 2.42.5000.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub struct FirmwareVersion {
    /// The first number.
    pub major: u16,
    /// The second number.
    pub minor: u16,
    /// The third number.
    pub subminor: u16,
}

impl fmt::Display for FirmwareVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{:03}", self.major, self.minor, self.subminor)
    }
}

pub(crate) struct FirmwareInfo {
    pub(crate) version: FirmwareVersion,
    /// How much host memory the firmware runs in.
    pub(crate) pages: u64,
    pub(crate) error_buffer: ErrorBuffer,
    pub(crate) clock: Clock,
}

impl FirmwareInfo {
    pub(crate) fn query(commands: &impl Commands, platform: &dyn Platform) -> Result<Self> {
        let reply: QueryFw = commands.query(Command::new(QUERY_FW, 0))?;
        let version = FirmwareVersion {
            major: reply.major.get(),
            minor: reply.minor.get(),
            subminor: reply.subminor.get(),
        };
        if reply.interface_revision != INTERFACE_REVISION {
            return Err(Error::Unsupported(format!(
                "firmware {version} has command interface revision {}, not {INTERFACE_REVISION}; update it with mstflint",
                reply.interface_revision
            )));
        }
        let bar = platform.map_bar(reply.error_buffer_bar() * 2)?;
        let error_buffer =
            ErrorBuffer::new(bar, reply.error_buffer_offset.get(), reply.error_buffer_words.get())?;
        let clock = Clock::new(reply.clock_bar() * 2, reply.clock_offset.get());
        Ok(Self { version, pages: reply.pages.get().into(), error_buffer, clock })
    }
}

/// The board's product id (PSID), such as `MT_1090111019`.
fn query_board_id(commands: &impl Commands) -> Result<String> {
    const TOPSPIN: u16 = 0x05ad;
    let reply: QueryAdapter = commands.query(Command::new(QUERY_ADAPTER, 0))?;
    let text = match reply.vendor_signature.get() {
        TOPSPIN => reply.topspin_board_id.to_vec(),
        _ => reply.board_id.iter().flat_map(|dword| dword.iter().rev().copied()).collect(),
    };
    Ok(text.into_iter().take_while(|&byte| byte != 0).filter(u8::is_ascii_graphic).map(char::from).collect())
}

/// Which card this is.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Identity {
    /// Its maker's IEEE number.
    pub vendor_oui: u32,
    /// Its PCI device id.
    pub device_id: u16,
    /// Its silicon's revision.
    pub hardware_version: u32,
    /// Its firmware's version.
    pub firmware: FirmwareVersion,
    /// Its product id, such as `MT_1090111019`.
    pub board_id: String,
    /// Its GUID.
    pub node_guid: u64,
    /// The GUID of the system that it is part of.
    pub system_image_guid: u64,
}

impl Identity {
    pub(crate) fn query(commands: &impl Commands, firmware: FirmwareVersion, device_id: u16) -> Result<Self> {
        let node = NodeInfo::get(commands, 1, 0)?;
        Ok(Self {
            vendor_oui: node.vendor(),
            device_id,
            hardware_version: node.revision.get(),
            firmware,
            board_id: query_board_id(commands)?,
            node_guid: node.node_guid.get(),
            system_image_guid: node.system_image_guid.get(),
        })
    }
}
