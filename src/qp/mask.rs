//! Which attributes each change of state takes. Linux: `qp_state_table`.

use super::{QpState, Role};

bitflags::bitflags! {
    /// The attributes that a change of state sets. The values are those of verbs.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[doc(alias = "ibv_qp_attr_mask")]
    pub struct AttributeMask: u32 {
        /// An [event](crate::Event::SendQueueDrained) when the send queue has drained.
        const SQD_EVENT = 1 << 2;
        /// `remote_access`.
        const ACCESS_FLAGS = 1 << 3;
        /// `pkey_index`.
        const PKEY_INDEX = 1 << 4;
        /// `port`. The card learns it only on the way to ready-to-receive, so it is read there too.
        const PORT = 1 << 5;
        /// `qkey`.
        const QKEY = 1 << 6;
        /// The path: `port`, `remote_lid`, `service_level`, `static_rate`, `path_bits`, `global_route` and `force_loopback`.
        const AV = 1 << 7;
        /// `mtu`.
        const PATH_MTU = 1 << 8;
        /// `ack_timeout`.
        const TIMEOUT = 1 << 9;
        /// `retries`.
        const RETRY_CNT = 1 << 10;
        /// `rnr_retries`.
        const RNR_RETRY = 1 << 11;
        /// `receive_psn`.
        const RQ_PSN = 1 << 12;
        /// `reads_outstanding`.
        const MAX_QP_RD_ATOMIC = 1 << 13;
        /// `rnr_timer`.
        const MIN_RNR_TIMER = 1 << 15;
        /// `send_psn`.
        const SQ_PSN = 1 << 16;
        /// `reads_served`.
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        /// `remote_qpn`.
        const DEST_QPN = 1 << 20;
    }
}

/// What one change of state takes, on one kind of QP.
pub(super) struct Takes {
    pub(super) required: AttributeMask,
    pub(super) optional: AttributeMask,
    /// What [`QueuePair::modify`](super::QueuePair::modify), which has no mask, sets.
    pub(super) usual: AttributeMask,
}

/// `None` if there is no such change.
pub(super) fn takes(role: Role, from: QpState, to: QpState) -> Option<Takes> {
    use {AttributeMask as M, QpState::*};
    let when = |holds: bool, mask: M| if holds { mask } else { M::empty() };
    let (none, keys, running) =
        (M::empty(), M::PKEY_INDEX | M::QKEY, M::QKEY | M::ACCESS_FLAGS | M::MIN_RNR_TIMER);
    let peer = M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN;
    let responder = M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER;
    let requester = M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC;
    let initial = keys | M::PORT | M::ACCESS_FLAGS;
    let (required, optional, usual) = match (from, to) {
        (Reset, Init) => (initial, none, none),
        (Init, Init) => (none, initial, initial),
        (Init, ReadyToReceive) => {
            (peer | responder, keys | M::ACCESS_FLAGS, when(role.responder, M::ACCESS_FLAGS))
        }
        (ReadyToReceive, ReadyToSend) => (M::SQ_PSN | M::TIMEOUT | requester, running, none),
        (ReadyToSend, ReadyToSend) => (none, running, M::MIN_RNR_TIMER),
        (ReadyToSend, Drained) => (none, M::SQD_EVENT, M::SQD_EVENT),
        (Drained, Drained) => {
            let usual = keys | M::AV | M::TIMEOUT | requester | M::MIN_RNR_TIMER;
            (none, usual | running | responder | when(role.is_reliable(), M::PORT), usual)
        }
        (Drained, ReadyToSend) => (none, running, none),
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none, none),
        _ => return None,
    };
    let has = M::PKEY_INDEX
        | M::PORT
        | M::SQ_PSN
        | M::SQD_EVENT
        | if role.is_datagram() { M::QKEY } else { M::ACCESS_FLAGS | peer }
        | when(role.is_reliable(), M::TIMEOUT)
        | when(role.responder, responder)
        | when(role.requester, requester);
    Some(Takes { required: required & has, optional: optional & has, usual: (required | usual) & has })
}
