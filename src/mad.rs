//! Management datagrams (MADs): the common header, and which special QP serves a class.

use serde::{Deserialize, Serialize};
use zerocopy::big_endian::{U16, U32, U64};

use crate::addresses::GlobalRoute;
use crate::ids::Qpn;

layout! {
    /// Starts every MAD.
    pub(crate) struct CommonHeader[24] {
        0x00 => base_version: u8,
        0x01 => class: u8,
        0x02 => class_version: u8,
        0x03 => method: u8,
        0x04 => status: U16,
        /// Only on a directed route.
        0x06 => hop_pointer: u8,
        0x07 => hop_count: u8,
        0x08 => transaction: U64,
        0x10 => attribute: U16,
        0x14 => modifier: U32,
    }
}

layout! {
    struct Whole[256] {
        0x00 => header: CommonHeader,
    }
}

// Classes.
pub(crate) const LID_ROUTED: u8 = 0x01;
pub(crate) const SUBNET_ADMINISTRATION: u8 = 0x03;
pub(crate) const PERFORMANCE: u8 = 0x04;
pub(crate) const CONNECTION_MANAGEMENT: u8 = 0x07;
pub(crate) const DIRECTED_ROUTE: u8 = 0x81;

// Methods.
pub(crate) const GET: u8 = 0x01;
pub(crate) const SET: u8 = 0x02;

/// The op modifier of MAD_IFC for local requests.
pub(crate) const WITHOUT_KEY_CHECKS: u8 = 3;

impl CommonHeader {
    /// For MAD_IFC, which needs no transaction id.
    pub(crate) fn local(class: u8, method: u8, attribute: u16, modifier: u32) -> Self {
        let (attribute, modifier) = (attribute.into(), modifier.into());
        Self {
            base_version: 1,
            class,
            class_version: 1,
            method,
            attribute,
            modifier,
            ..zerocopy::FromZeros::new_zeroed()
        }
    }
}

/// The header that starts every management datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ib_mad_hdr")]
pub struct MadHeader {
    /// Always 1.
    pub base_version: u8,
    /// The management class.
    pub class: u8,
    /// The version of that class.
    pub class_version: u8,
    /// What is asked. A response has the highest bit set.
    pub method: u8,
    /// Zero for success.
    pub status: u16,
    /// What pairs a response with its request.
    pub transaction: u64,
    /// What it is about.
    pub attribute: u16,
    /// The attribute modifier.
    pub modifier: u32,
}

impl MadHeader {
    /// Its size.
    pub const BYTES: usize = size_of::<CommonHeader>();

    /// One with zeroes for the rest.
    pub fn new(class: u8, class_version: u8, method: u8, attribute: u16) -> Self {
        Self {
            base_version: 1,
            class,
            class_version,
            method,
            status: 0,
            transaction: 0,
            attribute,
            modifier: 0,
        }
    }

    /// Reads it from a datagram.
    pub fn of(mad: &[u8; 256]) -> Self {
        let Whole { header, .. } = zerocopy::transmute_ref!(mad);
        Self {
            base_version: header.base_version,
            status: header.status.get(),
            transaction: header.transaction.get(),
            modifier: header.modifier.get(),
            ..Self::new(header.class, header.class_version, header.method, header.attribute.get())
        }
    }

    /// Puts it into a datagram. A directed route keeps its hops.
    pub fn write_to(self, mad: &mut [u8; 256]) {
        let Whole { header, .. } = zerocopy::transmute_mut!(mad);
        *header = CommonHeader {
            base_version: self.base_version,
            class: self.class,
            class_version: self.class_version,
            method: self.method,
            status: self.status.into(),
            transaction: self.transaction.into(),
            attribute: self.attribute.into(),
            modifier: self.modifier.into(),
            ..*header
        };
    }
}

/// A special QP, by the number that the wire knows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Special {
    /// QP0, the subnet management interface.
    Smi = 0,
    /// QP1, the general services interface.
    Gsi = 1,
}

impl Special {
    pub(crate) fn of_class(class: u8) -> Self {
        if matches!(class, LID_ROUTED | DIRECTED_ROUTE) { Self::Smi } else { Self::Gsi }
    }
}

/// A management datagram (MAD), with the port at its other end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Mad {
    /// All of it, from the common header on.
    #[serde(with = "serde_big_array::BigArray")]
    pub bytes: [u8; 256],
    /// The other port's LID. It is 0 on Ethernet.
    pub lid: u16,
    /// The QP there.
    pub qpn: Qpn,
    /// The service level.
    pub service_level: u8,
    /// The partition, by its place in this port's P_Key table.
    pub pkey_index: u8,
    /// The low bits of this port's LID.
    pub path_bits: u8,
    /// The way to the other port, if the datagram has a GRH. On Ethernet it must.
    pub global_route: Option<GlobalRoute>,
}

impl Mad {
    /// For `lid`'s QP0 or QP1, whichever serves the class in `bytes`.
    pub fn to(lid: u16, bytes: [u8; 256]) -> Self {
        let mad = Self {
            bytes,
            lid,
            qpn: Qpn::MULTICAST,
            service_level: 0,
            pkey_index: 0,
            path_bits: 0,
            global_route: None,
        };
        Self { qpn: Qpn::from_word(Special::of_class(mad.class()) as u32), ..mad }
    }

    pub(crate) fn class(&self) -> u8 {
        MadHeader::of(&self.bytes).class
    }

    /// Whether the two have the same port at their other end.
    pub fn has_peer_of(&self, other: &Self) -> bool {
        let gid = |mad: &Self| mad.global_route.map(|route| route.gid);
        self.lid == other.lid && (self.lid != 0 || gid(self) == gid(other))
    }

    /// Back the way that this one came.
    #[must_use]
    pub fn reply(&self, bytes: [u8; 256]) -> Self {
        Self { bytes, ..*self }
    }

    setters! {
        /// Sets the service level, from 0 (the default) to 15.
        service_level: u8,
        /// Sets the partition. The default is 0.
        pkey_index: u8,
        /// Sets the low bits of this port's LID. The default is 0.
        path_bits: u8,
        /// Sets the route that the datagram carries in a GRH. The default is none.
        global_route: impl Into<Option<GlobalRoute>>,
    }
}
