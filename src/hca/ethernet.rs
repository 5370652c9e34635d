//! What the driver has told an Ethernet port. The card cannot be asked for its tables.

use std::sync::Mutex;

use crate::addresses::{Mac, RoceAddress};
use crate::icm::Number;

/// In each of a port's tables.
pub(crate) const ENTRIES: usize = 128;
/// The first two VLAN entries stand for "no tag" and "unknown tag".
const FIRST_VLAN: usize = 2;

#[derive(Clone)]
pub(crate) struct Tables {
    pub(crate) gids: [Option<RoceAddress>; ENTRIES],
    /// A QP names its VLAN by the index, so an entry keeps its place for as long as a GID has it.
    pub(crate) vlans: [Option<u16>; ENTRIES],
}

impl Tables {
    pub(crate) const EMPTY: Self = Self { gids: [None; ENTRIES], vlans: [None; ENTRIES] };

    /// Where `vlan` is, or with `None` where there is room.
    pub(crate) fn vlan_index(&self, vlan: Option<u16>) -> Option<usize> {
        (FIRST_VLAN..ENTRIES).find(|&index| self.vlans[index] == vlan)
    }
}

pub(crate) struct EthernetPort {
    /// The one entry of its MAC table, at index 0.
    pub(crate) mac: Mac,
    /// The longest IP packet.
    pub(crate) mtu: u16,
    pub(crate) tables: Mutex<Tables>,
    /// The QP that all other frames are steered to. It stays in the reset state, which drops them.
    pub(crate) _sink: Number,
}
