//! A QP's life: its number, its changes of state, and its end.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::context::{Fixed, Mailbox, Rings};
use super::transition::Builder;
use super::{QpAttributes, QpState, QpStatus, Role};
use crate::addresses::Gid;
use crate::cmd::opcode::*;
use crate::cmd::{Command, Subject};
use crate::error::{Error, Result};
use crate::hca::{Object, Parent, Uar};
use crate::icm::{Kind, Number};
use crate::ids::Qpn;
use crate::ledger::{Attachment, CqHandle, Queue, Receiver, Route, SrqUser};
use crate::mr::ProtectionDomain;
use crate::srq::SrqHandle;

/// In the modifier of RTS2SQD_QP.
const REPORT_DRAINED: u32 = 1 << 31;
/// The variant of 2RST_QP that has no mailbox.
const WITHOUT_MAILBOX: u8 = 2;

pub(crate) struct Control {
    object: Object,
    fixed: Fixed,
    /// As last set. The card may have moved on to the error state.
    state: QpState,
    port: u8,
    pub(super) sends: Option<Attachment>,
    pub(super) receives: Option<Attachment>,
    groups: BTreeSet<Gid>,
    /// It takes WQEs from SRQs, and has been able to since it was last reset.
    may_hold_srq_wqe: bool,
}

impl Control {
    /// A QP in the reset state, with the next free number unless it is given one.
    pub(crate) fn new(
        pd: &ProtectionDomain,
        cq: &CqHandle,
        role: Role,
        number: Option<Number>,
        rings: Rings,
    ) -> Result<Self> {
        let hca = pd.hca();
        let number = number.map_or_else(|| hca.pools.qps.allocate(), Ok)?;
        hca.icm.back(&hca.firmware, Kind::Qp, number.get()..number.get() + 1)?;
        let mut object = Object::new(hca, number);
        let cqn = object.depend_on(&cq.0)?;
        let fixed = Fixed {
            role,
            qpn: Qpn::from_word(object.number() | role.number_tag),
            pd: object.depend_on(&pd.0)?,
            uar: cq.0.uar.index,
            send_cqn: cqn,
            receive_cqn: cqn,
            srqn: None,
            xrc_domain: 0,
            send_ring: rings.send,
            receive_ring: rings.receive.as_ref().map(|(shape, record)| (*shape, record.iova())),
            translation: rings.mtt.translation(),
            fast_registration: false,
            is_qp0: object.number() < hca.icm.layout.special_qps + 2,
            remote_qpn: None,
        };
        object.list_as(Subject::Qp, fixed.qpn.get(), rings.mtt.place());
        object.hold(rings);
        Ok(Self {
            object,
            fixed,
            state: QpState::Reset,
            port: 1,
            sends: None,
            receives: None,
            groups: BTreeSet::new(),
            may_hold_srq_wqe: false,
        })
    }

    /// The card takes a QP's doorbells only from one page, which is its CQ's unless this says otherwise.
    pub(super) fn ring_at(&mut self, uar: &Uar) {
        self.fixed.uar = uar.index;
    }

    pub(super) fn receive_from(&mut self, srq: &SrqHandle) -> Result<()> {
        if srq.0.is_xrc {
            let srqn = srq.number();
            return Err(Error::Invalid(format!(
                "SRQ {srqn} is an XRC SRQ, which only XRC targets deliver to"
            )));
        }
        let cq = &srq.0.attachment.cq;
        self.fixed.srqn = Some(self.object.depend_on(&srq.0)?);
        self.fixed.receive_cqn = cq.0.object().number();
        let receiver =
            Receiver::Srq(SrqUser { srqn: srq.number(), takes_datagrams: self.role().is_datagram() });
        // The SRQ has claimed the room already.
        self.receives = Some(cq.attach(Queue::Receiver(self.fixed.qpn), Route::Receiver(receiver), 0)?);
        Ok(())
    }

    pub(super) fn receive_on(&mut self, cq: &CqHandle, route: Route, depth: u32) -> Result<()> {
        self.fixed.receive_cqn = self.object.depend_on(&cq.0)?;
        self.receives = Some(cq.attach(Queue::Receiver(self.fixed.qpn), route, depth.into())?);
        Ok(())
    }

    /// Gives a place for what such requests hold, which lasts for as long as the card has the QP.
    pub(super) fn allow_fast_registration<T: Default + Send + Sync + 'static>(&mut self) -> Arc<T> {
        let place = Arc::<T>::default();
        self.fixed.fast_registration = true;
        self.object.hold(place.clone());
        place
    }

    pub(super) fn attach(&mut self, group: Gid) -> Result<()> {
        if !group.is_multicast() {
            return Err(Error::Invalid(format!("{group} is not a multicast GID")));
        } else if self.state == QpState::Reset {
            return Err(Error::Invalid(format!(
                "QP {} must leave the reset state to join a group",
                self.qpn()
            )));
        } else if !self.groups.contains(&group) {
            self.object.hca.multicast.attach(&self.object.hca.firmware, group, self.qpn())?;
            self.groups.insert(group);
        }
        Ok(())
    }

    pub(super) fn detach(&mut self, group: Gid) -> Result<()> {
        if !self.groups.contains(&group) {
            return Err(Error::Invalid(format!("QP {} is not attached to {group}", self.qpn())));
        }
        self.object.hca.multicast.detach(&self.object.hca.firmware, group, self.qpn())?;
        self.groups.remove(&group);
        Ok(())
    }

    pub(super) fn object(&self) -> &Object {
        &self.object
    }

    pub(super) fn role(&self) -> Role {
        self.fixed.role
    }

    pub(crate) fn serve_xrc_domain(&mut self, domain: &Arc<Object>) -> Result<()> {
        self.object.depend_on(domain).map(|number| self.fixed.xrc_domain = number)
    }

    pub(crate) fn qpn(&self) -> Qpn {
        self.fixed.qpn
    }

    pub(super) fn state(&self) -> QpState {
        self.state
    }

    pub(crate) fn modify(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
        use QpState::{Drained, Init, ReadyToReceive, ReadyToSend, Reset};
        let qpn = self.fixed.qpn;
        let command = |opcode| Command::new(opcode, qpn.get());
        let mailbox = Builder::new(&self.fixed, &self.object.hca, attributes, to);
        let (command, mailbox) = match (self.state, to) {
            (_, Reset) => return self.reset(),
            (Reset, Init) => (command(RST2INIT_QP), mailbox.queues().partition()?.rights(false)),
            (Init, Init) => (command(INIT2INIT_QP), mailbox.partition()?.rights(false)),
            (Init, ReadyToReceive) => (command(INIT2RTR_QP), mailbox.path()?.peer()?.counter()?.rnr_timer()?),
            (ReadyToReceive, ReadyToSend) => (command(RTR2RTS_QP), mailbox.retransmission()?.first_packet()?),
            (ReadyToSend, ReadyToSend) if self.has_send_error()? => (command(SQERR2RTS_QP), mailbox),
            (ReadyToSend, ReadyToSend) => (command(RTS2RTS_QP), mailbox.rnr_timer()?),
            (ReadyToSend, Drained) => (Command::new(RTS2SQD_QP, qpn.get() | REPORT_DRAINED), mailbox),
            (Drained, Drained) => {
                (command(SQD2SQD_QP), mailbox.partition()?.path()?.retransmission()?.rnr_timer()?)
            }
            (Drained, ReadyToSend) => (command(SQD2RTS_QP), mailbox),
            (from, QpState::Error) if from != Reset => (command(TO_ERR_QP), mailbox),
            (from, _) => return Err(Error::Invalid(format!("QP {qpn} cannot go from {from} to {to}"))),
        };
        let mailbox = mailbox.finish();
        if to == ReadyToReceive && (self.fixed.srqn.is_some() || self.fixed.xrc_domain != 0) {
            self.object.hca.events.track_last_wqe(qpn);
        }
        if self.state == Reset {
            self.object.hand_over(
                command,
                &mailbox,
                Command::new(TO_RST_QP, qpn.get()).variant(WITHOUT_MAILBOX),
            )?;
        } else if let Err(error) = self.object.hca.firmware.send(command, &mailbox)
            && !(self.state == ReadyToReceive && to == ReadyToSend && self.has_failed())
        {
            return Err(error);
        }
        if to == Init {
            self.port = attributes.port;
        }
        if to == ReadyToReceive {
            self.fixed.remote_qpn = attributes.remote_qpn;
            self.may_hold_srq_wqe = self.fixed.srqn.is_some() || self.fixed.xrc_domain != 0;
            if self.object.hca.icm.layout.ordinary_qps().contains(&self.object.number()) {
                self.object.hca.events.watch_port(self.port);
            }
        }
        self.state = to;
        Ok(())
    }

    /// A peer's bad message can end a QP as soon as it is ready to receive, and the card then refuses the next change.
    /// The user learns of that as of any later message: from a CQE or an event.
    fn has_failed(&self) -> bool {
        self.query().is_ok_and(|status| status.state == QpState::Error)
    }

    /// The firmware refuses to reset a QP that it does not have; then this does nothing.
    fn reset(&mut self) -> Result<()> {
        self.flush_srq_wqe()?;
        self.object.take_back().map(|()| self.state = QpState::Reset)
    }

    /// A QP holds a WQE of its SRQ from the first packet of a message to the last, and 2RST_QP completes nothing.
    /// So, as IPoIB does, first go to the error state, and wait until the card says that the last WQE is done.
    fn flush_srq_wqe(&mut self) -> Result<()> {
        const PATIENCE: Duration = Duration::from_secs(1);
        /// No source says that an XRC target raises the event. A card flushes one WQE in microseconds.
        const TARGET_PATIENCE: Duration = Duration::from_micros(250);
        let (hca, qpn) = (self.object.hca.clone(), self.qpn());
        if self.may_hold_srq_wqe && !hca.events.claim_last_wqe(qpn) {
            if self.state != QpState::Error {
                self.modify(QpState::Error, &QpAttributes::default())?;
            }
            let patience = if self.fixed.srqn.is_some() { PATIENCE } else { TARGET_PATIENCE };
            let probe =
                || hca.firmware.health.so_far().map(|()| hca.events.claim_last_wqe(qpn).then_some(()));
            if hca.firmware.platform.wait(patience, probe)?.is_none() && self.fixed.srqn.is_some() {
                log::warn!("QP {qpn} never reported its last WQE, so its SRQ may have lost a buffer");
            }
        }
        self.may_hold_srq_wqe = false;
        hca.events.forget_last_wqe(qpn);
        Ok(())
    }

    /// The card moves an unreliable QP there by itself.
    fn has_send_error(&self) -> Result<bool> {
        Ok(!self.role().is_reliable() && self.query()?.state == QpState::SendError)
    }

    pub(super) fn query(&self) -> Result<QpStatus> {
        if self.state == QpState::Reset {
            return Ok(QpStatus { state: QpState::Reset, attributes: QpAttributes::default() });
        }
        let reply: Mailbox = self.object.hca.firmware.query(Command::new(QUERY_QP, self.fixed.qpn.get()))?;
        Ok(reply.status(self.port))
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        for group in self.groups.clone() {
            self.detach(group).unwrap_or_else(|error| self.object.strand(error));
        }
        if let Err(error) = self.flush_srq_wqe() {
            self.object.hca.events.forget_last_wqe(self.qpn());
            self.object.hca.firmware.spoil(error);
        }
        let number = self.object.close().map(Arc::new);
        self.sends.iter().chain(&self.receives).for_each(|attachment| attachment.detach(number.clone()));
    }
}
