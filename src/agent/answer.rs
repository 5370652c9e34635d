//! Which management datagrams (MADs) to answer, and having the firmware compose the answer.

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32};

use super::directed::{Packet, RETURNING};
use crate::bits::{Bits, bits};
use crate::cmd::opcode::MAD_IFC;
use crate::cmd::{Command, Commands};
use crate::error::Result;
use crate::mad::{CommonHeader, GET, Mad, PERFORMANCE, SET, Special};

layout! {
    /// MAD_IFC's mailbox for a packet from the wire. The firmware needs the sender, to report a wrong key.
    struct WirePacket[0x200] {
        0x000 => mad: Packet,
        0x100 => local_qpn: U32,
        0x108 => remote_qpn: U32,
        0x10c => u8 { service_level[7:4] },
        0x10d => u8 { path_bits[6:0] },
        0x112 => pkey_index: U16,
    }
}

/// Performance, Mellanox's two, and congestion.
const FIRMWARE_CLASSES: [u8; 4] = [PERFORMANCE, 0x09, 0x0a, 0x21];

const TRAP: u8 = 0x05;
const TRAP_REPRESS: u8 = 0x07;
const GET_RESPONSE: u8 = 0x81;
const SM_INFO: u16 = 0x0020;

const UNSUPPORTED: u16 = 0x000c;
/// In the input modifier of MAD_IFC, above the port.
const SENDERS_LID: Bits = bits(31, 16);
/// The op modifier of MAD_IFC that checks keys and takes a [`WirePacket`].
const FROM_THE_WIRE: u8 = 4;

fn is_subnet_class(class: u8) -> bool {
    Special::of_class(class) == Special::Smi
}

impl Packet {
    pub(super) fn of(mad: &Mad) -> Self {
        zerocopy::transmute!(mad.bytes)
    }

    /// The firmware sends its traps to us, from LID 0, for us to pass on to the manager.
    pub(super) fn is_own_trap(&self, source: &Mad) -> bool {
        self.header.method == TRAP && source.lid == 0
    }

    /// Whether it is for one of the firmware's agents.
    pub(super) fn is_for_firmware(&self) -> bool {
        match is_subnet_class(self.header.class) {
            true => {
                matches!(self.header.method, GET | SET | TRAP_REPRESS) && self.header.attribute != SM_INFO
            }
            false => matches!(self.header.method, GET | SET) && FIRMWARE_CLASSES.contains(&self.header.class),
        }
    }

    /// Whether a subnet manager changes the port by it.
    pub(super) fn is_change(&self) -> bool {
        is_subnet_class(self.header.class) && self.header.method == SET
    }

    /// The reply to a packet that came to QP0 or QP1, if it needs one.
    pub(super) fn answer(
        mut self,
        commands: &impl Commands,
        port: u8,
        qp: u32,
        source: &Mad,
    ) -> Result<Option<Self>> {
        let for_subnet = is_subnet_class(self.header.class);
        let wants_reply = matches!(self.header.method, GET | SET);
        let is_ours = self.header.base_version == 1
            && for_subnet == (qp == 0)
            && (wants_reply || for_subnet && self.header.method == TRAP_REPRESS);
        if !is_ours || self.is_directed() && !self.ends_here(port) {
            return Ok(None);
        }

        if !self.is_for_firmware() {
            return Ok(self.refusal());
        }
        let packet = WirePacket {
            mad: self,
            local_qpn: qp.into(),
            remote_qpn: source.qpn.get().into(),
            pkey_index: u16::from(source.pkey_index).into(),
            ..WirePacket::new_zeroed()
                .with_service_level(source.service_level)
                .with_path_bits(source.path_bits)
        };
        let command =
            Command::new(MAD_IFC, SENDERS_LID.place(source.lid) | u32::from(port)).op_modifier(FROM_THE_WIRE);
        let reply: Self = commands.exchange(command, &packet)?;
        Ok(wants_reply.then(|| reply.turned_round()))
    }

    /// The reply that a request gets if nobody supports it.
    pub(super) fn refusal(self) -> Option<Self> {
        let header = CommonHeader { method: GET_RESPONSE, status: UNSUPPORTED.into(), ..self.header };
        matches!(self.header.method, GET | SET).then_some(Self { header, ..self }.turned_round())
    }

    fn turned_round(mut self) -> Self {
        self.header.status |= U16::new(if self.is_directed() { RETURNING } else { 0 });
        self
    }
}
