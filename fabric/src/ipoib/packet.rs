//! What the link layer must know of IP: addresses, ARP, neighbour discovery, and "too big".
//!
//! A TUN interface leaves finding neighbours to whoever is behind it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{Icmpv6Slice, IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice, Ipv6Slice, PacketBuilder};

use super::address::{LinkAddress, solicited_node};

/// An Ethertype and two reserved bytes precede each packet.
pub(super) const HEADER: usize = 4;
const IPV4: [u8; HEADER] = [0x08, 0x00, 0, 0];
const IPV6: [u8; HEADER] = [0x86, 0xdd, 0, 0];
const ARP: [u8; HEADER] = [0x08, 0x06, 0, 0];

/// InfiniBand, IPv4, the lengths of their addresses, and the high byte of the operation.
const ARP_START: [u8; 7] = [0, 32, 0x08, 0x00, LinkAddress::BYTES as u8, 4, 0];
const ARP_REQUEST: u8 = 1;
const ARP_REPLY: u8 = 2;

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOURCE_OPTION: u8 = 1;
const TARGET_OPTION: u8 = 2;
/// An option's length counts units of 8 bytes. Two bytes of padding precede the address.
const OPTION_UNITS: u8 = 3;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
/// Proves that no router has passed the packet on.
const LINK_HOPS: u8 = 255;
pub(super) const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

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

/// ARP and neighbour discovery say the same two things.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Discovery {
    /// Who has `target`? One who checks whether an address is free has no `asker`.
    Question {
        target: IpAddr,
        asker: IpAddr,
        link: Option<LinkAddress>,
    },
    Answer {
        owner: IpAddr,
        link: Option<LinkAddress>,
    },
}

#[derive(Debug, PartialEq)]
pub(super) enum Frame<'a> {
    Ip(&'a [u8]),
    Discovery(Discovery),
}

impl<'a> Frame<'a> {
    pub(super) fn parse(frame: &'a [u8]) -> Option<Self> {
        let (&[high, low, ..], packet) = frame.split_first_chunk::<HEADER>()?;
        let kind = [high, low, 0, 0];
        if kind == ARP {
            return parse_arp(packet).map(Self::Discovery);
        }
        ends(packet).filter(|&[source, _]| header(source) == kind)?;
        Some(parse_discovery(packet).map_or(Self::Ip(packet), Self::Discovery))
    }
}

fn parse_arp(packet: &[u8]) -> Option<Discovery> {
    let (&operation, rest) = packet.strip_prefix(&ARP_START)?.split_first()?;
    let (link, rest) = rest.split_at_checked(LinkAddress::BYTES)?;
    let (&sender, rest) = rest.split_first_chunk::<4>()?;
    let (link, target) =
        (Some(LinkAddress::parse(link)?), *rest.get(LinkAddress::BYTES..)?.first_chunk::<4>()?);
    match operation {
        ARP_REQUEST => Some(Discovery::Question { target: target.into(), asker: sender.into(), link }),
        ARP_REPLY => Some(Discovery::Answer { owner: sender.into(), link }),
        _ => None,
    }
}

fn parse_discovery(packet: &[u8]) -> Option<Discovery> {
    let ip = Ipv6Slice::from_slice(packet).ok().filter(|ip| ip.payload().ip_number == IpNumber::IPV6_ICMP)?;
    let (header, icmp) = (ip.header(), Icmpv6Slice::from_slice(ip.payload().payload).ok()?);
    let is_sound =
        || header.hop_limit() == LINK_HOPS && icmp.is_checksum_valid(header.source(), header.destination());
    let wanted = match icmp.type_u8() {
        SOLICITATION if is_sound() => SOURCE_OPTION,
        ADVERTISEMENT if is_sound() => TARGET_OPTION,
        _ => return None,
    };
    let (&target, mut options) = icmp.payload().split_first_chunk::<16>()?;
    let mut link = None;
    while let &[kind, units @ 1..=u8::MAX, ..] = options {
        let (option, rest) = options.split_at_checked(usize::from(units) * 8)?;
        (link, options) = (link.or(LinkAddress::parse(&option[4..]).filter(|_| kind == wanted)), rest);
    }
    Some(match wanted {
        SOURCE_OPTION => {
            Discovery::Question { target: target.into(), asker: header.source_addr().into(), link }
        }
        _ => Discovery::Answer { owner: target.into(), link },
    })
}

fn arp(operation: u8, sender: (LinkAddress, Ipv4Addr), target: (Option<LinkAddress>, Ipv4Addr)) -> Vec<u8> {
    let target_link = target.0.map(|link| link.encode()).unwrap_or_default();
    [
        &ARP[..],
        &ARP_START,
        &[operation],
        &sender.0.encode(),
        &sender.1.octets(),
        &target_link,
        &target.1.octets(),
    ]
    .concat()
}

fn icmpv6([source, destination]: [Ipv6Addr; 2], kind: u8, word: [u8; 4], body: &[u8]) -> Option<Vec<u8>> {
    let mut packet = Vec::new();
    let builder =
        PacketBuilder::ipv6(source.octets(), destination.octets(), LINK_HOPS).icmpv6_raw(kind, 0, word);
    builder.write(&mut packet, body).ok().map(|()| packet)
}

fn discovery(
    ends: [Ipv6Addr; 2],
    (kind, option): (u8, u8),
    flags: u8,
    target: Ipv6Addr,
    own: LinkAddress,
) -> Option<Vec<u8>> {
    let body = [&target.octets()[..], &[option, OPTION_UNITS, 0, 0], &own.encode()].concat();
    Some([&IPV6[..], &icmpv6(ends, kind, [flags, 0, 0, 0], &body)?].concat())
}

/// The frame that asks for `target`, and the address of the group that it goes to.
pub(super) fn question(own: LinkAddress, source: IpAddr, target: IpAddr) -> Option<(Vec<u8>, IpAddr)> {
    match (source, target) {
        (IpAddr::V4(source), IpAddr::V4(target)) => {
            Some((arp(ARP_REQUEST, (own, source), (None, target)), Ipv4Addr::BROADCAST.into()))
        }
        (IpAddr::V6(source), IpAddr::V6(target)) => {
            let group = solicited_node(target);
            Some((discovery([source, group], (SOLICITATION, SOURCE_OPTION), 0, target, own)?, group.into()))
        }
        _ => None,
    }
}

/// The frame that tells `asker` that `target` is ours.
pub(super) fn answer(
    own: LinkAddress,
    target: IpAddr,
    asker: IpAddr,
    link: Option<LinkAddress>,
) -> Option<Vec<u8>> {
    match (target, asker) {
        (IpAddr::V4(target), IpAddr::V4(asker)) => Some(arp(ARP_REPLY, (own, target), (link, asker))),
        (IpAddr::V6(target), IpAddr::V6(asker)) => {
            let (to, flags) =
                if asker.is_unspecified() { (ALL_NODES, OVERRIDE) } else { (asker, SOLICITED | OVERRIDE) };
            discovery([target, to], (ADVERTISEMENT, TARGET_OPTION), flags, target, own)
        }
        _ => None,
    }
}

/// The ICMP error that makes the host send nothing longer than `mtu` to a packet's destination.
pub(super) fn too_big(packet: &[u8], mtu: usize) -> Option<Vec<u8>> {
    const IPV4_UNREACHABLE: u8 = 3;
    const NEEDS_FRAGMENTS: u8 = 4;
    const IPV6_TOO_BIG: u8 = 2;
    let (quote, word) = (&packet[..packet.len().min(512)], (mtu as u32).to_be_bytes());
    match ends(packet).filter(|[_, destination]| !destination.is_multicast())? {
        [IpAddr::V6(source), IpAddr::V6(destination)] => {
            icmpv6([destination, source], IPV6_TOO_BIG, word, quote)
        }
        [IpAddr::V4(source), IpAddr::V4(destination)] => {
            let (mut error, builder) =
                (Vec::new(), PacketBuilder::ipv4(destination.octets(), source.octets(), LINK_HOPS));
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

    fn own() -> LinkAddress {
        LinkAddress { is_connectable: true, qpn: Qpn::new(0x208).unwrap(), gid: Gid([0xfe; 16]) }
    }

    /// A question and its answer, for each version of IP.
    fn frames() -> Vec<(Vec<u8>, Discovery)> {
        let pairs = [["10.0.0.1", "10.0.0.2"], ["fd00::1", "fd00::2"]]
            .map(|pair| pair.map(|text| text.parse().unwrap()));
        let link = Some(own());
        let both = |[asker, target]: [IpAddr; 2]| {
            [
                (question(own(), asker, target).unwrap().0, Discovery::Question { target, asker, link }),
                (answer(own(), target, asker, link).unwrap(), Discovery::Answer { owner: target, link }),
            ]
        };
        pairs.into_iter().flat_map(both).collect()
    }

    #[test]
    fn what_is_built_is_parsed_and_no_part_of_it_is() {
        for (frame, meaning) in frames() {
            assert_eq!(Frame::parse(&frame), Some(Frame::Discovery(meaning)));
            assert!(
                (0..frame.len()).all(|len| !matches!(Frame::parse(&frame[..len]), Some(Frame::Discovery(_))))
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_frame_teaches_no_group_address(nth in 0..4_usize, damage in prop::collection::vec((0..60_usize, any::<u8>()), 1..6)) {
            let mut frame = frames().swap_remove(nth).0;
            damage.into_iter().for_each(|(at, byte)| frame[at] = byte);
            match Frame::parse(&frame) {
                Some(Frame::Discovery(Discovery::Question { link, .. } | Discovery::Answer { link, .. })) => {
                    prop_assert!(link.is_none_or(|link| !link.gid.is_multicast() && link.qpn != Qpn::MULTICAST));
                }
                Some(Frame::Ip(packet)) => prop_assert_eq!(packet, &frame[HEADER..]),
                None => {}
            }
        }

        /// With a good checksum, so that the options are reached.
        #[test]
        fn options_of_any_shape_end_the_parse(options in prop::collection::vec(0..5_u8, 0..80)) {
            let packet = icmpv6([ALL_NODES; 2], SOLICITATION, [0; 4], &[&[1; 16][..], &options].concat()).unwrap();
            let has_link = matches!(parse_discovery(&packet), Some(Discovery::Question { link: Some(_), .. }));
            prop_assert!(!has_link || options.windows(2).any(|pair| pair == [SOURCE_OPTION, OPTION_UNITS]));
        }
    }
}
