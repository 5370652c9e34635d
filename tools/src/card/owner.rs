//! Being a card's owner for other processes: its profile, and keeping its ports ACTIVE.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;
use mlx4_fabric::{rdma_cm, umad};
use mlx4_vfio::share::{Listener, RDMA_CM_SUFFIX, Server, UMAD_SUFFIX};
use mlx4_vfio::{Device, Error, Event, LinkLayer, Locator, Port, PortState, Profile};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::link::{LINK_WAIT, MANAGER_WAIT, MODEL_MANAGER_WAIT, managed};
use super::roce::RoceArgs;

/// How often an owner looks at its ports and its signals.
pub const PERIOD: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct OwnerArgs {
    #[command(flatten)]
    ports: PortArgs,
    #[command(flatten)]
    profile: ProfileArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The ports")]
struct PortArgs {
    /// The port that --lid, --address and --vlan are for. All ports are served
    #[arg(short = 'i', long, default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    ib_port: u8,
    /// Give the port this LID at once, and do not wait 12 s for a subnet manager. A manager's LID still wins
    /// [default: one made from the port's GUID]
    #[arg(long, value_parser = value_parser!(u16).range(1..=0xbfff))]
    lid: Option<u16>,
    #[command(flatten)]
    roce: RoceArgs,
}

#[derive(Default, PartialEq, clap::Args)]
#[command(
    next_help_heading = "The profile: how many can exist at once, in all clients [default: as under Linux]"
)]
struct ProfileArgs {
    /// Queue pairs
    #[arg(long, value_name = "N")]
    qps: Option<u32>,
    /// Shared receive queues
    #[arg(long, value_name = "N")]
    srqs: Option<u32>,
    /// Completion queues
    #[arg(long, value_name = "N")]
    cqs: Option<u32>,
    /// Memory regions
    #[arg(long, value_name = "N")]
    regions: Option<u32>,
    /// Translation entries
    #[arg(long, value_name = "N")]
    translations: Option<u32>,
    /// Multicast groups
    #[arg(long, value_name = "N")]
    multicast_groups: Option<u32>,
}

impl OwnerArgs {
    pub fn port(&self) -> u8 {
        self.ports.ib_port
    }

    /// Whether any was given that only an owner can honour.
    pub fn are_given(&self) -> bool {
        self.ports.lid.is_some()
            || self.ports.roce != RoceArgs::default()
            || self.profile != ProfileArgs::default()
    }

    pub fn profile(&self) -> Profile {
        let (given, linux) = (&self.profile, Profile::linux());
        linux
            .clone()
            .qps(given.qps.unwrap_or(linux.qps))
            .srqs(given.srqs.unwrap_or(linux.srqs))
            .cqs(given.cqs.unwrap_or(linux.cqs))
            .regions(given.regions.unwrap_or(linux.regions))
            .translations(given.translations.unwrap_or(linux.translations))
            .multicast_groups(given.multicast_groups.unwrap_or(linux.multicast_groups))
    }

    /// Gives the chosen port its addresses. The result does a subnet manager's work where none comes, and serves
    /// librdmacm and libibumad beside the owner's `socket`.
    pub fn ports<'a>(&self, device: &'a Device, on_model: bool, socket: &Path) -> Result<Ports<'a>> {
        let PortArgs { ib_port, lid, roce } = &self.ports;
        let chosen = device.port(*ib_port)?;
        let is_infiniband = |port: &Port| port.link_layer() == LinkLayer::InfiniBand;
        ensure!(
            lid.is_none() || is_infiniband(&chosen),
            "--lid is for InfiniBand, and port {ib_port} is Ethernet"
        );
        let address = if is_infiniband(&chosen) {
            roce.subnet()?
        } else {
            roce.add_gids(&chosen).map(|_| roce.address())?
        };
        let [for_rdma_cm, for_umad] = sockets_beside(socket).map(Listener::bind);
        let rdma_cm = rdma_cm::Server::new(device, *ib_port, for_rdma_cm?, address.as_slice())?;
        let _umad = umad::Server::start(device, for_umad?)?;
        let wait = if lid.is_some() {
            Duration::ZERO
        } else if on_model {
            MODEL_MANAGER_WAIT
        } else {
            MANAGER_WAIT
        };
        let keep = |number| {
            let port = device.port(number)?;
            let lid = lid.filter(|_| number == *ib_port).unwrap_or(lid_of(port.query()?.guid));
            Ok(Kept {
                port,
                lid,
                wait,
                state: PortState::Down,
                since: Instant::now(),
                next_look: Instant::now(),
            })
        };
        let ports = (1..=device.capabilities().ports).map(keep).collect::<Result<_>>()?;
        Ok(Ports {
            device,
            ports,
            rdma_cm,
            _umad,
            awaits_interface: address.is_some_and(|net| net.prefix_len() < net.max_prefix_len()),
        })
    }
}

/// Those of librdmacm and libibumad.
pub fn sockets_beside(owners: &Path) -> [PathBuf; 2] {
    [RDMA_CM_SUFFIX, UMAD_SUFFIX]
        .map(|suffix| OsString::from_iter([owners.as_os_str(), suffix.as_ref()]).into())
}

/// Refuses a card that this process cannot be the owner of.
pub fn check(locator: &Locator) -> Result<()> {
    ensure!(locator.shared_socket().is_none(), "the card already has an owner; attach to it as {locator}");
    let is_virtual = locator.model().is_some_and(|card| card.has_virtual_clock());
    ensure!(!is_virtual, "a shared card follows real time; leave out `clock=virtual`");
    Ok(())
}

/// Each client takes descriptors, and so does each CQ that it sleeps on.
pub fn raise_descriptor_limit() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}

/// Cards of one batch have GUIDs in a row, so their ports' LIDs differ.
fn lid_of(guid: u64) -> u16 {
    (guid % 0xbfff) as u16 + 1
}

struct Kept {
    port: Port,
    lid: u16,
    /// For a subnet manager.
    wait: Duration,
    /// As last seen, and since when.
    state: PortState,
    since: Instant,
    next_look: Instant,
}

impl Kept {
    /// Gives a line for the log, if the port has just become ACTIVE.
    fn look(&mut self) -> Result<Option<String>> {
        /// Polling one port has been seen to slow the other, so one that stays down is seldom asked.
        const IDLE_PERIOD: Duration = Duration::from_secs(1);
        let (info, now) = (self.port.query()?, Instant::now());
        if info.state != self.state && self.state == PortState::Down {
            self.since = now;
        }
        self.state = info.state;
        let (number, waited) = (self.port.number(), now - self.since);
        self.next_look = if waited > LINK_WAIT + MANAGER_WAIT { now + IDLE_PERIOD } else { now };
        match info.state {
            PortState::Down => {}
            PortState::Active if info.mac.is_some() => {
                return Ok(Some(format!("port {number} is ACTIVE, on Ethernet")));
            }
            PortState::Active => {
                let from = if managed(&info) { "from a subnet manager" } else { "and no subnet manager" };
                return Ok(Some(format!("port {number} is ACTIVE, with LID {} {from}", info.lid)));
            }
            _ if managed(&info) || waited < self.wait => {}
            // Each call takes the port one step further. The last needs the other end of the cable to be armed.
            _ => match self.port.activate(self.lid, Duration::ZERO) {
                Ok(_) | Err(Error::Port { .. }) => {}
                Err(error) => return Err(error.into()),
            },
        }
        Ok(None)
    }
}

pub struct Ports<'a> {
    device: &'a Device,
    ports: Vec<Kept>,
    rdma_cm: rdma_cm::Server<'a>,
    _umad: umad::Server,
    awaits_interface: bool,
}

impl Ports<'_> {
    /// Does what is due for `time`, and tells `report` of each change. If the card has failed, the clients hear why
    /// first. Says whether any interface that was asked for is up.
    pub fn tend(&mut self, server: &Server, time: Duration, report: impl Fn(String)) -> Result<bool> {
        const FAREWELL: Duration = Duration::from_secs(2);
        let outcome = self.step(report).and_then(|()| Ok(self.rdma_cm.serve(time)?));
        let start = Instant::now();
        while outcome.is_err() && !server.status().clients.is_empty() && start.elapsed() < FAREWELL {
            std::thread::sleep(PERIOD);
        }
        outcome.map(|()| !self.awaits_interface)
    }

    fn step(&mut self, report: impl Fn(String)) -> Result<()> {
        while let Some(event) = self.device.next_event() {
            let is_concerned = |kept: &&mut Kept| match event {
                Event::PortDown(number) | Event::PortActive(number) => number == kept.port.number(),
                _ => matches!(event, Event::Lost(_)),
            };
            for kept in self.ports.iter_mut().filter(is_concerned) {
                if event != Event::PortActive(kept.port.number()) {
                    (kept.state, kept.since) = (PortState::Down, Instant::now());
                }
                kept.next_look = Instant::now();
            }
            match event {
                Event::Fatal => self.device.check_health()?,
                Event::PortDown(_) | Event::InterruptsLost => report(event.to_string()),
                _ => {}
            }
        }
        if let Some((name, link_address)) = self.awaits_interface.then(|| self.rdma_cm.interface()).flatten()
        {
            self.awaits_interface = false;
            report(format!("{name} is up, with link address {link_address}"));
        }
        let is_due = |kept: &&mut Kept| kept.state != PortState::Active && kept.next_look <= Instant::now();
        self.ports
            .iter_mut()
            .filter(is_due)
            .try_for_each(|kept| kept.look().map(|line| line.into_iter().for_each(&report)))
    }
}
