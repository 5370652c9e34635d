//! The sending half of a QP: packets, acknowledgements, time-outs and retries.

use std::collections::VecDeque;
use std::time::Duration;

use super::work::Work;
use super::{Qp, State};
use crate::hca::Hca;
use crate::layout::Field;
use crate::layout::boot::diagnostics;
use crate::layout::context::{path, qpc};
use crate::layout::queue::{event, syndrome};
use crate::layout::wqe::control;
use crate::packet::{Body, MASK_24, Operation, Packet, Remote, Request, Response, Trailer};
use crate::rules::Checked;

/// The most packets in flight, and so the most that one read request asks for.
const WINDOW: u64 = 64;
/// Within a long message, every so many packets ask for an acknowledgement.
const ACK_INTERVAL: u64 = 16;
const RETRY_FOR_EVER: u32 = 7;

/// The wait that each code of an RNR NAK stands for, in units of 10 µs.
const RNR_WAITS: [u64; 32] = [
    65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048,
    3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
];

/// PSNs here have 64 bits, so that they never wrap: `acked <= cursor <= sent <= next`.
#[derive(Default)]
pub(super) struct Requester {
    /// The WQEs that have been fetched and not completed, oldest first.
    pub works: VecDeque<Work>,
    /// The place in `works` of the packet to send next.
    position: usize,
    /// The first PSN that is not acknowledged.
    pub acked: u64,
    /// The PSN to send next. A retry moves it back.
    cursor: u64,
    /// The first PSN that has never been sent.
    sent: u64,
    /// The first PSN of the next WQE.
    pub next: u64,
    /// Retries since the last progress.
    retries: u32,
    rnr_retries: u32,
    /// It waits out an RNR NAK.
    paused: bool,
}

impl Requester {
    /// Gives up all its work.
    pub fn abandon(&mut self) -> VecDeque<Work> {
        let (works, psn) = (std::mem::take(&mut self.works), self.sent);
        *self = Requester::starting_at(psn);
        works
    }

    fn starting_at(psn: u64) -> Requester {
        Requester { acked: psn, cursor: psn, sent: psn, next: psn, ..Requester::default() }
    }
}

impl Qp {
    pub(super) fn start_requester(&mut self) {
        self.requester = Requester::starting_at(self.get(qpc::SEND_PSN).into());
    }

    /// Sends up to a window of packets, then lets other QPs have their turn.
    pub(super) fn transmit(&mut self, hca: &mut Hca) {
        if (0..WINDOW).all(|_| self.step(hca)) {
            self.schedule(hca);
        }
        self.check_drained(hca);
    }

    pub(super) fn check_drained(&mut self, hca: &mut Hca) {
        if self.state == State::Draining && self.requester.works.is_empty() {
            self.state = State::Drained;
            if self.announce_drained {
                hca.raise_about(event::SQ_DRAINED, self.number);
            }
        }
    }

    /// Fetches one more WQE, if there is one and the state allows.
    fn admit(&mut self, hca: &mut Hca) -> bool {
        if self.state != State::Rts || !self.sq.rung {
            return false;
        }
        let Some((mut work, outcome)) = self.fetch(hca) else {
            self.idle(hca);
            return false;
        };
        work.error = outcome.err().map(|failure| self.syndrome(hca, failure));
        let packets = if work.is_local() || work.error.is_some() {
            0
        } else {
            work.len.div_ceil(work.segmentation().map_or(self.mtu(), |(_, most)| most)).max(1)
        };
        let requester = &mut self.requester;
        work.psns = requester.next..requester.next + u64::from(packets);
        requester.next = work.psns.end;
        requester.works.push_back(work);
        true
    }

    /// Sends one packet or runs one local WQE, if it can.
    fn step(&mut self, hca: &mut Hca) -> bool {
        let requester = &self.requester;
        if requester.paused || requester.cursor - requester.acked >= WINDOW || self.lost_completion {
            return false;
        }
        if requester.position == requester.works.len() && !self.admit(hca) {
            return false;
        }
        let Requester { works, position, .. } = &self.requester;
        let (work, oldest) = (&works[*position], *position == 0);
        let outcome = match work.error {
            _ if !oldest && (work.error.is_some() || work.is_local()) => return false,
            Some(syndrome) => {
                self.fail_send(hca, syndrome);
                return false;
            }
            None if work.is_local() => self.run_locally(hca, work).map(|()| {
                if let Some(work) = self.requester.works.pop_front() {
                    self.complete_send(hca, &work);
                }
            }),
            None if self.must_wait(work) => return false,
            None => self.next_packet(hca, work).map(|(packet, psns)| self.emit(hca, packet, psns)),
        };
        if let Err(failure) = outcome {
            let (error, position) = (Some(self.syndrome(hca, failure)), self.requester.position);
            self.requester.works[position].error = error;
        }
        true
    }

    /// Whether a fence, or the limit on outstanding reads, holds a WQE back.
    fn must_wait(&self, work: &Work) -> bool {
        let reads =
            || self.requester.works.range(..self.requester.position).filter(|work| work.fetches()).count();
        control::FENCE.is_set(&work.wqe) && reads() > 0
            || work.fetches() && reads() >= 1 << self.get(qpc::LOG_REQUESTER_READS)
    }

    /// The packet at the cursor, and the number of PSNs that it uses.
    fn next_packet(&self, hca: &Hca, work: &Work) -> Checked<(Packet, u64)> {
        let psn = self.requester.cursor;
        let nth = psn - work.psns.start;
        if self.is_datagram() {
            return Ok((self.datagram(hca, work, nth as u32, psn as u32 & MASK_24)?, 1));
        }
        let offset = nth as u32 * self.mtu();
        let (mut operation, mut psns, mut payload) = (work.operation(), 1, Vec::new());
        match &mut operation {
            // A long read is asked for in parts, whose ends stay where they are when one is repeated.
            Operation::Read(Remote { address, len, .. }) => {
                psns = (WINDOW - nth % WINDOW).min(work.psns.end - psn);
                *address = address.wrapping_add(offset.into());
                *len = (work.len - offset).min(psns as u32 * self.mtu());
            }
            Operation::Atomic(..) => {}
            Operation::Send | Operation::Write(_) => {
                payload = work.gather(hca, self.domain(), offset, (work.len - offset).min(self.mtu()))?;
            }
        }
        let (first, last) = (nth == 0 || work.fetches(), psn + 1 == work.psns.end || work.fetches());
        let request = Request {
            operation,
            first,
            last,
            wants_ack: last || psn.is_multiple_of(ACK_INTERVAL),
            srqn: control::SRQN.get32(&work.wqe),
            trailer: if last { work.trailer() } else { Trailer::None },
        };
        let mut packet = self.packet(hca, psn as u32, Body::Request(request), payload)?;
        packet.solicited = last && control::SOLICITED.is_set(&work.wqe);
        Ok((packet, psns))
    }

    fn emit(&mut self, hca: &mut Hca, packet: Packet, psns: u64) {
        self.send(hca, packet);
        let requester = &mut self.requester;
        requester.cursor += psns;
        requester.sent = requester.sent.max(requester.cursor);
        requester.position += usize::from(requester.cursor == requester.works[requester.position].psns.end);
        if !self.is_reliable() {
            self.advance(hca, self.requester.cursor);
        } else if self.deadline.is_none() {
            self.restart_timer(hca);
        }
    }

    fn restart_timer(&mut self, hca: &mut Hca) {
        self.deadline = None;
        // An exponent of 0 means no time-out.
        let exponent = self.path(path::ACK_TIMEOUT);
        if exponent != 0 && self.requester.acked < self.requester.sent {
            self.set_deadline(hca, hca.now + Duration::from_nanos(4096 << exponent));
        }
    }

    /// Takes all PSNs before `psn` as done, and completes the WQEs that end there.
    fn advance(&mut self, hca: &mut Hca, psn: u64) {
        let requester = &mut self.requester;
        if psn <= requester.acked {
            return;
        }
        (requester.acked, requester.cursor) = (psn, requester.cursor.max(psn));
        (requester.retries, requester.rnr_retries, requester.paused) = (0, 0, false);
        let done = |work: &mut Work| !work.psns.is_empty() && work.psns.end <= psn;
        while let Some(work) = self.requester.works.pop_front_if(done) {
            self.requester.position = self.requester.position.saturating_sub(1);
            self.complete_send(hca, &work);
        }
        if self.is_reliable() {
            self.restart_timer(hca);
            self.schedule(hca);
        }
    }

    /// Acknowledges the PSNs before `psn`, but none of a read whose data is missing.
    /// Returns whether that was all.
    fn acknowledge(&mut self, hca: &mut Hca, psn: u64) -> bool {
        let works = self.requester.works.iter().take_while(|work| work.psns.start < psn);
        let read = works.filter(|work| work.fetches()).map(|work| work.psns.start).next();
        self.advance(hca, read.unwrap_or(psn));
        self.requester.acked == psn
    }

    pub(super) fn take_response(&mut self, hca: &mut Hca, packet: &Packet, response: Response) {
        let Requester { acked, sent, .. } = self.requester;
        let psn = acked + u64::from(packet.psn.wrapping_sub(acked as u32) & MASK_24);
        if psn >= sent {
            return;
        }
        let is_ack = matches!(response, Response::Ack);
        if !self.acknowledge(hca, psn + u64::from(is_ack)) {
            // Data was lost. Every later response shows the same gap, so ask again only once.
            if self.requester.retries == 0 {
                self.retry(hca, diagnostics::SEND_OUT_OF_SEQUENCE);
            }
            return;
        }
        match response {
            Response::Ack => {}
            Response::Data { .. } | Response::Old => self.take_data(hca, psn, &packet.payload),
            Response::OutOfSequence => self.retry(hca, diagnostics::SEND_OUT_OF_SEQUENCE),
            Response::Refused(syndrome) => self.fail_send(hca, syndrome),
            Response::NotReady(wait) => {
                hca.count(self.port(), diagnostics::SEND_RNR);
                let limit = self.get(qpc::RNR_RETRY);
                if limit != RETRY_FOR_EVER && self.requester.rnr_retries >= limit {
                    return self.fail_send(hca, syndrome::RNR_RETRIES_EXCEEDED);
                }
                let requester = &mut self.requester;
                (requester.rnr_retries, requester.retries) = (requester.rnr_retries.saturating_add(1), 0);
                (requester.cursor, requester.position, requester.paused) = (requester.acked, 0, true);
                self.set_deadline(
                    hca,
                    hca.now + Duration::from_micros(10 * RNR_WAITS[usize::from(wait) % 32]),
                );
            }
        }
    }

    fn take_data(&mut self, hca: &mut Hca, psn: u64, payload: &[u8]) {
        let Some(work) = self.requester.works.front() else { return };
        let offset = (psn - work.psns.start) * u64::from(self.mtu());
        if !work.fetches() || payload.len() as u64 != (u64::from(work.len) - offset).min(self.mtu().into()) {
            return self.fail_send(hca, syndrome::BAD_RESPONSE);
        }
        match hca.scatter(self.domain(), work.segments(), offset, payload) {
            Ok(()) => self.advance(hca, psn + 1),
            Err(failure) => {
                let syndrome = self.syndrome(hca, failure);
                self.fail_send(hca, syndrome);
            }
        }
    }

    pub(super) fn time_out(&mut self, hca: &mut Hca) {
        if std::mem::take(&mut self.requester.paused) {
            self.schedule(hca);
        } else {
            self.retry(hca, diagnostics::SEND_TIMEOUTS);
        }
    }

    /// Goes back to the first PSN that is not acknowledged.
    fn retry(&mut self, hca: &mut Hca, counter: Field) {
        hca.count(self.port(), counter);
        if self.requester.retries >= self.get(qpc::RETRY_COUNT) {
            return self.fail_send(hca, syndrome::RETRIES_EXCEEDED);
        }
        let requester = &mut self.requester;
        (requester.cursor, requester.position, requester.paused) = (requester.acked, 0, false);
        requester.retries += 1;
        self.restart_timer(hca);
        self.schedule(hca);
    }
}
