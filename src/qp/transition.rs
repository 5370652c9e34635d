//! Which parts of the context each change of state carries, as Linux's `__mlx4_ib_modify_qp` has it.
//!
//! Each step adds only what the QP's role uses, so a change is the same list of steps for every kind of QP.

use zerocopy::FromZeros;
use zerocopy::big_endian::U32;

use super::context::{ETHERNET, FORCE_LOOPBACK, Fixed, Mailbox, QpContext, READS_SHIFT, RIGHTS, STATES};
use super::route::{Hop, WITH_GRH, ethernet_hop};
use super::{GlobalRoute, QpAttributes, QpState, Service};
use crate::addresses::RoceVersion;
use crate::error::{Error, Result, check_range};
use crate::hca::Hca;
use crate::ids::{MASK_24, Qpn};
use crate::mr::RemoteAccess;
use crate::port::{Mtu, UNICAST_LIDS, check_port};

const OPTIONAL_REMOTE_RIGHTS: u32 = 0b111 << 1;
const OPTIONAL_PKEY_INDEX: u32 = 1 << 4;
const OPTIONAL_QKEY: u32 = 1 << 5;
const OPTIONAL_RNR_TIMER: u32 = 1 << 6;
const OPTIONAL_PATH: u32 = 1 << 7;
const OPTIONAL_REQUESTER_READS: u32 = 1 << 8;
const OPTIONAL_RESPONDER_READS: u32 = 1 << 9;
const OPTIONAL_RETRIES: u32 = 1 << 12;
const OPTIONAL_RNR_RETRIES: u32 = 1 << 13;
const OPTIONAL_ACK_TIMEOUT: u32 = 1 << 14;
const OPTIONAL_SCHEDULE_QUEUE: u32 = 1 << 16;
const OPTIONAL_COUNTER: u32 = 1 << 20;

const MIGRATED: u32 = 3 << 11;
const ACK_REQUEST_FREQUENCY: u32 = 8 << 28;
/// Linux subtracts 4 from a stride of zero when there is no receive ring, so cards are known to take this.
const NO_RECEIVE_RING: u8 = 0xfc;
const SRQ_VALID: u32 = 1 << 24;
/// Credits are counted per QP, which means nothing with an SRQ.
const RESPONDER_IGNORES_CREDITS: u32 = 1 << 4;
const DEFAULT_SCHEDULE_QUEUE: u8 = 0x83;
const QP0_SCHEDULE_QUEUE: u8 = 0x3f;
const FAST_REGISTRATION: u32 = 1 << 11;
/// Beside the RoCE mode. Linux gives it to every QP that may register, so it is not known that one can without.
/// No descriptor can name that key.
const RESERVED_LKEY: u8 = 1 << 4;
const NO_COUNTER: u8 = 0xff;
const ROCE_V2: u8 = 2 << 6;
/// In a path's flags.
const HAS_VLAN: u8 = 1 << 6;
// In its Ethernet flags: packets get the path's priority, and its VLAN.
const FORCE_PRIORITY: u8 = 1 << 6;
const FORCE_VLAN: u8 = 1 << 3;

pub(super) struct Builder<'a> {
    fixed: &'a Fixed,
    hca: &'a Hca,
    attributes: &'a QpAttributes,
    optional: u32,
    context: QpContext,
}

impl<'a> Builder<'a> {
    pub(super) fn new(fixed: &'a Fixed, hca: &'a Hca, attributes: &'a QpAttributes, to: QpState) -> Self {
        let state = STATES.iter().position(|&state| state == to).unwrap_or_default() as u32;
        let context = QpContext {
            flags: (state << 28 | (fixed.role.service as u32) << 16 | MIGRATED).into(),
            pd: fixed.pd.into(),
            mtu_and_message: match fixed.role.service {
                Service::Ud => mtu_and_message(Mtu::Bytes4096, 8192),
                Service::Management => mtu_and_message(Mtu::Bytes4096, 2048),
                _ => 0,
            },
            receive_ring: fixed.receive_ring.map_or(NO_RECEIVE_RING, |(shape, _)| shape.code()),
            send_ring: fixed.send_ring.code(),
            uar: fixed.uar.into(),
            local_qpn: fixed.qpn.get().into(),
            requester: (ACK_REQUEST_FREQUENCY | if fixed.fast_registration { FAST_REGISTRATION } else { 0 })
                .into(),
            send_cqn: fixed.send_cqn.into(),
            responder: fixed.srqn.map_or(0, |_| RESPONDER_IGNORES_CREDITS).into(),
            receive_cqn: fixed.receive_cqn.into(),
            srq: fixed.srqn.map_or(0, |srqn| SRQ_VALID | srqn).into(),
            ..QpContext::new_zeroed()
        };
        Self { fixed, hca, attributes, optional: 0, context }
    }

    pub(super) fn finish(self) -> Mailbox {
        Mailbox { optional: self.optional.into(), context: self.context, ..Mailbox::new_zeroed() }
    }

    /// What the card reads only when it first gets the QP.
    pub(super) fn queues(mut self) -> Self {
        self.context.xrc_domain = self.fixed.xrc_domain.into();
        self.context.roce_mode = if self.fixed.fast_registration { RESERVED_LKEY } else { 0 };
        self.context.translation = self.fixed.translation;
        self.context.record = self.fixed.receive_ring.map_or(0, |(_, record)| record).into();
        self
    }

    /// The port is not here: it reaches the card with the path.
    pub(super) fn partition(mut self) -> Result<Self> {
        self.port()?;
        self.context.path.pkey_index = check_range("a P_Key index", self.attributes.pkey_index, 0..=127)?;
        self.optional |= OPTIONAL_PKEY_INDEX;
        if self.fixed.role.is_datagram() {
            self.context.qkey = self.attributes.qkey.into();
            self.optional |= OPTIONAL_QKEY;
        }
        Ok(self)
    }

    /// Reads and atomics need the responder's resources, which a QP gets with its peer.
    pub(super) fn rights(mut self, has_resources: bool) -> Self {
        if !self.fixed.role.is_datagram() {
            let possible = if has_resources && self.fixed.role.responder {
                RemoteAccess::all()
            } else {
                RemoteAccess::WRITE
            };
            let granted = RIGHTS
                .iter()
                .filter(|&&(right, _)| (self.attributes.remote_access & possible).contains(right));
            self.context.responder |= U32::new(granted.map(|(_, bit)| bit).sum());
            self.optional |= OPTIONAL_REMOTE_RIGHTS;
        }
        self
    }

    fn port(&self) -> Result<u8> {
        check_port(self.attributes.port, &self.hca.caps)
    }

    fn required<T>(&self, name: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| {
            Error::Invalid(format!("QP {} needs the attribute {name} to reach a peer", self.fixed.qpn))
        })
    }

    pub(super) fn path(mut self) -> Result<Self> {
        let QpAttributes { remote_lid, service_level, force_loopback, global_route, .. } = *self.attributes;
        let (queue, port) =
            (if self.fixed.is_qp0 { QP0_SCHEDULE_QUEUE } else { DEFAULT_SCHEDULE_QUEUE }, self.port()?);
        self.context.path.schedule_queue = queue | (port - 1) << 6;
        if self.hca.ethernet(port).is_some() {
            (self.context.path.ack_timeout, self.context.path.grh) = (ETHERNET, WITH_GRH);
            self.optional |= OPTIONAL_PATH;
        }
        if self.fixed.role.is_datagram() {
            return Ok(self);
        } else if let Some(hop) = ethernet_hop(self.hca, port, global_route, service_level)? {
            self.take(&hop);
        } else {
            let remote_lid =
                check_range("a peer's LID", self.required("remote_lid", remote_lid)?, UNICAST_LIDS)?;
            self.context.path.remote_lid = remote_lid.into();
            self.context.path.schedule_queue |= check_range("a service level", service_level, 0..=15)? << 2;
        }
        let path = &mut self.context.path;
        path.flags |= if force_loopback { FORCE_LOOPBACK } else { 0 };
        if let Some(route) = global_route {
            let GlobalRoute { gid, source_index, hop_limit, .. } = route.checked()?;
            (path.grh, path.remote_gid, path.source_gid_index) = (WITH_GRH, gid.0, source_index);
            (path.hop_limit, path.traffic_class) = (hop_limit, route.class_word().into());
        }
        self.optional |= OPTIONAL_PATH | OPTIONAL_SCHEDULE_QUEUE;
        Ok(self)
    }

    fn take(&mut self, hop: &Hop) {
        let path = &mut self.context.path;
        path.schedule_queue |= hop.priority << 3;
        (path.remote_mac, path.ethernet_flags) = (hop.mac.0, FORCE_PRIORITY);
        if let Some((_, index)) = hop.vlan {
            (path.flags, path.vlan_index, path.ethernet_flags) =
                (HAS_VLAN, index, FORCE_PRIORITY | FORCE_VLAN);
        }
        self.context.roce_mode = if hop.version == RoceVersion::V2 { ROCE_V2 } else { 0 };
    }

    pub(super) fn peer(mut self) -> Result<Self> {
        let QpAttributes { remote_qpn, mtu, receive_psn, reads_served, .. } = *self.attributes;
        if self.fixed.role.is_datagram() {
            return Ok(self);
        }
        self.context.remote_qpn = self.required("remote_qpn", remote_qpn)?.get().into();
        self.context.mtu_and_message = mtu_and_message(mtu, self.hca.caps.max_message_bytes);
        self.context.rnr_and_receive_psn |= U32::new(check_range("a PSN", receive_psn, 0..=MASK_24)?);
        if self.fixed.role.responder {
            self.context.responder |=
                reads("the reads that a QP serves", reads_served, self.hca.icm.layout.reads_per_qp)?;
            self.optional |= OPTIONAL_RESPONDER_READS;
            return Ok(self.rights(true));
        }
        Ok(self)
    }

    /// Each port's traffic goes to one counter.
    pub(super) fn counter(mut self) -> Result<Self> {
        self.context.path.counter = NO_COUNTER;
        if self.hca.caps.counts_ports() {
            self.context.path.counter = self.port()? - 1;
            self.optional |= OPTIONAL_COUNTER;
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
        let QpAttributes { ack_timeout, retries, rnr_retries, reads_outstanding, .. } = *self.attributes;
        if self.fixed.role.is_reliable() {
            self.context.path.ack_timeout |=
                check_range("an acknowledgement timeout", ack_timeout, 0..=31)? << 3;
            self.optional |= OPTIONAL_ACK_TIMEOUT;
        }
        if self.fixed.role.requester {
            let count = |what, value: u8| check_range(what, value, 0..=7).map(u32::from);
            let counts =
                count("a retry count", retries)? << 16 | count("an RNR retry count", rnr_retries)? << 13;
            let limit = self.hca.caps.max_requester_reads;
            self.context.requester |=
                U32::new(counts) | reads("a QP's outstanding reads", reads_outstanding, limit)?;
            self.optional |= OPTIONAL_RETRIES | OPTIONAL_RNR_RETRIES | OPTIONAL_REQUESTER_READS;
        }
        Ok(self)
    }

    pub(super) fn first_packet(mut self) -> Result<Self> {
        self.context.send_psn = check_range("a PSN", self.attributes.send_psn, 0..=MASK_24)?.into();
        if self.hca.caps.roce_v2 {
            let remote =
                self.fixed.remote_qpn.filter(|&qpn| qpn != self.fixed.qpn && !self.fixed.role.is_datagram());
            self.context.entropy = udp_source_port(self.fixed.qpn, remote).into();
        }
        Ok(self)
    }
}

fn mtu_and_message(mtu: Mtu, longest_message: u32) -> u8 {
    mtu.code() << 5 | longest_message.ilog2() as u8
}

fn reads(what: &'static str, count: u8, limit: u32) -> Result<U32> {
    check_range(what, count.into(), 1..=limit)
        .map(|count| U32::new(count.next_power_of_two().ilog2() << READS_SHIFT))
}

/// For RoCE version 2, but Linux sets it on InfiniBand too.
fn udp_source_port(local: Qpn, remote: Option<Qpn>) -> u16 {
    const DYNAMIC_PORTS: u16 = 0xc000;
    let fold = |qpn: Qpn| (qpn.get() ^ qpn.get() >> 16) as u16;
    DYNAMIC_PORTS | fold(local) ^ remote.map_or(0, fold)
}
