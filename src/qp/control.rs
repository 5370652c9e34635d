//! A QP's life: its number, its changes of state, and its end.

use std::sync::Arc;

pub(crate) use super::context::Role;
use super::context::{Builder, Fixed, Mailbox};
use super::{QpAttributes, QpState, QpStatus};
use crate::cmd::Command;
use crate::cmd::opcode::*;
use crate::error::{Error, Result};
use crate::hca::{Object, Parent};
use crate::icm::{Kind, Mtt};
use crate::ids::Qpn;
use crate::ledger::{CqHandle, Membership, Queue, Route};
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
    pub(super) sends: Option<Membership>,
    receives: Option<Membership>,
}

impl Control {
    /// A QP in the reset state, whose send ring `mtt` describes, and which receives nothing of its own.
    pub(crate) fn new(
        pd: &ProtectionDomain,
        cq: &CqHandle,
        role: Role,
        ring: (Mtt, u32, usize),
    ) -> Result<Self> {
        let hca = pd.hca();
        let (mtt, send_slots, send_stride) = ring;
        let mut object = Object::new(hca, hca.backed_number(&hca.pools.qps, Kind::Qp)?);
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
            send_slots,
            send_stride,
            translation: mtt.translation(),
        };
        object.hold(mtt);
        Ok(Self { object, fixed, state: QpState::Reset, port: 1, sends: None, receives: None })
    }

    pub(super) fn receive_from(&mut self, srq: &SrqHandle) -> Result<()> {
        if srq.0.is_xrc {
            let srqn = srq.number();
            return Err(Error::Invalid(format!(
                "SRQ {srqn} is an XRC SRQ, which only XRC targets deliver to"
            )));
        }
        let cq = &srq.0.membership.cq;
        self.fixed.srqn = Some(self.object.depend_on(&srq.0)?);
        self.fixed.receive_cqn = cq.0.object().number();
        // The SRQ has claimed the room already.
        self.receives = Some(cq.join(Queue::Receiver(self.fixed.qpn), Route::PlainSrq(srq.number()), 0)?);
        Ok(())
    }

    pub(crate) fn serve_xrc_domain(&mut self, domain: &Arc<Object>) -> Result<()> {
        self.object.depend_on(domain).map(|number| self.fixed.xrc_domain = number)
    }

    pub(super) fn qpn(&self) -> Qpn {
        self.fixed.qpn
    }

    pub(super) fn state(&self) -> QpState {
        self.state
    }

    pub(crate) fn modify(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
        use QpState::{Drained, Init, ReadyToReceive, ReadyToSend, Reset};
        let qpn = self.fixed.qpn;
        let command = |opcode| Command::new(opcode, qpn.get());
        let mailbox = Builder::new(&self.fixed, &self.object.hca.caps, attributes, to);
        let (command, mailbox) = match (self.state, to) {
            // The firmware refuses to reset a QP that it does not have; then this does nothing.
            (_, Reset) => return self.object.take_back().map(|()| self.state = Reset),
            (Reset, Init) => (command(RST2INIT_QP), mailbox.queues().partition()?),
            (Init, Init) => (command(INIT2INIT_QP), mailbox.partition()?),
            (Init, ReadyToReceive) => (command(INIT2RTR_QP), mailbox.path()?.peer()?.rnr_timer()?),
            (ReadyToReceive, ReadyToSend) => (command(RTR2RTS_QP), mailbox.retransmission()?.send_psn()?),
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
        if self.state == Reset {
            self.object.hand_over(
                command,
                &mailbox,
                Command::new(TO_RST_QP, qpn.get()).variant(WITHOUT_MAILBOX),
            )?;
        } else {
            self.object.hca.firmware.send(command, &mailbox)?;
        }
        if to == Init {
            self.port = attributes.port;
        }
        self.state = to;
        Ok(())
    }

    fn query(&self) -> Result<QpStatus> {
        if self.state == QpState::Reset {
            return Ok(QpStatus { state: QpState::Reset, attributes: QpAttributes::default() });
        }
        let reply: Mailbox = self.object.hca.firmware.query(Command::new(QUERY_QP, self.fixed.qpn.get()))?;
        Ok(reply.status(self.port))
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        let number = self.object.close().map(Arc::new);
        self.sends.iter().chain(&self.receives).for_each(|membership| membership.leave(number.clone()));
    }
}

/// What [`QueuePair`] is built on. Being private, it also keeps other crates from implementing that.
pub(crate) trait Controlled {
    fn control(&self) -> &Control;
    fn change(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()>;
}

/// What every kind of queue pair can do.
///
/// Dropping a QP discards the completions of its sends that have not been polled. Its receives belong to
/// their SRQs, and are still delivered.
#[expect(private_bounds, reason = "the trait is sealed")]
pub trait QueuePair: Controlled {
    /// The number that the peer connects to.
    fn number(&self) -> Qpn {
        self.control().qpn()
    }

    /// Takes a QP from the reset state to ready-to-send.
    ///
    /// # Errors
    /// As for [`QueuePair::modify`]. A QP that was in the reset state is then put back there.
    fn connect(&mut self, attributes: &QpAttributes) -> Result<()> {
        let was_reset = self.control().state() == QpState::Reset;
        let states = [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];
        let outcome = states.into_iter().try_for_each(|state| self.modify(state, attributes));
        if let (Err(_), true) = (&outcome, was_reset) {
            self.reset().unwrap_or_else(|error| log::error!("{error}"));
        }
        outcome
    }

    /// Makes one change of state.
    ///
    /// | From | To | Attributes used |
    /// |---|---|---|
    /// | `Reset`, `Init` | `Init` | `pkey_index` |
    /// | `Init` | `ReadyToReceive` | the peer, the path, `mtu`, `receive_psn`, `rnr_timer` |
    /// | `ReadyToReceive` | `ReadyToSend` | `send_psn`, `ack_timeout`, both retry counts |
    /// | `ReadyToSend` | `ReadyToSend` | `rnr_timer` |
    /// | `ReadyToSend` | `Drained` | none |
    /// | `Drained` | `Drained` | `pkey_index`, the path, the timers and retry counts |
    /// | `Drained` | `ReadyToSend` | none |
    /// | any but `Reset` | `Error` | none |
    /// | any | `Reset` | none |
    ///
    /// The path is `port`, `remote_lid`, `service_level` and `force_loopback`.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) for any other change or a missing attribute,
    /// [`OutOfRange`](Error::OutOfRange) for a bad one, and [`Command`](Error::Command) if the card refuses,
    /// as it does once it has moved the QP to the error state. The QP is then unchanged.
    fn modify(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
        self.change(to, attributes)
    }

    /// Moves to the error state, so that every outstanding send completes.
    ///
    /// # Errors
    /// As for [`QueuePair::modify`].
    fn flush(&mut self) -> Result<()> {
        self.modify(QpState::Error, &QpAttributes::default())
    }

    /// Moves to the reset state, from which the QP can connect again. Sends that have not been polled are
    /// forgotten, but count against the queue's depth until its CQ is next polled.
    ///
    /// # Errors
    /// If the command fails.
    fn reset(&mut self) -> Result<()> {
        self.modify(QpState::Reset, &QpAttributes::default())
    }

    /// Asks the card about the QP.
    ///
    /// # Errors
    /// If the command fails.
    fn query(&self) -> Result<QpStatus> {
        self.control().query()
    }
}
