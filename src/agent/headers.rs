//! The headers that software puts before a management datagram. Linux: `build_mlx_header`.

use std::net::IpAddr;

use etherparse::{EtherType, IpDscp, IpEcn, IpNumber, Ipv4Header, Ipv6FlowLabel, Ipv6Header, UdpHeader};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromZeros, IntoBytes};

use crate::addresses::{Gid, GlobalRoute, Mac, RoceVersion};
use crate::ids::MASK_24;
use crate::mad::{Mad, Special};
use crate::owner::ROCE_UDP_PORT;
use crate::qp::{Hop, MlxSegment};

layout! {
    struct LocalRoute[8] {
        0x00 => u8 { virtual_lane[7:4] },
        0x01 => u8 { service_level[7:4], next_header[1:0] },
        0x02 => destination_lid: U16,
        /// Up to and with the invariant checksum.
        0x04 => dwords: U16,
        /// The card fills in all but the path bits, unless this is the permissive LID.
        0x06 => source_lid: U16,
    }
}

layout! {
    /// The base transport header and the datagram header.
    struct Transport[20] {
        0x00 => opcode: u8,
        0x02 => pkey: U16,
        0x04 => destination_qpn: U32,
        0x08 => psn: U32,
        0x0c => qkey: U32,
        0x10 => source_qpn: U32,
    }
}

pub(super) const PERMISSIVE_LID: u16 = 0xffff;
pub(super) const SUBNET_LANE: u8 = 15;
const DATAGRAM_SEND: u8 = 0x64;
// What follows a local route header.
const NEXT_IS_TRANSPORT: u8 = 2;
const NEXT_IS_GLOBAL: u8 = 3;
/// What follows a GRH.
const IBA_TRANSPORT: IpNumber = IpNumber(0x1b);
const ETHERTYPE_ROCE: u16 = 0x8915;
const UDP_SOURCE_PORT: u16 = 0xc000;
const ICRC: usize = 4;
/// From the transport header on.
const BODY: u16 = (size_of::<Transport>() + 256 + ICRC) as u16;

pub(super) fn qkey(kind: Special) -> u32 {
    const GENERAL_QKEY: u32 = 0x8001_0000;
    if kind == Special::Gsi { GENERAL_QKEY } else { 0 }
}

pub(super) fn transport(to: &Mad, pkey: u16, psn: u32) -> [u8; size_of::<Transport>()] {
    let kind = Special::of_class(to.class());
    zerocopy::transmute!(Transport {
        opcode: DATAGRAM_SEND,
        pkey: pkey.into(),
        destination_qpn: to.qpn.get().into(),
        psn: (psn & MASK_24).into(),
        qkey: qkey(kind).into(),
        source_qpn: (kind as u32).into(),
        ..Transport::new_zeroed()
    })
}

/// A GRH has the form of IPv6's header.
fn global(source: Gid, route: GlobalRoute, next_header: IpNumber, payload_length: u16) -> Vec<u8> {
    let GlobalRoute { gid, hop_limit, traffic_class, flow_label, .. } = route;
    let flow_label = Ipv6FlowLabel::try_new(flow_label).unwrap_or_default();
    Ipv6Header {
        traffic_class,
        flow_label,
        payload_length,
        next_header,
        hop_limit,
        source: source.0,
        destination: gid.0,
    }
    .to_bytes()
    .into()
}

/// `source` is the GID that the datagram's route names, if it has one.
pub(super) fn infiniband(to: &Mad, lane: u8, source: Option<Gid>) -> (MlxSegment, Vec<u8>) {
    let grh = source
        .zip(to.global_route)
        .map(|(source, route)| global(source, route, IBA_TRANSPORT, BODY))
        .unwrap_or_default();
    let is_permissive = to.lid == PERMISSIVE_LID;
    let local = LocalRoute {
        destination_lid: to.lid.into(),
        dwords: (((size_of::<LocalRoute>() + grh.len()) as u16 + BODY) / 4).into(),
        source_lid: if is_permissive { PERMISSIVE_LID } else { to.path_bits.into() }.into(),
        ..LocalRoute::new_zeroed()
    }
    .with_virtual_lane(lane)
    .with_service_level(to.service_level)
    .with_next_header(if grh.is_empty() { NEXT_IS_TRANSPORT } else { NEXT_IS_GLOBAL });
    let segment = MlxSegment::new_zeroed()
        .with_on_vl15(lane == SUBNET_LANE)
        .with_from_permissive_lid(is_permissive)
        .with_service_level(to.service_level)
        .with_remote_lid(to.lid);
    (segment, [local.as_bytes(), &grh].concat())
}

/// `tag` is a priority and a VLAN.
pub(super) fn ethernet([destination, source]: [Mac; 2], tag: Option<u16>, ethertype: u16) -> Vec<u8> {
    let words = tag.into_iter().flat_map(|tag| [EtherType::VLAN_TAGGED_FRAME.0, tag]).chain([ethertype]);
    destination.0.into_iter().chain(source.0).chain(words.flat_map(u16::to_be_bytes)).collect()
}

pub(super) fn roce(own: Mac, hop: &Hop, route: GlobalRoute) -> (MlxSegment, Vec<u8>) {
    let length = UdpHeader::LEN_U16 + BODY;
    let udp =
        UdpHeader { source_port: UDP_SOURCE_PORT, destination_port: ROCE_UDP_PORT, length, checksum: 0 }
            .to_bytes();
    let (ethertype, network) = match (hop.version, hop.source.into(), route.gid.into()) {
        (RoceVersion::V1, ..) => (ETHERTYPE_ROCE, global(hop.source, route, IBA_TRANSPORT, BODY)),
        (_, IpAddr::V4(source), IpAddr::V4(destination)) => {
            let mut ip = Ipv4Header::new(
                length,
                route.hop_limit,
                IpNumber::UDP,
                source.octets(),
                destination.octets(),
            )
            .unwrap_or_default();
            ip.dscp = IpDscp::try_new(route.traffic_class >> 2).unwrap_or_default();
            ip.ecn = IpEcn::try_new(route.traffic_class & 3).unwrap_or_default();
            ip.header_checksum = ip.calc_header_checksum();
            (EtherType::IPV4.0, [&ip.to_bytes()[..], &udp].concat())
        }
        _ => (EtherType::IPV6.0, [&global(hop.source, route, IpNumber::UDP, length)[..], &udp].concat()),
    };
    let tag = hop.vlan.map(|(id, _)| u16::from(hop.priority) << 13 | id);
    let segment = MlxSegment::to_mac(hop.mac).with_priority(hop.priority).with_force_loopback(hop.mac == own);
    (segment, [ethernet([hop.mac, own], tag, ethertype), network].concat())
}
