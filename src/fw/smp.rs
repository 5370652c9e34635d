//! Subnet management packets (SMPs) to the card's own agent, through MAD_IFC. LIDs, GUIDs and link state
//! have no other interface.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::cmd::opcode::MAD_IFC;
use crate::cmd::{Command, Commands};
use crate::error::{Error, Result};
use crate::mad::{CommonHeader, GET, LID_ROUTED, SET, WITHOUT_KEY_CHECKS};

layout! {
    struct Smp[256] {
        0x00 => header: CommonHeader,
        0x40 => data: [u8; 64],
    }
}

/// Whether this MAD_IFC only reads a subnet management attribute of the card's own.
pub(crate) fn is_local_get(command: Command, mailbox: &[u8]) -> bool {
    let is_get = Smp::ref_from_bytes(mailbox)
        .is_ok_and(|smp| (smp.header.class, smp.header.method) == (LID_ROUTED, GET));
    is_get && command.op_modifier == WITHOUT_KEY_CHECKS
}

/// 64 bytes that an SMP can carry.
pub(crate) trait Attribute: Sized + FromBytes + IntoBytes + Immutable {
    const ID: u16;

    /// `modifier` is a port, or a block of a table.
    fn get(commands: &impl Commands, port: u8, modifier: u8) -> Result<Self> {
        let refused = || Error::Port {
            port,
            problem: format!("will not report management attribute {:#06x}", Self::ID),
        };
        ask(commands, port, modifier, GET, &Self::new_zeroed())?.ok_or_else(refused)
    }

    /// `None` if the port does not have this attribute.
    fn find(commands: &impl Commands, port: u8) -> Result<Option<Self>> {
        ask(commands, port, port, GET, &Self::new_zeroed())
    }

    /// Whether the agent accepts.
    fn set(&self, commands: &impl Commands, port: u8) -> Result<bool> {
        Ok(ask(commands, port, port, SET, self)?.is_some())
    }
}

/// `None` if the agent refuses.
fn ask<A: Attribute>(
    commands: &impl Commands,
    port: u8,
    modifier: u8,
    method: u8,
    value: &A,
) -> Result<Option<A>> {
    let mut request =
        Smp { header: CommonHeader::local(LID_ROUTED, method, A::ID, modifier.into()), ..Smp::new_zeroed() };
    request.data.copy_from_slice(value.as_bytes());
    let reply: Smp =
        commands.exchange(Command::new(MAD_IFC, port.into()).op_modifier(WITHOUT_KEY_CHECKS), &request)?;
    // The command succeeds even when the agent refuses the packet.
    Ok(A::read_from_bytes(&reply.data).ok().filter(|_| reply.header.status == 0))
}

layout! {
    pub(crate) struct NodeInfo[64] {
        0x04 => system_image_guid: U64,
        0x0c => node_guid: U64,
        /// Of the port that was asked.
        0x14 => port_guid: U64,
        0x20 => revision: U32,
        0x24 => U32 { vendor[23:0] },
    }
}

impl Attribute for NodeInfo {
    const ID: u16 = 0x0011;
}

layout! {
    /// In a Set, zero means "no change" in the states and in the enabled widths and speeds.
    pub(crate) struct PortAttribute[64] {
        0x08 => subnet_prefix: U64,
        0x10 => lid: U16,
        0x12 => manager_lid: U16,
        0x14 => capabilities: U32,
        0x1d => widths_enabled: u8,
        0x1f => width: u8,
        0x20 => u8 { port_state[3:0] },
        0x21 => u8 { physical_state[7:4], link_down_default[3:0] },
        0x22 => u8 { lmc[2:0] },
        0x23 => u8 { speed[7:4], speeds_enabled[3:0] },
        0x24 => u8 { mtu[7:4], manager_service_level[3:0] },
        0x25 => u8 { max_lanes[7:4] },
        0x29 => u8 { init_type_reply[7:4], max_mtu[3:0] },
        0x2b => u8 { operational_lanes[7:4] },
        0x2e => bad_pkeys: U16,
        0x30 => bad_qkeys: U16,
        0x33 => u8 { subnet_timeout[4:0] },
        0x3e => u8 { extended_speed[7:4] },
        0x3f => extended_speeds_enabled: u8,
    }
}

/// Among a port's capabilities.
pub(crate) const IS_SM: u32 = 1 << 1;

impl Attribute for PortAttribute {
    const ID: u16 = 0x0015;
}

layout! {
    /// Mellanox's own.
    pub(crate) struct ExtendedPortInfo[64] {
        0x0f => u8 { is_fdr10[0] },
    }
}

impl Attribute for ExtendedPortInfo {
    const ID: u16 = 0xff90;
}

layout! {
    pub(crate) struct PKeys[64] {
        0x00 => keys: [U16; 32],
    }
}

impl Attribute for PKeys {
    const ID: u16 = 0x0016;
}

layout! {
    pub(crate) struct Guids[64] {
        0x00 => guids: [[u8; 8]; 8],
    }
}

impl Attribute for Guids {
    const ID: u16 = 0x0014;
}

layout! {
    pub(crate) struct SlToVl[64] {
        0x00 => lanes: U64,
    }
}

impl Attribute for SlToVl {
    const ID: u16 = 0x0017;
}

impl SlToVl {
    /// The virtual lane for a service level, from 0 to 15.
    pub(crate) fn lane(&self, service_level: u8) -> u8 {
        (self.lanes.get() >> (4 * (15 - service_level)) & 0xf) as u8
    }
}
