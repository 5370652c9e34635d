//! The QP context, and which of its parts each change of state carries.

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32};

use super::{QpAttributes, QpState, QpStatus};
use crate::cmd::{Capabilities, Features};
use crate::error::{Error, Result, check_range};
use crate::icm::Translation;
use crate::ids::{MASK_24, Qpn};
use crate::port::{Mtu, UNICAST_LIDS, check_port};

layout! {
    pub(super) struct Path[0x2c] {
        0x00 => flags: u8,
        0x03 => pkey_index: u8,
        0x04 => counter: u8,
        0x06 => remote_lid: U16,
        /// Bits 7:3.
        0x08 => ack_timeout: u8,
        /// The port in bit 6, and the service level in bits 5:2.
        0x20 => schedule_queue: u8,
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
        0x0c => uar: U32,
        0x10 => local_qpn: U32,
        0x14 => remote_qpn: U32,
        0x18 => path: Path,
        /// Acknowledgement frequency in bits 31:28, retries in 18:16, RNR retries in 15:13.
        0x70 => requester: U32,
        0x78 => send_psn: U32,
        0x7c => send_cqn: U32,
        0x90 => responder: U32,
        /// The RNR timer in bits 28:24, above the PSN.
        0x94 => rnr_and_receive_psn: U32,
        0x98 => xrc_domain: U32,
        0x9c => receive_cqn: U32,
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

const OPTIONAL_REMOTE_RIGHTS: u32 = 0b111 << 1;
const OPTIONAL_PKEY_INDEX: u32 = 1 << 4;
const OPTIONAL_RNR_TIMER: u32 = 1 << 6;
const OPTIONAL_PATH: u32 = 1 << 7;
const OPTIONAL_REQUESTER_READS: u32 = 1 << 8;
const OPTIONAL_RESPONDER_READS: u32 = 1 << 9;
const OPTIONAL_RETRIES: u32 = 1 << 12;
const OPTIONAL_RNR_RETRIES: u32 = 1 << 13;
const OPTIONAL_ACK_TIMEOUT: u32 = 1 << 14;
const OPTIONAL_SCHEDULE_QUEUE: u32 = 1 << 16;
const OPTIONAL_COUNTER: u32 = 1 << 20;

/// In the card's numbering.
const STATES: [QpState; 8] = {
    use QpState::*;
    [Reset, Init, ReadyToReceive, ReadyToSend, SendError, Drained, Error, Draining]
};
const MIGRATED: u32 = 3 << 11;
const ACK_REQUEST_FREQUENCY: u32 = 8 << 28;
/// Linux subtracts 4 from a stride of zero when there is no receive ring, so cards are known to take this.
const NO_RECEIVE_RING: u8 = 0xfc;
const SRQ_VALID: u32 = 1 << 24;
/// Credits are counted per QP, which means nothing with an SRQ.
const RESPONDER_IGNORES_CREDITS: u32 = 1 << 4;
const FORCE_LOOPBACK: u8 = 0x80;
const DEFAULT_SCHEDULE_QUEUE: u8 = 0x83;
const NO_COUNTER: u8 = 0xff;

/// What a kind of QP is to the card.
#[derive(Clone, Copy)]
pub(crate) struct Role {
    pub(crate) service_type: u8,
    /// Added to the QP's number. Only the low bits choose the context, and the card echoes the rest.
    pub(crate) number_tag: u32,
    /// It sends requests.
    pub(crate) requester: bool,
    /// It serves them.
    pub(crate) responder: bool,
}

/// What a QP has from its creation on.
pub(super) struct Fixed {
    pub(super) role: Role,
    pub(super) qpn: Qpn,
    pub(super) pd: u32,
    pub(super) uar: u32,
    pub(super) send_cqn: u32,
    pub(super) receive_cqn: u32,
    pub(super) srqn: Option<u32>,
    pub(super) xrc_domain: u32,
    pub(super) send_slots: u32,
    pub(super) send_stride: usize,
    pub(super) translation: Translation,
}

/// Fills one command's mailbox as Linux's `__mlx4_ib_modify_qp` would.
pub(super) struct Builder<'a> {
    fixed: &'a Fixed,
    caps: &'a Capabilities,
    attributes: &'a QpAttributes,
    optional: u32,
    context: QpContext,
}

impl<'a> Builder<'a> {
    pub(super) fn new(
        fixed: &'a Fixed,
        caps: &'a Capabilities,
        attributes: &'a QpAttributes,
        to: QpState,
    ) -> Self {
        let state = STATES.iter().position(|&state| state == to).unwrap_or_default() as u32;
        let context = QpContext {
            flags: (state << 28 | u32::from(fixed.role.service_type) << 16 | MIGRATED).into(),
            pd: fixed.pd.into(),
            receive_ring: NO_RECEIVE_RING,
            send_ring: (fixed.send_slots.ilog2() << 3 | (fixed.send_stride / 16).ilog2()) as u8,
            uar: fixed.uar.into(),
            local_qpn: fixed.qpn.get().into(),
            requester: ACK_REQUEST_FREQUENCY.into(),
            send_cqn: fixed.send_cqn.into(),
            responder: fixed.srqn.map_or(0, |_| RESPONDER_IGNORES_CREDITS).into(),
            receive_cqn: fixed.receive_cqn.into(),
            srq: fixed.srqn.map_or(0, |srqn| SRQ_VALID | srqn).into(),
            ..QpContext::new_zeroed()
        };
        Self { fixed, caps, attributes, optional: 0, context }
    }

    pub(super) fn finish(self) -> Mailbox {
        Mailbox { optional: self.optional.into(), context: self.context, ..Mailbox::new_zeroed() }
    }

    /// What the card reads only when it first gets the QP.
    pub(super) fn queues(mut self) -> Self {
        self.context.xrc_domain = self.fixed.xrc_domain.into();
        self.context.translation = self.fixed.translation;
        self
    }

    /// The port is not here: it reaches the card with the path.
    pub(super) fn partition(mut self) -> Result<Self> {
        check_port(self.attributes.port, self.caps)?;
        self.context.path.pkey_index = check_range("a P_Key index", self.attributes.pkey_index, 0..=127)?;
        self.optional |= OPTIONAL_PKEY_INDEX | OPTIONAL_REMOTE_RIGHTS;
        Ok(self)
    }

    fn required<T>(&self, name: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| {
            Error::Invalid(format!("QP {} needs the attribute {name} to reach a peer", self.fixed.qpn))
        })
    }

    pub(super) fn path(mut self) -> Result<Self> {
        let QpAttributes { remote_lid, port, service_level, force_loopback, .. } = *self.attributes;
        let remote_lid = check_range("a peer's LID", self.required("remote_lid", remote_lid)?, UNICAST_LIDS)?;
        let (port, level) =
            (check_port(port, self.caps)?, check_range("a service level", service_level, 0..=15)?);
        let path = &mut self.context.path;
        path.flags = if force_loopback { FORCE_LOOPBACK } else { 0 };
        path.remote_lid = remote_lid.into();
        path.schedule_queue = DEFAULT_SCHEDULE_QUEUE | (port - 1) << 6 | level << 2;
        self.optional |= OPTIONAL_PATH | OPTIONAL_SCHEDULE_QUEUE;
        Ok(self)
    }

    pub(super) fn peer(mut self) -> Result<Self> {
        let QpAttributes { remote_qpn, mtu, receive_psn, port, .. } = *self.attributes;
        self.context.remote_qpn = self.required("remote_qpn", remote_qpn)?.get().into();
        self.context.mtu_and_message = mtu.code() << 5 | self.caps.max_message_bytes.ilog2() as u8;
        self.context.rnr_and_receive_psn |= U32::new(check_range("a PSN", receive_psn, 0..=MASK_24)?);
        self.context.path.counter = NO_COUNTER;
        if self.caps.features.contains(Features::COUNTERS) && self.caps.counters > self.caps.ports.into() {
            self.context.path.counter = check_port(port, self.caps)? - 1;
            self.optional |= OPTIONAL_COUNTER;
        }
        if self.fixed.role.responder {
            self.optional |= OPTIONAL_RESPONDER_READS | OPTIONAL_REMOTE_RIGHTS;
        }
        Ok(self)
    }

    pub(super) fn rnr_timer(mut self) -> Result<Self> {
        if self.fixed.role.responder {
            let timer = check_range("an RNR timer", self.attributes.rnr_timer, 0..=31)?;
            self.context.rnr_and_receive_psn |= U32::new(u32::from(timer) << 24);
            self.optional |= OPTIONAL_RNR_TIMER;
        }
        Ok(self)
    }

    pub(super) fn retransmission(mut self) -> Result<Self> {
        let QpAttributes { ack_timeout, retries, rnr_retries, .. } = *self.attributes;
        self.context.path.ack_timeout = check_range("an acknowledgement timeout", ack_timeout, 0..=31)? << 3;
        self.optional |= OPTIONAL_ACK_TIMEOUT;
        if self.fixed.role.requester {
            let count = |what, value: u8| check_range(what, value, 0..=7).map(u32::from);
            let counts =
                count("a retry count", retries)? << 16 | count("an RNR retry count", rnr_retries)? << 13;
            self.context.requester |= U32::new(counts);
            self.optional |= OPTIONAL_RETRIES | OPTIONAL_RNR_RETRIES | OPTIONAL_REQUESTER_READS;
        }
        Ok(self)
    }

    pub(super) fn send_psn(mut self) -> Result<Self> {
        self.context.send_psn = check_range("a PSN", self.attributes.send_psn, 0..=MASK_24)?.into();
        Ok(self)
    }
}

impl Mailbox {
    /// Reads QUERY_QP's reply. Before it has a path, the card does not know the QP's port.
    pub(super) fn status(&self, port_in_init: u8) -> QpStatus {
        let Self { context, .. } = self;
        let (path, requester, receive) =
            (&context.path, context.requester.get(), context.rnr_and_receive_psn.get());
        let state = STATES[(context.flags.get() >> 28) as usize % STATES.len()];
        let connected = state != QpState::Init && path.remote_lid != 0;
        let attributes = QpAttributes {
            remote_lid: connected.then_some(path.remote_lid.get()),
            remote_qpn: connected.then_some(Qpn::from_word(context.remote_qpn.get())),
            port: if connected { (path.schedule_queue >> 6 & 1) + 1 } else { port_in_init },
            pkey_index: path.pkey_index & 0x7f,
            mtu: Mtu::from_code(context.mtu_and_message >> 5),
            service_level: path.schedule_queue >> 2 & 0xf,
            send_psn: context.send_psn.get() & MASK_24,
            receive_psn: receive & MASK_24,
            ack_timeout: path.ack_timeout >> 3,
            retries: (requester >> 16 & 7) as u8,
            rnr_retries: (requester >> 13 & 7) as u8,
            rnr_timer: (receive >> 24 & 0x1f) as u8,
            force_loopback: path.flags & FORCE_LOOPBACK != 0,
        };
        QpStatus { state, attributes }
    }
}
