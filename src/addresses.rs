//! The addresses of ports and groups: GIDs everywhere, and MACs on Ethernet.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use crate::error::{Error, Result, check_range};

/// A global identifier. It is a port's subnet prefix and GUID, on Ethernet an IP address, or the name of a
/// multicast group.
#[derive(
    Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// Whether it names a group.
    pub fn is_multicast(self) -> bool {
        self.0[0] == 0xff
    }

    /// The MAC that a link-local or multicast GID implies. Any other's has to be found out.
    pub fn mac(self) -> Option<Mac> {
        match self.0 {
            [0xff, .., c, d, e, f] => Some(Mac([0x33, 0x33, c, d, e, f])),
            [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a, b, c, 0xff, 0xfe, d, e, f] => Some(Mac([a ^ 2, b, c, d, e, f])),
            _ => None,
        }
    }
}

/// An IPv4 address becomes a mapped one, `::ffff:a.b.c.d`.
impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        })
    }
}

impl From<Gid> for IpAddr {
    fn from(gid: Gid) -> Self {
        Ipv6Addr::from(gid.0).to_canonical()
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

/// An Ethernet address.
#[derive(
    Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// The GID that every RoCE port makes from its MAC.
    pub fn link_local(self) -> Gid {
        let [a, b, c, d, e, f] = self.0;
        Gid([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])
    }
}

impl FromStr for Mac {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_byte = |part: &&str| part.len() == 2 && part.bytes().all(|digit| digit.is_ascii_hexdigit());
        let byte = |part| u8::from_str_radix(Some(part).filter(is_byte)?, 16).ok();
        let bytes: Option<Vec<_>> = text.trim().splitn(7, [':', '-']).map(byte).collect();
        let bad = || Error::Invalid("a MAC is six pairs of hex digits, such as 00:02:c9:0a:0b:0c".into());
        bytes.and_then(|bytes| bytes.try_into().ok()).map(Self).ok_or_else(bad)
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl fmt::Debug for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mac({self})")
    }
}

/// How RDMA packets travel over Ethernet. Both ends must use the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum RoceVersion {
    /// Under an Ethertype of their own, which no router passes.
    V1 = 1,
    /// In UDP, over IPv4 for a mapped GID and otherwise over IPv6. It needs a ConnectX-3 Pro.
    V2 = 2,
}

/// One entry of an Ethernet port's GID table. A packet's source entry decides its version and its VLAN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct RoceAddress {
    /// The address.
    pub gid: Gid,
    /// How its packets travel.
    pub version: RoceVersion,
    /// The VLAN that they are tagged with.
    pub vlan: Option<u16>,
}

impl RoceAddress {
    /// An address whose packets have no tag.
    pub fn new(gid: Gid, version: RoceVersion) -> Self {
        Self { gid, version, vlan: None }
    }

    setters! {
        /// Sets the VLAN, from 1 to 4094.
        vlan: u16,
    }
}

/// What puts a global route header (GRH) in a packet. Multicast needs one, and so does every packet on Ethernet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
#[doc(alias = "ibv_global_route")]
pub struct GlobalRoute {
    /// The peer's GID, or a multicast group's.
    pub gid: Gid,
    /// The place of our own in the port's table.
    pub source_index: u8,
    /// How many routers the packet may pass.
    pub hop_limit: u8,
    /// IP's DSCP and ECN bits, or InfiniBand's traffic class.
    pub traffic_class: u8,
    /// 20 bits by which routers keep a flow on one way.
    pub flow_label: u32,
    /// On Ethernet, the peer's MAC or its router's.
    pub mac: Option<Mac>,
}

impl GlobalRoute {
    /// To `gid` on this subnet, from the port's first GID.
    pub fn to(gid: Gid) -> Self {
        Self { gid, source_index: 0, hop_limit: 1, traffic_class: 0, flow_label: 0, mac: None }
    }

    setters! {
        /// Sets the place of our own GID in the port's table.
        source_index: u8,
        /// Sets how many routers the packet may pass.
        hop_limit: u8,
        /// Sets the traffic class.
        traffic_class: u8,
        /// Sets the flow label.
        flow_label: u32,
        /// Sets the MAC on Ethernet, as for a router. Without it, the port [finds](crate::Port::neighbour) the peer's.
        mac: Mac,
    }

    pub(crate) fn checked(self) -> Result<Self> {
        check_range("a flow label", self.flow_label, 0..=0xf_ffff)?;
        check_range("a GID index", self.source_index, 0..=127).map(|_| self)
    }
}
