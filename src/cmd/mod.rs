//! The firmware's command interface: commands, the register that takes them, and the buffer that tells of a crash.
//!
//! Linux: `cmd.c` and `catas.c`. Notes: `docs/hw-notes.md#commands`.

mod catas;
mod command;
mod hcr;
pub(crate) mod opcode;
pub(crate) mod status;

pub(crate) use catas::{Catas, ErrorBuffer, FLASH_SEMAPHORE};
pub(crate) use command::{Command, Commands};
pub(crate) use hcr::{Hcr, ready_for_first_command};
