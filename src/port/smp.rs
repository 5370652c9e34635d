//! Subnet management packets (SMPs) to the card's own agent, through MAD_IFC. LIDs, GUIDs and link state
//! have no other interface.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::cmd::opcode::MAD_IFC;
use crate::cmd::{Channel, Command};
use crate::error::{Error, Result};

layout! {
    struct Smp[256] {
        0x00 => base_version: u8,
        0x01 => class: u8,
        0x02 => class_version: u8,
        0x03 => method: u8,
        0x04 => status: U16,
        0x10 => attribute: U16,
        0x14 => modifier: U32,
        0x40 => data: [u8; 64],
    }
}

const LID_ROUTED: u8 = 0x01;
const GET: u8 = 0x01;
const SET: u8 = 0x02;
/// The variant of MAD_IFC for local requests.
const WITHOUT_KEY_CHECKS: u8 = 3;

/// 64 bytes that an SMP can carry.
pub(crate) trait Attribute: Sized + FromBytes + IntoBytes + Immutable {
    const ID: u16;

    /// `modifier` is a port, or a block of a table.
    fn get(channel: &Channel, port: u8, modifier: u8) -> Result<Self> {
        let refused = || Error::Port {
            port,
            problem: format!("will not report management attribute {:#06x}", Self::ID),
        };
        ask(channel, port, modifier, GET, &Self::new_zeroed())?.ok_or_else(refused)
    }

    /// Whether the agent accepts.
    fn set(&self, channel: &Channel, port: u8) -> Result<bool> {
        Ok(ask(channel, port, port, SET, self)?.is_some())
    }
}

/// `None` if the agent refuses.
fn ask<A: Attribute>(channel: &Channel, port: u8, modifier: u8, method: u8, value: &A) -> Result<Option<A>> {
    let mut request = Smp {
        base_version: 1,
        class: LID_ROUTED,
        class_version: 1,
        method,
        attribute: A::ID.into(),
        modifier: u32::from(modifier).into(),
        ..Smp::new_zeroed()
    };
    request.data.copy_from_slice(value.as_bytes());
    let reply: Smp =
        channel.exchange(Command::new(MAD_IFC, port.into()).variant(WITHOUT_KEY_CHECKS), &request)?;
    // The command succeeds even when the agent refuses the packet.
    Ok(A::read_from_bytes(&reply.data).ok().filter(|_| reply.status == 0))
}

layout! {
    pub(crate) struct NodeInfo[64] {
        0x04 => system_image_guid: U64,
        0x0c => node_guid: U64,
        /// Of the port that was asked.
        0x14 => port_guid: U64,
        0x20 => revision: U32,
        /// The low 24 bits.
        0x24 => vendor: U32,
    }
}

impl Attribute for NodeInfo {
    const ID: u16 = 0x0011;
}

impl NodeInfo {
    pub(crate) fn query(channel: &Channel) -> Result<Self> {
        Self::get(channel, 1, 0)
    }
}

layout! {
    /// In a Set, zero means "no change" in the states and in the enabled widths and speeds.
    pub(super) struct PortAttribute[64] {
        0x08 => subnet_prefix: U64,
        0x10 => lid: U16,
        0x12 => manager_lid: U16,
        0x14 => capabilities: U32,
        0x1d => widths_enabled: u8,
        0x1f => width: u8,
        /// The state in bits 3:0.
        0x20 => speeds_and_state: u8,
        /// In bits 7:4.
        0x21 => physical_state: u8,
        /// In bits 2:0.
        0x22 => lmc: u8,
        /// The active speed in bits 7:4, above the enabled ones.
        0x23 => speed: u8,
        /// The MTU in bits 7:4.
        0x24 => mtu_and_manager_level: u8,
        /// In bits 3:0.
        0x29 => max_mtu: u8,
        /// The data lanes in use, in bits 7:4.
        0x2b => virtual_lanes: u8,
        /// The active one in bits 7:4.
        0x3e => extended_speed: u8,
        0x3f => extended_speeds_enabled: u8,
    }
}

impl Attribute for PortAttribute {
    const ID: u16 = 0x0015;
}

layout! {
    pub(super) struct PKeys[64] {
        0x00 => keys: [U16; 32],
    }
}

impl Attribute for PKeys {
    const ID: u16 = 0x0016;
}

layout! {
    pub(super) struct Guids[64] {
        0x00 => guids: [[u8; 8]; 8],
    }
}

impl Attribute for Guids {
    const ID: u16 = 0x0014;
}
