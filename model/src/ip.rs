//! What the card knows of IP: headers for version 2 of RoCE, checksums, and the cutting of TCP segments.

use std::net::{IpAddr, Ipv4Addr};

use etherparse::{
    EtherType, IpHeaders, IpNumber, Ipv4Header, Ipv6Header, LaxIpSlice, LaxPacketHeaders, NetHeaders,
    TransportHeader, UdpHeader,
};

use crate::layout::mad::grh;

pub(crate) const ETHERTYPE_IPV4: u16 = EtherType::IPV4.0;
pub(crate) const ETHERTYPE_IPV6: u16 = EtherType::IPV6.0;
pub(crate) const UDP: u8 = IpNumber::UDP.0;
pub(crate) const UDP_BYTES: usize = UdpHeader::LEN;
pub(crate) const IPV4_BYTES: usize = Ipv4Header::MIN_LEN;

/// The IPv4 header that says what an IPv6 one between mapped addresses does. None between others.
pub(crate) fn as_ipv4(header: &[u8; grh::SIZE]) -> Option<[u8; IPV4_BYTES]> {
    let (six, _) = Ipv6Header::from_slice(header).ok()?;
    let [from, to] =
        [six.source_addr(), six.destination_addr()].map(|end| Some(end.to_ipv4_mapped()?.octets()));
    let plain = Ipv4Header::new(six.payload_length, six.hop_limit, IpNumber::UDP, from?, to?).ok()?;
    let mut four = Ipv4Header { dscp: six.dscp(), ecn: six.ecn(), dont_fragment: true, ..plain };
    four.header_checksum = four.calc_header_checksum();
    four.to_bytes()[..].try_into().ok()
}

/// Undoes [`as_ipv4`].
pub(crate) fn from_ipv4(header: &[u8; IPV4_BYTES]) -> Option<[u8; grh::SIZE]> {
    let (four, _) = Ipv4Header::from_slice(header).ok()?;
    let [source, destination] =
        [four.source, four.destination].map(|end| Ipv4Addr::from(end).to_ipv6_mapped().octets());
    let (payload_length, next_header, hop_limit) =
        (four.payload_len().ok()?, four.protocol, four.time_to_live);
    let mut six =
        Ipv6Header { payload_length, next_header, hop_limit, source, destination, ..Ipv6Header::default() };
    six.set_dscp(four.dscp);
    six.set_ecn(four.ecn);
    Some(six.to_bytes())
}

/// Has `change` edit a packet's headers, given its payload. IPv4's own checksum then follows.
fn rewrite(
    packet: &mut [u8],
    change: impl FnOnce(&mut IpHeaders, &mut Option<TransportHeader>, &[u8]) -> Option<()>,
) -> Option<()> {
    let LaxPacketHeaders { net, mut transport, payload, .. } = LaxPacketHeaders::from_ip(packet).ok()?;
    let mut network = match net? {
        NetHeaders::Ipv4(header, extensions) => IpHeaders::Ipv4(header, extensions),
        NetHeaders::Ipv6(header, extensions) => IpHeaders::Ipv6(header, extensions),
        NetHeaders::Arp(_) => return None,
    };
    transport.take_if(|header| !matches!(header, TransportHeader::Tcp(_) | TransportHeader::Udp(_)));
    change(&mut network, &mut transport, payload.slice())?;
    let mut into = std::io::Cursor::new(packet);
    network.write(&mut into).ok()?;
    transport.map_or(Some(()), |header| header.write(&mut into).ok())
}

/// Fills in the checksums of an IP packet's header and of its TCP or UDP. Anything else stays as it is.
pub(crate) fn fill_checksums(packet: &mut [u8]) -> Option<()> {
    rewrite(packet, |network, transport, payload| match (network, transport) {
        (IpHeaders::Ipv4(header, _), Some(transport)) => transport.update_checksum_ipv4(header, payload).ok(),
        (IpHeaders::Ipv6(header, _), Some(transport)) => transport.update_checksum_ipv6(header, payload).ok(),
        (_, None) => Some(()),
    })
}

/// Makes the headers of a long TCP segment those of its `nth` piece, which starts `offset` bytes into it.
pub(crate) fn fit_piece(packet: &mut [u8], nth: u16, offset: u32, is_last: bool) -> Option<()> {
    let whole = packet.len();
    rewrite(packet, |network, transport, _| {
        let tcp = transport.as_mut()?.mut_tcp()?;
        tcp.sequence_number = tcp.sequence_number.wrapping_add(offset);
        (tcp.fin, tcp.psh) = (tcp.fin && is_last, tcp.psh && is_last);
        if let IpHeaders::Ipv4(header, _) = network {
            header.identification = header.identification.wrapping_add(nth);
        }
        network.set_payload_len(whole - network.header_len()).ok()
    })
}

/// Equal for all packets between two addresses. It is not the card's hash, on which no driver depends.
pub(crate) fn flow(packet: &[u8]) -> Option<u32> {
    let (ip, _) = LaxIpSlice::from_slice(packet).ok()?;
    let octets = [ip.source_addr(), ip.destination_addr()].into_iter().flat_map(|end| match end {
        IpAddr::V4(end) => end.to_ipv6_mapped().octets(),
        IpAddr::V6(end) => end.octets(),
    });
    Some(octets.fold(0, |hash, byte| hash ^ u32::from(byte)))
}
