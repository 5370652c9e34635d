//! INIT_QP_ATTR: what librdmacm gives `ibv_modify_qp` on the way to each state. The QP itself is the program's.

use mlx4_vfio::raw::{Access, AttributeMask as Mask};
use rustix::io::Errno;
use zerocopy::FromZeros;

use super::abi::{QpAttr, qp_type};
use super::core::Core;
use super::id::Stage;
use crate::channel::{Outcome, require};
use crate::cm::exchange::Phase;
use crate::sa::DEFAULT_PKEY;

const STATE: u32 = 1 << 0;
const INIT: u32 = 1;
const RTR: u32 = 2;
const RTS: u32 = 3;

impl Core {
    pub(super) fn qp_attr(&self, number: u32, qp_state: u32) -> Outcome<QpAttr> {
        let (id, network) = (self.ids.get(&number).ok_or(Errno::NOENT)?, &self.network);
        require(id.names_card, Errno::INVAL)?;
        let mut attr =
            QpAttr { qp_state, port_num: network.port.number(), rq_psn: id.psn, ..QpAttr::new_zeroed() };
        let on_port = Mask::PKEY_INDEX | Mask::PORT;
        let Stage::Connection(exchange, _) = id.stage else {
            attr.pkey_index = network.pkey_index(DEFAULT_PKEY)?.into();
            attr.qkey = if id.is_datagram() { id.qkey(network)? } else { 0 };
            let last = if id.is_datagram() { Mask::QKEY } else { Mask::ACCESS_FLAGS };
            return Ok(QpAttr { mask: STATE | (on_port | last).bits(), ..attr });
        };
        let exchange = self.table.exchanges.get(&exchange).ok_or(Errno::INVAL)?;
        require(exchange.phase < Phase::Disconnecting, Errno::INVAL)?;
        // The reply has the last word on how many reads each end may have under way.
        let own = exchange.ours.as_ref().filter(|_| !exchange.is_active || exchange.theirs.is_none());
        let theirs = exchange.theirs.as_ref();
        let own = own.map(|ours| (ours.reads_served, ours.reads_outstanding));
        (attr.max_dest_rd_atomic, attr.max_rd_atomic) =
            own.or(theirs.map(|theirs| (theirs.reads_outstanding, theirs.reads_served))).unwrap_or_default();
        let (terms, only_if) = (&exchange.terms, |holds, mask| if holds { mask } else { Mask::empty() });
        let mask = match (qp_state, theirs) {
            (INIT, _) => {
                let reads = Access::REMOTE_READ | Access::REMOTE_ATOMIC;
                let reads = if attr.max_dest_rd_atomic == 0 { Access::empty() } else { reads };
                attr.qp_access_flags = (Access::REMOTE_WRITE | reads).bits();
                attr.pkey_index = network.pkey_index(terms.path.pkey)?.into();
                on_port | Mask::ACCESS_FLAGS
            }
            (RTR, Some(theirs)) => {
                attr.ah_attr = network.ah_attr(&terms.path)?;
                (attr.path_mtu, attr.dest_qp_num) = (terms.path.mtu.code().into(), theirs.qpn.get());
                let responder = Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
                Mask::AV
                    | Mask::PATH_MTU
                    | Mask::DEST_QPN
                    | Mask::RQ_PSN
                    | only_if(id.qp_type != qp_type::XRC_SEND, responder)
            }
            (RTS, Some(theirs)) => {
                (attr.sq_psn, attr.retry_cnt, attr.rnr_retry) =
                    (theirs.psn, terms.retries, theirs.rnr_retries);
                attr.timeout = id.ack_timeout.unwrap_or(terms.ack_timeout);
                let requester = Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC;
                Mask::SQ_PSN | Mask::TIMEOUT | only_if(id.qp_type != qp_type::XRC_RECV, requester)
            }
            _ => return Err(Errno::INVAL),
        };
        Ok(QpAttr { mask: STATE | mask.bits(), ..attr })
    }
}
