//! Getting a port to ACTIVE: by a subnet manager if there is one, and otherwise by ourselves.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx4_vfio::{
    AddressHandle, Device, Error, Gid, LinkLayer, Mtu, Port, PortInfo, PortState, ProtectionDomain,
    QpAttributes, Qpn,
};
use serde::Serialize;

use crate::terminal::{check_interrupt, progress};

/// A card needs about 10 s from reset to link.
pub const LINK_WAIT: Duration = Duration::from_secs(15);
/// opensm sweeps every 10 s.
const MANAGER_WAIT: Duration = Duration::from_secs(12);
const MODEL_MANAGER_WAIT: Duration = Duration::from_millis(500);
/// Long enough for the other end of a cable to boot and arm its port.
const ACTIVATION_WAIT: Duration = Duration::from_secs(30);
/// Waits are cut into slices, so that Ctrl-C is noticed.
const SLICE: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(next_help_heading = "The port")]
pub struct LinkArgs {
    /// The port to use
    #[arg(short = 'i', long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    ib_port: u8,
    /// Give the port this LID at once, and do not wait 12 s for a subnet manager. A manager's LID still wins
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=0xbfff))]
    lid: Option<u16>,
}

/// Who made the port usable.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    SubnetManager,
    Ourselves,
    /// Nobody: it has no link.
    ForcedLoopback,
}

#[derive(Clone, Serialize)]
pub struct Link {
    pub port: u8,
    pub lid: u16,
    #[serde(serialize_with = "mtu_bytes")]
    pub mtu: Mtu,
    pub activation: Activation,
}

fn mtu_bytes<S: serde::Serializer>(mtu: &Mtu, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u32(mtu.bytes())
}

impl Link {
    /// This end's part of any connection.
    pub fn attributes(&self) -> QpAttributes {
        let forced = self.activation == Activation::ForcedLoopback;
        QpAttributes::default().port(self.port).mtu(self.mtu).force_loopback(forced)
    }

    /// A connection to another QP of this same port.
    pub fn to_local(&self, qpn: Qpn) -> QpAttributes {
        self.attributes().remote_lid(self.lid).remote_qpn(qpn)
    }

    /// The same for datagrams.
    pub fn way_to_local(&self, pd: &ProtectionDomain) -> Result<AddressHandle> {
        Ok(AddressHandle::new(pd, self.port, self.lid, 0, None)?)
    }

    /// The port's GID at `index`, which must be in use.
    pub fn gid(&self, device: &Device, index: Option<u8>) -> Result<Option<Gid>> {
        let Some(index) = index else { return Ok(None) };
        let gid = device.port(self.port)?.gid(index)?;
        ensure!(gid.0[8..] != [0; 8], "port {} has no GID at index {index}", self.port);
        Ok(Some(gid))
    }

    pub fn check_mtu(&self, mtu: Mtu) -> Result<Mtu> {
        ensure!(mtu <= self.mtu, "--mtu is {}, but the link's is {}", mtu.bytes(), self.mtu.bytes());
        Ok(mtu)
    }

    /// Packets for our own LID would never leave the card.
    pub fn check_peer(&self, lid: u16) -> Result<()> {
        ensure!(lid != self.lid, "both ends have LID {lid}; give one of them another with --lid");
        Ok(())
    }

    /// Blames the missing cable for a failure of traffic from the port to itself.
    pub fn explain<T>(&self, outcome: Result<T>) -> Result<T> {
        if self.activation != Activation::ForcedLoopback {
            return outcome;
        }
        outcome.with_context(|| {
            format!("port {} has no link and does not loop back without one, so it needs a cable", self.port)
        })
    }
}

pub fn parse_mtu(text: &str) -> Result<Mtu> {
    Ok(Mtu::from_bytes(text.parse()?)?)
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let how = match self.activation {
            Activation::SubnetManager => "set by a subnet manager",
            Activation::Ourselves => "set by mlx4ctl, with no subnet manager",
            Activation::ForcedLoopback => "no link, so in forced loopback",
        };
        write!(f, "port:       {}, LID {}, MTU {} ({how})", self.port, self.lid, self.mtu.bytes())
    }
}

/// Repeats `attempt` until it works or `timeout` has passed. Gives `None` then, so that the caller can
/// decide whether that is a failure.
fn patiently(
    device: &Device,
    timeout: Duration,
    attempt: impl Fn() -> mlx4_vfio::Result<PortInfo>,
) -> Result<Option<PortInfo>> {
    let deadline = device.now() + timeout;
    loop {
        check_interrupt()?;
        match attempt() {
            Ok(info) => return Ok(Some(info)),
            Err(Error::Port { .. }) if device.now() < deadline => {}
            Err(Error::Port { .. }) => return Ok(None),
            Err(error) => return Err(error.into()),
        }
    }
}

pub fn await_state(
    device: &Device,
    port: &Port,
    state: PortState,
    timeout: Duration,
) -> Result<Option<PortInfo>> {
    patiently(device, timeout, || port.wait_for(state, SLICE))
}

/// Gives every port until `timeout` to train. One that does not is no failure.
pub fn await_links(device: &Device, timeout: Duration) -> Result<()> {
    progress(format_args!("waiting up to {timeout:?} for links; --wait 0 skips this"));
    let deadline = device.now() + timeout;
    for number in 1..=device.capabilities().ports {
        let port = device.port(number)?;
        if port.query()?.link_layer == LinkLayer::InfiniBand {
            await_state(device, &port, PortState::Init, deadline.saturating_sub(device.now()))?;
        }
    }
    Ok(())
}

impl LinkArgs {
    /// Readies the port, with `default_lid` if nobody gives it one. A port without a link is no error here.
    pub fn bring_up(&self, device: &Device, on_model: bool, default_lid: u16) -> Result<Link> {
        let port = device.port(self.ib_port)?;
        let lid = self.lid.unwrap_or(default_lid);
        let link = |info: PortInfo, activation| Link {
            port: self.ib_port,
            lid: info.lid,
            mtu: info.active_mtu,
            activation,
        };
        let info = port.query()?;
        if info.link_layer != LinkLayer::InfiniBand {
            port.wait_for(PortState::Init, Duration::ZERO)?;
        }

        progress(format_args!("waiting up to {LINK_WAIT:?} for a link on port {}", self.ib_port));
        if await_state(device, &port, PortState::Init, LINK_WAIT)?.is_none() {
            return self.without_link(device).map(|link| Link { lid, ..link });
        }
        if self.lid.is_none() {
            let wait = if on_model { MODEL_MANAGER_WAIT } else { MANAGER_WAIT };
            progress(format_args!("waiting up to {wait:?} for a subnet manager; --lid skips this"));
            await_state(device, &port, PortState::Active, wait)?;
        }

        let managed =
            |info: &PortInfo| !matches!(info.manager_lid, 0 | 0xffff) && info.manager_lid != info.lid;
        let attempt = |timeout| match port.query()? {
            info if managed(&info) => port.wait_for(PortState::Active, timeout),
            _ => port.activate(lid, timeout).inspect_err(|_| self.activate_sibling(device, lid)),
        };
        let info = match patiently(device, ACTIVATION_WAIT, || attempt(3 * SLICE))? {
            Some(info) => info,
            None => attempt(SLICE)?,
        };
        Ok(link(info, if managed(&info) { Activation::SubnetManager } else { Activation::Ourselves }))
    }

    /// The port as it is before anyone has made it usable.
    pub fn without_link(&self, device: &Device) -> Result<Link> {
        let mtu = device.port(self.ib_port)?.query()?.max_mtu;
        Ok(Link {
            port: self.ib_port,
            lid: self.lid.unwrap_or(1),
            mtu,
            activation: Activation::ForcedLoopback,
        })
    }

    /// A port may refuse ACTIVE until its neighbour is armed, and the neighbour may be this card's other port.
    fn activate_sibling(&self, device: &Device, lid: u16) {
        let others = (1..=device.capabilities().ports).filter(|&number| number != self.ib_port);
        for number in others {
            let other_lid = if lid > 2 { lid - 2 } else { lid + 2 };
            if let Err(error) = device.port(number).and_then(|port| port.activate(other_lid, SLICE)) {
                log::debug!("{error}");
            }
        }
    }
}
