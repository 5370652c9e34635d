//! ARP and IPv6's neighbour discovery, for any kind of link. The driver runs them on Ethernet, and `mlx4-fabric` on IPoIB.
//!
//! A program needs none of this: see [`Port::neighbour`](crate::Port::neighbour).

mod message;
mod neighbours;

pub use message::{ALL_NODES, Message, Packet, solicited_node};
pub use neighbours::Neighbours;

use crate::addresses::Mac;

/// What names an interface on its link.
pub trait LinkAddress: Copy {
    /// ARP's number for the kind of link.
    const HARDWARE_TYPE: u8;
    /// Its size.
    const BYTES: usize;

    /// Its [`LinkAddress::BYTES`] bytes.
    fn encode(&self) -> Vec<u8>;

    /// `None` unless it is one interface's.
    fn parse(bytes: &[u8]) -> Option<Self>;
}

impl LinkAddress for Mac {
    const HARDWARE_TYPE: u8 = 1;
    const BYTES: usize = 6;

    fn encode(&self) -> Vec<u8> {
        self.0.into()
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        const GROUP: u8 = 1;
        bytes.try_into().ok().map(Self).filter(|mac| mac.0[0] & GROUP == 0 && mac.0 != [0; _])
    }
}
