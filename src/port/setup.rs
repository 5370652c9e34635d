//! What a port is made for, and starting it: QUERY_PORT, SET_PORT and INIT_PORT.

use zerocopy::FromZeros;
use zerocopy::big_endian::U32;

use super::Mtu;
use super::smp::{Attribute, PortAttribute};
use crate::cmd::opcode::{CLOSE_PORT, INIT_PORT, QUERY_PORT, SET_PORT};
use crate::cmd::{BAD_SIZE, Channel, Command, Firmware, OVER_LIMIT};
use crate::error::{Error, Result};
use crate::stage::Stage;

layout! {
    pub(super) struct QueryPort[0x40] {
        0x00 => flags: u8,
        /// Bits 3:0.
        0x01 => max_mtu: u8,
    }
}

const CAN_INFINIBAND: u8 = 1 << 0;
const CAN_ETHERNET: u8 = 1 << 1;
const LINK_UP: u8 = 1 << 7;

impl QueryPort {
    pub(super) fn query(channel: &Channel, port: u8) -> Result<Self> {
        channel.query(Command::new(QUERY_PORT, port.into()))
    }

    pub(super) fn can_infiniband(&self) -> bool {
        self.flags & CAN_INFINIBAND != 0
    }

    pub(super) fn can_ethernet(&self) -> bool {
        self.flags & CAN_ETHERNET != 0
    }

    pub(super) fn link_is_up(&self) -> bool {
        self.flags & LINK_UP != 0
    }
}

layout! {
    struct SetPort[8] {
        /// The largest MTU in bits 15:12, and the number of data lanes in bits 7:4.
        0x00 => limits: U32,
        0x04 => capabilities: U32,
    }
}

const CHANGE_LANES: u32 = 1 << 21;
const CHANGE_MTU: u32 = 1 << 22;

/// Tells a port that it is InfiniBand, if it can be. An Ethernet-only port is left as it is.
pub(crate) fn configure(firmware: &Firmware, port: u8) -> Result<bool> {
    if !QueryPort::query(firmware, port)?.can_infiniband() {
        return Ok(false);
    }
    let capabilities = PortAttribute::get(firmware, port, port)?.capabilities;
    // The port's buffers hold only so many lanes at this MTU. The way to learn how many is to be refused.
    for lanes in [8, 4, 2, 1] {
        let limits = CHANGE_MTU | CHANGE_LANES | u32::from(Mtu::Bytes4096.code()) << 12 | lanes << 4;
        let mailbox = SetPort { limits: limits.into(), capabilities, ..SetPort::new_zeroed() };
        match firmware.send(Command::new(SET_PORT, port.into()), &mailbox) {
            Ok(()) => break,
            Err(Error::Command { status: BAD_SIZE | OVER_LIMIT, .. }) if lanes > 1 => {}
            Err(error) => return Err(error),
        }
    }
    Ok(true)
}

/// Lets the port's link train. Something must be ready to answer a subnet manager.
pub(crate) fn start(firmware: &Firmware, port: u8) -> Result<()> {
    firmware.run(Command::new(INIT_PORT, port.into()))?;
    firmware.on_shutdown(Stage::Ports, Command::new(CLOSE_PORT, port.into()));
    Ok(())
}
