//! Where a datagram goes.

use std::ops::RangeInclusive;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::route::{Hop, ethernet_hop};
use crate::addresses::{Gid, GlobalRoute, RoceVersion};
use crate::error::{Result, check_range};
use crate::ids::Qpn;
use crate::mr::ProtectionDomain;
use crate::port::{Port, check_port};

layout! {
    pub(super) struct AddressVector[32] {
        /// The card compares the PD with the QP's.
        0x00 => U32 { has_vlan[29], port[25:24], pd[23:0] },
        0x05 => u8 { has_grh[7], path_bits[6:0] },
        0x06 => lid: U16,
        0x09 => source_gid_index: u8,
        0x0a => static_rate: u8,
        0x0b => hop_limit: u8,
        /// On Ethernet, the service level is twice the priority.
        0x0c => U32 { service_level[31:28], traffic_class[27:20], flow_label[19:0] },
        0x10 => gid: [u8; 16],
    }
}

/// On Ethernet the card still tells multicast by the LID.
const ANY_MULTICAST_LID: u16 = 0xc000;

layout! {
    /// On InfiniBand it is zero.
    pub(super) struct EthernetAddress[8] {
        0x00 => U16 { priority[15:13], vlan[11:0] },
        0x02 => mac: [u8; 6],
    }
}

/// The attributes of an [`AddressHandle`].
#[derive(Clone, Copy, Debug)]
#[doc(alias = "ibv_ah_attr")]
pub struct AddressConfig {
    lid: u16,
    port: u8,
    service_level: u8,
    static_rate: u8,
    path_bits: u8,
    global_route: Option<GlobalRoute>,
}

impl AddressConfig {
    /// To the port or multicast group with `lid`. On Ethernet that means nothing, and a global route is needed.
    pub fn to(lid: u16) -> Self {
        Self { lid, port: 1, service_level: 0, static_rate: 0, path_bits: 0, global_route: None }
    }

    setters! {
        /// Sets the local port. The default is 1.
        port: u8,
        /// Sets the service level. The default is 0.
        service_level: u8,
        /// Sets the rate, as [for a QP](crate::QpAttributes::static_rate()).
        static_rate: u8,
        /// Sets the low bits of the LID that packets come from. The default is 0.
        path_bits: u8,
        /// Sets the route that each packet carries in a GRH. The default is none.
        global_route: impl Into<Option<GlobalRoute>>,
    }
}

/// The address of another port, or of a multicast group. The card keeps nothing for it: it is copied into each send.
#[derive(Clone, Copy)]
#[doc(alias("ah", "ibv_ah"))]
pub struct AddressHandle(pub(super) AddressVector, pub(super) EthernetAddress);

impl AddressHandle {
    /// Creates an address handle for the QPs of `pd`.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange) for a port, LID, service level or GID index that cannot exist, and
    /// [`Port`](crate::Error::Port) for a route that an Ethernet port cannot take.
    pub fn new(pd: &ProtectionDomain, config: AddressConfig) -> Result<Self> {
        Self::to_any(pd, config, 1..=0xfffe)
    }

    pub(crate) fn to_any(
        pd: &ProtectionDomain,
        config: AddressConfig,
        lids: RangeInclusive<u16>,
    ) -> Result<Self> {
        let AddressConfig { lid, port, service_level, static_rate, path_bits, global_route: route } = config;
        let (mut vector, mut ethernet) = (AddressVector::new_zeroed(), EthernetAddress::new_zeroed());
        vector.set_port(check_port(port, pd.context().caps())?);
        vector.set_pd(pd.number());
        vector.static_rate = pd.context().caps().static_rate(static_rate);
        if let Some(Hop { mac, vlan, priority, .. }) = ethernet_hop(pd.context(), port, route, service_level)?
        {
            vector.set_service_level(2 * priority);
            vector.lid.set(if route.is_some_and(|route| route.gid.is_multicast()) {
                ANY_MULTICAST_LID
            } else {
                0
            });
            if let Some((id, _)) = vlan {
                vector.set_has_vlan(true);
                ethernet = ethernet.with_priority(priority).with_vlan(id);
            }
            ethernet.mac = mac.0;
        } else {
            vector.lid.set(check_range("a destination's LID", lid, lids)?);
            vector.set_path_bits(check_range("a LID's path bits", path_bits, 0..=127)?);
            vector.set_service_level(check_range("a service level", service_level, 0..=15)?);
        }
        if let Some(route) = route {
            let GlobalRoute { gid, source_index, hop_limit, traffic_class, flow_label, .. } =
                route.checked()?;
            (vector.source_gid_index, vector.hop_limit, vector.gid) = (source_index, hop_limit, gid.0);
            vector = vector.with_has_grh(true).with_traffic_class(traffic_class).with_flow_label(flow_label);
        }
        Ok(Self(vector, ethernet))
    }

    /// The destination's LID.
    pub fn lid(&self) -> u16 {
        self.0.lid.get()
    }

    /// One QP at this address, which takes datagrams with `qkey`.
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
        0x00 => U32 { traffic_class[27:20], flow_label[19:0] },
        0x06 => next_header: u8,
        0x07 => hop_limit: u8,
        0x08 => source: [u8; 16],
        0x18 => destination: [u8; 16],
    }
}

layout! {
    /// What version 2 of RoCE over IPv4 leaves there. The first half is undefined.
    struct Ipv4Layout[40] {
        0x14 => version_and_length: u8,
        0x15 => traffic_class: u8,
        0x1c => hop_limit: u8,
        0x1d => protocol: u8,
        0x20 => source: [u8; 4],
        0x24 => destination: [u8; 4],
    }
}

const UDP: u8 = 17;

impl Ipv4Layout {
    /// The undefined half may look like anything, so as in Linux the header's checksum decides.
    fn is_valid(&self) -> bool {
        let words = self.as_bytes()[Grh::BYTES / 2..]
            .as_chunks()
            .0
            .iter()
            .map(|&pair| u32::from(u16::from_be_bytes(pair)));
        (self.version_and_length, self.protocol) == (0x45, UDP) && words.sum::<u32>() % 0xffff == 0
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
    /// InfiniBand's traffic class, or IP's DSCP and ECN bits.
    pub traffic_class: u8,
    /// Zero over IPv4.
    pub flow_label: u32,
    /// Whether it came by version 2 of RoCE.
    pub is_over_udp: bool,
}

impl Grh {
    /// What every datagram's buffer starts with, whether or not the packet had a GRH.
    pub const BYTES: usize = size_of::<GrhLayout>();

    /// Reads the start of `buffer`. `None` if that is too short. IPv4 addresses come as mapped GIDs.
    pub fn parse(buffer: &[u8]) -> Option<Self> {
        if let Some((ipv4, _)) = Ipv4Layout::read_from_prefix(buffer).ok().filter(|(ipv4, _)| ipv4.is_valid())
        {
            let [source, destination] =
                [ipv4.source, ipv4.destination].map(|address| std::net::IpAddr::from(address).into());
            let Ipv4Layout { hop_limit, traffic_class, .. } = ipv4;
            return Some(Self {
                source,
                destination,
                hop_limit,
                traffic_class,
                flow_label: 0,
                is_over_udp: true,
            });
        }
        let (header, _) = GrhLayout::read_from_prefix(buffer).ok()?;
        Some(Self {
            source: Gid(header.source),
            destination: Gid(header.destination),
            hop_limit: header.hop_limit,
            traffic_class: header.traffic_class() as u8,
            flow_label: header.flow_label(),
            is_over_udp: header.next_header == UDP,
        })
    }

    /// The way back to its sender, from the `port` that it came to.
    ///
    /// # Errors
    /// [`NotFound`](crate::Error::NotFound) unless it was for one of the port's own GIDs, or a failed command.
    #[doc(alias = "ibv_init_ah_from_wc")]
    pub fn route_back(&self, port: &Port) -> Result<GlobalRoute> {
        let index = port
            .find_gid(self.destination, if self.is_over_udp { RoceVersion::V2 } else { RoceVersion::V1 })?;
        let route = GlobalRoute::to(self.source).source_index(index).hop_limit(self.hop_limit);
        Ok(route.traffic_class(self.traffic_class).flow_label(self.flow_label))
    }
}
