//! Waiting for a port, and doing a subnet manager's work where there is none.

use std::time::Duration;

use super::{DEFAULT_PKEY, Port, PortInfo, PortState, UNICAST_LIDS};
use crate::error::{Result, check_range};
use crate::fw::smp::{Attribute, IS_SM, PortAttribute};
use crate::fw::wrong_link_layer;
use crate::link::LinkLayer;

/// Constant polling of one port has been seen to starve the other of throughput.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const DEFAULT_SUBNET_PREFIX: u64 = 0xfe80 << 48;
/// Lane 0 alone, which every neighbour has.
const ONE_LANE: u8 = 1;
const NO_CHANGE: u8 = 0;

impl Port {
    /// Waits until the port has reached `state`, or a later one.
    ///
    /// # Errors
    /// [`Error::Port`](crate::Error::Port), with the likely cause, if `timeout` passes first.
    pub fn wait_for(&self, state: PortState, timeout: Duration) -> Result<PortInfo> {
        // Some firmware raises no event for INIT, so this polls.
        let mut reached = PortState::Down;
        if self.repeat(timeout, || self.state().inspect(|&now| reached = now).map(|now| now >= state))? {
            return self.query();
        }
        Err(self.problem(match reached {
            PortState::Down => format!("has no link after {timeout:?}; check the cable, and that its other end has power"),
            _ => format!(
                "is still {reached} after {timeout:?}; start a subnet manager on the fabric, or give the port a LID \
                 yourself if it is cabled straight to another card"
            ),
        }))
    }

    /// Gives the port `lid` and makes it ACTIVE, as a subnet manager would. Waits for the link first.
    ///
    /// This is for a port that talks to itself, or is cabled straight to another card, which needs a LID
    /// of its own. A switch forwards nothing without a real manager.
    ///
    /// A client never changes the port. There this only waits for ACTIVE, and gives the LID that the port has.
    ///
    /// # Errors
    /// [`Error::Port`](crate::Error::Port) if a manager has configured the port, if it is not ACTIVE within
    /// `timeout`, or if it speaks Ethernet.
    pub fn activate(&self, lid: u16, timeout: Duration) -> Result<PortInfo> {
        check_range("a LID", lid, UNICAST_LIDS)?;
        if self.query()?.link_layer != LinkLayer::InfiniBand {
            return Err(wrong_link_layer(
                &*self.context,
                self.number,
                self.context.caps().ports,
                LinkLayer::InfiniBand,
            ));
        } else if self.context.is_client {
            return self.wait_for(PortState::Active, timeout);
        }
        let start = self.context.platform.now();
        self.wait_for(PortState::Init, timeout)?;
        let left = timeout.saturating_sub(self.context.platform.now().saturating_sub(start));
        if !self.repeat(left, || self.advance(lid))? {
            return Err(self.problem(format!(
                "would not become ACTIVE within {timeout:?}; the other end must be armed too, and if it is a \
                 switch the fabric needs a subnet manager"
            )));
        }
        match self.pkey(0)? {
            DEFAULT_PKEY => self.query(),
            other => {
                Err(self.problem(format!("has P_Key {other:#06x} first, so a manager has partitioned it")))
            }
        }
    }

    /// Takes one step towards ACTIVE, and says whether the port is there.
    fn advance(&self, lid: u16) -> Result<bool> {
        let mut port = self.attribute()?;
        let (state, manager) = (port.state(), port.manager_lid.get());
        // We name the port as its own manager, which no manager on another port would.
        if UNICAST_LIDS.contains(&manager) && manager != port.lid.get()
            || port.capabilities.get() & IS_SM != 0
        {
            return Err(
                self.problem(format!("has LID {} from the subnet manager at LID {manager}", port.lid))
            );
        }
        let next = match state {
            PortState::Down => return Ok(false),
            _ if port.lid != lid => None,
            PortState::Init => Some(PortState::Armed),
            PortState::Armed => Some(PortState::Active),
            PortState::Active => return Ok(true),
        };
        (port.lid, port.manager_lid, port.subnet_prefix) =
            (lid.into(), lid.into(), DEFAULT_SUBNET_PREFIX.into());
        (port.widths_enabled, port.extended_speeds_enabled) = (NO_CHANGE, NO_CHANGE);
        let port = port
            .with_lmc(0_u8)
            .with_mtu(port.max_mtu())
            .with_manager_service_level(0_u8)
            .with_operational_lanes(ONE_LANE)
            .with_port_state(next.map_or(NO_CHANGE, |state| state as u8))
            .with_speeds_enabled(NO_CHANGE)
            .with_physical_state(NO_CHANGE)
            .with_link_down_default(NO_CHANGE);
        if port.set(&*self.context, self.number)? {
            log::debug!("port {}: LID {lid}, state {}", self.number, next.unwrap_or(state));
        }
        Ok(false)
    }

    /// Whether `done` said yes in time.
    fn repeat(&self, timeout: Duration, mut done: impl FnMut() -> Result<bool>) -> Result<bool> {
        let platform = &self.context.platform;
        let outcome = platform.wait(timeout, || {
            let done = done()?;
            if !done {
                platform.sleep(POLL_INTERVAL);
            }
            Ok(done.then_some(()))
        });
        Ok(outcome?.is_some())
    }

    fn attribute(&self) -> Result<PortAttribute> {
        PortAttribute::get(&*self.context, self.number, self.number)
    }

    fn state(&self) -> Result<PortState> {
        match self.link_layer() {
            LinkLayer::InfiniBand => self.attribute().map(|port| port.state()),
            LinkLayer::Ethernet => self.query().map(|port| port.state),
        }
    }
}
