//! A QP's part in a script: the same checks and completions as the transport's, with no payload.

use super::work::Piece;
use super::{Qp, State};
use crate::hca::{Hca, Segment};
use crate::layout::context::{mpt, qpc};
use crate::layout::queue::{cqe_opcode, syndrome};
use crate::layout::wqe::control;
use crate::packet::Trailer;
use crate::rules::{Checked, Failure};

/// A send WQE, as [`Script::take_send`](crate::Script::take_send) found it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SendWqe {
    /// Its opcode.
    pub opcode: u8,
    /// The remote SRQ.
    pub srqn: u32,
    /// Whether it asked for a completion.
    pub signalled: bool,
    /// Whether it names its QP, as one that went by BlueFlame does.
    pub names_qp: bool,
    /// Its immediate field, read as big-endian.
    pub immediate: u32,
    /// Its gather entries.
    pub gather: Vec<Segment>,
    /// Its inline data, joined.
    pub inline: Vec<u8>,
}

impl Qp {
    pub fn uar(&self) -> u32 {
        self.get(qpc::UAR)
    }

    pub fn state(&self) -> State {
        self.state
    }

    /// Whether a CQ has refused one of its completions.
    pub fn lost_completion(&self) -> bool {
        self.lost_completion
    }

    /// Completes a receive of `len` bytes, and returns its first scatter entry; none if none is posted.
    pub fn script_receive(&mut self, hca: &mut Hca, srqn: u32, len: u32) -> Checked<Option<Segment>> {
        if self.srqn().is_some_and(|own| own != srqn) {
            return Err(Failure::Code(syndrome::REMOTE_INVALID_REQUEST));
        }
        let source = self.source(hca, srqn)?;
        if !self.take_receive(hca, source)? {
            return Ok(None);
        }
        let mut rest = len;
        for segment in &self.rq.scatter {
            let used = Segment { len: segment.len.min(rest), ..*segment };
            if used.len > 0 && !hca.skips_keys {
                hca.locate(source.domain, mpt::LOCAL_WRITE, used)?;
            }
            rest -= used.len;
        }
        if rest > 0 {
            return Err(Failure::Code(syndrome::LOCAL_LENGTH));
        }
        self.deliver(hca, cqe_opcode::SEND, Trailer::None, len, false);
        Ok(Some(self.rq.scatter.first().copied().unwrap_or_default()))
    }

    /// Checks and completes the next send WQE, if one is posted.
    pub fn script_send(&mut self, hca: &mut Hca) -> Checked<Option<SendWqe>> {
        self.sq.used = true;
        let Some((work, outcome)) = self.fetch(hca) else { return Ok(None) };
        outcome?;
        self.complete_send(hca, &work);
        let inline =
            work.pieces().flat_map(|piece| if let Piece::Inline(bytes) = piece { bytes } else { &[] });
        Ok(Some(SendWqe {
            opcode: work.opcode(),
            srqn: control::SRQN.get32(&work.wqe),
            signalled: work.is_signalled(),
            names_qp: control::BLUEFLAME_QPN.get32(&work.wqe) != 0,
            immediate: control::IMMEDIATE.get32(&work.wqe),
            gather: work.segments().collect(),
            inline: inline.copied().collect(),
        }))
    }
}
