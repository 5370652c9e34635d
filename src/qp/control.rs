//! A QP's changes of state, and its end.

use std::sync::Arc;

use super::context::{Fixed, Mailbox, STATES};
use super::transition::Builder;
use super::{QpAttributes, QpState, QpStatus, Role, Service};
use crate::addresses::Gid;
use crate::cmd::opcode::*;
use crate::cmd::{Command, Commands};
use crate::context::Object;
use crate::error::{Error, Result};
use crate::ids::Qpn;
use crate::wq::Attachment;

/// In the modifier of RTS2SQD_QP.
const REPORT_DRAINED: u32 = 1 << 31;

pub(crate) struct Control {
    pub(crate) object: Object,
    fixed: Fixed,
    /// As last set. The card may have moved on to the error state.
    state: QpState,
    port: u8,
    /// Since the change to ready-to-receive.
    remote_qpn: Option<Qpn>,
    pub(super) sends: Option<Attachment>,
    pub(super) receives: Option<Attachment>,
}

impl Control {
    /// For a QP in the reset state.
    pub(crate) fn new(object: Object, fixed: Fixed) -> Self {
        Self { object, fixed, state: QpState::Reset, port: 1, remote_qpn: None, sends: None, receives: None }
    }

    pub(super) fn set_membership(&self, group: Gid, is_member: bool) -> Result<()> {
        self.object.context.owner.set_membership(self.object.handle(), group, is_member)
    }

    pub(super) fn role(&self) -> Role {
        self.fixed.role
    }

    pub(crate) fn qpn(&self) -> Qpn {
        Qpn::from_word(self.object.number())
    }

    /// As last set. A QP with no queues can have other holders, so the owner is asked.
    pub(super) fn state(&self) -> Result<QpState> {
        match self.sends {
            Some(_) => Ok(self.state),
            None => {
                Ok(STATES
                    [usize::from(self.object.context.owner.qp_state(self.object.handle())?) % STATES.len()])
            }
        }
    }

    pub(crate) fn modify(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
        use QpState::{Drained, Init, ReadyToReceive, ReadyToSend, Reset};
        let (qpn, from, device) = (self.qpn(), self.state()?, &self.object.context);
        let command = |opcode| Command::new(opcode, qpn.get());
        let mailbox = Builder::new(&self.fixed, &self.object, attributes, to);
        let (command, mailbox) = match (from, to) {
            (_, Reset) => return device.owner.reset_qp(self.object.handle()).map(|()| self.state = Reset),
            (Reset, Init) => (command(RST2INIT_QP), mailbox.queues().partition()?.rights(false)),
            (Init, Init) => (command(INIT2INIT_QP), mailbox.partition()?.rights(false)),
            (Init, ReadyToReceive) => (command(INIT2RTR_QP), mailbox.path()?.peer()?.counter()?.rnr_timer()?),
            (ReadyToReceive, ReadyToSend) => {
                (command(RTR2RTS_QP), mailbox.retransmission()?.first_packet(self.remote_qpn)?)
            }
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
        if let Err(error) = self.object.send(command, &mailbox.finish())
            && !((from, to) == (ReadyToReceive, ReadyToSend) && self.has_failed())
        {
            return Err(error);
        }
        if to == Init {
            self.port = attributes.port;
        }
        if to == ReadyToReceive {
            self.remote_qpn = attributes.remote_qpn;
            if self.role().service != Service::Management {
                device.listeners.watch_port(self.port);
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

    /// The card moves an unreliable QP there by itself.
    fn has_send_error(&self) -> Result<bool> {
        Ok(!self.role().is_reliable() && self.query()?.state == QpState::SendError)
    }

    pub(super) fn query(&self) -> Result<QpStatus> {
        if self.state()? == QpState::Reset {
            return Ok(QpStatus { state: QpState::Reset, attributes: QpAttributes::default() });
        }
        let reply: Mailbox = self.object.query(Command::new(QUERY_QP, self.object.number()))?;
        Ok(reply.status(self.port))
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        if self.sends.is_some() {
            let number = self.object.destroy().map(Arc::new);
            self.sends.iter().chain(&self.receives).for_each(|attachment| attachment.detach(number.clone()));
        }
    }
}
