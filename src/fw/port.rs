//! What a port's hardware can do: QUERY_PORT.

use zerocopy::big_endian::U16;

use crate::cmd::opcode::QUERY_PORT;
use crate::cmd::{Command, Commands};
use crate::error::{Error, Result};
use crate::link::LinkLayer;

layout! {
    pub(crate) struct QueryPort[0x40] {
        0x00 => u8 { link_is_up[7], senses_by_default[4], prefers_ethernet[3], can_ethernet[1], can_infiniband[0] },
        0x02 => max_ethernet_mtu: U16,
        0x05 => ethernet_speed: u8,
        0x07 => u8 { log_gids[7:4], log_pkeys[3:0] },
        0x12 => mac: [u8; 6],
    }
}

impl QueryPort {
    pub(crate) fn get(commands: &impl Commands, port: u8) -> Result<Self> {
        commands.query(Command::new(QUERY_PORT, port.into()))
    }

    pub(crate) fn can(&self, layer: LinkLayer) -> bool {
        if layer == LinkLayer::InfiniBand { self.can_infiniband() } else { self.can_ethernet() }
    }

    pub(crate) fn preferred(&self) -> LinkLayer {
        if self.prefers_ethernet() { LinkLayer::Ethernet } else { LinkLayer::InfiniBand }
    }
}

/// Says that `port` does not speak `layer`, and which of the card's `ports` could.
pub(crate) fn wrong_link_layer(commands: &impl Commands, port: u8, ports: u8, layer: LinkLayer) -> Error {
    let can = |number| QueryPort::get(commands, number).is_ok_and(|port| port.can(layer));
    let other = if layer == LinkLayer::InfiniBand { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
    let problem = match (1..=ports).find(|&number| can(number)) {
        _ if can(port) => format!("speaks {other:?}; open the device with it set to {layer:?}"),
        Some(number) => format!("can only do {other:?}; use port {number}"),
        None => format!("can only do {other:?}; this card has no {layer:?} port"),
    };
    Error::Port { port, problem }
}
