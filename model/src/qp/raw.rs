//! Raw Ethernet QPs, as `mlx4_en` uses them: whole frames out and in, and receive-side scaling.

use super::Qp;
use super::work::Work;
use crate::hca::Hca;
use crate::layout::context::qpc;
use crate::layout::ethernet::rss;
use crate::layout::queue::{cqe, cqe_opcode};
use crate::layout::wqe::{control, service, tagging};
use crate::packet::{Body, Frame, Packet, Route};
use crate::rules::{self, Checked};
use crate::{ip, wire};

impl Qp {
    pub(super) fn frame(&self, work: &Work, bytes: &[u8]) -> Checked<Packet> {
        let short = || rules::WQE_FORMAT.broken(format_args!("WQE {:#x} has no Ethernet header", work.index));
        let (mut frame, rest) = Frame::parse(bytes).ok_or_else(short)?;
        if tagging::INSERT.is_set(&work.wqe) {
            frame.tag = Some(tagging::TAG.get(&work.wqe) as u16);
        }
        let force_loopback = control::FORCE_LOOPBACK.is_set(&work.wqe);
        Ok(Packet {
            route: Route { port: self.port(), force_loopback, frame: Some(frame), ..Route::default() },
            service: service::MLX,
            pkey: 0,
            qpn: 0,
            psn: 0,
            solicited: false,
            body: Body::Raw,
            payload: rest.to_vec(),
        })
    }

    /// The QP that gets a frame which was steered to this one.
    pub fn spread(&self, packet: &Packet) -> u32 {
        match (self.get(qpc::RSS), packet.payload.get(2..).and_then(ip::flow)) {
            (0, _) => self.number,
            (_, Some(hash)) => self.get(rss::FIRST_QPN) + hash % (1 << self.get(rss::LOG_QPS)),
            (_, None) => self.get(rss::DEFAULT_QPN),
        }
    }

    pub(super) fn receive_frame(&mut self, hca: &mut Hca, packet: &Packet, frame: Frame) {
        let (stays, stripped) =
            if self.get(qpc::KEEP_VLAN) != 0 { (frame.tag, None) } else { (None, frame.tag) };
        let mut bytes = wire::ethernet(&Frame { tag: stays, ..frame }, &packet.payload);
        if self.get(qpc::SCATTER_FCS) == 0 {
            bytes.truncate(bytes.len() - Frame::CHECKSUM_BYTES);
        }
        if self.place_whole(hca, &[(0, &bytes)]) {
            self.finish_receive(hca, false, |qp, hca, index| {
                let mut entry = qp.cqe(hca, false, cqe_opcode::SEND, index);
                Frame { tag: stripped, ..frame }.describe(&mut entry);
                // The model vouches for no checksum, so that the host verifies each.
                cqe::CHECKSUM_STATUS.set(&mut entry, 0_u8);
                cqe::BYTE_COUNT.set(&mut entry, bytes.len() as u32);
                entry
            });
        }
    }
}
