//! The context that a change of state carries, as Linux's `__mlx4_ib_modify_qp` builds it.

use zerocopy::FromZeros;

use super::context::{ETHERNET, Fixed, Mailbox, Optional, QpContext, STATES};
use super::route::{Hop, ethernet_hop};
use super::{AttributeMask as Mask, Mlx, QpAttributes, QpState, Service};
use crate::addresses::{GlobalRoute, RoceVersion};
use crate::context::{Context, Object};
use crate::error::{Error, Result, check_range};
use crate::ids::{MASK_24, Qpn};
use crate::link::Mtu;
use crate::mr::RemoteAccess;
use crate::port::check_port;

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

/// What earlier changes have set, and later ones need.
#[derive(Clone, Copy, Default)]
pub(super) struct Known {
    access: RemoteAccess,
    serves_reads: bool,
    remote_qpn: Option<Qpn>,
}

impl Known {
    pub(super) fn after(self, attributes: &QpAttributes, mask: Mask) -> Self {
        Self {
            access: if mask.contains(Mask::ACCESS_FLAGS) { attributes.remote_access } else { self.access },
            serves_reads: if mask.contains(Mask::MAX_DEST_RD_ATOMIC) {
                attributes.reads_served > 0
            } else {
                self.serves_reads
            },
            remote_qpn: if mask.contains(Mask::DEST_QPN) { attributes.remote_qpn } else { self.remote_qpn },
        }
    }
}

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
            Service::Mlx => with_sizes(context, Mtu::Bytes4096, 2048),
            _ => context,
        };
        Self { fixed, qp, device: &qp.context, attributes, optional: Optional::empty(), context }
    }

    /// Adds what `mask` names, and what the card reads at this change whatever the mask.
    pub(super) fn build(mut self, from: QpState, to: QpState, mask: Mask, known: Known) -> Result<Mailbox> {
        let attributes = *self.attributes;
        if from == QpState::Reset {
            self.queues();
        }
        if self.fixed.mlx == Some(Mlx::Raw) {
            return self.raw();
        }
        if mask.contains(Mask::PORT) {
            self.port()?;
        }
        if mask.contains(Mask::AV) {
            self.path()?;
        } else if to == QpState::ReadyToReceive {
            self.schedule_queue()?;
            self.optional.set(Optional::PATH, self.context.path.link_type() == ETHERNET);
        } else if to == QpState::Drained && mask.contains(Mask::PORT) {
            self.schedule_queue()?;
            self.optional |= Optional::SCHEDULE_QUEUE;
        }
        for attribute in mask {
            let bit = self.set(attribute, &attributes)?;
            self.optional |= bit;
        }
        if mask.intersects(Mask::ACCESS_FLAGS | Mask::MAX_DEST_RD_ATOMIC) {
            self.rights(known);
        }
        match (from, to) {
            (QpState::Init, QpState::ReadyToReceive) => self.counter()?,
            (QpState::ReadyToReceive, QpState::ReadyToSend) => self.entropy(known.remote_qpn),
            _ => {}
        }
        Ok(Mailbox { optional: self.optional.bits().into(), context: self.context, ..Mailbox::new_zeroed() })
    }

    /// As `mlx4_en` does, this gives the whole context at each change, with no mask.
    fn raw(mut self) -> Result<Mailbox> {
        const NO_MTU: u8 = 7;
        const ANY_LENGTH: u8 = 31;
        self.queues();
        self.schedule_queue()?;
        self.counter()?;
        let context = self.context.with_mtu(NO_MTU).with_log_max_message(ANY_LENGTH).with_keeps_vlan(true);
        Ok(Mailbox { context, ..Mailbox::new_zeroed() })
    }

    /// Sets an attribute that is one field, and gives its bit of the optional mask.
    fn set(&mut self, attribute: Mask, from: &QpAttributes) -> Result<Optional> {
        let card = &self.device.card;
        let context = &mut self.context;
        Ok(match attribute {
            Mask::PKEY_INDEX => {
                context.path.set_pkey_index(check_range("a P_Key index", from.pkey_index, 0..=127)?);
                Optional::PKEY_INDEX
            }
            Mask::QKEY => {
                context.qkey = from.qkey.into();
                Optional::QKEY
            }
            Mask::PATH_MTU => {
                *context = with_sizes(*context, from.mtu, card.caps.max_message_bytes);
                Optional::empty()
            }
            Mask::DEST_QPN => {
                self.context.remote_qpn = self.required("remote_qpn", from.remote_qpn)?.get().into();
                Optional::empty()
            }
            Mask::RQ_PSN => {
                context.set_receive_psn(check_range("a PSN", from.receive_psn, 0..=MASK_24)?);
                Optional::empty()
            }
            Mask::SQ_PSN => {
                context.set_send_psn(check_range("a PSN", from.send_psn, 0..=MASK_24)?);
                Optional::empty()
            }
            Mask::MAX_DEST_RD_ATOMIC => {
                let log =
                    log_count("the reads that a QP serves", from.reads_served, card.quotas.reads_served)?;
                context.set_log_max_dest_rd_atomic(log);
                Optional::MAX_DEST_RD_ATOMIC
            }
            Mask::MAX_QP_RD_ATOMIC => {
                let log = log_count(
                    "a QP's outstanding reads",
                    from.reads_outstanding,
                    card.caps.max_requester_reads,
                )?;
                context.set_log_max_rd_atomic(log);
                Optional::MAX_RD_ATOMIC
            }
            Mask::MIN_RNR_TIMER => {
                context.set_min_rnr_timer(check_range("an RNR timer", from.rnr_timer, 0..=31)?);
                Optional::MIN_RNR_TIMER
            }
            Mask::TIMEOUT => {
                context.path.set_ack_timeout(check_range(
                    "an acknowledgement timeout",
                    from.ack_timeout,
                    0..=31,
                )?);
                Optional::ACK_TIMEOUT
            }
            Mask::RETRY_CNT => {
                context.set_retry_count(check_range("a retry count", from.retries, 0..=7)?);
                Optional::RETRY_COUNT
            }
            Mask::RNR_RETRY => {
                context.set_rnr_retry(check_range("an RNR retry count", from.rnr_retries, 0..=7)?);
                Optional::RNR_RETRY
            }
            _ => Optional::empty(),
        })
    }

    /// What the card reads only when it first gets the QP.
    fn queues(&mut self) {
        self.context.xrcd = self.fixed.xrcd.into();
        // Linux gives it to every QP that may register, so it is not known that one can without. No sge can name that key.
        self.context.set_reserved_lkey(self.fixed.fast_registration);
        self.context.translation = self.qp.grant.mtt.translation();
        self.context.record = self.fixed.receive_ring.map_or(0, |(_, record)| record).into();
    }

    /// Reads and atomics need the responder's resources, which a QP gets with its peer.
    fn rights(&mut self, Known { access, serves_reads, .. }: Known) {
        self.context.set_remote_write(access.contains(RemoteAccess::WRITE));
        self.context.set_remote_read(serves_reads && access.contains(RemoteAccess::READ));
        self.context.set_remote_atomic(serves_reads && access.contains(RemoteAccess::ATOMIC));
        self.optional |= Optional::REMOTE_READ | Optional::REMOTE_WRITE | Optional::REMOTE_ATOMIC;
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

    /// This is how the card learns the port.
    fn schedule_queue(&mut self) -> Result<()> {
        let port = self.port()?;
        let mut path = self.context.path.with_port(port - 1).with_queue_policy(QUEUE_POLICY);
        path = if self.fixed.mlx == Some(Mlx::Qp0) {
            path.with_service_level(QP0_LANE)
        } else {
            path.with_is_data_queue(true)
        };
        if self.device.ethernet(port).is_some() {
            path = match self.fixed.mlx {
                None => path.with_link_type(ETHERNET).with_has_grh(true),
                Some(Mlx::Raw) => path.with_link_type(ETHERNET),
                Some(_) => path.with_keeps_source_mac(true),
            };
        }
        if self.fixed.mlx == Some(Mlx::Qp1OverUdp) {
            self.context.set_roce_mode(ROCE_V2);
        }
        self.context.path = path;
        Ok(())
    }

    fn path(&mut self) -> Result<()> {
        self.schedule_queue()?;
        let QpAttributes {
            port,
            remote_lid,
            service_level,
            static_rate,
            path_bits,
            force_loopback,
            global_route,
            ..
        } = *self.attributes;
        let mut path = self.context.path.with_static_rate(self.device.caps().static_rate(static_rate));
        if let Some(Hop { mac, version, vlan, priority, .. }) =
            ethernet_hop(self.device, port, global_route, service_level)?
        {
            path = path.with_service_level(2 * priority).with_force_priority(true);
            path = path.with_has_vlan(vlan.is_some()).with_force_vlan(vlan.is_some());
            (path.remote_mac, path.vlan_index) = (mac.0, vlan.map_or(0, |(_, index)| index));
            self.context.set_roce_mode(if version == RoceVersion::V2 { ROCE_V2 } else { 0 });
        } else {
            path.remote_lid = self.required("remote_lid", remote_lid)?.into();
            path.set_service_level(check_range("a service level", service_level, 0..=15)?);
            path.set_path_bits(check_range("a LID's path bits", path_bits, 0..=127)?);
        }
        if let Some(route) = global_route {
            let GlobalRoute { gid, source_index, hop_limit, traffic_class, flow_label, .. } =
                route.checked()?;
            path = path.with_has_grh(true).with_source_gid_index(source_index);
            path = path.with_traffic_class(traffic_class).with_flow_label(flow_label);
            (path.remote_gid, path.hop_limit) = (gid.0, hop_limit);
        }
        self.context.path = path.with_force_loopback(force_loopback);
        self.optional |= Optional::PATH | Optional::SCHEDULE_QUEUE;
        Ok(())
    }

    /// Each port's traffic goes to one counter.
    fn counter(&mut self) -> Result<()> {
        self.context.path.counter = NO_COUNTER;
        if self.device.caps().counts_ports() {
            self.context.path.counter = self.port()? - 1;
            self.optional |= Optional::COUNTER;
        }
        Ok(())
    }

    fn entropy(&mut self, remote_qpn: Option<Qpn>) {
        if self.device.caps().roce_v2 {
            self.context.entropy =
                udp_source_port(self.qpn(), remote_qpn.filter(|&qpn| qpn != self.qpn())).into();
        }
    }
}

fn with_sizes(context: QpContext, mtu: Mtu, longest_message: u32) -> QpContext {
    context.with_mtu(mtu.code()).with_log_max_message(longest_message.ilog2())
}

/// Rounded up.
fn log_count(what: &'static str, count: u8, limit: u32) -> Result<u32> {
    check_range(what, count.into(), 0..=limit).map(|count| count.next_power_of_two().ilog2())
}

/// For RoCE version 2, but Linux sets it on InfiniBand too.
fn udp_source_port(local: Qpn, remote: Option<Qpn>) -> u16 {
    const DYNAMIC_PORTS: u16 = 0xc000;
    let fold = |qpn: Qpn| (qpn.get() ^ qpn.get() >> 16) as u16;
    DYNAMIC_PORTS | fold(local) ^ remote.map_or(0, fold)
}
