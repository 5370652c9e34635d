//! The packets (RFC 826 and RFC 4861).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{EtherType, Icmpv6Slice, IpNumber, Ipv6Slice, PacketBuilder};

use super::LinkAddress;

const ARP_REQUEST: u8 = 1;
const ARP_REPLY: u8 = 2;

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOURCE_OPTION: u8 = 1;
const TARGET_OPTION: u8 = 2;
/// An option's length counts these.
const OPTION_UNIT: usize = 8;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
/// Proves that no router has passed the packet on.
const LINK_HOPS: u8 = 255;

/// The group of every IPv6 host on a link.
pub const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// The group in which IPv6 asks for the owner of `address`.
pub fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(0xff02 << 112 | 0x1_ff00_0000 | address.to_bits() & 0xff_ffff)
}

/// A question or an answer. The two protocols say the same things.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message<L> {
    /// Whose link address it gives. One who checks whether an address is free has none yet.
    pub sender: IpAddr,
    /// That link address.
    pub link: Option<L>,
    /// The address that it asks for, unless it is an answer.
    pub target: Option<IpAddr>,
}

/// A message as it is sent.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Packet {
    /// For the link's header.
    pub ethertype: u16,
    /// What follows that header.
    pub bytes: Vec<u8>,
    /// A group, IPv4's broadcast address, or the asker.
    pub destination: IpAddr,
}

/// The kinds and lengths of its addresses, and the high byte of its operation.
fn arp_start<L: LinkAddress>() -> [u8; 7] {
    let [high, low] = EtherType::IPV4.0.to_be_bytes();
    [0, L::HARDWARE_TYPE, high, low, L::BYTES as u8, size_of::<Ipv4Addr>() as u8, 0]
}

/// Its type and length come first, and any padding before the address.
fn option_bytes<L: LinkAddress>() -> usize {
    (2 + L::BYTES).next_multiple_of(OPTION_UNIT)
}

impl<L: LinkAddress> Message<L> {
    /// `None` for any other packet, and for a damaged one.
    pub fn parse(ethertype: u16, packet: &[u8]) -> Option<Self> {
        match EtherType(ethertype) {
            EtherType::ARP => Self::parse_arp(packet),
            EtherType::IPV6 => Self::parse_icmp(packet),
            _ => None,
        }
    }

    fn parse_arp(packet: &[u8]) -> Option<Self> {
        let (&operation, rest) = packet.strip_prefix(&arp_start::<L>())?.split_first()?;
        let (link, rest) = rest.split_at_checked(L::BYTES)?;
        let (&sender, rest) = rest.split_first_chunk::<4>()?;
        let target = *rest.get(L::BYTES..)?.first_chunk::<4>()?;
        let target = match operation {
            ARP_REQUEST => Some(target.into()),
            ARP_REPLY => None,
            _ => return None,
        };
        Some(Self { sender: sender.into(), link: Some(L::parse(link)?), target })
    }

    fn parse_icmp(packet: &[u8]) -> Option<Self> {
        let ip =
            Ipv6Slice::from_slice(packet).ok().filter(|ip| ip.payload().ip_number == IpNumber::IPV6_ICMP)?;
        let (header, icmp) = (ip.header(), Icmpv6Slice::from_slice(ip.payload().payload).ok()?);
        let is_sound = || {
            header.hop_limit() == LINK_HOPS && icmp.is_checksum_valid(header.source(), header.destination())
        };
        let wanted = match icmp.type_u8() {
            SOLICITATION if is_sound() => SOURCE_OPTION,
            ADVERTISEMENT if is_sound() => TARGET_OPTION,
            _ => return None,
        };
        let (&target, mut options) = icmp.payload().split_first_chunk::<16>()?;
        let mut link = None;
        while let &[kind, units @ 1..=u8::MAX, ..] = options {
            let option;
            (option, options) = options.split_at_checked(usize::from(units) * OPTION_UNIT)?;
            if (kind, option.len()) == (wanted, option_bytes::<L>()) {
                link = link.or(L::parse(&option[option.len() - L::BYTES..]));
            }
        }
        Some(match wanted {
            SOURCE_OPTION => Self { sender: header.source_addr().into(), link, target: Some(target.into()) },
            _ => Self { sender: target.into(), link, target: None },
        })
    }

    /// The answer of `own` to this question.
    pub fn answer(&self, own: L) -> Option<Packet> {
        match (self.target?, self.sender) {
            (IpAddr::V4(target), IpAddr::V4(asker)) => {
                Some(Packet::arp(ARP_REPLY, (own, target), (self.link, asker), asker))
            }
            (IpAddr::V6(target), IpAddr::V6(asker)) => {
                let (to, flags) = if asker.is_unspecified() {
                    (ALL_NODES, OVERRIDE)
                } else {
                    (asker, SOLICITED | OVERRIDE)
                };
                Packet::icmp([target, to, target], [ADVERTISEMENT, flags, TARGET_OPTION], own)
            }
            _ => None,
        }
    }
}

impl Packet {
    /// Asks who has `target`. `None` if `source` is of the other family.
    pub fn question(own: impl LinkAddress, source: IpAddr, target: IpAddr) -> Option<Self> {
        match (source, target) {
            (IpAddr::V4(source), IpAddr::V4(target)) => {
                Some(Self::arp(ARP_REQUEST, (own, source), (None, target), Ipv4Addr::BROADCAST))
            }
            (IpAddr::V6(source), IpAddr::V6(target)) => {
                Self::icmp([source, solicited_node(target), target], [SOLICITATION, 0, SOURCE_OPTION], own)
            }
            _ => None,
        }
    }

    fn arp<L: LinkAddress>(
        operation: u8,
        sender: (L, Ipv4Addr),
        target: (Option<L>, Ipv4Addr),
        destination: Ipv4Addr,
    ) -> Self {
        let link = target.0.map_or(vec![0; L::BYTES], |link| link.encode());
        let parts = [
            &arp_start::<L>()[..],
            &[operation],
            &sender.0.encode(),
            &sender.1.octets(),
            &link,
            &target.1.octets(),
        ];
        Self { ethertype: EtherType::ARP.0, bytes: parts.concat(), destination: destination.into() }
    }

    fn icmp<L: LinkAddress>(
        [source, destination, target]: [Ipv6Addr; 3],
        [kind, flags, option]: [u8; 3],
        own: L,
    ) -> Option<Self> {
        let mut start = vec![option, (option_bytes::<L>() / OPTION_UNIT) as u8];
        start.resize(option_bytes::<L>() - L::BYTES, 0);
        let (mut bytes, body) = (Vec::new(), [&target.octets()[..], &start, &own.encode()].concat());
        let builder = PacketBuilder::ipv6(source.octets(), destination.octets(), LINK_HOPS);
        builder.icmpv6_raw(kind, 0, [flags, 0, 0, 0]).write(&mut bytes, &body).ok()?;
        Some(Self { ethertype: EtherType::IPV6.0, bytes, destination: destination.into() })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::addresses::Mac;

    const OWN: Mac = Mac([2, 0, 0, 0, 0, 9]);

    /// A question and its answer, for each version of IP.
    fn packets() -> Vec<(Packet, Message<Mac>)> {
        let both = |pair: [&str; 2]| {
            let [sender, target] = pair.map(|text| text.parse().unwrap());
            let question = Message { sender, link: Some(OWN), target: Some(target) };
            [
                (Packet::question(OWN, sender, target).unwrap(), question),
                (question.answer(OWN).unwrap(), Message { sender: target, link: Some(OWN), target: None }),
            ]
        };
        [["10.0.0.1", "10.0.0.2"], ["fd00::1", "fd00::2"]].into_iter().flat_map(both).collect()
    }

    #[test]
    fn what_is_built_is_parsed_and_no_part_of_it_is() {
        for (Packet { ethertype, bytes, .. }, meaning) in packets() {
            assert_eq!(Message::parse(ethertype, &bytes), Some(meaning));
            assert!((0..bytes.len()).all(|len| Message::<Mac>::parse(ethertype, &bytes[..len]).is_none()));
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_damaged_packet_teaches_no_group_address(nth in 0..4_usize, damage in prop::collection::vec(any::<(usize, u8)>(), 1..6)) {
            let Packet { ethertype, mut bytes, .. } = packets().swap_remove(nth).0;
            let len = bytes.len();
            damage.into_iter().for_each(|(at, byte)| bytes[at % len] = byte);
            let link = Message::<Mac>::parse(ethertype, &bytes).and_then(|message| message.link);
            prop_assert!(link.is_none_or(|mac| mac.0[0] % 2 == 0));
        }

        /// With a good checksum, so that the options are reached.
        #[test]
        fn options_of_any_shape_end_the_parse(options in prop::collection::vec(0..5_u8, 0..80)) {
            let (mut packet, builder) = (Vec::new(), PacketBuilder::ipv6([1; _], [2; _], LINK_HOPS));
            builder.icmpv6_raw(SOLICITATION, 0, [0; _]).write(&mut packet, &[&[1; 16][..], &options].concat()).unwrap();
            let has_link = Message::<Mac>::parse_icmp(&packet).is_some_and(|message| message.link.is_some());
            prop_assert!(!has_link || options.windows(2).any(|pair| pair == [SOURCE_OPTION, 1]));
        }
    }
}
