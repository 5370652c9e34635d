//! Which commands `cmd` lets through. No list of those that write flash is public, so it takes only what
//! Linux's driver sends in an ordinary life.

use anyhow::{Result, bail};
use mlx4_model::layout::boot::stat_cfg;
use mlx4_model::layout::command::Command;
use mlx4_model::layout::mad::smp;

/// By which the flash tools reach the chip's registers and its memory.
const TO_FLASH: [(&str, u16); 2] = [("ACCESS_REG", 0x3b), ("ACCESS_MEM", 0x2e)];
/// Commands of Linux's that the model has no layout for, and that only read.
const QUERIES: [(&str, u16); 2] = [("READ_MTT", 0x10), ("QUERY_DEBUG_MSG", 0x2a)];

const SUBNET_CLASSES: [u64; 2] = [0x01, 0x81];
const PERFORMANCE_CLASS: u64 = 0x04;
const FIRST_VENDOR_ATTRIBUTE: u64 = 0xff00;

pub(super) fn opcode(name: &str) -> Option<u16> {
    let extra = TO_FLASH.iter().chain(&QUERIES).find(|(known, _)| known.eq_ignore_ascii_case(name));
    Command::by_name(name).map(|command| command.opcode).or(extra.map(|&(_, opcode)| opcode))
}

pub(super) fn check(opcode: u16, op_modifier: u8, input: &[u8], has_own_mailbox: bool) -> Result<()> {
    const QUERY_GUID: u8 = 2;
    if let Some((name, _)) = TO_FLASH.iter().find(|(_, code)| *code == opcode) {
        bail!("{name} can write flash, so it is refused; use mstflint");
    }
    let name = match Command::by_opcode(opcode) {
        Some(command) => command.name,
        None if QUERIES.iter().any(|(_, code)| *code == opcode) => return Ok(()),
        None => bail!("opcode {opcode:#x} is none of Linux's and might write flash, so it is refused"),
    };
    let class = smp::CLASS.get(input);
    let is_standard_mad = (SUBNET_CLASSES.contains(&class) || class == PERFORMANCE_CLASS)
        && smp::ATTRIBUTE.get(input) < FIRST_VENDOR_ATTRIBUTE;
    let sets_only_page_size = op_modifier == 0
        && input.iter().skip(4).all(|&byte| byte == 0)
        && stat_cfg::LAYOUT.unnamed(input).is_empty();
    match name {
        "MAD_IFC" if has_own_mailbox || !is_standard_mad => {
            bail!(
                "vendor MADs can write flash, so MAD_IFC takes only standard subnet and performance attributes"
            )
        }
        "MOD_STAT_CFG" if op_modifier != QUERY_GUID && (has_own_mailbox || !sets_only_page_size) => {
            bail!(
                "MOD_STAT_CFG can write settings to flash, so it takes only the page size and the query of a GUID"
            )
        }
        _ => Ok(()),
    }
}
