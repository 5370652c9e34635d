//! A QP's attributes, from verbs to the driver and back.

use std::sync::atomic::Ordering::Relaxed;

use mlx4_vfio::raw::{Access, AttributeMask as Mask};
use mlx4_vfio::{LinkLayer, Mtu, QpAttributes, QpState, QpStatus, Qpn, RemoteAccess};

use crate::abi::{self, qp_type};
use crate::ah::route_of;
use crate::errno::{EINVAL, EOPNOTSUPP, Result, require};
use crate::handle::find;
use crate::lock::lock;
use crate::qp::{Qp, STATES, state_code};

// The bits of the mask that the driver has no use for.
const STATE: u32 = 1 << 0;
const CUR_STATE: u32 = 1 << 1;
const ALT_PATH: u32 = 1 << 14;
const PATH_MIG_STATE: u32 = 1 << 18;
const RATE_LIMIT: u32 = 1 << 25;

const MIGRATED: u32 = 0;
/// Linux drops the bits of a PSN or a QPN beyond these.
const MASK_24: u32 = 0xff_ffff;

/// What `mask` does not name may be anything, so it is not judged.
fn attributes_of(attr: &abi::QpAttr, mask: Mask, port: u8) -> Result<QpAttributes> {
    let mut attributes = QpAttributes::default().port(port);
    for attribute in mask {
        attributes = match attribute {
            Mask::ACCESS_FLAGS => {
                attributes.remote_access(Access::from_bits_truncate(attr.qp_access_flags).remote())
            }
            Mask::PKEY_INDEX => attributes.pkey_index(attr.pkey_index.try_into()?),
            Mask::QKEY => attributes.qkey(attr.qkey),
            Mask::AV => {
                let path = &attr.ah_attr;
                attributes.global_route = route_of(path);
                attributes
                    .remote_lid(path.dlid)
                    .service_level(path.sl)
                    .static_rate(path.static_rate)
                    .path_bits(path.src_path_bits)
            }
            Mask::PATH_MTU => attributes.mtu(Mtu::from_bytes(128 << attr.path_mtu.min(6))?),
            Mask::TIMEOUT => attributes.ack_timeout(attr.timeout),
            Mask::RETRY_CNT => attributes.retries(attr.retry_cnt),
            Mask::RNR_RETRY => attributes.rnr_retries(attr.rnr_retry),
            Mask::RQ_PSN => attributes.receive_psn(attr.rq_psn & MASK_24),
            Mask::SQ_PSN => attributes.send_psn(attr.sq_psn & MASK_24),
            Mask::MAX_QP_RD_ATOMIC => attributes.reads_outstanding(attr.max_rd_atomic),
            Mask::MAX_DEST_RD_ATOMIC => attributes.reads_served(attr.max_dest_rd_atomic),
            Mask::MIN_RNR_TIMER => attributes.rnr_timer(attr.min_rnr_timer),
            Mask::DEST_QPN => attributes.remote_qpn(Qpn::new(attr.dest_qp_num & MASK_24)?),
            _ => attributes,
        };
    }
    Ok(attributes)
}

#[allow(unsafe_code)]
pub fn modify_qp(qp: usize, attr: Option<&abi::QpAttr>, bits: u32) -> Result<()> {
    let (qp, attr) = (find::<Qp>(qp)?, attr.ok_or(EINVAL)?);
    require(
        bits & (ALT_PATH | RATE_LIMIT) == 0
            && (bits & PATH_MIG_STATE == 0 || attr.path_mig_state == MIGRATED),
        EOPNOTSUPP,
    )?;
    let mut mask = Mask::from_bits(bits & !(STATE | CUR_STATE | PATH_MIG_STATE)).ok_or(EINVAL)?;
    // Programs give both ends of an XRC connection the masks of RC, and Linux drops what an end lacks.
    match qp.public.qp_type {
        qp_type::XRC_SEND => mask.remove(Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER),
        qp_type::XRC_RECV => mask.remove(Mask::MAX_QP_RD_ATOMIC | Mask::RETRY_CNT | Mask::RNR_RETRY),
        _ => {}
    }
    if mask.contains(Mask::SQD_EVENT) && attr.en_sqd_async_notify == 0 {
        mask.remove(Mask::SQD_EVENT);
    }
    let control = &mut *lock(&qp.control);
    let to = if bits & STATE == 0 {
        control.raw.state()?
    } else {
        *STATES.get(attr.qp_state as usize).ok_or(EINVAL)?
    };
    let port = if mask.contains(Mask::PORT) { Some(attr.port_num) } else { control.port };
    let path_port = mask.contains(Mask::AV).then_some(attr.ah_attr.port_num);
    require(port.zip(path_port).is_none_or(|(port, path_port)| port == path_port), EINVAL)?;
    let port = port.or(path_port);

    control.raw.modify(to, &attributes_of(attr, mask, port.unwrap_or(1))?, mask)?;
    control.port = port;
    // Taking a queue's lock ends another thread's bias, so this is done only for a change that concerns the queues.
    if matches!(to, QpState::Reset | QpState::ReadyToSend | QpState::Error)
        && let Some(sends) = &mut *qp.sends.lock()
    {
        let mut receives = (to == QpState::Reset).then(|| qp.receives.lock());
        // SAFETY: they are this QP's, and the change has just been made.
        unsafe { control.raw.follow(to, sends, receives.as_mut().and_then(|queue| queue.as_mut())) };
    }
    if to == QpState::Reset {
        qp.parents.forget_receives();
    } else if let (qp_type::UD, QpState::ReadyToReceive, Some(cq), Some(port)) =
        (qp.public.qp_type, to, &qp.parents.recv_cq, port)
        && qp.subject.context().device.port(port)?.link_layer() == LinkLayer::Ethernet
    {
        cq.poller.lock().ethernet_qps.insert(qp.public.qp_num);
    }
    qp.public.state.store(state_code(to), Relaxed);
    Ok(())
}

/// Like Linux, it gives everything, whatever the mask.
pub fn query_qp(
    qp: usize,
    into: Option<&mut abi::QpAttr>,
    mask: u32,
    init: Option<&mut abi::QpInitAttr>,
) -> Result<()> {
    let qp = find::<Qp>(qp)?;
    let QpStatus { state, attributes: known, .. } = lock(&qp.control).raw.query()?;
    let (qp_state, cap, public) = (state_code(state), qp.granted, &qp.public);
    if mask & STATE != 0 {
        public.state.store(qp_state, Relaxed);
    }
    *init.ok_or(EINVAL)? = abi::QpInitAttr {
        qp_context: public.qp_context.load(Relaxed),
        send_cq: public.send_cq,
        recv_cq: public.recv_cq,
        srq: public.srq,
        cap,
        qp_type: public.qp_type,
        sq_sig_all: (qp.send_flags != 0).into(),
    };
    let brief = abi::QpAttr { qp_state, cur_qp_state: qp_state, cap, ..Default::default() };
    *into.ok_or(EINVAL)? =
        if state == QpState::Reset { brief } else { with_attributes(brief, &known, state) };
    Ok(())
}

fn with_attributes(brief: abi::QpAttr, known: &QpAttributes, state: QpState) -> abi::QpAttr {
    let rights = [
        (RemoteAccess::READ, Access::REMOTE_READ),
        (RemoteAccess::WRITE, Access::REMOTE_WRITE),
        (RemoteAccess::ATOMIC, Access::REMOTE_ATOMIC),
    ];
    let grh = known.global_route.map(|route| abi::GlobalRoute {
        dgid: abi::Gid(route.gid.0),
        flow_label: route.flow_label,
        sgid_index: route.source_index,
        hop_limit: route.hop_limit,
        traffic_class: route.traffic_class,
    });
    abi::QpAttr {
        path_mtu: known.mtu.code().into(),
        qkey: known.qkey,
        rq_psn: known.receive_psn,
        sq_psn: known.send_psn,
        dest_qp_num: known.remote_qpn.map_or(0, Qpn::get),
        qp_access_flags: rights
            .iter()
            .filter(|(right, _)| known.remote_access.contains(*right))
            .map(|(_, flag)| flag.bits())
            .sum(),
        ah_attr: abi::AhAttr {
            grh: grh.unwrap_or_default(),
            dlid: known.remote_lid.unwrap_or(0),
            sl: known.service_level,
            src_path_bits: known.path_bits,
            static_rate: known.static_rate,
            is_global: grh.is_some().into(),
            port_num: known.port,
        },
        pkey_index: known.pkey_index.into(),
        sq_draining: (state == QpState::Draining).into(),
        max_rd_atomic: known.reads_outstanding,
        max_dest_rd_atomic: known.reads_served,
        min_rnr_timer: known.rnr_timer,
        port_num: known.port,
        timeout: known.ack_timeout,
        retry_cnt: known.retries,
        rnr_retry: known.rnr_retries,
        ..brief
    }
}
