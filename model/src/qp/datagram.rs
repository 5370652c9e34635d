//! Datagrams: UD QPs, and the MLX QPs behind QP0 and QP1.

use super::responder::send_opcode;
use super::work::Work;
use super::{Qp, global_header};
use crate::hca::Hca;
use crate::layout::boot::{diagnostics, init_hca};
use crate::layout::context::{path, qpc};
use crate::layout::mad::{grh, lrh, port_info, ud_header};
use crate::layout::queue::{cqe, event, syndrome};
use crate::layout::wqe::{control, datagram, mlx, service};
use crate::packet::{Body, Packet, Route, Trailer};
use crate::port::PKEYS;
use crate::rules::{self, Checked, Failure, ranged, require};

const ICRC: usize = 4;
// The packet opcodes of a datagram.
const SEND_ONLY: u32 = 0x64;
const SEND_ONLY_WITH_IMMEDIATE: u32 = 0x65;
// What follows an LRH.
const LOCAL: u32 = 2;
const GLOBAL: u32 = 3;

impl Qp {
    /// Whether it is a QP0: the first two special QPs are, and the next two are QP1s.
    fn is_qp0(&self) -> bool {
        self.service == service::MLX && self.number & 2 == 0
    }

    pub(super) fn datagram(&self, hca: &Hca, work: &Work, psn: u32) -> Checked<Packet> {
        let payload = work.gather(hca, self.domain(), 0, work.len)?;
        if self.service == service::MLX {
            return self.prebuilt(hca, work, &payload);
        }
        let address = work.segment(1);
        let check_port = hca.objects.profile.get(init_hca::CHECK_UD_PORT) != 0;
        if datagram::PD.get32(address) != self.get(qpc::PD)
            || check_port && datagram::PORT.get(address) != self.port() as u64 + 1
        {
            return Err(Failure::Code(syndrome::LOCAL_OPERATION));
        }
        let port = &hca.node.ports[self.port()];
        let fields = [
            datagram::TRAFFIC_CLASS,
            datagram::FLOW_LABEL,
            datagram::HOP_LIMIT,
            datagram::GID_INDEX,
            datagram::REMOTE_GID,
        ];
        let route = Route {
            port: self.port(),
            force_loopback: datagram::FORCE_LOOPBACK.is_set(address)
                || control::FORCE_LOOPBACK.is_set(&work.wqe),
            management: false,
            sl: datagram::SL.get(address) as u8,
            source_lid: port.lid(datagram::PATH_BITS.get(address) as u16),
            destination_lid: datagram::REMOTE_LID.get(address) as u16,
            grh: datagram::GRH.is_set(address).then(|| global_header(port, address, fields, payload.len())),
        };
        // A Q_Key with its top bit set stands for the QP's own.
        let qkey =
            Some(datagram::QKEY.get32(address)).filter(|qkey| qkey >> 31 == 0).unwrap_or(self.get(qpc::QKEY));
        Ok(Packet {
            route,
            service: service::UD,
            pkey: port.pkeys[self.path(path::PKEY_INDEX) as usize],
            qpn: datagram::REMOTE_QPN.get32(address),
            psn,
            solicited: control::SOLICITED.is_set(&work.wqe),
            body: Body::Datagram { qkey, source_qpn: self.number, trailer: work.trailer() },
            payload,
        })
    }

    /// Parses the packet that software built in an MLX WQE, from its LRH to the place for its ICRC.
    fn prebuilt(&self, hca: &Hca, work: &Work, bytes: &[u8]) -> Checked<Packet> {
        let short = || {
            rules::WQE_FORMAT
                .broken(format_args!("the packet in WQE {:#x} ends within its headers", work.index))
        };
        let (local, mut rest) = bytes.split_first_chunk::<{ lrh::SIZE }>().ok_or_else(short)?;
        let mut global = None;
        if ranged(local, lrh::NEXT_HEADER, LOCAL..=GLOBAL)? == GLOBAL {
            let (header, after) = rest.split_first_chunk::<{ grh::SIZE }>().ok_or_else(short)?;
            (global, rest) = (Some(Box::new(*header)), after);
        }
        let (header, mut rest) = rest.split_first_chunk::<{ ud_header::SIZE }>().ok_or_else(short)?;
        let mut trailer = Trailer::None;
        if ranged(header, ud_header::OPCODE, SEND_ONLY..=SEND_ONLY_WITH_IMMEDIATE)? != SEND_ONLY {
            let (value, after) = rest.split_first_chunk().ok_or_else(short)?;
            (trailer, rest) = (Trailer::Immediate(u32::from_be_bytes(*value)), after);
        }
        let payload = &rest[..rest.len().checked_sub(ICRC).ok_or_else(short)?];
        let dwords = bytes.len().div_ceil(4) as u32;
        ranged(local, lrh::LENGTH, dwords..=dwords)?;
        let destination = mlx::REMOTE_LID.get32(&work.wqe);
        ranged(local, lrh::DESTINATION_LID, destination..=destination)?;
        let management = mlx::VL15.is_set(&work.wqe);
        let on_vl15 = lrh::VL.get(local) == 15;
        require!(
            management == self.is_qp0() && management == on_vl15,
            WQE_FORMAT in mlx::VL15,
            "QP0, and only QP0, sends on VL 15"
        );

        let written = lrh::SOURCE_LID.get(local) as u16;
        let route = Route {
            port: self.port(),
            force_loopback: mlx::FORCE_LOOPBACK.is_set(&work.wqe),
            management,
            sl: lrh::SL.get(local) as u8,
            source_lid: if mlx::KEEP_SOURCE_LID.is_set(&work.wqe) {
                written
            } else {
                hca.node.ports[self.port()].lid(written)
            },
            destination_lid: destination as u16,
            grh: global,
        };
        let (qkey, source_qpn) = (ud_header::QKEY.get32(header), ud_header::SOURCE_QPN.get32(header));
        Ok(Packet {
            route,
            service: service::UD,
            pkey: ud_header::PKEY.get(header) as u16,
            qpn: ud_header::DESTINATION_QPN.get32(header),
            psn: ud_header::PSN.get32(header),
            solicited: ud_header::SOLICITED.is_set(header),
            body: Body::Datagram { qkey, source_qpn, trailer },
            payload: payload.to_vec(),
        })
    }

    /// The index of the P_Key by which the QP takes a datagram. QP0 takes any, and QP1 any in the table.
    fn partition(&self, hca: &mut Hca, packet: &Packet) -> Option<usize> {
        let own = self.path(path::PKEY_INDEX) as usize;
        if self.service != service::MLX {
            return self.check_partition(hca, packet).then_some(own);
        } else if self.is_qp0() {
            return Some(own);
        }
        let port = &mut hca.node.ports[self.port()];
        let index = (0..PKEYS).find(|&index| port.admits(index, packet.pkey));
        if index.is_none() {
            port.count_violation(port_info::PKEY_VIOLATIONS);
        }
        index
    }

    pub(super) fn receive_datagram(&mut self, hca: &mut Hca, packet: &Packet) {
        let Body::Datagram { qkey, source_qpn, trailer } = packet.body else { return };
        let Some(pkey_index) = self.partition(hca, packet) else { return };
        if !self.is_qp0() && qkey != self.get(qpc::QKEY) {
            return hca.node.ports[self.port()].count_violation(port_info::QKEY_VIOLATIONS);
        }
        match self.place_datagram(hca, packet) {
            Ok(true) => {}
            Ok(false) => return hca.count(self.port(), diagnostics::DATAGRAMS_DROPPED),
            Err(failure) => {
                let syndrome = self.syndrome(hca, failure);
                if !self.fail_receive(hca, syndrome) {
                    hca.raise_about(event::QP_FATAL, self.number);
                }
                return self.enter_error(hca);
            }
        }
        let route = &packet.route;
        self.finish_receive(hca, packet.solicited, |qp, hca, index| {
            let mut entry = qp.cqe(hca, false, send_opcode(trailer), index);
            let immediate = if let Trailer::Immediate(value) = trailer { value } else { pkey_index as u32 };
            for (field, value) in [
                (cqe::IMMEDIATE, immediate),
                (cqe::GRH, route.grh.is_some().into()),
                (cqe::PATH_BITS, hca.node.ports[route.port].path_bits(route.destination_lid).into()),
                (cqe::REMOTE_QPN_OR_SRQN, source_qpn),
                (cqe::SL, route.sl.into()),
                (cqe::REMOTE_LID, route.source_lid.into()),
                (cqe::CHECKSUM_STATUS, 0),
                (cqe::BYTE_COUNT, (grh::SIZE + packet.payload.len()) as u32),
            ] {
                field.set(&mut entry, value);
            }
            entry
        });
    }

    /// Writes a datagram to a receive, if one is posted. The first 40 bytes are the GRH's even without one.
    fn place_datagram(&mut self, hca: &mut Hca, packet: &Packet) -> Checked<bool> {
        if !self.take_receive(hca, self.source(hca, 0)?)? {
            return Ok(false);
        }
        self.fill_receive(hca, grh::SIZE as u64, &packet.payload)?;
        if let Some(header) = &packet.route.grh {
            self.fill_receive(hca, 0, &**header)?;
        }
        Ok(true)
    }
}
