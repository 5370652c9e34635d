//! Which management datagrams (MADs) to answer, and having the firmware compose the answer.

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32};

use super::Mad;
use crate::cmd::opcode::MAD_IFC;
use crate::cmd::{Channel, Command};
use crate::error::Result;

layout! {
    /// The fields after `attribute` are those of a directed route.
    pub(super) struct Packet[256] {
        0x00 => base_version: u8,
        0x01 => class: u8,
        0x03 => method: u8,
        0x04 => status: U16,
        0x06 => hop_pointer: u8,
        0x07 => hop_count: u8,
        0x10 => attribute: U16,
        0x22 => directed_destination: U16,
        0xc0 => return_path: [u8; 64],
    }
}

layout! {
    /// MAD_IFC's mailbox for a packet from the wire. The firmware needs the sender, to report a wrong key.
    struct WirePacket[0x200] {
        0x000 => mad: Packet,
        0x100 => local_qpn: U32,
        0x108 => remote_qpn: U32,
        /// In bits 7:4.
        0x10c => service_level: u8,
        0x112 => pkey_index: U16,
    }
}

const LID_ROUTED: u8 = 0x01;
const DIRECTED_ROUTE: u8 = 0x81;
/// Performance, Mellanox's two, and congestion.
const FIRMWARE_CLASSES: [u8; 4] = [0x04, 0x09, 0x0a, 0x21];

const GET: u8 = 0x01;
const SET: u8 = 0x02;
const TRAP: u8 = 0x05;
const TRAP_REPRESS: u8 = 0x07;
const GET_RESPONSE: u8 = 0x81;
const SM_INFO: u16 = 0x0020;

const UNSUPPORTED: u16 = 0x000c;
/// In a directed route's status.
const RETURNING: u16 = 1 << 15;
pub(super) const PERMISSIVE_LID: u16 = 0xffff;
/// The variant of MAD_IFC that checks keys and takes a [`WirePacket`].
const FROM_THE_WIRE: u8 = 4;

pub(super) fn is_subnet_class(class: u8) -> bool {
    matches!(class, LID_ROUTED | DIRECTED_ROUTE)
}

impl Packet {
    /// The firmware sends its traps to us, from LID 0, for us to pass on to the manager.
    pub(super) fn is_own_trap(&self, source: &Mad) -> bool {
        self.method == TRAP && source.lid == 0
    }

    /// Whether it is for one of the firmware's agents.
    pub(super) fn is_for_firmware(&self) -> bool {
        match is_subnet_class(self.class) {
            true => matches!(self.method, GET | SET | TRAP_REPRESS) && self.attribute != SM_INFO,
            false => matches!(self.method, GET | SET) && FIRMWARE_CLASSES.contains(&self.class),
        }
    }

    /// Whether a subnet manager changes the port by it.
    pub(super) fn is_change(&self) -> bool {
        is_subnet_class(self.class) && self.method == SET
    }

    /// The reply to a packet that came to QP0 or QP1, if it needs one.
    pub(super) fn answer(
        mut self,
        channel: &Channel,
        port: u8,
        qp: u32,
        source: &Mad,
    ) -> Result<Option<Self>> {
        let for_subnet = is_subnet_class(self.class);
        let wants_reply = matches!(self.method, GET | SET);
        let is_ours = self.base_version == 1
            && for_subnet == (qp == 0)
            && (wants_reply || for_subnet && self.method == TRAP_REPRESS);
        if !is_ours || self.class == DIRECTED_ROUTE && !self.end_directed_route(port) {
            return Ok(None);
        }

        let mut reply = Self { method: GET_RESPONSE, status: UNSUPPORTED.into(), ..self };
        if self.is_for_firmware() {
            let packet = WirePacket {
                mad: self,
                local_qpn: qp.into(),
                remote_qpn: source.qpn.get().into(),
                service_level: source.service_level << 4,
                pkey_index: u16::from(source.pkey_index).into(),
                ..WirePacket::new_zeroed()
            };
            let command =
                Command::new(MAD_IFC, u32::from(source.lid) << 16 | u32::from(port)).variant(FROM_THE_WIRE);
            reply = channel.exchange(command, &packet)?;
        }
        if self.class == DIRECTED_ROUTE {
            reply.status |= U16::new(RETURNING);
        }
        Ok(wants_reply.then_some(reply))
    }

    /// Says whether the route ends here, and if so notes the way back. The reply starts from the same hop.
    fn end_directed_route(&mut self, port: u8) -> bool {
        let ends_here = self.status.get() & RETURNING == 0
            && self.hop_pointer == self.hop_count
            && self.directed_destination == PERMISSIVE_LID;
        let hop = self.return_path.get_mut(usize::from(self.hop_pointer)).filter(|_| ends_here);
        hop.map(|hop| *hop = port).is_some()
    }
}
