//! Playing the card's transport by hand, for benchmarks and tests.

use std::fmt::{self, Display};
use std::sync::MutexGuard;

use crate::device::Device;
use crate::engine::Engine;
use crate::fabric::Fabric;
use crate::hca::{Hca, Segment};
use crate::layout::queue::syndrome;
use crate::qp::{Qp, SendWqe, State};
use crate::rules::{Checked, Failure};

/// Why a step of a script failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScriptError(String);

impl Display for ScriptError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ScriptError {}

#[cold]
fn error(message: impl Display) -> ScriptError {
    ScriptError(message.to_string())
}

/// A locked card whose transport the caller plays. No step touches a payload or sends a packet.
#[allow(missing_debug_implementations, reason = "it is hidden")]
pub struct Script<'a> {
    fabric: MutexGuard<'a, Fabric>,
    engine: &'a Engine,
    index: usize,
}

impl<'a> Script<'a> {
    pub(crate) fn new(engine: &'a Engine, index: usize) -> Script<'a> {
        Script { fabric: engine.lock(), engine, index }
    }

    fn device(&mut self) -> &mut Device {
        &mut self.fabric.devices[self.index]
    }

    /// For a caller whose buffers lie in no region, and that checks each address and key itself.
    #[must_use]
    pub fn without_regions(mut self) -> Self {
        self.device().hca.skips_keys = true;
        self
    }

    /// Runs a step on a QP in one of `states`.
    fn with_qp<T>(
        &mut self,
        qpn: u32,
        states: &[State],
        step: impl FnOnce(&mut Qp, &mut Hca) -> Checked<T>,
    ) -> Result<T, ScriptError> {
        let Device { hca, qps, .. } = self.device();
        let qp = qps.find(hca, qpn).ok_or_else(|| error(format_args!("QP {qpn:#x} is in RESET")))?;
        if !states.contains(&qp.state()) {
            return Err(error(format_args!("QP {qpn:#x} is in {:?}", qp.state())));
        }
        let result = step(qp, hca).map_err(|failure| explain(hca, failure, format_args!("QP {qpn:#x}")))?;
        if qp.lost_completion() {
            return Err(error(format_args!("a CQ of QP {qpn:#x} has overrun or failed")));
        }
        Ok(result)
    }

    /// The WQEs that wait in an SRQ: its doorbell record, less those taken.
    ///
    /// # Errors
    /// If there is no such SRQ, or its record is impossible.
    pub fn posted(&mut self, srqn: u32) -> Result<u32, ScriptError> {
        let hca = &mut self.device().hca;
        hca.objects
            .srqs
            .get(srqn)
            .ok_or_else(|| error(format_args!("the card does not own SRQ {srqn:#x}")))?;
        hca.posted(srqn)
            .map(u32::from)
            .map_err(|failure| explain(hca, failure, format_args!("SRQ {srqn:#x}")))
    }

    /// Completes a receive as if a SEND of `len` bytes for `srqn` had arrived.
    /// Returns its first scatter entry.
    ///
    /// # Errors
    /// If the QP cannot receive, the SRQ is not its own or in its domain, no WQE is posted, a key
    /// or a bound fails, or the CQ overruns.
    pub fn deliver(&mut self, target_qpn: u32, srqn: u32, len: u32) -> Result<Segment, ScriptError> {
        let states = [State::Rtr, State::Rts, State::Draining, State::Drained];
        let segment = self.with_qp(target_qpn, &states, |qp, hca| qp.script_receive(hca, srqn, len))?;
        segment.ok_or_else(|| error(format_args!("no receive is posted to SRQ {srqn:#x}")))
    }

    /// Whether the QP's page of the doorbell memory holds its send doorbell. Clears it if so.
    ///
    /// # Errors
    /// If the QP is not in RTS, or the card has no doorbell memory.
    pub fn take_doorbell(&mut self, qpn: u32) -> Result<bool, ScriptError> {
        let uar = self.with_qp(qpn, &[State::Rts], |qp, _| Ok(qp.uar()))?;
        self.device().doorbell_memory.as_ref().ok_or_else(|| error("the card has no doorbell memory"))?;
        Ok(self.device().take_send_doorbell(uar, qpn))
    }

    /// Takes the QP's next send WQE, if one is posted, and completes it if it is signalled.
    ///
    /// # Errors
    /// If the QP is not in RTS, the WQE is malformed, a key or a bound fails, or the CQ overruns.
    pub fn take_send(&mut self, qpn: u32) -> Result<Option<SendWqe>, ScriptError> {
        self.with_qp(qpn, &[State::Rts], Qp::script_send)
    }

    /// Reads the QP's next send slot ahead, as a card may between any two of the driver's stores.
    /// A block that looks valid now and has changed when the WQE runs breaks `stale-prefetch`.
    ///
    /// # Errors
    /// If the QP is not in RTS, or its ring is out of the card's reach.
    pub fn read_ahead(&mut self, qpn: u32) -> Result<(), ScriptError> {
        self.with_qp(qpn, &[State::Rts], |qp, hca| qp.read_ahead(hca))
    }

    /// Appends these bytes to a CQ, with only the owner bit changed.
    ///
    /// # Errors
    /// If there is no such CQ, or it overruns.
    pub fn write_cqe(&mut self, cqn: u32, cqe: [u8; 32]) -> Result<(), ScriptError> {
        self.producer_index(cqn)?;
        let written = self.device().hca.complete(cqn, cqe, false);
        written.then_some(()).ok_or_else(|| error(format_args!("CQ {cqn:#x} has overrun or failed")))
    }

    /// The 24-bit index in a CQ's doorbell record.
    ///
    /// # Errors
    /// If there is no such CQ.
    pub fn consumer_index(&mut self, cqn: u32) -> Result<u32, ScriptError> {
        self.producer_index(cqn)?;
        let hca = &mut self.device().hca;
        hca.consumer_index(cqn).map_err(|failure| explain(hca, failure, format_args!("CQ {cqn:#x}")))
    }

    /// The 24-bit index of a CQ's next entry.
    ///
    /// # Errors
    /// If there is no such CQ.
    pub fn producer_index(&mut self, cqn: u32) -> Result<u32, ScriptError> {
        let cq = self.device().hca.objects.cqs.get(cqn);
        cq.map(|cq| cq.producer_index())
            .ok_or_else(|| error(format_args!("the card does not own CQ {cqn:#x}")))
    }
}

impl Drop for Script<'_> {
    fn drop(&mut self) {
        self.device().hca.skips_keys = false;
        // A completion may have started a moderation period.
        self.engine.stir();
    }
}

/// Puts a failure in words, and records it if it is a broken rule.
#[cold]
fn explain(hca: &mut Hca, failure: Failure, object: impl Display) -> ScriptError {
    let failure = failure.about(&object);
    let message = match &failure {
        Failure::Broke(_, violation) => violation.to_string(),
        Failure::Code(syndrome::LOCAL_LENGTH) => format!("{object}: the message is too long"),
        Failure::Code(syndrome::LOCAL_PROTECTION) => format!("{object}: a key, a right or a bound fails"),
        Failure::Code(syndrome::REMOTE_INVALID_REQUEST) => {
            format!("{object}: the SRQ is missing, or not one that it may use")
        }
        Failure::Code(syndrome) => format!("{object}: the request fails with syndrome {syndrome:#04x}"),
    };
    hca.log.record(failure);
    ScriptError(message)
}
