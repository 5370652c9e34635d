//! The ports: link state, addresses and partitions.

pub(crate) mod agent;
mod ethernet;
mod performance;
mod port_info;

use std::time::Duration;

pub(crate) use ethernet::{Ethernet, MAX_FRAME};

use crate::figures::{Figures, Timing};
use crate::layout::Field;
use crate::layout::mad::port_info as info;
use crate::options::{Options, PortKind};
use crate::packet::{Gid, Packet, Route};

pub(crate) const PKEYS: usize = 128;
pub(crate) const GUIDS: usize = 128;
/// The code of the largest MTU, 4096 bytes.
pub(crate) const MAX_MTU: u32 = 5;
/// The built-in manager lives on no port of these cards.
pub(crate) const MANAGER_LID: u16 = 0x100;
const DEFAULT_GID_PREFIX: u64 = 0xfe80 << 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum State {
    Down = 1,
    Init = 2,
    Armed = 3,
    Active = 4,
}

/// Something about a port that the driver may want an event for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Change {
    Down,
    Active,
    /// PortInfo, with the event's mask of what changed.
    Info(u32),
    /// A block of the table with this attribute id, as the event describes it.
    Table(u8, u64),
}

/// Packets and bytes in one direction.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub packets: u64,
    pub multicast: u64,
    pub bytes: u64,
}

impl Traffic {
    pub fn count(&mut self, packet: &Packet) {
        self.packets += 1;
        self.multicast += u64::from(packet.route.is_multicast());
        self.bytes += packet.wire_bytes();
    }
}

pub(crate) struct Port {
    pub state: State,
    /// The state of the port at the other end of the cable.
    pub neighbour: State,
    /// PortInfo, apart from the two states.
    pub info: [u8; info::SIZE],
    /// If that is what it speaks.
    pub ethernet: Option<Ethernet>,
    /// What it must speak to get a link, if it has the choice.
    needs_ethernet: Option<bool>,
    pub pkeys: [u16; PKEYS],
    pub guids: [u64; GUIDS],
    pub changes: Vec<Change>,
    pub sent: Traffic,
    pub received: Traffic,
    pub discards: u64,
    /// When training or the built-in manager's sweep ends.
    pub due: Option<Duration>,
    /// When SENSE_PORT first asked about it.
    pub sensing_since: Option<Duration>,
    downed: u64,
    sl_to_vl: [u8; 8],
    arbitration: [[u8; 64]; 2],
    /// Between INIT_PORT and CLOSE_PORT, unless a manager disabled it.
    enabled: bool,
    cabled: bool,
    paired_activation: bool,
    /// The LID that the built-in manager gives it.
    managed_lid: Option<u16>,
    timing: Timing,
}

impl Port {
    fn new(options: &Options, figures: &Figures, kind: PortKind, guid: u64, managed_lid: u16) -> Port {
        Port {
            state: State::Down,
            neighbour: State::Down,
            info: port_info::at_power_on(figures.identity),
            ethernet: (kind == PortKind::Ethernet).then(Ethernet::default),
            needs_ethernet: (kind == PortKind::Vpi).then_some(options.ethernet_link),
            pkeys: std::array::from_fn(|index| if index == 0 { 0xffff } else { 0 }),
            guids: std::array::from_fn(|index| if index == 0 { guid } else { 0 }),
            changes: Vec::new(),
            sent: Traffic::default(),
            received: Traffic::default(),
            discards: 0,
            due: None,
            sensing_since: None,
            downed: 0,
            sl_to_vl: [0; 8],
            arbitration: [[0; 64]; 2],
            enabled: false,
            cabled: !options.unplugged,
            paired_activation: options.paired_activation,
            managed_lid: options.manager.then_some(managed_lid),
            timing: figures.timing,
        }
    }

    /// Takes the link down. It trains again if `enabled`, even if the far card has no driver.
    pub fn restart(&mut self, enabled: bool, now: Duration) {
        if self.state != State::Down {
            self.downed += 1;
            self.changes.push(Change::Down);
        }
        self.state = State::Down;
        self.enabled = enabled;
        let is_understood = self.needs_ethernet.is_none_or(|needed| needed == self.ethernet.is_some());
        self.due = (enabled && self.cabled && is_understood).then(|| now + self.timing.link);
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    /// Ends training, or plays the subnet manager, if it is time to.
    pub fn advance(&mut self, now: Duration) {
        if self.due.take_if(|due| *due <= now).is_none() {
            return;
        }
        if self.ethernet.is_some() {
            self.state = State::Active;
            self.changes.push(Change::Active);
        } else if self.state == State::Down {
            self.state = State::Init;
            self.due = self.managed_lid.map(|_| now + self.timing.sweep);
        } else if let Some(lid) = self.managed_lid {
            info::LID.set(&mut self.info, lid);
            info::MANAGER_LID.set(&mut self.info, MANAGER_LID);
            self.state = State::Active;
            self.changes.extend([Change::Info(port_info::LID | port_info::MANAGER_LID), Change::Active]);
        }
    }

    /// The built-in manager has restarted, and asks the port to join its groups again.
    pub fn ask_to_reregister(&mut self) {
        self.changes.extend(self.managed_lid.map(|_| Change::Info(port_info::CLIENT_REREGISTER)));
    }

    /// The low bits of a LID that choose among the port's addresses.
    pub fn path_bits(&self, lid: u16) -> u16 {
        lid & ((1 << info::LMC.get(&self.info)) - 1)
    }

    pub fn lid(&self, path_bits: u16) -> u16 {
        let base = info::LID.get(&self.info) as u16;
        base ^ self.path_bits(base) | self.path_bits(path_bits)
    }

    pub fn owns_lid(&self, lid: u16) -> bool {
        lid != 0 && self.lid(lid) == lid
    }

    pub fn is_destination(&self, route: &Route) -> bool {
        match self.ethernet.as_ref().zip(route.frame) {
            Some((ethernet, frame)) => ethernet.owns_mac(frame.destination),
            None => self.owns_lid(route.destination_lid),
        }
    }

    pub fn gid(&self, index: usize) -> Gid {
        Gid(u128::from(info::GID_PREFIX.get(&self.info)) << 64 | u128::from(self.guids[index % GUIDS]))
    }

    pub fn owns_gid(&self, gid: &[u8]) -> bool {
        let gid = Gid::read(gid).0;
        let (prefix, guid) = ((gid >> 64) as u64, gid as u64);
        [DEFAULT_GID_PREFIX, info::GID_PREFIX.get(&self.info)].contains(&prefix)
            && guid != 0
            && self.guids.contains(&guid)
    }

    pub fn fits(&self, packet: &Packet) -> bool {
        match &self.ethernet {
            Some(ethernet) => packet.wire_bytes() <= ethernet.mtu,
            None => packet.payload.len() <= 128 << info::NEIGHBOUR_MTU.get(&self.info),
        }
    }

    /// Whether a packet's P_Key matches the table's: the same partition, and one of them a full member.
    pub fn admits(&self, index: usize, pkey: u16) -> bool {
        const FULL_MEMBER: u16 = 0x8000;
        let own = self.pkeys[index % PKEYS];
        (own ^ pkey) & !FULL_MEMBER == 0 && own & !FULL_MEMBER != 0 && (own | pkey) & FULL_MEMBER != 0
    }

    /// Counts a packet with a wrong M_Key, P_Key or Q_Key.
    pub fn count_violation(&mut self, counter: Field) {
        let count = (counter.get(&self.info) as u16).saturating_add(1);
        counter.set(&mut self.info, count);
    }
}

/// The card as a subnet manager sees it.
pub(crate) struct Node {
    pub guid: u64,
    pub description: [u8; 64],
    /// On a card with one port, the second is never enabled.
    pub ports: [Port; 2],
    pub port_count: usize,
    device_id: u16,
    revision: u8,
}

impl Node {
    /// The node of the `index`th card on the fabric.
    pub fn new(options: &Options, figures: &Figures, index: usize) -> Node {
        let guid = 0x0002_c903_00c0_de00 + 0x10 * index as u64;
        let port = |number: u16| {
            Port::new(
                options,
                figures,
                options.port_kind(usize::from(number) - 1),
                guid + u64::from(number),
                0x10 * (index as u16 + 1) + number,
            )
        };
        let mut description = [0; 64];
        let text = format!("{} (model)", figures.identity.name);
        description[..text.len()].copy_from_slice(text.as_bytes());
        let (device_id, revision) = (figures.identity.device_id, figures.identity.revision);
        Node {
            guid,
            description,
            ports: [port(1), port(2)],
            port_count: options.port_count(),
            device_id,
            revision,
        }
    }
}
