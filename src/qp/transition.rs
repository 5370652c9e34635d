//! Which parts of the context each change of state carries, as Linux's `__mlx4_ib_modify_qp` has it.
//!
//! Each step adds only what the QP's role uses, so a change is the same list of steps for every kind of QP.

use zerocopy::FromZeros;

use super::context::{ETHERNET, Fixed, Mailbox, Optional, QpContext, STATES};
use super::route::{Hop, ethernet_hop};
use super::{GlobalRoute, QpAttributes, QpState, Service};
use crate::addresses::RoceVersion;
use crate::context::{Context, Object};
use crate::error::{Error, Result, check_range};
use crate::ids::{MASK_24, Qpn};
use crate::link::Mtu;
use crate::mr::RemoteAccess;
use crate::port::{UNICAST_LIDS, check_port};

const MIGRATED: u8 = 3;
const ACK_REQUEST_FREQUENCY: u8 = 8;
/// Linux subtracts 4 from a stride of zero when there is no receive ring, so cards are known to take this.
const NO_RECEIVE_RING: (u32, u32) = (0x1f, 4);
/// Linux gives every QP this one.
const QUEUE_POLICY: u8 = 3;
/// Its schedule queue has this in place of a service level.
const QP0_LANE: u8 = 15;
const NO_COUNTER: u8 = 0xff;
const ROCE_V2: u8 = 2;

pub(super) struct Builder<'a> {
    fixed: &'a Fixed,
    qp: &'a Object,
    device: &'a Context,
    attributes: &'a QpAttributes,
    optional: Optional,
    context: QpContext,
}

impl<'a> Builder<'a> {
    pub(super) fn new(fixed: &'a Fixed, qp: &'a Object, attributes: &'a QpAttributes, to: QpState) -> Self {
        let (log_sq_size, log_sq_stride) = fixed.send_ring.logs();
        let (log_rq_size, log_rq_stride) =
            fixed.receive_ring.map_or(NO_RECEIVE_RING, |(shape, _)| shape.logs());
        let context = QpContext {
            pd: fixed.pd.into(),
            uar: qp.grant.uar.into(),
            local_qpn: qp.number().into(),
            send_cqn: fixed.send_cqn.into(),
            receive_cqn: fixed.receive_cqn.into(),
            ..QpContext::new_zeroed()
        }
        .with_state(STATES.iter().position(|&state| state == to).unwrap_or_default() as u32)
        .with_service(fixed.role.service as u32)
        .with_migration_state(MIGRATED)
        .with_log_sq_size(log_sq_size)
        .with_log_sq_stride(log_sq_stride)
        .with_log_rq_size(log_rq_size)
        .with_log_rq_stride(log_rq_stride)
        .with_ack_request_frequency(ACK_REQUEST_FREQUENCY)
        .with_fast_registration(fixed.fast_registration)
        .with_has_srq(fixed.srqn.is_some())
        .with_srqn(fixed.srqn.unwrap_or(0))
        // Credits are counted per QP, which means nothing with an SRQ.
        .with_ignores_credits(fixed.srqn.is_some());
        let context = match fixed.role.service {
            Service::Ud => with_sizes(context, Mtu::Bytes4096, 8192),
            Service::Management => with_sizes(context, Mtu::Bytes4096, 2048),
            _ => context,
        };
        Self { fixed, qp, device: &qp.context, attributes, optional: Optional::empty(), context }
    }

    pub(super) fn finish(self) -> Mailbox {
        Mailbox { optional: self.optional.bits().into(), context: self.context, ..Mailbox::new_zeroed() }
    }

    /// What the card reads only when it first gets the QP.
    pub(super) fn queues(mut self) -> Self {
        self.context.xrcd = self.fixed.xrcd.into();
        // Linux gives it to every QP that may register, so it is not known that one can without. No sge can name that key.
        self.context.set_reserved_lkey(self.fixed.fast_registration);
        self.context.translation = self.qp.grant.mtt.translation();
        self.context.record = self.fixed.receive_ring.map_or(0, |(_, record)| record).into();
        self
    }

    /// The port is not here: it reaches the card with the path.
    pub(super) fn partition(mut self) -> Result<Self> {
        self.port()?;
        self.context.path.set_pkey_index(check_range("a P_Key index", self.attributes.pkey_index, 0..=127)?);
        self.optional |= Optional::PKEY_INDEX;
        if self.fixed.role.is_datagram() {
            self.context.qkey = self.attributes.qkey.into();
            self.optional |= Optional::QKEY;
        }
        Ok(self)
    }

    /// Reads and atomics need the responder's resources, which a QP gets with its peer.
    pub(super) fn rights(mut self, has_resources: bool) -> Self {
        if !self.fixed.role.is_datagram() {
            let (access, responds) =
                (self.attributes.remote_access, has_resources && self.fixed.role.responder);
            self.context.set_remote_write(access.contains(RemoteAccess::WRITE));
            self.context.set_remote_read(responds && access.contains(RemoteAccess::READ));
            self.context.set_remote_atomic(responds && access.contains(RemoteAccess::ATOMIC));
            self.optional |= Optional::REMOTE_READ | Optional::REMOTE_WRITE | Optional::REMOTE_ATOMIC;
        }
        self
    }

    fn qpn(&self) -> Qpn {
        Qpn::from_word(self.qp.number())
    }

    fn port(&self) -> Result<u8> {
        check_port(self.attributes.port, self.device.caps())
    }

    fn required<T>(&self, name: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| {
            Error::Invalid(format!("QP {} needs the attribute {name} to reach a peer", self.qpn()))
        })
    }

    pub(super) fn path(mut self) -> Result<Self> {
        let QpAttributes { remote_lid, service_level, force_loopback, global_route, .. } = *self.attributes;
        let (port, is_qp0) = (self.port()?, self.fixed.is_qp0);
        let mut path = self.context.path.with_port(port - 1).with_queue_policy(QUEUE_POLICY);
        path = if is_qp0 { path.with_service_level(QP0_LANE) } else { path.with_is_data_queue(true) };
        if self.device.ethernet(port).is_some() {
            path = path.with_link_type(ETHERNET).with_has_grh(true);
            self.optional |= Optional::PATH;
        }
        if self.fixed.role.is_datagram() {
            self.context.path = path;
            return Ok(self);
        } else if let Some(Hop { mac, version, vlan, priority }) =
            ethernet_hop(self.device, port, global_route, service_level)?
        {
            path = path.with_service_level(2 * priority).with_force_priority(true);
            path = path.with_has_vlan(vlan.is_some()).with_force_vlan(vlan.is_some());
            (path.remote_mac, path.vlan_index) = (mac.0, vlan.map_or(0, |(_, index)| index));
            self.context.set_roce_mode(if version == RoceVersion::V2 { ROCE_V2 } else { 0 });
        } else {
            path.remote_lid =
                check_range("a peer's LID", self.required("remote_lid", remote_lid)?, UNICAST_LIDS)?.into();
            path.set_service_level(check_range("a service level", service_level, 0..=15)?);
        }
        if let Some(route) = global_route {
            let GlobalRoute { gid, source_index, hop_limit, traffic_class, .. } = route.checked()?;
            path =
                path.with_has_grh(true).with_source_gid_index(source_index).with_traffic_class(traffic_class);
            (path.remote_gid, path.hop_limit) = (gid.0, hop_limit);
        }
        self.context.path = path.with_force_loopback(force_loopback);
        self.optional |= Optional::PATH | Optional::SCHEDULE_QUEUE;
        Ok(self)
    }

    pub(super) fn peer(mut self) -> Result<Self> {
        let QpAttributes { remote_qpn, mtu, receive_psn, reads_served: max_dest_rd_atomic, .. } =
            *self.attributes;
        if self.fixed.role.is_datagram() {
            return Ok(self);
        }
        self.context.remote_qpn = self.required("remote_qpn", remote_qpn)?.get().into();
        self.context = with_sizes(self.context, mtu, self.device.caps().max_message_bytes);
        self.context.set_receive_psn(check_range("a PSN", receive_psn, 0..=MASK_24)?);
        if self.fixed.role.responder {
            let limit = self.device.card.max_dest_rd_atomic;
            self.context.set_log_max_dest_rd_atomic(log_count(
                "the reads that a QP serves",
                max_dest_rd_atomic,
                limit,
            )?);
            self.optional |= Optional::MAX_DEST_RD_ATOMIC;
            return Ok(self.rights(true));
        }
        Ok(self)
    }

    /// Each port's traffic goes to one counter.
    pub(super) fn counter(mut self) -> Result<Self> {
        self.context.path.counter = NO_COUNTER;
        if self.device.caps().counts_ports() {
            self.context.path.counter = self.port()? - 1;
            self.optional |= Optional::COUNTER;
        }
        Ok(self)
    }

    pub(super) fn rnr_timer(mut self) -> Result<Self> {
        if self.fixed.role.responder {
            self.context.set_min_rnr_timer(check_range("an RNR timer", self.attributes.rnr_timer, 0..=31)?);
            self.optional |= Optional::MIN_RNR_TIMER;
        }
        Ok(self)
    }

    pub(super) fn retransmission(mut self) -> Result<Self> {
        let QpAttributes { ack_timeout, retries, rnr_retries, reads_outstanding: max_rd_atomic, .. } =
            *self.attributes;
        if self.fixed.role.is_reliable() {
            self.context.path.set_ack_timeout(check_range(
                "an acknowledgement timeout",
                ack_timeout,
                0..=31,
            )?);
            self.optional |= Optional::ACK_TIMEOUT;
        }
        if self.fixed.role.requester {
            self.context.set_retry_count(check_range("a retry count", retries, 0..=7)?);
            self.context.set_rnr_retry(check_range("an RNR retry count", rnr_retries, 0..=7)?);
            let limit = self.device.caps().max_requester_reads;
            self.context.set_log_max_rd_atomic(log_count("a QP's outstanding reads", max_rd_atomic, limit)?);
            self.optional |= Optional::RETRY_COUNT | Optional::RNR_RETRY | Optional::MAX_RD_ATOMIC;
        }
        Ok(self)
    }

    pub(super) fn first_packet(mut self, remote_qpn: Option<Qpn>) -> Result<Self> {
        self.context.set_send_psn(check_range("a PSN", self.attributes.send_psn, 0..=MASK_24)?);
        if self.device.caps().roce_v2 {
            let remote = remote_qpn.filter(|&qpn| qpn != self.qpn() && !self.fixed.role.is_datagram());
            self.context.entropy = udp_source_port(self.qpn(), remote).into();
        }
        Ok(self)
    }
}

fn with_sizes(context: QpContext, mtu: Mtu, longest_message: u32) -> QpContext {
    context.with_mtu(mtu.code()).with_log_max_message(longest_message.ilog2())
}

/// Rounded up.
fn log_count(what: &'static str, count: u8, limit: u32) -> Result<u32> {
    check_range(what, count.into(), 1..=limit).map(|count| count.next_power_of_two().ilog2())
}

/// For RoCE version 2, but Linux sets it on InfiniBand too.
fn udp_source_port(local: Qpn, remote: Option<Qpn>) -> u16 {
    const DYNAMIC_PORTS: u16 = 0xc000;
    let fold = |qpn: Qpn| (qpn.get() ^ qpn.get() >> 16) as u16;
    DYNAMIC_PORTS | fold(local) ^ remote.map_or(0, fold)
}
