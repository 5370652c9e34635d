//! A packet as the bytes that would cross a link (InfiniBand, volume 1, chapters 7 and 9, annexes 16 and 17).

use crc::{Algorithm, CRC_32_ISO_HDLC, Crc};

use crate::ip;
use crate::layout::mad::{bth, grh, lrh};
use crate::layout::queue::syndrome;
use crate::layout::wqe::service;
use crate::packet::{Atomic, Body, Frame, Operation, Packet, Remote, Request, Response, Route, Trailer};

const ICRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISO_HDLC);
const VCRC: Crc<u16> = Crc::<u16>::new(&Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    check: 0,
    residue: 0,
});
const ICRC_BYTES: usize = 4;

// The low five bits of an opcode. Sends and writes have six each: see `place`.
const SEND: u8 = 0x00;
const WRITE: u8 = 0x06;
const READ: u8 = 0x0c;
const READ_FIRST: u8 = 0x0d;
const READ_MIDDLE: u8 = 0x0e;
const READ_LAST: u8 = 0x0f;
const READ_ONLY: u8 = 0x10;
const ACKNOWLEDGE: u8 = 0x11;
const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
const COMPARE_SWAP: u8 = 0x13;
const FETCH_ADD: u8 = 0x14;
const SEND_LAST_WITH_INVALIDATE: u8 = 0x16;
const SEND_ONLY_WITH_INVALIDATE: u8 = 0x17;

// The syndromes of an acknowledgement.
const ACK_WITHOUT_CREDITS: u8 = 0x1f;
const NOT_READY: u8 = 0x20;
const NAK: u8 = 0x60;

/// What a packet's place in its message adds to the opcode of a send or a write.
fn place(first: bool, last: bool, trailer: Trailer) -> u8 {
    let immediate = u8::from(trailer != Trailer::None);
    match (first, last) {
        (true, false) => 0,
        (false, false) => 1,
        (false, true) => 2 + immediate,
        (true, true) => 4 + immediate,
    }
}

fn push_trailer(trailer: Trailer, headers: &mut Vec<u8>) {
    if let Trailer::Immediate(word) | Trailer::Invalidate(word) = trailer {
        headers.extend(word.to_be_bytes());
    }
}

fn push_request(request: Request, headers: &mut Vec<u8>) -> u8 {
    let Request { operation, first, last, trailer, .. } = request;
    let mut push_remote = |Remote { address, rkey, .. }, rest: &[&[u8]]| {
        headers.extend([&address.to_be_bytes()[..], &rkey.to_be_bytes(), &rest.concat()].concat());
    };
    let opcode = match (operation, trailer) {
        (Operation::Send, Trailer::Invalidate(_)) if first => SEND_ONLY_WITH_INVALIDATE,
        (Operation::Send, Trailer::Invalidate(_)) => SEND_LAST_WITH_INVALIDATE,
        (Operation::Send, _) => SEND + place(first, last, trailer),
        (Operation::Write(remote), _) => {
            if first {
                push_remote(remote, &[&remote.len.to_be_bytes()]);
            }
            WRITE + place(first, last, trailer)
        }
        (Operation::Read(remote), _) => {
            push_remote(remote, &[&remote.len.to_be_bytes()]);
            READ
        }
        // The format of the masked kinds is not public, so their masks are left out.
        (Operation::Atomic(remote, Atomic::CompareSwap { compare, swap, .. }), _) => {
            push_remote(remote, &[&swap.to_be_bytes(), &compare.to_be_bytes()]);
            COMPARE_SWAP
        }
        (Operation::Atomic(remote, Atomic::FetchAdd { add, .. }), _) => {
            push_remote(remote, &[&add.to_be_bytes(), &[0; 8]]);
            FETCH_ADD
        }
    };
    push_trailer(trailer, headers);
    opcode
}

fn push_response(response: Response, messages: u32, headers: &mut Vec<u8>) -> u8 {
    let (opcode, syndrome) = match response {
        Response::Data { first: false, last: false } => return READ_MIDDLE,
        Response::Data { first: true, last: false } => (READ_FIRST, ACK_WITHOUT_CREDITS),
        Response::Data { first: false, last: true } => (READ_LAST, ACK_WITHOUT_CREDITS),
        Response::Data { first: true, last: true } => (READ_ONLY, ACK_WITHOUT_CREDITS),
        Response::Old => (ATOMIC_ACKNOWLEDGE, ACK_WITHOUT_CREDITS),
        Response::Ack => (ACKNOWLEDGE, ACK_WITHOUT_CREDITS),
        Response::NotReady(wait) => (ACKNOWLEDGE, NOT_READY | wait & 0x1f),
        Response::OutOfSequence => (ACKNOWLEDGE, NAK),
        Response::Refused(syndrome::REMOTE_INVALID_REQUEST) => (ACKNOWLEDGE, NAK | 1),
        Response::Refused(syndrome::REMOTE_ACCESS) => (ACKNOWLEDGE, NAK | 2),
        Response::Refused(_) => (ACKNOWLEDGE, NAK | 3),
    };
    headers.extend((u32::from(syndrome) << 24 | messages & 0xff_ffff).to_be_bytes());
    opcode
}

/// From the base transport header to the padding.
fn transport(packet: &Packet) -> Vec<u8> {
    let (mut bytes, mut payload) = (vec![0; bth::SIZE], packet.payload.clone());
    let opcode = match packet.body {
        Body::Request(request) => {
            bth::WANTS_ACK.set(&mut bytes, request.wants_ack && packet.service != service::UC);
            if packet.service == service::XRC {
                bytes.extend(request.srqn.to_be_bytes());
            }
            push_request(request, &mut bytes)
        }
        Body::Response(response, messages) => {
            if let (Response::Old, Ok(old)) = (response, payload[..].try_into()) {
                payload = u64::from_ne_bytes(old).to_be_bytes().into();
            }
            push_response(response, messages, &mut bytes)
        }
        Body::Datagram { qkey, source_qpn, trailer } => {
            bytes.extend([qkey, source_qpn].map(u32::to_be_bytes).concat());
            push_trailer(trailer, &mut bytes);
            SEND + place(true, true, trailer)
        }
        Body::Raw => return payload,
    };
    // The wire numbers XRC 5, and the other services as a context does.
    let service = if packet.service == service::XRC { 5 } else { packet.service };
    let padding = payload.len().next_multiple_of(4) - payload.len();
    for (field, value) in [
        (bth::OPCODE, u32::from(service << 5 | opcode)),
        (bth::SOLICITED, packet.solicited.into()),
        (bth::MIGRATED, 1),
        (bth::PAD, padding as u32),
        (bth::PKEY, packet.pkey.into()),
        (bth::DESTINATION_QPN, packet.qpn),
        (bth::PSN, packet.psn),
    ] {
        field.set(&mut bytes, value);
    }
    [bytes, payload, vec![0; padding]].concat()
}

/// The invariant checksum takes as all ones whatever a switch or a router may change.
fn invariant_crc(mut local: [u8; lrh::SIZE], global: Option<[u8; grh::SIZE]>, transport: &[u8]) -> [u8; 4] {
    let mut transport = transport.to_vec();
    bth::VARIANT.set(&mut transport, u8::MAX);
    lrh::VL.set(&mut local, u8::MAX);
    let mut digest = ICRC.digest();
    if let Some(mut global) = global {
        [grh::TRAFFIC_CLASS, grh::FLOW_LABEL, grh::HOP_LIMIT]
            .iter()
            .for_each(|field| field.set(&mut global, u32::MAX));
        digest.update(&[0xff; lrh::SIZE]);
        digest.update(&global);
    } else {
        digest.update(&local);
    }
    digest.update(&transport);
    digest.finalize().to_le_bytes()
}

/// A whole frame. `rest` starts with the Ethertype.
pub(crate) fn ethernet(frame: &Frame, rest: &[u8]) -> Vec<u8> {
    const SHORTEST: usize = 60;
    let mut bytes = [frame.destination, frame.source].map(|mac| mac.to_be_bytes()[2..].to_vec()).concat();
    bytes.extend(frame.tag.iter().flat_map(|&tag| [Frame::ETHERTYPE_VLAN, tag]).flat_map(u16::to_be_bytes));
    bytes.extend(rest);
    bytes.resize(bytes.len().max(SHORTEST), 0);
    bytes.extend(ICRC.checksum(&bytes).to_le_bytes());
    bytes
}

/// From the Ethertype to the invariant checksum.
fn roce(route: &Route, mut global: [u8; grh::SIZE], transport: &[u8]) -> Vec<u8> {
    let ports = route.frame.and_then(|frame| frame.udp_ports);
    let length = (ports.map_or(0, |_| ip::UDP_BYTES) + transport.len() + ICRC_BYTES) as u16;
    grh::LENGTH.set(&mut global, length);
    let udp: Vec<_> =
        ports.iter().flat_map(|&[from, to]| [from, to, length, 0]).flat_map(u16::to_be_bytes).collect();
    // With the bits that the checksum takes as ones.
    let (ethertype, network, variant): (_, _, &[u8]) = match route.ipv4().and(ip::as_ipv4(&global)) {
        Some(header) => {
            (ip::ETHERTYPE_IPV4, header.to_vec(), &[0, 0xff, 0, 0, 0, 0, 0, 0, 0xff, 0, 0xff, 0xff])
        }
        None => (
            ports.map_or(Frame::ETHERTYPE_ROCE, |_| ip::ETHERTYPE_IPV6),
            global.to_vec(),
            &[0xf, 0xff, 0xff, 0xff, 0, 0, 0, 0xff],
        ),
    };
    let mut parts = [vec![0xff; lrh::SIZE], network.clone(), udp.clone(), transport.to_vec()];
    parts[1].iter_mut().zip(variant).for_each(|(byte, ones)| *byte |= ones);
    parts[2].iter_mut().skip(6).for_each(|byte| *byte = 0xff);
    bth::VARIANT.set(&mut parts[3], u8::MAX);
    [&ethertype.to_be_bytes()[..], &network, &udp, transport, &ICRC.checksum(&parts.concat()).to_le_bytes()]
        .concat()
}

/// From the first header to the last checksum.
pub(crate) fn encode(packet: &Packet) -> Vec<u8> {
    let (route, transport) = (&packet.route, transport(packet));
    match (route.frame, route.grh.as_deref()) {
        (Some(frame), Some(&global)) => return ethernet(&frame, &roce(route, global, &transport)),
        (Some(frame), None) => return ethernet(&frame, &transport),
        (None, _) => {}
    }
    let mut global = route.grh.as_deref().copied();
    global.iter_mut().for_each(|header| grh::LENGTH.set(header, (transport.len() + ICRC_BYTES) as u64));
    let mut local = [0; lrh::SIZE];
    let length = lrh::SIZE + global.map_or(0, |header| header.len()) + transport.len() + ICRC_BYTES;
    for (field, value) in [
        (lrh::VL, route.lane.into()),
        (lrh::SL, route.sl.into()),
        (lrh::NEXT_HEADER, 2 + u16::from(global.is_some())),
        (lrh::DESTINATION_LID, route.destination_lid),
        (lrh::LENGTH, (length / 4) as u16),
        (lrh::SOURCE_LID, route.source_lid),
    ] {
        field.set(&mut local, value);
    }
    let checksum = invariant_crc(local, global, &transport);
    let mut bytes =
        [&local[..], global.as_ref().map_or(&[], |header| header), &transport, &checksum].concat();
    bytes.extend(VCRC.checksum(&bytes).to_le_bytes());
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The figures are those of the specification's worked example, a local RDMA write.
    #[test]
    fn both_checksums_match_the_specifications() {
        let dwords: [u32; 13] = [
            0x7012375c, 0x000e17d2, 0x0a202487, 0x0087b1b3, 0x000dec2a, 0x01710a1c, 0x015d4002, 0x38f27a05,
            0x0000000e, 0xbb884d85, 0xfd5cfba4, 0x728bc069, 0x0ed40000,
        ];
        let bytes = dwords.map(u32::to_be_bytes).concat();
        let (local, transport) = bytes.split_first_chunk().unwrap();
        let invariant = invariant_crc(*local, None, transport);
        assert_eq!(invariant, [0x96, 0x25, 0xb7, 0x5a]);
        assert_eq!(VCRC.checksum(&[&bytes[..], &invariant].concat()).to_le_bytes(), [0x45, 0xfa]);
    }
}
