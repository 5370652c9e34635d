//! Getting a port to ACTIVE: by a subnet manager if there is one, and otherwise by ourselves.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use mlx4_vfio::{
    AddressConfig, AddressHandle, Device, Error, Event, Gid, GlobalRoute, LinkLayer, Mac, Mtu, Port,
    PortInfo, PortState, ProtectionDomain, QpAttributes, Qpn, Syndrome, WorkError,
};
use serde::Serialize;

use crate::card::roce::{self, Roce, RoceArgs};
use crate::failure::{HungUp, Silence};
use crate::terminal::{check_interrupt, progress};

/// A card needs about 10 s from reset to link.
pub const LINK_WAIT: Duration = Duration::from_secs(15);
/// opensm sweeps every 10 s.
pub const MANAGER_WAIT: Duration = Duration::from_secs(12);
pub const MODEL_MANAGER_WAIT: Duration = Duration::from_millis(500);
/// Long enough for the other end of a cable to boot and arm its port.
const ACTIVATION_WAIT: Duration = Duration::from_secs(30);
/// Waits are cut into slices, so that Ctrl-C is noticed.
const SLICE: Duration = Duration::from_millis(100);

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "The port")]
pub struct LinkArgs {
    /// The port to use
    #[arg(short = 'i', long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    ib_port: u8,
    /// Give the port this LID at once, and do not wait 12 s for a subnet manager. A manager's LID still wins
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=0xbfff))]
    lid: Option<u16>,
    /// Send a GRH, from this GID of the port. On Ethernet, 0 is link-local RoCE version 1, and 1 is version 2
    /// [default: none; on Ethernet 0, or the first that --address or --vlan adds; for bench, its version 2]
    #[arg(short = 'x', long, value_name = "INDEX", value_parser = clap::value_parser!(u8).range(..=127))]
    gid_index: Option<u8>,
    #[command(flatten)]
    roce: RoceArgs,
    /// On Ethernet, the MAC of the peer's router, or of a peer that does not answer ARP or neighbour discovery
    #[arg(long, value_name = "MAC")]
    peer_mac: Option<Mac>,
    #[arg(skip)]
    prefers_version_2: bool,
}

/// For the jobs that need a subnet manager.
#[derive(clap::Args)]
#[command(next_help_heading = "The port")]
pub struct ManagedPortArgs {
    /// The port to use
    #[arg(short = 'i', long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    ib_port: u8,
    /// The partition
    #[arg(long, default_value = "0xffff", value_parser = parse_pkey)]
    pub pkey: u16,
    /// How long to wait for a subnet manager at the start
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    wait: u32,
}

impl ManagedPortArgs {
    /// Gives the port's number.
    pub fn await_manager(&self, device: &Device) -> Result<u8> {
        await_manager(device, self.ib_port, Duration::from_secs(self.wait.into())).map(|_| self.ib_port)
    }
}

/// Always hexadecimal, as in Linux's interface names and in opensm's partitions.
pub fn parse_pkey(text: &str) -> Result<u16> {
    let digits = text.trim().to_ascii_lowercase();
    let pkey = u16::from_str_radix(digits.strip_prefix("0x").unwrap_or(&digits), 16).ok();
    pkey.filter(|pkey| pkey & 0x7fff != 0)
        .map(|pkey| pkey | 0x8000)
        .context("a P_Key is hexadecimal, from 0x0001 to 0xffff, and not 0x8000")
}

/// Who made the port usable.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    SubnetManager,
    Ourselves,
    /// The card's owner, with no subnet manager.
    Owner,
    /// An Ethernet port needs only a link.
    Ethernet,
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
    #[serde(flatten)]
    pub roce: Option<Roce>,
    /// The way to this port itself, if packets carry a GRH.
    #[serde(skip)]
    route: Option<GlobalRoute>,
    #[serde(skip)]
    peer_mac: Option<Mac>,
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
        let mut attributes = self.attributes().remote_lid(self.lid).remote_qpn(qpn);
        attributes.global_route = self.route;
        attributes
    }

    /// The same for datagrams.
    pub fn way_to_local(&self, pd: &ProtectionDomain) -> Result<AddressHandle> {
        Ok(AddressHandle::new(pd, AddressConfig::to(self.lid).port(self.port).global_route(self.route))?)
    }

    /// This end's, if packets carry a GRH.
    pub fn gid(&self) -> Option<Gid> {
        self.route.map(|route| route.gid)
    }

    pub fn gid_index(&self) -> Option<u8> {
        self.route.map(|route| route.source_index)
    }

    pub fn route_to(&self, gid: Gid) -> GlobalRoute {
        let mut route = GlobalRoute::to(gid).source_index(self.route.map_or(0, |route| route.source_index));
        route.mac = self.peer_mac;
        route
    }

    pub fn check_mtu(&self, mtu: Mtu) -> Result<Mtu> {
        ensure!(mtu <= self.mtu, "--mtu is {}, but the link's is {}", mtu.bytes(), self.mtu.bytes());
        Ok(mtu)
    }

    /// Packets for our own address would never leave the card.
    pub fn check_peer(&self, lid: u16, gid: Option<Gid>) -> Result<()> {
        if self.roce.is_some() {
            ensure!(lid == 0, "this port is Ethernet, but the peer's is InfiniBand");
            ensure!(gid.is_some(), "the peer gave no GID, which Ethernet needs; give it an index");
            ensure!(
                gid != self.gid(),
                "both ends have the same GID; give one of them another with --address"
            );
        } else {
            ensure!(lid != 0, "this port is InfiniBand, but the peer's has no LID");
            ensure!(lid != self.lid, "both ends have LID {lid}; give one of them another with --lid");
        }
        Ok(())
    }

    /// What to do about a port without a link.
    pub fn why_unlinked(&self, device: &Device) -> String {
        let other = match device.port(self.port).and_then(|port| port.query()) {
            Ok(PortInfo { link_layer: LinkLayer::InfiniBand, can_ethernet: true, .. }) => {
                ", or if it is Ethernet give --port-type eth"
            }
            Ok(PortInfo { link_layer: LinkLayer::Ethernet, can_infiniband: true, .. }) => {
                ", or if it is InfiniBand give --port-type ib"
            }
            _ => "",
        };
        format!("port {} has no link; check the cable{other}", self.port)
    }

    /// Names the cause of a failure of traffic, where the port knows better than the request that failed.
    pub fn explain<T>(&self, device: &Device, outcome: Result<T>) -> Result<T> {
        let Err(error) = outcome else { return outcome };
        let (port, work) = (self.port, error.downcast_ref::<WorkError>().map(|work| work.syndrome));
        let (Ok(()), Ok(info)) = (check_interrupt(), device.port(port).and_then(|port| port.query())) else {
            return Err(error);
        };
        let has_flapped =
            std::iter::from_fn(|| device.next_event()).any(|event| event == Event::PortDown(port));
        // A peer that leaves takes the link down too, which must not hide why the two could not agree.
        let is_unanswered = match work {
            Some(syndrome) => matches!(syndrome, Syndrome::RetriesExceeded | Syndrome::Flushed),
            None => {
                error.is::<HungUp>()
                    || error.is::<Silence>()
                    || matches!(error.downcast_ref(), Some(Error::LinkDown { .. }))
            }
        };
        let has_lost_link = is_unanswered && (has_flapped || info.state != PortState::Active);
        let cause = match self.activation {
            Activation::ForcedLoopback if work.is_some() => {
                format!("{}. The card does not loop back without one", self.why_unlinked(device))
            }
            Activation::ForcedLoopback => return Err(error),
            // A manager may change the LID, and restarts the link to change its virtual lanes.
            Activation::Ourselves | Activation::Owner if managed(&info) => format!(
                "port {port} was taken over by a subnet manager in mid-run; run it again, now that the manager is there"
            ),
            // A peer that dies takes its end of the link with it, and one that loses the link hangs up.
            _ if has_lost_link && let Some(hung_up) = error.downcast_ref::<HungUp>() => {
                format!(
                    "{hung_up}, and port {port} lost its link; if the peer did not die, check the cable, and run it again"
                )
            }
            _ if has_lost_link => {
                format!("port {port} lost its link in mid-run; check the cable, and run it again")
            }
            _ if work == Some(Syndrome::RetriesExceeded) && !error.is::<HungUp>() => format!(
                "packets are being lost, though port {port} is ACTIVE (transport retries exceeded); check the cable \
                 and the switch, and that both ends have the same partition and kind of GID"
            ),
            _ => return Err(error),
        };
        log::debug!("{error:#}");
        Err(anyhow!(cause))
    }
}

/// A port that we have activated names itself as its manager, but runs none.
pub fn managed(info: &PortInfo) -> bool {
    info.is_manager() || !matches!(info.manager_lid, 0 | 0xffff) && info.manager_lid != info.lid
}

pub fn parse_mtu(text: &str) -> Result<Mtu> {
    Ok(Mtu::from_bytes(text.parse()?)?)
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let how = match self.activation {
            Activation::SubnetManager => "set by a subnet manager",
            Activation::Ourselves => "set by mlx4ctl, with no subnet manager",
            Activation::Owner => "set by the card's owner, with no subnet manager",
            Activation::Ethernet => "Ethernet",
            Activation::ForcedLoopback => "no link, so in forced loopback",
        };
        let address = match self.roce.as_ref().zip(self.gid()) {
            Some((Roce { mac, roce_version, vlan }, gid)) => {
                let vlan = vlan.map(|id| format!(", VLAN {id}")).unwrap_or_default();
                format!("MAC {mac}, GID {gid}, RoCE v{roce_version}{vlan}")
            }
            None => format!("LID {}", self.lid),
        };
        write!(f, "port:       {}, {address}, MTU {} ({how})", self.port, self.mtu.bytes())
    }
}

/// Ends a wait by failing.
type Check<'a> = &'a dyn Fn() -> Result<()>;

/// Repeats `attempt` until it works or `timeout` has passed. Gives `None` then, so that the caller can
/// decide whether that is a failure.
fn patiently(
    device: &Device,
    timeout: Duration,
    check: Check<'_>,
    attempt: impl Fn() -> mlx4_vfio::Result<PortInfo>,
) -> Result<Option<PortInfo>> {
    let deadline = device.now() + timeout;
    loop {
        check_interrupt()?;
        check()?;
        match attempt() {
            Ok(info) => return Ok(Some(info)),
            Err(Error::Port { .. }) if device.now() < deadline => {}
            Err(Error::Port { .. }) => return Ok(None),
            Err(error) => return Err(error.into()),
        }
    }
}

fn await_state(
    device: &Device,
    port: &Port,
    state: PortState,
    timeout: Duration,
) -> Result<Option<PortInfo>> {
    patiently(device, timeout, &|| Ok(()), || port.wait_for(state, SLICE))
}

fn await_manager(device: &Device, number: u8, timeout: Duration) -> Result<PortInfo> {
    let port = device.port(number)?;
    ensure!(
        port.link_layer() == LinkLayer::InfiniBand,
        "this needs InfiniBand, and port {number} is Ethernet"
    );
    progress(format_args!("waiting up to {timeout:?} for a subnet manager"));
    let info = await_state(device, &port, PortState::Active, timeout)?;
    let late = || {
        format!(
            "port {number} is not ACTIVE after {timeout:?}; it needs a link and a subnet manager, such as opensm"
        )
    };
    info.with_context(late)
}

/// Gives every port until `timeout` to train. One that does not is no failure.
pub fn await_links(device: &Device, timeout: Duration) -> Result<()> {
    progress(format_args!("waiting up to {timeout:?} for links; --wait 0 skips this"));
    let deadline = device.now() + timeout;
    for number in 1..=device.capabilities().ports {
        await_state(device, &device.port(number)?, PortState::Init, deadline.saturating_sub(device.now()))?;
    }
    Ok(())
}

impl LinkArgs {
    pub fn is_ethernet(&self, device: &Device) -> Result<bool> {
        Ok(device.port(self.ib_port)?.link_layer() == LinkLayer::Ethernet)
    }

    /// With perftest's choice of GID: the first for multicast, and otherwise the highest version of RoCE.
    pub fn like_perftest(&self, is_multicast: bool) -> Self {
        Self {
            gid_index: self.gid_index.or(is_multicast.then_some(0)),
            prefers_version_2: true,
            ..self.clone()
        }
    }

    /// Readies the port, with `default_lid` if nobody gives it one. A port without a link is no error here.
    pub fn bring_up(&self, device: &Device, on_model: bool, default_lid: u16) -> Result<Link> {
        self.bring_up_while(device, on_model, default_lid, &|| Ok(()))
    }

    /// The same, for as long as `check` passes.
    pub fn bring_up_while(
        &self,
        device: &Device,
        on_model: bool,
        default_lid: u16,
        check: Check<'_>,
    ) -> Result<Link> {
        let port = device.port(self.ib_port)?;
        let await_state = |state, timeout| patiently(device, timeout, check, || port.wait_for(state, SLICE));
        let lid = self.lid.unwrap_or(default_lid);
        let link = |info: PortInfo, activation| self.link(device, info.lid, info.active_mtu, activation);
        let is_ethernet = port.query()?.link_layer == LinkLayer::Ethernet;
        if is_ethernet && self.lid.is_some() {
            port.activate(lid, Duration::ZERO).context("--lid is for InfiniBand")?;
        }

        progress(format_args!("waiting up to {LINK_WAIT:?} for a link on port {}", self.ib_port));
        if await_state(PortState::Init, LINK_WAIT)?.is_none() {
            return self.without_link(device);
        } else if is_ethernet {
            return link(port.query()?, Activation::Ethernet);
        } else if device.is_client() {
            progress("waiting for the card's owner, or a subnet manager, to make the port ACTIVE");
            let info = await_state(PortState::Active, MANAGER_WAIT + ACTIVATION_WAIT)?;
            let info = info.map_or_else(|| port.wait_for(PortState::Active, SLICE), Ok)?;
            return link(info, if managed(&info) { Activation::SubnetManager } else { Activation::Owner });
        }
        if self.lid.is_none() {
            let wait = if on_model { MODEL_MANAGER_WAIT } else { MANAGER_WAIT };
            progress(format_args!("waiting up to {wait:?} for a subnet manager; --lid skips this"));
            await_state(PortState::Active, wait)?;
        }

        let attempt = |timeout| match port.query()? {
            info if managed(&info) => port.wait_for(PortState::Active, timeout),
            _ => port.activate(lid, timeout).inspect_err(|_| self.activate_sibling(device, lid)),
        };
        let info = match patiently(device, ACTIVATION_WAIT, check, || attempt(3 * SLICE))? {
            Some(info) => info,
            None => attempt(SLICE)?,
        };
        link(info, if managed(&info) { Activation::SubnetManager } else { Activation::Ourselves })
    }

    /// For a job that needs the subnet administrator, which only a real manager has.
    pub fn await_manager(&self, device: &Device, timeout: Duration) -> Result<Link> {
        let info = await_manager(device, self.ib_port, timeout)?;
        self.link(device, info.lid, info.active_mtu, Activation::SubnetManager)
    }

    /// The port as it is before anyone has made it usable.
    pub fn without_link(&self, device: &Device) -> Result<Link> {
        let info = device.port(self.ib_port)?.query()?;
        let (lid, mtu) =
            if info.mac.is_some() { (0, info.active_mtu) } else { (self.lid.unwrap_or(1), info.max_mtu) };
        self.link(device, lid, mtu, Activation::ForcedLoopback)
    }

    /// The index of the GID that packets come from, if they carry a GRH.
    fn source(&self, port: &Port) -> Result<Option<u8>> {
        let (number, is_ethernet) = (port.number(), port.link_layer() == LinkLayer::Ethernet);
        ensure!(
            is_ethernet || self.peer_mac.is_none(),
            "--peer-mac is for Ethernet, and port {number} is InfiniBand"
        );
        let first = self.roce.add_gids(port)?;
        Ok(self
            .gid_index
            .or(first.map(|first| if self.prefers_version_2 { roce::newest(port, first) } else { first })))
    }

    fn link(&self, device: &Device, lid: u16, mtu: Mtu, activation: Activation) -> Result<Link> {
        // What happened to the port before now explains no later failure.
        while device.next_event().is_some() {}
        let port = &device.port(self.ib_port)?;
        let source = self.source(port)?;
        let route = source
            .map(|index| port.gid(index).map(|gid| GlobalRoute::to(gid).source_index(index)))
            .transpose()?;
        let roce = source.map(|index| roce::describe(port, index)).transpose()?.flatten();
        Ok(Link { port: self.ib_port, lid, mtu, activation, roce, route, peer_mac: self.peer_mac })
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
