//! What every kind of QP offers its user.

use super::{Control, QpAttributes, QpState, QpStatus};
use crate::error::Result;
use crate::ids::Qpn;

/// What [`QueuePair`] is built on. Being private, it also keeps other crates from implementing that.
pub(crate) trait Controlled {
    fn control(&self) -> &Control;
    fn change(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()>;
}

/// What every kind of queue pair can do.
///
/// Dropping a QP discards the completions of its own queues that have not been polled. Receives from an
/// SRQ belong to that SRQ, and are still delivered. One that was half received when its QP was dropped or reset
/// completes as flushed, so the SRQ loses no buffer.
#[expect(private_bounds, reason = "the trait is sealed")]
#[doc(alias("qp", "ibv_qp"))]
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
        let was_reset = self.control().state()? == QpState::Reset;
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
    /// | `Reset`, `Init` | `Init` | `pkey_index`, `qkey`, `remote_access` |
    /// | `Init` | `ReadyToReceive` | the peer, the path, `mtu`, `receive_psn`, `rnr_timer`, `remote_access`, `reads_served` |
    /// | `ReadyToReceive` | `ReadyToSend` | `send_psn`, `ack_timeout`, both retry counts, `reads_outstanding` |
    /// | `ReadyToSend`, `SendError` | `ReadyToSend` | `rnr_timer` |
    /// | `ReadyToSend` | `Drained` | none |
    /// | `Drained` | `Drained` | `pkey_index`, the path, the timers and retry counts |
    /// | `Drained` | `ReadyToSend` | none |
    /// | any but `Reset` | `Error` | none |
    /// | any | `Reset` | none |
    ///
    /// The path is `port`, `remote_lid`, `service_level`, `static_rate`, `path_bits`, `global_route` and `force_loopback`.
    ///
    /// # Errors
    /// [`Invalid`](crate::Error::Invalid) for any other change or a missing attribute,
    /// [`OutOfRange`](crate::Error::OutOfRange) for a bad one, and [`Command`](crate::Error::Command) if the card refuses,
    /// as it does once it has moved the QP to the error state. The QP is then unchanged.
    #[doc(alias = "ibv_modify_qp")]
    fn modify(&mut self, to: QpState, attributes: &QpAttributes) -> Result<()> {
        self.change(to, attributes)
    }

    /// Moves to the error state, so that every outstanding request of its own queues completes.
    ///
    /// # Errors
    /// As for [`QueuePair::modify`].
    fn flush(&mut self) -> Result<()> {
        self.modify(QpState::Error, &QpAttributes::default())
    }

    /// Moves to the reset state, from which the QP can connect again. Requests that have not been polled are
    /// forgotten, but count against their queue's depth until its CQ is next polled.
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
    #[doc(alias = "ibv_query_qp")]
    fn query(&self) -> Result<QpStatus> {
        self.control().query()
    }
}
