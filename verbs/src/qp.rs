//! Creating QPs, and their multicast groups.

use std::sync::Mutex;

use mlx4_vfio::raw::{self, Granted, QpControl, QpInit, QpType, ReceiveSource, RecvQueue, SendQueue};
use mlx4_vfio::{Gid, QpState, Qpn, ReceiveQueueConfig, SendQueueConfig, XrcTarget};

use crate::abi::{self, qp_type};
use crate::context::{Context, Subject};
use crate::cq::Cq;
use crate::errno::{EINVAL, EOPNOTSUPP, Result, require};
use crate::handle::{Held, Kind, Tag, find, publish};
use crate::lock::{Lock, lock};
use crate::mr::Pd;
use crate::srq::{Srq, Xrcd};

pub struct Control {
    pub raw: QpControl,
    /// From the last change that named one. Another process may have made that, for an XRC target.
    pub port: Option<u8>,
}

/// The objects that a QP names.
#[derive(Default)]
pub struct Parents {
    pd: Option<Held<Pd>>,
    send_cq: Option<Held<Cq>>,
    pub recv_cq: Option<Held<Cq>>,
    srq: Option<Held<Srq>>,
    _xrcd: Option<Held<Xrcd>>,
    qpn: u32,
    is_datagram: bool,
    blocks_own_multicast: bool,
}

impl Parents {
    /// After a reset or the QP's end: frees the slots of the receives that it took from its SRQ, and that were not polled.
    pub fn forget_receives(&self) {
        if let Some(cq) = self.recv_cq.as_ref().filter(|_| self.srq.is_some() || self.is_datagram) {
            let poller = &mut cq.poller.lock();
            poller.ethernet_qps.remove(&self.qpn);
            raw::catch_up(&mut poller.queue);
        }
    }
}

impl Drop for Parents {
    fn drop(&mut self) {
        self.forget_receives();
    }
}

pub struct Qp {
    /// `IBV_SEND_SIGNALED`, if every request is.
    pub send_flags: u32,
    pub sends: Lock<Option<SendQueue>>,
    pub receives: Lock<Option<RecvQueue>>,
    pub granted: Granted,
    /// Before `parents`, so that the card has let go when those are told.
    pub control: Mutex<Control>,
    pub parents: Parents,
    pub subject: Subject,
}

impl Kind for Qp {
    const TAG: Tag = Tag::Qp;
    type Public = abi::Qp;
    type Hot = ();
}

/// In the numbering of verbs.
pub const STATES: [QpState; 7] = {
    use QpState::*;
    [Reset, Init, ReadyToReceive, ReadyToSend, Drained, SendError, Error]
};

pub fn state_code(state: QpState) -> u32 {
    let state = if state == QpState::Draining { QpState::Drained } else { state };
    STATES.iter().position(|&known| known == state).unwrap_or(STATES.len()) as u32
}

/// The program finds its PD, CQs and SRQ in the QP even if its type has no use for them. librdmacm relies on that.
fn adopt(
    (context, pd): (usize, usize),
    init: &mut abi::QpInitAttr,
    made: raw::Qp,
    mut parents: Parents,
) -> Result<usize> {
    let raw::Qp { control, sends, receives, granted } = made;
    (parents.qpn, parents.is_datagram, init.cap) =
        (control.number().get(), init.qp_type == qp_type::UD, granted);
    let public = abi::Qp {
        context,
        qp_context: { init.qp_context }.into(),
        pd,
        send_cq: init.send_cq,
        recv_cq: init.recv_cq,
        srq: init.srq,
        handle: parents.qpn,
        qp_num: parents.qpn,
        qp_type: init.qp_type,
        ..Default::default()
    };
    let qp = Qp {
        send_flags: if init.sq_sig_all == 0 { 0 } else { abi::wr::SIGNALED },
        sends: Lock::new(sends),
        receives: Lock::new(receives),
        granted,
        control: Control { raw: control, port: None }.into(),
        parents,
        subject: Subject::new(&find::<Context>(context)?),
    };
    let qp = publish(context, public, qp);
    Ok(qp.subject.enlist(&qp, qp.parents.qpn))
}

pub fn create_qp(pd: usize, init: Option<&mut abi::QpInitAttr>) -> Result<usize> {
    create(pd, init.ok_or(EINVAL)?, false)
}

fn create(pd: usize, init: &mut abi::QpInitAttr, blocks_own_multicast: bool) -> Result<usize> {
    let pd = Held::of(find::<Pd>(pd)?);
    let (context, kind, cap) = (pd.context, init.qp_type, init.cap);
    let receives = match kind {
        qp_type::RC if std::env::var_os("MLX4_ONLY_XRC").is_some() => return Err(EOPNOTSUPP),
        qp_type::RC | qp_type::UC | qp_type::UD => true,
        qp_type::XRC_SEND => false,
        qp_type::XRC_RECV => return Err(EINVAL),
        _ => return Err(EOPNOTSUPP),
    };
    let send_cq = Held::<Cq>::new(context, init.send_cq)?;
    let recv_cq = receives.then(|| Held::<Cq>::new(context, init.recv_cq)).transpose()?;
    let srq = Held::<Srq>::optional(context, if receives { init.srq } else { 0 })?;

    let own = ReceiveQueueConfig::new(cap.max_recv_wr.max(1)).max_buffers(cap.max_recv_sge.max(1));
    let source = recv_cq.as_ref().map(|cq| match &srq {
        Some(srq) => ReceiveSource::Srq(&srq.handle, &cq.handle),
        None => ReceiveSource::Own(own, &cq.handle),
    });
    let kind = match (kind, source) {
        (_, None) => QpType::XrcInitiator,
        (qp_type::RC, Some(source)) => QpType::Rc(source),
        (qp_type::UC, Some(source)) => QpType::Uc(source),
        (_, Some(source)) => QpType::Ud(source),
    };
    let sends = SendQueueConfig::new(cap.max_send_wr.max(1))
        .max_buffers(cap.max_send_sge.max(1))
        .max_inline(cap.max_inline_data);
    let made = raw::Qp::new(QpInit { kind, pd: &pd.pd, send_cq: &send_cq.handle, sends })?;
    let (mut parents, home) = (Parents::default(), (context, pd.address()));
    parents.blocks_own_multicast = blocks_own_multicast;
    (parents.pd, parents.send_cq, parents.recv_cq, parents.srq) = (Some(pd), Some(send_cq), recv_cq, srq);
    adopt(home, init, made, parents)
}

fn adopt_target(pd: usize, init: &mut abi::QpInitAttr, target: XrcTarget, xrcd: Held<Xrcd>) -> Result<usize> {
    let (context, mut parents) = (xrcd.context, Parents::default());
    parents._xrcd = Some(xrcd);
    adopt((context, pd), init, target.into(), parents)
}

pub fn create_qp_ex(context: usize, init: Option<&mut abi::QpInitAttrEx>) -> Result<usize> {
    const PD: u32 = 1 << 0;
    const XRCD: u32 = 1 << 1;
    const CREATE_FLAGS: u32 = 1 << 2;
    const MAX_TSO_HEADER: u32 = 1 << 3;
    const BLOCK_SELF_MCAST_LB: u32 = 1 << 1;
    let init = init.ok_or(EINVAL)?;
    let (mask, has) = (init.comp_mask, |bit| init.comp_mask & bit != 0);
    let flags = if has(CREATE_FLAGS) { init.create_flags } else { 0 };
    let is_plain = flags & !BLOCK_SELF_MCAST_LB == 0 && !(has(MAX_TSO_HEADER) && init.max_tso_header != 0);
    require(is_plain && mask & !(PD | XRCD | CREATE_FLAGS | MAX_TSO_HEADER) == 0, EOPNOTSUPP)?;
    if init.base.qp_type == qp_type::XRC_RECV {
        let xrcd = require(has(XRCD), EINVAL).and_then(|()| Held::<Xrcd>::new(context, init.xrcd))?;
        adopt_target(init.pd, &mut init.base, XrcTarget::new(&xrcd.0)?, xrcd)
    } else {
        require(has(PD) && find::<Pd>(init.pd)?.context == context, EINVAL)?;
        create(init.pd, &mut init.base, flags != 0)
    }
}

pub fn open_qp(context: usize, attr: Option<&abi::QpOpenAttr>) -> Result<usize> {
    const NUMBER_XRCD_AND_TYPE: u32 = 0b1011;
    const CONTEXT: u32 = 1 << 2;
    let attr = attr.ok_or(EINVAL)?;
    require(attr.comp_mask & !CONTEXT == NUMBER_XRCD_AND_TYPE && attr.qp_type == qp_type::XRC_RECV, EINVAL)?;
    let xrcd = Held::<Xrcd>::new(context, attr.xrcd)?;
    let target = XrcTarget::open(&xrcd.0, Qpn::new(attr.qp_num)?).map_err(|error| match error {
        mlx4_vfio::Error::NotFound(_) => EINVAL,
        other => other.into(),
    })?;
    let (qp_context, cap) =
        (if attr.comp_mask & CONTEXT == 0 { 0 } else { attr.qp_context }, Granted::default());
    let mut init = abi::QpInitAttr {
        qp_context,
        send_cq: 0,
        recv_cq: 0,
        srq: 0,
        cap,
        qp_type: attr.qp_type,
        sq_sig_all: 0,
    };
    adopt_target(0, &mut init, target, xrcd)
}

/// The card steers by the GID alone.
pub fn set_membership(qp: usize, group: Option<&[u8; 16]>, is_member: bool) -> Result<()> {
    let qp = find::<Qp>(qp)?;
    require(qp.public.qp_type == qp_type::UD, EINVAL)?;
    let membership = match (is_member, qp.parents.blocks_own_multicast) {
        (false, _) => raw::Membership::Detached,
        (true, false) => raw::Membership::Attached,
        (true, true) => raw::Membership::AttachedWithoutLoopback,
    };
    Ok(lock(&qp.control).raw.set_membership(Gid(*group.ok_or(EINVAL)?), membership)?)
}
