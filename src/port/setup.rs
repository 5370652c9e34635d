//! Choosing what each port speaks, and starting it: QUERY_PORT, SENSE_PORT, SET_PORT and INIT_PORT.

use std::time::Duration;

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32};

use super::smp::{Attribute, PortAttribute};
use super::{LinkLayer, Mtu, Port, ethernet};
use crate::addresses::Mac;
use crate::cmd::opcode::{CLOSE_PORT, INIT_PORT, QUERY_PORT, SENSE_PORT, SET_PORT};
use crate::cmd::{BAD_SIZE, Command, Features, OVER_LIMIT};
use crate::error::{Error, Result};
use crate::stage::Stage;

layout! {
    pub(super) struct QueryPort[0x40] {
        0x00 => flags: u8,

        0x02 => max_ethernet_mtu: U16,
        0x05 => ethernet_speed: u8,
        0x12 => mac: [u8; 6],
    }
}

const CAN_INFINIBAND: u8 = 1 << 0;
const CAN_ETHERNET: u8 = 1 << 1;
const PREFERS_ETHERNET: u8 = 1 << 3;
const SENSES_BY_DEFAULT: u8 = 1 << 4;
const LINK_UP: u8 = 1 << 7;

impl QueryPort {
    pub(super) fn can(&self, layer: LinkLayer) -> bool {
        self.flags & if layer == LinkLayer::InfiniBand { CAN_INFINIBAND } else { CAN_ETHERNET } != 0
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

// Sensing takes time. iPXE asks each port again and again for half a second, and Linux asks again after three.
const SENSING_INTERVAL: Duration = Duration::from_millis(50);
const SENSING_TIME_OF_A_PORT: Duration = Duration::from_millis(500);
const SENSING_TIME: Duration = Duration::from_secs(3);

const CHANGE_LANES: u32 = 1 << 21;
const CHANGE_MTU: u32 = 1 << 22;

impl Port {
    pub(super) fn hardware(&self) -> Result<QueryPort> {
        self.hca.firmware.query(Command::new(QUERY_PORT, self.number.into()))
    }

    /// As Linux chooses: the wish, or else what the cable speaks, or else the firmware's preference.
    ///
    /// The ports share their time for sensing, which counts from `start`.
    pub(crate) fn choose_link_layer(&self, wish: Option<LinkLayer>, start: Duration) -> Result<LinkLayer> {
        use LinkLayer::{Ethernet, InfiniBand};
        let hardware = self.hardware()?;
        let senses = hardware.flags & SENSES_BY_DEFAULT != 0
            && self.hca.caps.features.contains(Features::MIXED_PORTS | Features::PORT_SENSING);
        let preferred = if hardware.flags & PREFERS_ETHERNET == 0 { InfiniBand } else { Ethernet };
        Ok(match wish {
            Some(layer) if hardware.can(layer) => layer,
            Some(layer) => return Err(self.cannot(layer)),
            None if !hardware.can(Ethernet) => InfiniBand,
            None if !hardware.can(InfiniBand) => Ethernet,
            None if !senses => preferred,
            None => self.sense(start)?.unwrap_or(preferred),
        })
    }

    /// What the cable speaks. The port works without that, so a refusal is only a warning.
    fn sense(&self, start: Duration) -> Result<Option<LinkLayer>> {
        let (firmware, port) = (&self.hca.firmware, self.number);
        let deadline = (start + SENSING_TIME).max(firmware.platform.now() + SENSING_TIME_OF_A_PORT);
        loop {
            let is_last_try = firmware.platform.now() >= deadline;
            match firmware.run(Command::new(SENSE_PORT, port.into())) {
                Ok(1) => return Ok(Some(LinkLayer::InfiniBand)),
                Ok(2) => return Ok(Some(LinkLayer::Ethernet)),
                Ok(_) | Err(Error::Command { .. }) if !is_last_try => {
                    firmware.platform.sleep(SENSING_INTERVAL)
                }
                Ok(_) => return Ok(None),
                Err(error @ Error::Command { .. }) => {
                    log::warn!("port {port} takes the type that the firmware prefers, since {error}");
                    return Ok(None);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Says that the port does not speak `layer`, and which one could.
    pub(super) fn cannot(&self, layer: LinkLayer) -> Error {
        let can = |number| Self { number, ..self.clone() }.hardware().is_ok_and(|port| port.can(layer));
        let other = if layer == LinkLayer::InfiniBand { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
        self.problem(match (1..=self.hca.caps.ports).find(|&number| can(number)) {
            _ if can(self.number) => format!("speaks {other:?}; open the device with it set to {layer:?}"),
            Some(number) => format!("can only do {other:?}; use port {number}"),
            None => format!("can only do {other:?}; this card has no {layer:?} port"),
        })
    }

    /// No command sets a port's type: the kind of SET_PORT does. Says whether the port can be started.
    pub(crate) fn configure(&self, layer: LinkLayer, ethernet_mtu: u16) -> Result<bool> {
        if layer == LinkLayer::InfiniBand {
            self.configure_infiniband()?;
        } else if ethernet::has_roce(&self.hca.caps) {
            let QueryPort { mac, max_ethernet_mtu, .. } = self.hardware()?;
            self.configure_ethernet(Mac(mac), ethernet_mtu, max_ethernet_mtu.get())?;
        } else {
            log::warn!(
                "port {} is Ethernet, but this firmware has no RoCE; update it with mstflint",
                self.number
            );
            return Ok(false);
        }
        Ok(true)
    }

    fn configure_infiniband(&self) -> Result<()> {
        let (firmware, port) = (&self.hca.firmware, self.number);
        let capabilities = PortAttribute::get(firmware, port, port)?.capabilities;
        let set = |lanes: u32| {
            let limits = CHANGE_MTU | CHANGE_LANES | u32::from(Mtu::Bytes4096.code()) << 12 | lanes << 4;
            let mailbox = SetPort { limits: limits.into(), capabilities, ..SetPort::new_zeroed() };
            firmware.send(Command::new(SET_PORT, port.into()), &mailbox)
        };
        // The port's buffers hold only so many lanes at this MTU. The way to learn how many is to be refused.
        let is_too_many = |outcome: &Result<()>| {
            matches!(outcome, Err(Error::Command { status: BAD_SIZE | OVER_LIMIT, .. }))
        };
        [8, 4, 2].into_iter().map(set).find(|outcome| !is_too_many(outcome)).unwrap_or_else(|| set(1))
    }

    /// Lets the link train. On InfiniBand, something must be ready to answer a subnet manager.
    pub(crate) fn start(&self) -> Result<()> {
        let firmware = &self.hca.firmware;
        firmware.run(Command::new(INIT_PORT, self.number.into()))?;
        firmware.on_shutdown(Stage::Ports, Command::new(CLOSE_PORT, self.number.into()));
        Ok(())
    }
}
