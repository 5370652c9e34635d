//! What the link layer must know of IP. A TUN interface leaves finding neighbours to whoever is behind it.

use std::net::IpAddr;

use etherparse::{Ipv4HeaderSlice, Ipv6HeaderSlice, PacketBuilder};
use mlx4_vfio::discovery::{Message, Packet};

use super::address::LinkAddress;

/// An Ethertype and two reserved bytes precede each packet.
pub(super) const HEADER: usize = 4;
const IPV4: [u8; HEADER] = [0x08, 0x00, 0, 0];
const IPV6: [u8; HEADER] = [0x86, 0xdd, 0, 0];

/// The source and the destination of an IP packet.
pub(super) fn ends(packet: &[u8]) -> Option<[IpAddr; 2]> {
    let ipv4 = Ipv4HeaderSlice::from_slice(packet)
        .map(|header| [header.source_addr(), header.destination_addr()].map(IpAddr::V4));
    let ipv6 = || {
        Ipv6HeaderSlice::from_slice(packet)
            .map(|header| [header.source_addr(), header.destination_addr()].map(IpAddr::V6))
    };
    ipv4.ok().or_else(|| ipv6().ok())
}

/// What precedes a packet for `destination`.
pub(super) fn header(destination: IpAddr) -> [u8; HEADER] {
    if destination.is_ipv4() { IPV4 } else { IPV6 }
}

pub(super) fn frame_of(packet: &Packet) -> Vec<u8> {
    [&packet.ethertype.to_be_bytes()[..], &[0; 2], &packet.bytes].concat()
}

#[derive(Debug, PartialEq)]
pub(super) enum Frame<'a> {
    Ip(&'a [u8]),
    Discovery(Message<LinkAddress>),
}

impl<'a> Frame<'a> {
    pub(super) fn parse(frame: &'a [u8]) -> Option<Self> {
        let (&[high, low, ..], packet) = frame.split_first_chunk::<HEADER>()?;
        let ip = || {
            ends(packet).filter(|&[source, _]| header(source) == [high, low, 0, 0]).map(|_| Self::Ip(packet))
        };
        Message::parse(u16::from_be_bytes([high, low]), packet).map(Self::Discovery).or_else(ip)
    }
}

/// The ICMP error that makes the host send nothing longer than `mtu` to a packet's destination.
pub(super) fn too_big(packet: &[u8], mtu: usize) -> Option<Vec<u8>> {
    const IPV4_UNREACHABLE: u8 = 3;
    const NEEDS_FRAGMENTS: u8 = 4;
    const IPV6_TOO_BIG: u8 = 2;
    const HOPS: u8 = 255;
    let (mut error, quote, word) = (Vec::new(), &packet[..packet.len().min(512)], (mtu as u32).to_be_bytes());
    match ends(packet).filter(|[_, destination]| !destination.is_multicast())? {
        [IpAddr::V6(source), IpAddr::V6(destination)] => {
            let builder = PacketBuilder::ipv6(destination.octets(), source.octets(), HOPS);
            builder.icmpv6_raw(IPV6_TOO_BIG, 0, word).write(&mut error, quote).ok().map(|()| error)
        }
        [IpAddr::V4(source), IpAddr::V4(destination)] => {
            let builder = PacketBuilder::ipv4(destination.octets(), source.octets(), HOPS);
            builder
                .icmpv4_raw(IPV4_UNREACHABLE, NEEDS_FRAGMENTS, word)
                .write(&mut error, quote)
                .ok()
                .map(|()| error)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use mlx4_vfio::{Gid, Qpn};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_frame_teaches_no_group_address(is_ipv4: bool, damage in prop::collection::vec((0..60_usize, any::<u8>()), 0..6)) {
            let own = LinkAddress { is_connectable: true, qpn: Qpn::new(0x208).unwrap(), gid: Gid([0xfe; 16]) };
            let address = if is_ipv4 { "10.0.0.1" } else { "fd00::1" }.parse().unwrap();
            let mut frame = frame_of(&Packet::question(own, address, address).unwrap());
            damage.iter().for_each(|&(at, byte)| frame[at] = byte);
            match Frame::parse(&frame) {
                Some(Frame::Discovery(Message { link, .. })) if damage.is_empty() => prop_assert_eq!(link, Some(own)),
                Some(Frame::Discovery(Message { link, .. })) => {
                    prop_assert!(link.is_none_or(|link| !link.gid.is_multicast() && link.qpn != Qpn::MULTICAST));
                }
                Some(Frame::Ip(packet)) => prop_assert!(!damage.is_empty() && packet == &frame[HEADER..]),
                None => prop_assert!(!damage.is_empty()),
            }
        }
    }
}
