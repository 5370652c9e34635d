//! The QP context.

use zerocopy::big_endian::{U16, U32, U64};

use super::{Mlx, QpAttributes, QpState, QpStatus, Role};
use crate::addresses::{Gid, GlobalRoute, Mac};
use crate::fw::STATIC_RATE_OFFSET;
use crate::icm::Translation;
use crate::ids::Qpn;
use crate::link::Mtu;
use crate::mr::RemoteAccess;

layout! {
    pub(super) struct Path[0x2c] {
        0x00 => u8 { force_loopback[7], has_vlan[6] },
        0x03 => u8 { pkey_index[6:0] },
        0x04 => counter: u8,
        /// On Ethernet the low bits are the index of the source MAC.
        0x05 => u8 { has_grh[7], path_bits[6:0] },
        0x06 => remote_lid: U16,
        0x08 => u8 { ack_timeout[7:3], link_type[2:0] },
        0x09 => u8 { source_gid_index[6:0] },
        0x0a => u8 { static_rate[3:0] },
        0x0b => hop_limit: u8,
        0x0c => U32 { traffic_class[27:20], flow_label[19:0] },
        0x10 => remote_gid: [u8; 16],
        /// Linux's `sched_queue`. Ports count from 0 here, and on Ethernet the service level is twice the priority.
        0x20 => u8 { is_data_queue[7], port[6:6], service_level[5:2], queue_policy[1:0] },
        0x21 => vlan_index: u8,
        /// Packets keep the source MAC that software wrote; they get the path's priority, and its VLAN.
        0x22 => u8 { keeps_source_mac[7], force_priority[6], force_vlan[3] },
        0x26 => remote_mac: [u8; 6],
    }
}

layout! {
    pub(super) struct QpContext[0xf8] {
        0x00 => U32 { state[31:28], service[23:16], migration_state[12:11] },
        0x04 => pd: U32,
        0x08 => u8 { mtu[7:5], log_max_message[4:0] },
        /// Strides are in units of 16 bytes.
        0x09 => u8 { log_rq_size[7:3], log_rq_stride[2:0] },
        0x0a => u8 { log_sq_size[6:3], log_sq_stride[2:0] },
        0x0b => u8 { roce_mode[7:6], reserved_lkey[4] },
        0x0c => uar: U32,
        0x10 => local_qpn: U32,
        0x14 => remote_qpn: U32,
        0x18 => path: Path,
        /// Linux's `params1`.
        0x70 => U32 {
            ack_request_frequency[31:28],
            log_max_rd_atomic[23:21],
            retry_count[18:16],
            rnr_retry[15:13],
            fast_registration[11],
        },
        0x78 => U32 { send_psn[23:0] },
        0x7c => send_cqn: U32,
        0x80 => entropy: U16,
        /// Linux's `params2`.
        0x90 => U32 {
            log_max_dest_rd_atomic[23:21],
            remote_read[15],
            remote_write[14],
            remote_atomic[13],
            ignores_credits[4],
        },
        0x94 => U32 { min_rnr_timer[28:24], receive_psn[23:0] },
        0x98 => xrcd: U32,
        0x9c => receive_cqn: U32,
        0xa0 => record: U64,
        0xa8 => qkey: U32,
        0xac => U32 { has_srq[24], srqn[23:0] },
        0xc0 => U32 { keeps_vlan[30] },
        0xc8 => translation: Translation,
    }
}

bitflags::bitflags! {
    /// Which optional fields a command sets: Linux's `mlx4_qp_optpar`.
    #[derive(Clone, Copy)]
    pub(super) struct Optional: u32 {
        const REMOTE_READ = 1 << 1;
        const REMOTE_ATOMIC = 1 << 2;
        const REMOTE_WRITE = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const QKEY = 1 << 5;
        const MIN_RNR_TIMER = 1 << 6;
        const PATH = 1 << 7;
        const MAX_RD_ATOMIC = 1 << 8;
        const MAX_DEST_RD_ATOMIC = 1 << 9;
        const RETRY_COUNT = 1 << 12;
        const RNR_RETRY = 1 << 13;
        const ACK_TIMEOUT = 1 << 14;
        const SCHEDULE_QUEUE = 1 << 16;
        const COUNTER = 1 << 20;
    }
}

layout! {
    /// The mailbox of every QP command.
    pub(super) struct Mailbox[0x100] {
        0x00 => optional: U32,
        0x08 => context: QpContext,
    }
}

/// In the card's numbering.
pub(super) const STATES: [QpState; 8] = {
    use QpState::*;
    [Reset, Init, ReadyToReceive, ReadyToSend, SendError, Drained, Error, Draining]
};
/// A path's link type.
pub(super) const ETHERNET: u8 = 1;

#[derive(Clone, Copy)]
pub(crate) struct RingShape {
    pub(crate) slots: u32,
    pub(crate) stride: usize,
}

impl RingShape {
    pub(super) fn bytes(self) -> usize {
        self.slots as usize * self.stride
    }

    /// Log2 of its slots, and of its stride in units of 16 bytes.
    pub(super) fn logs(self) -> (u32, u32) {
        (self.slots.ilog2(), (self.stride / 16).ilog2())
    }
}

/// What every command repeats of a QP, beside what the owner has granted it.
pub(crate) struct Fixed {
    pub(crate) role: Role,
    pub(crate) pd: u32,
    pub(crate) send_cqn: u32,
    pub(crate) receive_cqn: u32,
    pub(crate) srqn: Option<u32>,
    pub(crate) xrcd: u32,
    pub(crate) send_ring: RingShape,
    /// With the bus address of its doorbell record.
    pub(crate) receive_ring: Option<(RingShape, u64)>,
    pub(crate) fast_registration: bool,
    pub(crate) mlx: Option<Mlx>,
}

impl Fixed {
    /// Of a QP that has only a send ring.
    pub(crate) fn new(role: Role, pd: u32, cqn: u32, send_ring: RingShape) -> Self {
        let (srqn, xrcd, receive_ring, fast_registration, mlx) = Default::default();
        Self {
            role,
            pd,
            send_cqn: cqn,
            receive_cqn: cqn,
            srqn,
            xrcd,
            send_ring,
            receive_ring,
            fast_registration,
            mlx,
        }
    }
}

impl Mailbox {
    /// Reads QUERY_QP's reply. Before it has a path, the card does not know the QP's port.
    pub(super) fn status(&self, port_in_init: u8) -> QpStatus {
        let (context, path) = (&self.context, &self.context.path);
        let state = STATES[context.state() as usize % STATES.len()];
        let is_ethernet = path.link_type() == ETHERNET;
        let connected = state != QpState::Init && (path.remote_lid != 0 || path.remote_mac != [0; 6]);
        let mut remote_access = RemoteAccess::empty();
        remote_access.set(RemoteAccess::READ, context.remote_read());
        remote_access.set(RemoteAccess::WRITE, context.remote_write());
        remote_access.set(RemoteAccess::ATOMIC, context.remote_atomic());
        let attributes = QpAttributes {
            remote_lid: (connected && !is_ethernet).then_some(path.remote_lid.get()),
            remote_qpn: connected.then_some(Qpn::from_word(context.remote_qpn.get())),
            port: if state != QpState::Init { path.port() + 1 } else { port_in_init },
            pkey_index: path.pkey_index(),
            mtu: Mtu::from_code(context.mtu()),
            service_level: path.service_level() / if is_ethernet { 2 } else { 1 },
            send_psn: context.send_psn(),
            receive_psn: context.receive_psn(),
            ack_timeout: path.ack_timeout(),
            retries: context.retry_count() as u8,
            rnr_retries: context.rnr_retry() as u8,
            rnr_timer: context.min_rnr_timer() as u8,
            force_loopback: path.force_loopback(),
            global_route: path.has_grh().then_some(GlobalRoute {
                gid: Gid(path.remote_gid),
                source_index: path.source_gid_index(),
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class() as u8,
                flow_label: path.flow_label(),
                mac: is_ethernet.then_some(Mac(path.remote_mac)),
            }),
            remote_access,
            reads_outstanding: 1 << context.log_max_rd_atomic(),
            reads_served: 1 << context.log_max_dest_rd_atomic(),
            qkey: context.qkey.get(),
            static_rate: path.static_rate().saturating_sub(STATIC_RATE_OFFSET),
            path_bits: if is_ethernet { 0 } else { path.path_bits() },
        };
        QpStatus { state, attributes }
    }
}
