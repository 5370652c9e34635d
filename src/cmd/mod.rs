//! Talking to the firmware: the command register, mailboxes, opcodes, statuses and capabilities.

mod capabilities;
mod channel;
mod firmware;
mod health;
mod identity;
mod inspector;
pub(crate) mod opcode;
mod roster;
mod status;

pub(crate) use capabilities::{BlueFlameShape, EntrySizes, Reserved};
pub use capabilities::{Capabilities, Features};
pub(crate) use channel::{Channel, Command, ready_for_first_command};
pub(crate) use firmware::Firmware;
pub(crate) use health::{ErrorBuffer, FLASH_SEMAPHORE, Health};
pub use identity::FirmwareVersion;
pub(crate) use identity::{FirmwareInfo, query_board_id};
pub use inspector::{Inspector, Record, Snapshot};
pub(crate) use roster::RingPlace;
pub use roster::{IcmTable, Subject};
pub(crate) use status::{BAD_SIZE, OVER_LIMIT};
