//! Where a datagram goes.

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros};

use crate::error::{Result, check_range};
use crate::ids::{Gid, Qpn};
use crate::mr::ProtectionDomain;
use crate::port::check_port;

layout! {
    pub(super) struct AddressVector[32] {
        /// The port in bits 25:24. The card compares the PD with the QP's.
        0x00 => port_and_pd: U32,
        0x05 => flags: u8,
        0x06 => lid: U16,
        0x09 => source_gid_index: u8,
        0x0b => hop_limit: u8,
        /// In bits 31:28.
        0x0c => service_level: U32,
        0x10 => gid: [u8; 16],
    }
}

/// In an address vector's flags, and in a QP's path.
pub(super) const WITH_GRH: u8 = 0x80;

/// What puts a global route header (GRH) in a packet. Multicast needs one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GlobalRoute {
    /// The peer's GID, or a multicast group's.
    pub gid: Gid,
    /// The place of our own in the port's table.
    pub source_index: u8,
    /// How many routers the packet may pass.
    pub hop_limit: u8,
}

impl GlobalRoute {
    /// To `gid` on this subnet, from the port's first GID.
    pub fn to(gid: Gid) -> Self {
        Self { gid, source_index: 0, hop_limit: 1 }
    }

    setters! {
        /// Sets the place of our own GID in the port's table.
        source_index: u8,
        /// Sets how many routers the packet may pass.
        hop_limit: u8,
    }

    pub(super) fn checked(self) -> Result<Self> {
        check_range("a GID index", self.source_index, 0..=127).map(|_| self)
    }
}

/// The way to another port, or to a multicast group. The card keeps nothing for it: it is copied into each send.
#[derive(Clone, Copy)]
pub struct AddressHandle(pub(super) AddressVector);

impl AddressHandle {
    /// The way from `port` to `lid`, for the QPs of `pd`.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange) for a port, LID, service level or GID index that cannot exist.
    pub fn new(
        pd: &ProtectionDomain,
        port: u8,
        lid: u16,
        service_level: u8,
        route: Option<GlobalRoute>,
    ) -> Result<Self> {
        let mut vector = AddressVector {
            port_and_pd: (u32::from(check_port(port, &pd.hca().caps)?) << 24 | pd.number()).into(),
            lid: check_range("a destination's LID", lid, 1..=0xfffe)?.into(),
            service_level: (u32::from(check_range("a service level", service_level, 0..=15)?) << 28).into(),
            ..AddressVector::new_zeroed()
        };
        if let Some(route) = route {
            let GlobalRoute { gid, source_index, hop_limit } = route.checked()?;
            vector = AddressVector {
                flags: WITH_GRH,
                source_gid_index: source_index,
                hop_limit,
                gid: gid.0,
                ..vector
            };
        }
        Ok(Self(vector))
    }

    /// The destination's LID.
    pub fn lid(&self) -> u16 {
        self.0.lid.get()
    }

    /// One QP at the end of this way, which takes datagrams with `qkey`.
    #[inline(always)]
    pub fn qp(&self, qpn: Qpn, qkey: u32) -> DatagramAddress<'_> {
        DatagramAddress { handle: self, qpn, qkey }
    }
}

debug_by!(AddressHandle: lid);

/// All that a datagram needs to arrive. [`AddressHandle::qp`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct DatagramAddress<'a> {
    pub(super) handle: &'a AddressHandle,
    pub(super) qpn: Qpn,
    pub(super) qkey: u32,
}

layout! {
    struct GrhLayout[40] {
        0x07 => hop_limit: u8,
        0x08 => source: [u8; 16],
        0x18 => destination: [u8; 16],
    }
}

/// The global route header at the start of a datagram's buffer, if its
/// [`source`](crate::Completion::source) says that it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grh {
    /// The sender's GID.
    pub source: Gid,
    /// Ours, or the multicast group's.
    pub destination: Gid,
    /// How many more routers the packet could have passed.
    pub hop_limit: u8,
}

impl Grh {
    /// What every datagram's buffer starts with, whether or not the packet had a GRH.
    pub const BYTES: usize = size_of::<GrhLayout>();

    /// Reads the start of `buffer`. `None` if that is too short.
    pub fn parse(buffer: &[u8]) -> Option<Self> {
        let (GrhLayout { hop_limit, source, destination, .. }, _) =
            GrhLayout::read_from_prefix(buffer).ok()?;
        Some(Self { source: Gid(source), destination: Gid(destination), hop_limit })
    }
}
