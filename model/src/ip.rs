//! What the card knows of IP: headers for version 2 of RoCE, checksums, and the cutting of TCP segments.

use std::net::Ipv4Addr;

use crate::layout::mad::grh;
use crate::packet::Gid;

pub(crate) const ETHERTYPE_IPV4: u16 = 0x0800;
pub(crate) const ETHERTYPE_IPV6: u16 = 0x86dd;
pub(crate) const UDP: u8 = 17;
pub(crate) const UDP_BYTES: usize = 8;
pub(crate) const IPV4_BYTES: usize = 20;
const TCP: u8 = 6;

fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    let words = parts.iter().flat_map(|part| part.chunks(2));
    let sum: u64 =
        words.map(|pair| u64::from(pair[0]) << 8 | pair.get(1).copied().map_or(0, u64::from)).sum();
    // Never zero, which to UDP means none.
    ((0xffff - sum % 0xffff) as u16).to_be_bytes()
}

/// The IPv4 header that says what an IPv6 one between mapped addresses does. None between others.
pub(crate) fn as_ipv4(header: &[u8; grh::SIZE]) -> Option<[u8; IPV4_BYTES]> {
    const DO_NOT_FRAGMENT: u8 = 0x40;
    let [source, destination] =
        [grh::SOURCE_GID, grh::DESTINATION_GID].map(|field| Gid::read(field.bytes(header)).ipv4());
    let [high, low] = (grh::LENGTH.get(header) as u16).wrapping_add(IPV4_BYTES as u16).to_be_bytes();
    let (class, hops) = (grh::TRAFFIC_CLASS.get(header) as u8, grh::HOP_LIMIT.get(header) as u8);
    let start = [0x45, class, high, low, 0, 0, DO_NOT_FRAGMENT, 0, hops, UDP];
    let addresses = [source?.octets(), destination?.octets()].concat();
    [&start[..], &checksum(&[&start, &addresses]), &addresses].concat().try_into().ok()
}

/// Undoes [`as_ipv4`].
pub(crate) fn from_ipv4(header: &[u8; IPV4_BYTES]) -> [u8; grh::SIZE] {
    let mapped = |at: usize| {
        Ipv4Addr::new(header[at], header[at + 1], header[at + 2], header[at + 3]).to_ipv6_mapped()
    };
    let mut global = [0; grh::SIZE];
    let length = u16::from_be_bytes([header[2], header[3]]).wrapping_sub(IPV4_BYTES as u16);
    for (field, value) in [
        (grh::VERSION, 6),
        (grh::TRAFFIC_CLASS, header[1]),
        (grh::NEXT_HEADER, header[9]),
        (grh::HOP_LIMIT, header[8]),
    ] {
        field.set(&mut global, value);
    }
    grh::LENGTH.set(&mut global, length);
    grh::SOURCE_GID.set_run(&mut global, &mapped(12).octets());
    grh::DESTINATION_GID.set_run(&mut global, &mapped(16).octets());
    global
}

/// An IP packet, split after its header.
struct Split<'a> {
    header: &'a mut [u8],
    protocol: u8,
    body: &'a mut [u8],
}

impl<'a> Split<'a> {
    fn new(packet: &'a mut [u8]) -> Option<Self> {
        let first = *packet.first()?;
        let (len, protocol) = match first >> 4 {
            4 if first & 0xf >= 5 => (usize::from(first & 0xf) * 4, 9),
            6 => (grh::SIZE, 6),
            _ => return None,
        };
        let (header, body) = packet.split_at_mut_checked(len)?;
        Some(Split { protocol: header[protocol], header, body })
    }

    fn is_ipv4(&self) -> bool {
        self.header[0] >> 4 == 4
    }
}

/// Fills in the checksums of an IP packet's header and of its TCP or UDP. Anything else stays as it is.
pub(crate) fn fill_checksums(packet: &mut [u8]) -> Option<()> {
    let split = Split::new(packet)?;
    let (is_ipv4, Split { header, protocol, body }) = (split.is_ipv4(), split);
    if is_ipv4 {
        header[10..12].fill(0);
        let sum = checksum(&[header]);
        header[10..12].copy_from_slice(&sum);
    }
    let at = [(TCP, 16), (UDP, 6)].into_iter().find(|&(known, _)| known == protocol)?.1;
    body.get_mut(at..at + 2)?.fill(0);
    let addresses = &header[if is_ipv4 { 12..20 } else { 8..40 }];
    let sum = checksum(&[addresses, &[0, protocol], &(body.len() as u32).to_be_bytes(), body]);
    body[at..at + 2].copy_from_slice(&sum);
    Some(())
}

/// Makes the headers of a long TCP segment those of its `nth` piece, which starts `offset` bytes into it.
pub(crate) fn fit_piece(packet: &mut [u8], nth: u16, offset: u32, is_last: bool) -> Option<()> {
    const FIN_AND_PUSH: u8 = 0x09;
    let whole = packet.len() as u16;
    let split = Split::new(packet).filter(|split| split.protocol == TCP && split.body.len() >= 20)?;
    let (is_ipv4, Split { header, body, .. }) = (split.is_ipv4(), split);
    if is_ipv4 {
        let id = u16::from_be_bytes([header[4], header[5]]).wrapping_add(nth);
        header[2..6].copy_from_slice([whole.to_be_bytes(), id.to_be_bytes()].as_flattened());
    } else {
        header[4..6].copy_from_slice(&(body.len() as u16).to_be_bytes());
    }
    let sequence = u32::from_be_bytes(*body[4..].first_chunk()?).wrapping_add(offset);
    body[4..8].copy_from_slice(&sequence.to_be_bytes());
    body[13] &= if is_last { u8::MAX } else { !FIN_AND_PUSH };
    Some(())
}

/// Equal for all packets between two addresses. It is not the card's hash, on which no driver depends.
pub(crate) fn flow(packet: &[u8]) -> Option<u32> {
    let addresses = packet.get(match packet.first()? >> 4 {
        4 => 12..20,
        6 => 8..40,
        _ => return None,
    })?;
    Some(addresses.iter().fold(0, |hash, &byte| hash ^ u32::from(byte)))
}
