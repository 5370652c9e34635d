//! The packets of MLX QPs, whose headers software builds: QP0 and QP1, on either kind of link.

use super::Qp;
use super::work::Work;
use crate::hca::Hca;
use crate::ip;
use crate::layout::mad::{grh, lrh, ud_header};
use crate::layout::wqe::{mlx, service};
use crate::packet::{Body, Frame, Packet, Route, Trailer};
use crate::rules::{self, Checked, ranged, require};

const ICRC: usize = 4;
// The packet opcodes of a datagram.
const SEND_ONLY: u32 = 0x64;
const SEND_ONLY_WITH_IMMEDIATE: u32 = 0x65;
// What follows an LRH.
const LOCAL: u32 = 2;
const GLOBAL: u32 = 3;

fn short() -> rules::Failure {
    rules::WQE_FORMAT.broken("the packet in the WQE ends within its headers")
}

/// Takes a header off the front.
fn take<const N: usize>(bytes: &mut &[u8]) -> Checked<[u8; N]> {
    let (header, rest) = bytes.split_first_chunk().ok_or_else(short)?;
    *bytes = rest;
    Ok(*header)
}

fn ethernet_route(bytes: &mut &[u8]) -> Checked<Route> {
    let mut frame;
    (frame, *bytes) = Frame::parse(bytes).ok_or_else(short)?;
    let ethertype = u16::from_be_bytes(take(bytes)?);
    let header = match ethertype {
        ip::ETHERTYPE_IPV4 => ip::from_ipv4(&take(bytes)?)
            .ok_or_else(|| rules::WQE_FORMAT.broken(format_args!("no IPv4 header follows its Ethertype")))?,
        _ => take(bytes)?,
    };
    if ethertype != Frame::ETHERTYPE_ROCE {
        require!(
            matches!(ethertype, ip::ETHERTYPE_IPV4 | ip::ETHERTYPE_IPV6),
            WQE_FORMAT,
            "{ethertype:#x} is no Ethertype of RoCE"
        );
        let udp: [u8; ip::UDP_BYTES] = take(bytes)?;
        frame.udp_ports = Some([0, 2].map(|at| u16::from_be_bytes([udp[at], udp[at + 1]])));
    }
    Ok(Route { grh: Some(Box::new(header)), frame: Some(frame), ..Route::default() })
}

impl Qp {
    fn infiniband_route(&self, hca: &Hca, wqe: &[u8], bytes: &mut &[u8]) -> Checked<Route> {
        let dwords = bytes.len().div_ceil(4) as u32;
        let local = &take::<{ lrh::SIZE }>(bytes)?;
        let has_grh = ranged(local, lrh::NEXT_HEADER, LOCAL..=GLOBAL)? == GLOBAL;
        ranged(local, lrh::LENGTH, dwords..=dwords)?;
        let destination = mlx::REMOTE_LID.get32(wqe);
        ranged(local, lrh::DESTINATION_LID, destination..=destination)?;
        let management = mlx::VL15.is_set(wqe);
        require!(
            management == self.is_qp0() && management == (lrh::VL.get(local) == 15),
            WQE_FORMAT in mlx::VL15,
            "QP0, and only QP0, sends on VL 15"
        );
        let written = lrh::SOURCE_LID.get(local) as u16;
        Ok(Route {
            lane: lrh::VL.get(local) as u8,
            sl: lrh::SL.get(local) as u8,
            source_lid: if mlx::KEEP_SOURCE_LID.is_set(wqe) {
                written
            } else {
                hca.node.ports[self.port()].lid(written)
            },
            destination_lid: destination as u16,
            grh: has_grh.then(|| take::<{ grh::SIZE }>(bytes).map(Box::new)).transpose()?,
            ..Route::default()
        })
    }

    /// Parses a packet from its first header to the place for its ICRC.
    pub(super) fn prebuilt(&self, hca: &Hca, work: &Work, mut bytes: &[u8]) -> Checked<Packet> {
        let route = match hca.node.ports[self.port()].ethernet {
            Some(_) => ethernet_route(&mut bytes)?,
            None => self.infiniband_route(hca, &work.wqe, &mut bytes)?,
        };
        let header = &take::<{ ud_header::SIZE }>(&mut bytes)?;
        let trailer = match ranged(header, ud_header::OPCODE, SEND_ONLY..=SEND_ONLY_WITH_IMMEDIATE)? {
            SEND_ONLY => Trailer::None,
            _ => Trailer::Immediate(u32::from_be_bytes(take(&mut bytes)?)),
        };
        let (qkey, source_qpn) = (ud_header::QKEY.get32(header), ud_header::SOURCE_QPN.get32(header));
        Ok(Packet {
            route: Route {
                port: self.port(),
                force_loopback: mlx::FORCE_LOOPBACK.is_set(&work.wqe),
                ..route
            },
            service: service::UD,
            pkey: ud_header::PKEY.get(header) as u16,
            qpn: ud_header::DESTINATION_QPN.get32(header),
            psn: ud_header::PSN.get32(header),
            solicited: ud_header::SOLICITED.is_set(header),
            body: Body::Datagram { qkey, source_qpn, trailer },
            payload: bytes[..bytes.len().checked_sub(ICRC).ok_or_else(short)?].to_vec(),
        })
    }
}
