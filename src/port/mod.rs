//! Ports: their link state, their addresses, and taking them to ACTIVE.
//!
//! Linux: `mlx4_ib_query_port`, and `port.c`. Notes: `docs/hw-notes.md#ports`.

mod activate;
mod ethernet;
mod info;

use std::ops::RangeInclusive;
use std::sync::Arc;

pub use info::{PhysicalState, PortInfo, PortState};

use crate::context::Context;
use crate::error::{Error, Result, check_range};
use crate::event::PortChanges;
use crate::fw::Capabilities;
use crate::link::LinkLayer;

/// The rest are "none", multicast and the permissive LID.
pub(crate) const UNICAST_LIDS: RangeInclusive<u16> = 1..=0xbfff;

pub(crate) const DEFAULT_PKEY: u16 = 0xffff;

pub(crate) fn check_port(number: u8, caps: &Capabilities) -> Result<u8> {
    check_range("a port number", number, 1..=caps.ports)
}

/// One port of a card. [`Device::port`](crate::Device::port) gives it.
///
/// Its link trains by itself, within about 10 s of opening the device, and on Ethernet is then ACTIVE.
/// On InfiniBand it stops at INIT, until a subnet manager or [`Port::activate`] gives it a LID.
#[derive(Clone)]
pub struct Port {
    context: Arc<Context>,
    number: u8,
}

impl Port {
    pub(crate) fn new(context: &Arc<Context>, number: u8) -> Result<Self> {
        Ok(Self { context: context.clone(), number: check_port(number, context.caps())? })
    }

    /// Its number, from 1.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// What it speaks.
    pub fn link_layer(&self) -> LinkLayer {
        if self.context.ethernet(self.number).is_some() { LinkLayer::Ethernet } else { LinkLayer::InfiniBand }
    }

    /// What subnet managers have changed so far. Compare two of these to learn what an
    /// [`Event::PortChanged`](crate::Event::PortChanged) was for.
    ///
    /// # Errors
    /// If the card's owner has gone.
    pub fn changes(&self) -> Result<PortChanges> {
        self.context.owner.port_changes(self.number)
    }

    fn problem(&self, problem: impl Into<String>) -> Error {
        Error::Port { port: self.number, problem: problem.into() }
    }
}

debug_by!(Port: number);
