//! A QP's changes of state, and its end.

use std::sync::Arc;

use super::context::{Fixed, Mailbox, STATES};
use super::mask::{Takes, takes};
use super::transition::{Builder, Known};
use super::{AttributeMask, QpAttributes, QpState, QpStatus, Role, Service};
use crate::addresses::Gid;
use crate::cmd::opcode::*;
use crate::cmd::{Command, Commands};
use crate::context::Object;
use crate::error::{Error, Result, check_range};
use crate::ids::Qpn;
use crate::owner::{Membership, check_group};
use crate::port::{UNICAST_LIDS, check_port};
use crate::wq::Attachment;

/// In the modifier of RTS2SQD_QP.
const REPORT_DRAINED: u32 = 1 << 31;

pub(crate) struct Control {
    pub(crate) object: Object,
    fixed: Fixed,
    /// As last set. The card may have moved on to the error state.
    state: QpState,
    port: u8,
    known: Known,
    pub(super) sends: Option<Attachment>,
    pub(super) receives: Option<Attachment>,
}

impl Control {
    /// For a QP in the reset state.
    pub(crate) fn new(object: Object, fixed: Fixed) -> Self {
        Self {
            object,
            fixed,
            state: QpState::Reset,
            port: 1,
            known: Known::default(),
            sends: None,
            receives: None,
        }
    }

    pub(crate) fn set_membership(&self, group: Gid, membership: Membership) -> Result<()> {
        if self.fixed.mlx.is_none() {
            check_group(group)?;
        }
        self.object.context.owner.set_membership(self.object.handle(), group, membership)
    }

    pub(super) fn role(&self) -> Role {
        self.fixed.role
    }

    pub(crate) fn qpn(&self) -> Qpn {
        Qpn::from_word(self.object.number())
    }

    /// As last set. A QP with no queues can have other holders, so the owner is asked.
    pub(crate) fn state(&self) -> Result<QpState> {
        match self.sends {
            Some(_) => Ok(self.state),
            None => {
                Ok(STATES
                    [usize::from(self.object.context.owner.qp_state(self.object.handle())?) % STATES.len()])
            }
        }
    }

    /// With the attributes that the change usually takes.
    pub(crate) fn modify(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
        self.modify_some(to, attributes, None)
    }

    pub(crate) fn modify_some(
        &mut self,
        to: QpState,
        attributes: &QpAttributes,
        mask: Option<AttributeMask>,
    ) -> Result<()> {
        use QpState::{Drained, Init, ReadyToReceive, Reset};
        let (qpn, from, device) = (self.qpn(), self.state()?, &self.object.context);
        let mask = self.check(from, to, attributes, mask)?;
        let opcode = match (from, to) {
            (_, Reset) => {
                device.owner.take_back(self.object.handle())?;
                (self.state, self.known) = (Reset, Known::default());
                return Ok(());
            }
            (_, QpState::Error) => TO_ERR_QP,
            (Reset, _) => RST2INIT_QP,
            (Init, Init) => INIT2INIT_QP,
            (Init, _) => INIT2RTR_QP,
            (ReadyToReceive, _) => RTR2RTS_QP,
            (Drained, Drained) => SQD2SQD_QP,
            (Drained, _) => SQD2RTS_QP,
            (_, Drained) => RTS2SQD_QP,
            _ if self.has_send_error()? => SQERR2RTS_QP,
            _ => RTS2RTS_QP,
        };
        let known = self.known.after(attributes, mask);
        let mailbox = Builder::new(&self.fixed, &self.object, attributes, to).build(from, to, mask, known)?;
        let event = if mask.contains(AttributeMask::SQD_EVENT) { REPORT_DRAINED } else { 0 };
        if let Err(error) = self.object.send(Command::new(opcode, qpn.get() | event), &mailbox)
            && !(opcode == RTR2RTS_QP && self.has_failed())
        {
            return Err(error);
        }
        if to == Init {
            self.port = attributes.port;
        }
        if to == ReadyToReceive && self.role().service != Service::Mlx {
            device.listeners.watch_port(self.port);
        }
        (self.state, self.known) = (to, known);
        Ok(())
    }

    /// Gives the mask to use. One that was given must fit the change. Verbs, which gives one, allows any LID.
    fn check(
        &self,
        from: QpState,
        to: QpState,
        attributes: &QpAttributes,
        mask: Option<AttributeMask>,
    ) -> Result<AttributeMask> {
        let (qpn, device) = (self.qpn(), &self.object.context);
        let Takes { required, optional, usual } = takes(self.role(), from, to)
            .ok_or_else(|| Error::Invalid(format!("QP {qpn} cannot go from {from} to {to}")))?;
        match (mask, attributes.remote_lid) {
            (Some(mask), _) if mask.difference(optional) != required => Err(Error::Invalid(format!(
                "from {from} to {to}, QP {qpn} needs {required:?} and may have {optional:?}, but was given {mask:?}"
            ))),
            (Some(mask), _) => Ok(mask),
            (None, Some(lid))
                if usual.contains(AttributeMask::AV)
                    && device.ethernet(check_port(attributes.port, device.caps())?).is_none() =>
            {
                check_range("a peer's LID", lid, UNICAST_LIDS).map(|_| usual)
            }
            (None, _) => Ok(usual),
        }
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

    pub(crate) fn query(&self) -> Result<QpStatus> {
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
