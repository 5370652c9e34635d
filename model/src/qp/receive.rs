//! Receive WQEs: taking one from the QP's ring or from an SRQ, filling it and completing it.

use std::sync::atomic::{Ordering, fence};

use super::{FLUSH_INTERVAL, Qp};
use crate::hca::{Cqe, Domain, Hca, MAX_RECEIVE_WQE, Ring, Segment, SrqSlot};
use crate::layout::context::{qpc, srqc};
use crate::layout::queue::{cqe, syndrome};
use crate::layout::wqe::{END_OF_LIST, data, link, service};
use crate::observer::Event;
use crate::rules::{Checked, Failure, require};

/// Where a message's receive comes from, and goes.
#[derive(Clone, Copy)]
pub(super) struct Source {
    /// The SRQ's number and serial number, unless it is the QP's own ring.
    srq: Option<(u32, u32)>,
    cqn: u32,
    /// With an SRQ, keys are checked against the SRQ's PD.
    pub domain: Domain,
}

pub(super) struct ReceiveQueue {
    /// The QP's own ring and its doorbell record.
    own: Option<(Ring, u64)>,
    pub taken: u16,
    /// The receive that a message is filling, and its index.
    held: Option<(Source, u16)>,
    pub scatter: Vec<Segment>,
}

impl ReceiveQueue {
    pub fn new(own: Option<(Ring, u64)>) -> ReceiveQueue {
        ReceiveQueue { own, taken: 0, held: None, scatter: Vec::new() }
    }

    pub fn capacity(&self) -> u64 {
        self.scatter.iter().map(|segment| u64::from(segment.len)).sum()
    }

    fn posted(&self, hca: &Hca) -> Checked<u16> {
        let Some((ring, record)) = self.own else { return Ok(0) };
        let posted = (hca.bus.read_u32(record)? as u16).wrapping_sub(self.taken);
        let slots = ring.slots();
        require!(
            u32::from(posted) <= slots,
            RECEIVE_COUNT in qpc::DOORBELL_RECORD,
            "it says that {posted} WQEs wait in {slots} slots"
        );
        fence(Ordering::Acquire);
        Ok(posted)
    }
}

impl Qp {
    /// The queue that serves a request. On XRC the request names it, and it must be in the QP's domain.
    pub(super) fn source(&self, hca: &Hca, srqn: u32) -> Checked<Source> {
        let is_xrc = self.service == service::XRC;
        let own = Source { srq: None, cqn: self.get(qpc::RECEIVE_CQN), domain: self.domain() };
        let Some(srqn) = (if is_xrc { Some(srqn) } else { self.srqn() }) else { return Ok(own) };
        // Domain 0 is that of initiators, and under Linux that of plain SRQs too.
        let shares_domain = |xrcd: u16| xrcd != 0 && u32::from(xrcd) == self.get(qpc::XRCD);
        let srq = hca.objects.srqs.get(srqn).filter(|srq| !is_xrc || shares_domain(srq.xrcd));
        let srq = srq.ok_or(Failure::Code(syndrome::REMOTE_INVALID_REQUEST))?;
        require!(
            !is_xrc || srq.cqn != 0,
            XRC_DOMAIN in srqc::XRCD,
            "a peer reached plain SRQ {srqn:#x}, which shares the QP's domain"
        );
        Ok(Source {
            srq: Some((srqn, srq.serial)),
            cqn: if is_xrc { srq.cqn } else { own.cqn },
            domain: Domain { pd: srq.pd, ..own.domain },
        })
    }

    /// Holds a receive WQE, unless none is posted. One that an abandoned message took is used again.
    pub(super) fn take_receive(&mut self, hca: &mut Hca, source: Source) -> Checked<bool> {
        if self.rq.held.is_some() {
            return Ok(true);
        }
        let mut wqe = [0; MAX_RECEIVE_WQE];
        let srqn = source.srq.map(|(srqn, _)| srqn);
        let slot = match (srqn, self.rq.own) {
            (Some(srqn), _) => {
                hca.take_from_srq(srqn, &mut wqe).map_err(|f| f.about(format_args!("SRQ {srqn:#x}")))?
            }
            (None, Some((ring, _))) if self.rq.posted(hca)? > 0 => {
                let index = self.rq.taken;
                hca.read_slot(ring, index.into(), 0, &mut wqe[..ring.stride()])?;
                self.rq.taken = index.wrapping_add(1);
                Some(SrqSlot { index, len: ring.stride() })
            }
            (None, _) => None,
        };
        let Some(SrqSlot { index, len }) = slot else { return Ok(false) };
        hca.log.tell(Event::Receive { qpn: self.number, srqn, wqe: &wqe[..len] });
        let list = wqe[if srqn.is_some() { link::SIZE } else { 0 }..len].chunks_exact(data::SIZE);
        self.rq.scatter.clear();
        self.rq.scatter.extend(list.map(Segment::parse).take_while(|segment| segment.lkey != END_OF_LIST));
        self.rq.held = Some((source, index));
        Ok(true)
    }

    /// The held receive, unless its SRQ was destroyed in the middle of the message.
    fn held(&mut self, hca: &Hca) -> Option<(Source, u16)> {
        let gone = |(srqn, serial)| hca.objects.srqs.get(srqn).is_none_or(|srq| srq.serial != serial);
        self.rq.held.take_if(|(source, _)| source.srq.is_some_and(gone));
        self.rq.held
    }

    /// Writes part of a message to the held receive.
    pub(super) fn fill_receive(&mut self, hca: &Hca, offset: u64, bytes: &[u8]) -> Checked<()> {
        let (source, _) = self.held(hca).ok_or(Failure::Code(syndrome::REMOTE_INVALID_REQUEST))?;
        if offset + bytes.len() as u64 > self.rq.capacity() {
            return Err(Failure::Code(syndrome::LOCAL_LENGTH));
        }
        hca.scatter(source.domain, self.rq.scatter.iter().copied(), offset, bytes)
    }

    /// Completes the held receive with what `build` makes of its index. Returns whether there was one.
    pub(super) fn finish_receive(
        &mut self,
        hca: &mut Hca,
        solicited: bool,
        build: impl FnOnce(&Qp, &mut Hca, u32) -> Cqe,
    ) -> bool {
        let Some((source, index)) = self.held(hca) else { return false };
        self.rq.held = None;
        let mut entry = build(self, hca, index.into());
        if let Some((srqn, _)) = source.srq.filter(|_| self.service == service::XRC) {
            cqe::REMOTE_QPN_OR_SRQN.set(&mut entry, srqn);
        }
        self.complete(hca, source.cqn, entry, solicited);
        true
    }

    /// Completes the held receive in error. Returns whether there was one.
    pub(super) fn fail_receive(&mut self, hca: &mut Hca, syndrome: u8) -> bool {
        self.finish_receive(hca, true, |qp, hca, index| qp.error_cqe(hca, false, index, syndrome))
    }

    /// Flushes the QP's own ring, and comes back later for what is posted meanwhile.
    pub(super) fn flush_receives(&mut self, hca: &mut Hca) {
        if self.rq.own.is_none() {
            return;
        }
        let Some(posted) = hca.note(self.rq.posted(hca), format_args!("QP {:#x}", self.number)) else {
            return;
        };
        for _ in 0..posted {
            let entry = self.error_cqe(hca, false, self.rq.taken.into(), syndrome::FLUSHED);
            self.rq.taken = self.rq.taken.wrapping_add(1);
            self.complete(hca, self.get(qpc::RECEIVE_CQN), entry, true);
        }
        self.set_deadline(hca, hca.now + FLUSH_INTERVAL);
    }
}
