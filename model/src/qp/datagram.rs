//! Messages of one packet: those of UD QPs, and what MLX QPs share with them.

use super::Qp;
use super::responder::send_opcode;
use super::work::Work;
use crate::hca::Hca;
use crate::ip;
use crate::layout::boot::{diagnostics, init_hca};
use crate::layout::context::{path, qpc};
use crate::layout::mad::{grh, port_info};
use crate::layout::queue::{cqe, event, syndrome};
use crate::layout::wqe::{control, datagram, service};
use crate::packet::{Body, Frame, Packet, Trailer};
use crate::port::PKEYS;
use crate::rules::{self, Checked, Failure};

/// What precedes an IP packet on InfiniBand.
const IPOIB_HEADER: usize = 4;

impl Qp {
    /// Whether it is a QP0: the first two special QPs are, and the next two are QP1s.
    pub(super) fn is_qp0(&self) -> bool {
        self.is_special && self.number & 2 == 0
    }

    /// The payload of a WQE's `nth` packet, after what the card does for IP.
    fn payload(&self, hca: &Hca, work: &Work, nth: u32) -> Checked<Vec<u8>> {
        let (headers, most) = work.segmentation().unwrap_or((&[], work.len));
        let (offset, len) = (nth * most, most.min(work.len - nth * most));
        let mut bytes = [headers, &work.gather(hca, self.domain(), offset, len)?].concat();
        let start = match Frame::parse(&bytes) {
            Some((_, rest)) if self.is_raw => bytes.len() - rest.len() + 2,
            _ => IPOIB_HEADER,
        };
        let packet = bytes.get_mut(start..).unwrap_or_default();
        if work.segmentation().is_some() {
            let no_tcp =
                || rules::WQE_FORMAT.broken(format_args!("WQE {:#x} has no TCP headers", work.index));
            ip::fit_piece(packet, nth as u16, offset, offset + len == work.len).ok_or_else(no_tcp)?;
        }
        if (self.is_raw || !self.is_mlx()) && control::CHECKSUMS.is_set(&work.wqe) {
            ip::fill_checksums(packet);
        }
        Ok(bytes)
    }

    pub(super) fn datagram(&self, hca: &Hca, work: &Work, nth: u32, psn: u32) -> Checked<Packet> {
        let payload = self.payload(hca, work, nth)?;
        if self.is_raw {
            return self.frame(work, &payload);
        } else if self.is_mlx() {
            return self.prebuilt(hca, work, &payload);
        }
        let address = work.segment(1);
        let check_port = hca.objects.profile.get(init_hca::CHECK_UD_PORT) != 0;
        if datagram::PD.get32(address) != self.get(qpc::PD)
            || check_port && datagram::PORT.get(address) != self.port() as u64 + 1
        {
            return Err(Failure::Code(syndrome::LOCAL_OPERATION));
        }
        let mut route = self.datagram_route(hca, address, payload.len())?;
        route.force_loopback |= control::FORCE_LOOPBACK.is_set(&work.wqe);
        // A Q_Key with its top bit set stands for the QP's own.
        let qkey =
            Some(datagram::QKEY.get32(address)).filter(|qkey| qkey >> 31 == 0).unwrap_or(self.get(qpc::QKEY));
        Ok(Packet {
            route,
            service: service::UD,
            pkey: hca.node.ports[self.port()].pkeys[self.path(path::PKEY_INDEX) as usize],
            qpn: datagram::REMOTE_QPN.get32(address),
            psn,
            solicited: control::SOLICITED.is_set(&work.wqe),
            body: Body::Datagram { qkey, source_qpn: self.number, trailer: work.trailer() },
            payload,
        })
    }

    /// The index of the P_Key by which the QP takes a datagram. QP0 takes any, and QP1 any in the table.
    fn partition(&self, hca: &mut Hca, packet: &Packet) -> Option<usize> {
        let own = self.path(path::PKEY_INDEX) as usize;
        if !self.is_mlx() {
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
        let (Body::Datagram { qkey, source_qpn, trailer }, route) = (packet.body, &packet.route) else {
            return;
        };
        let Some(pkey_index) = self.partition(hca, packet) else { return };
        if !self.is_qp0() && qkey != self.get(qpc::QKEY) {
            return hca.node.ports[self.port()].count_violation(port_info::QKEY_VIOLATIONS);
        }
        // The first 40 bytes are the GRH's even without one. An IPv4 header takes the second half.
        let ipv4 = route.ipv4().and_then(ip::as_ipv4);
        let header: &[u8] =
            ipv4.as_ref().map_or(route.grh.as_deref().map_or(&[], |header| header), |header| header);
        if !self.place_whole(hca, &[(grh::SIZE, &packet.payload), (grh::SIZE - header.len(), header)]) {
            return;
        }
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
                // The model vouches for no checksum, so that the host verifies each.
                (cqe::CHECKSUM_STATUS, 0),
                (cqe::BYTE_COUNT, (grh::SIZE + packet.payload.len()) as u32),
            ] {
                field.set(&mut entry, value);
            }
            route.frame.iter().for_each(|frame| frame.describe(&mut entry));
            entry
        });
    }

    /// Writes pieces of a message to a receive, at their offsets, and says whether that is to be completed.
    pub(super) fn place_whole(&mut self, hca: &mut Hca, pieces: &[(usize, &[u8])]) -> bool {
        let mut place = || {
            let is_posted = self.take_receive(hca, self.source(hca, 0)?)?;
            for &(offset, bytes) in pieces.iter().filter(|_| is_posted) {
                self.fill_receive(hca, offset as u64, bytes)?;
            }
            Ok(is_posted)
        };
        match place() {
            Ok(true) => return true,
            Ok(false) => hca.count(self.port(), diagnostics::DATAGRAMS_DROPPED),
            Err(failure) => {
                let syndrome = self.syndrome(hca, failure);
                if !self.fail_receive(hca, syndrome) {
                    hca.raise_about(event::QP_FATAL, self.number);
                }
                self.enter_error(hca);
            }
        }
        false
    }
}
