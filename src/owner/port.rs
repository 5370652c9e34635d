//! Choosing what each port speaks, and starting it: SENSE_PORT, SET_PORT and INIT_PORT.

use std::time::Duration;

use zerocopy::FromZeros;
use zerocopy::big_endian::U32;

use super::Hca;
use crate::addresses::Mac;
use crate::cmd::opcode::{CLOSE_PORT, INIT_PORT, SENSE_PORT, SET_PORT};
use crate::cmd::status::{BAD_SIZE, OVER_LIMIT};
use crate::cmd::{Command, Commands};
use crate::error::{Error, Result};
use crate::fw::smp::{Attribute, IS_SM, PortAttribute};
use crate::fw::{Features, QueryPort, wrong_link_layer};
use crate::link::{LinkLayer, Mtu};
use crate::stage::Stage;

layout! {
    struct SetPort[8] {
        0x00 => U32 { changes_max_mtu[22], changes_lanes[21], max_mtu[15:12], lanes[7:4] },
        0x04 => capabilities: U32,
    }
}

// Sensing takes time. iPXE asks each port again and again for half a second, and Linux asks again after three.
const SENSING_INTERVAL: Duration = Duration::from_millis(50);
const SENSING_TIME_OF_A_PORT: Duration = Duration::from_millis(500);
const SENSING_TIME: Duration = Duration::from_secs(3);

impl Hca {
    /// As Linux chooses: the wish, or else what the cable speaks, or else the firmware's preference.
    ///
    /// The ports share their time for sensing, which counts from `start`.
    pub(crate) fn choose_link_layer(
        &self,
        port: u8,
        wish: Option<LinkLayer>,
        start: Duration,
    ) -> Result<LinkLayer> {
        use LinkLayer::{Ethernet, InfiniBand};
        let hardware = QueryPort::get(&self.firmware, port)?;
        let senses = hardware.senses_by_default()
            && self.caps.features.contains(Features::MIXED_PORTS | Features::PORT_SENSING);
        let preferred = hardware.preferred();
        Ok(match wish {
            Some(layer) if hardware.can(layer) => layer,
            Some(layer) => return Err(wrong_link_layer(&self.firmware, port, self.caps.ports, layer)),
            None if !hardware.can(Ethernet) => InfiniBand,
            None if !hardware.can(InfiniBand) => Ethernet,
            None if !senses => preferred,
            None => self.sense(port, start)?.unwrap_or(preferred),
        })
    }

    /// What the cable speaks. The port works without that, so a refusal is only a warning.
    fn sense(&self, port: u8, start: Duration) -> Result<Option<LinkLayer>> {
        let firmware = &self.firmware;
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

    /// No command sets a port's type: the kind of SET_PORT does. Says whether the port can be started.
    pub(crate) fn configure_port(&self, port: u8, layer: LinkLayer, ethernet_mtu: u16) -> Result<bool> {
        if layer == LinkLayer::InfiniBand {
            self.configure_infiniband(port)?;
        } else if self.caps.has_roce() {
            let QueryPort { mac, max_ethernet_mtu, .. } = QueryPort::get(&self.firmware, port)?;
            self.configure_ethernet(port, Mac(mac), ethernet_mtu, max_ethernet_mtu.get())?;
        } else {
            log::warn!("port {} is Ethernet, but this firmware has no RoCE; update it with mstflint", port);
            return Ok(false);
        }
        Ok(true)
    }

    fn configure_infiniband(&self, port: u8) -> Result<()> {
        let firmware = &self.firmware;
        let capabilities = PortAttribute::get(firmware, port, port)?.capabilities;
        let set = |lanes: u32| {
            let mailbox = SetPort { capabilities, ..SetPort::new_zeroed() }
                .with_changes_max_mtu(true)
                .with_max_mtu(Mtu::Bytes4096.code())
                .with_changes_lanes(true)
                .with_lanes(lanes);
            firmware.send(Command::new(SET_PORT, port.into()), &mailbox)
        };
        // The port's buffers hold only so many lanes at this MTU. The way to learn how many is to be refused.
        let is_too_many = |outcome: &Result<()>| {
            matches!(outcome, Err(Error::Command { status: BAD_SIZE | OVER_LIMIT, .. }))
        };
        [8, 4, 2].into_iter().map(set).find(|outcome| !is_too_many(outcome)).unwrap_or_else(|| set(1))
    }

    /// Says in the port's capabilities whether a subnet manager runs on it, by which managers find each other.
    pub(crate) fn set_is_manager(&self, port: u8, is_manager: bool) -> Result<()> {
        let others = PortAttribute::get(&self.firmware, port, port)?.capabilities.get() & !IS_SM;
        let capabilities = (others | if is_manager { IS_SM } else { 0 }).into();
        self.firmware
            .send(Command::new(SET_PORT, port.into()), &SetPort { capabilities, ..SetPort::new_zeroed() })
    }

    /// Lets the link train. On InfiniBand, something must be ready to answer a subnet manager.
    pub(crate) fn start_port(&self, port: u8) -> Result<()> {
        let firmware = &self.firmware;
        firmware.run(Command::new(INIT_PORT, port.into()))?;
        firmware.on_shutdown(Stage::Ports, Command::new(CLOSE_PORT, port.into()));
        Ok(())
    }
}
