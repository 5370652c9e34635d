//! An Ethernet port's addresses.

use super::Port;
use crate::addresses::{Gid, Mac, RoceAddress};
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;

impl Port {
    /// Gives an Ethernet port another address, and says at which index of its GID table that is.
    ///
    /// The port answers ARP and neighbour discovery for it, until the [`Device`](crate::Device) is dropped.
    ///
    /// A client finds an address that its owner has added, and can add none.
    ///
    /// # Errors
    /// [`Port`](Error::Port) if the port is not Ethernet or lacks the version, [`Invalid`](Error::Invalid) for a GID
    /// that is zero or multicast, [`OutOfRange`](Error::OutOfRange) for a bad VLAN, [`Exhausted`](Error::Exhausted),
    /// or a failed command.
    pub fn add_gid(&self, address: RoceAddress) -> Result<u8> {
        self.context.owner.add_gid(self.number, address)
    }

    /// Undoes [`Port::add_gid`]. No QP or address handle may still use the index.
    ///
    /// # Errors
    /// [`Port`](Error::Port) if there is no such address or this is a client, or a failed command.
    pub fn remove_gid(&self, index: u8) -> Result<()> {
        self.context.owner.remove_gid(self.number, index)
    }

    /// The MAC of the host that has `gid`, on the link of the address at `source_index`. If that is not known yet, the
    /// port asks by ARP or neighbour discovery, at most once a second, and this gives `None` at once.
    ///
    /// Connecting a QP and creating an address handle do this by themselves, and wait for up to 3 s.
    ///
    /// # Errors
    /// [`Port`](Error::Port) if the port is not Ethernet or the entry is empty, and [`Invalid`](Error::Invalid) for a
    /// GID that no host can have.
    pub fn neighbour(&self, source_index: u8, gid: Gid) -> Result<Option<Mac>> {
        self.context.owner.neighbour(self.number, source_index, gid)
    }

    /// The entry at `index` of an Ethernet port's GID table.
    ///
    /// # Errors
    /// [`Port`](Error::Port) if the port is not Ethernet, or the entry is empty.
    pub fn roce_address(&self, index: u8) -> Result<RoceAddress> {
        self.context.owner.roce_tables(self.number)?.address(self.number, index)
    }
}
