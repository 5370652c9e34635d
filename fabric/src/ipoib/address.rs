//! IPoIB's link addresses, and the groups that stand for IP's (RFC 4391, sections 4 and 9.1.1).

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use mlx4_vfio::discovery::{self, LinkAddress as _};
use mlx4_vfio::{Gid, Qpn};

/// What a neighbour's MAC is to Ethernet. It prints as `ip link` shows one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct LinkAddress {
    /// Whether the interface takes connections.
    pub is_connectable: bool,
    /// Its QP for datagrams.
    pub qpn: Qpn,
    /// Its port.
    pub gid: Gid,
}

const CONNECTABLE: u8 = 0x80;

impl LinkAddress {
    /// That of an interface that takes only datagrams.
    pub fn new(qpn: Qpn, gid: Gid) -> Self {
        Self { is_connectable: false, qpn, gid }
    }
}

impl discovery::LinkAddress for LinkAddress {
    const HARDWARE_TYPE: u8 = 32;
    const BYTES: usize = 20;

    fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![0; Self::BYTES];
        bytes[..4].copy_from_slice(&self.qpn.get().to_be_bytes());
        bytes[4..].copy_from_slice(&self.gid.0);
        bytes[0] = if self.is_connectable { CONNECTABLE } else { 0 };
        bytes
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (&[flags, a, b, c], gid) = bytes.split_first_chunk()?;
        let (qpn, gid) = (Qpn::new(u32::from_be_bytes([0, a, b, c])).ok()?, Gid(gid.try_into().ok()?));
        let is_unicast = qpn.get() > 1 && qpn != Qpn::MULTICAST && !gid.is_multicast();
        is_unicast.then_some(Self { is_connectable: flags & CONNECTABLE != 0, qpn, gid })
    }
}

impl fmt::Display for LinkAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.encode().iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":"))
    }
}

/// The group for a multicast or broadcast address in a partition. Its scope is the link, as the broadcast group's is.
pub(crate) fn group_of(address: IpAddr, pkey: u16) -> Gid {
    let (signature, rest): (u128, _) = match address {
        IpAddr::V4(Ipv4Addr::BROADCAST) => (0x401b, u32::MAX.into()),
        IpAddr::V4(address) => (0x401b, u128::from(address.to_bits() & 0x0fff_ffff)),
        IpAddr::V6(address) => (0x601b, address.to_bits() & ((1 << 80) - 1)),
    };
    Gid((0xff12 << 112 | signature << 96 | u128::from(pkey) << 80 | rest).to_be_bytes())
}
