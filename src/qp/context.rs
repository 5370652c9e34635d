//! The QP context.

use zerocopy::big_endian::{U16, U32, U64};

use super::route::WITH_GRH;
use super::{GlobalRoute, QpAttributes, QpState, QpStatus, Role};
use crate::addresses::{Gid, Mac};
use crate::dma::Record;
use crate::icm::{Mtt, Translation};
use crate::ids::{MASK_24, Qpn};
use crate::mr::RemoteAccess;
use crate::port::Mtu;

layout! {
    pub(super) struct Path[0x2c] {
        0x00 => flags: u8,
        0x03 => pkey_index: u8,
        0x04 => counter: u8,
        /// On Ethernet the low bits are the index of the source MAC.
        0x05 => grh: u8,
        0x06 => remote_lid: U16,
        /// Bits 7:3, above the link type.
        0x08 => ack_timeout: u8,
        0x09 => source_gid_index: u8,
        0x0b => hop_limit: u8,
        /// In bits 27:20.
        0x0c => traffic_class: U32,
        0x10 => remote_gid: [u8; 16],
        /// The port in bit 6, and the service level in bits 5:2, or on Ethernet 5:3.
        0x20 => schedule_queue: u8,
        0x21 => vlan_index: u8,
        0x22 => ethernet_flags: u8,
        0x26 => remote_mac: [u8; 6],
    }
}

layout! {
    pub(super) struct QpContext[0xf8] {
        /// State in bits 31:28, service type in 23:16, migration state in 12:11.
        0x00 => flags: U32,
        0x04 => pd: U32,
        /// The MTU in bits 7:5, above log2 of the longest message.
        0x08 => mtu_and_message: u8,
        0x09 => receive_ring: u8,
        /// Log2 of the slots in bits 6:3, above log2 of the stride in units of 16 bytes.
        0x0a => send_ring: u8,
        /// In bits 7:6.
        0x0b => roce_mode: u8,
        0x0c => uar: U32,
        0x10 => local_qpn: U32,
        0x14 => remote_qpn: U32,
        0x18 => path: Path,
        /// Acknowledgement frequency in bits 31:28, log2 of the reads in 23:21, retries in 18:16, RNR retries in 15:13.
        0x70 => requester: U32,
        0x78 => send_psn: U32,
        0x7c => send_cqn: U32,
        0x80 => entropy: U16,
        /// Log2 of the reads in bits 23:21, and the peer's rights in 15:13.
        0x90 => responder: U32,
        /// The RNR timer in bits 28:24, above the PSN.
        0x94 => rnr_and_receive_psn: U32,
        0x98 => xrc_domain: U32,
        0x9c => receive_cqn: U32,
        0xa0 => record: U64,
        0xa8 => qkey: U32,
        0xac => srq: U32,
        0xc8 => translation: Translation,
    }
}

layout! {
    /// The mailbox of every QP command.
    pub(super) struct Mailbox[0x100] {
        /// Which optional fields the command sets.
        0x00 => optional: U32,
        0x08 => context: QpContext,
    }
}

/// In the card's numbering.
pub(super) const STATES: [QpState; 8] = {
    use QpState::*;
    [Reset, Init, ReadyToReceive, ReadyToSend, SendError, Drained, Error, Draining]
};
pub(super) const FORCE_LOOPBACK: u8 = 0x80;
/// The link type, beside a path's timeout.
pub(super) const ETHERNET: u8 = 1;
pub(super) const READS_SHIFT: u32 = 21;
pub(super) const RIGHTS: [(RemoteAccess, u32); 3] =
    [(RemoteAccess::READ, 1 << 15), (RemoteAccess::WRITE, 1 << 14), (RemoteAccess::ATOMIC, 1 << 13)];

#[derive(Clone, Copy)]
pub(super) struct RingShape {
    pub(super) slots: u32,
    pub(super) stride: usize,
}

impl RingShape {
    pub(super) fn bytes(self) -> usize {
        self.slots as usize * self.stride
    }

    pub(super) fn code(self) -> u8 {
        (self.slots.ilog2() << 3 | (self.stride / 16).ilog2()) as u8
    }
}

/// A QP's memory.
pub(crate) struct Rings {
    pub(super) mtt: Mtt,
    pub(super) send: RingShape,
    pub(super) receive: Option<(RingShape, Record)>,
}

/// What every command repeats of a QP.
pub(super) struct Fixed {
    pub(super) role: Role,
    pub(super) qpn: Qpn,
    pub(super) pd: u32,
    pub(super) uar: u32,
    pub(super) send_cqn: u32,
    pub(super) receive_cqn: u32,
    pub(super) srqn: Option<u32>,
    pub(super) xrc_domain: u32,
    pub(super) send_ring: RingShape,
    /// With the bus address of its doorbell record.
    pub(super) receive_ring: Option<(RingShape, u64)>,
    pub(super) fast_registration: bool,
    pub(super) is_qp0: bool,
    /// Since the change to ready-to-receive.
    pub(super) remote_qpn: Option<Qpn>,
    pub(super) translation: Translation,
}

impl Mailbox {
    /// Reads QUERY_QP's reply. Before it has a path, the card does not know the QP's port.
    pub(super) fn status(&self, port_in_init: u8) -> QpStatus {
        let Self { context, .. } = self;
        let (path, requester, receive) =
            (&context.path, context.requester.get(), context.rnr_and_receive_psn.get());
        let state = STATES[(context.flags.get() >> 28) as usize % STATES.len()];
        let is_ethernet = path.ack_timeout & 7 == ETHERNET;
        let connected = state != QpState::Init && (path.remote_lid != 0 || path.remote_mac != [0; 6]);
        let attributes = QpAttributes {
            remote_lid: (connected && !is_ethernet).then_some(path.remote_lid.get()),
            remote_qpn: connected.then_some(Qpn::from_word(context.remote_qpn.get())),
            port: if state != QpState::Init { (path.schedule_queue >> 6 & 1) + 1 } else { port_in_init },
            pkey_index: path.pkey_index & 0x7f,
            mtu: Mtu::from_code(context.mtu_and_message >> 5),
            service_level: (path.schedule_queue >> 2 & 0xf) >> u8::from(is_ethernet),
            send_psn: context.send_psn.get() & MASK_24,
            receive_psn: receive & MASK_24,
            ack_timeout: path.ack_timeout >> 3,
            retries: (requester >> 16 & 7) as u8,
            rnr_retries: (requester >> 13 & 7) as u8,
            rnr_timer: (receive >> 24 & 0x1f) as u8,
            force_loopback: path.flags & FORCE_LOOPBACK != 0,
            global_route: (path.grh & WITH_GRH != 0).then_some(GlobalRoute {
                gid: Gid(path.remote_gid),
                source_index: path.source_gid_index & 0x7f,
                hop_limit: path.hop_limit,
                traffic_class: (path.traffic_class.get() >> 20) as u8,
                mac: is_ethernet.then_some(Mac(path.remote_mac)),
            }),
            remote_access: RIGHTS
                .iter()
                .filter(|(_, bit)| context.responder.get() & bit != 0)
                .map(|&(right, _)| right)
                .collect(),
            reads_outstanding: 1 << (requester >> READS_SHIFT & 7),
            reads_served: 1 << (context.responder.get() >> READS_SHIFT & 7),
            qkey: context.qkey.get(),
        };
        QpStatus { state, attributes }
    }
}
