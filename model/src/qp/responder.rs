//! The receiving half of a connected QP: sequence, receives, remote access and NAKs.

use std::collections::VecDeque;

use super::{Qp, State};
use crate::hca::{Domain, Hca, Segment};
use crate::layout::Field;
use crate::layout::boot::diagnostics;
use crate::layout::context::{mpt, path, qpc};
use crate::layout::queue::{cqe, cqe_opcode, event, syndrome};
use crate::layout::wqe::service;
use crate::packet::{Atomic, Body, MASK_24, Operation, Packet, Remote, Request, Response, Trailer};
use crate::rules::{Checked, Failure};

#[derive(Default)]
pub(super) struct Responder {
    pub expected: u32,
    pub messages: u32,
    /// The bytes so far of the message that is under way.
    progress: Option<u64>,
    /// It has sent a NAK, and is silent until the expected packet comes.
    stalled: bool,
    established: bool,
    /// The PSNs and results of the last atomic operations: a repeated one must not run again.
    atomics: VecDeque<(u32, [u8; 8])>,
}

const INVALID: Failure = Failure::Code(syndrome::REMOTE_INVALID_REQUEST);

/// A key that fails at the responder is the requester's fault.
fn remotely(failure: Failure) -> Failure {
    if let Failure::Code(_) = failure { Failure::Code(syndrome::REMOTE_ACCESS) } else { failure }
}

impl Qp {
    pub(super) fn respond(&mut self, hca: &mut Hca, packet: &Packet, request: Request) {
        if self.state == State::Rtr && !std::mem::replace(&mut self.responder.established, true) {
            hca.raise_about(event::COMMUNICATION_ESTABLISHED, self.number);
        }
        let ahead = packet.psn.wrapping_sub(self.responder.expected) & MASK_24;
        let outcome = if !self.is_reliable() {
            // Nothing is sent again, so a gap loses the message that it falls in.
            self.responder.progress.take_if(|_| ahead != 0 || request.first);
            self.responder.expected = packet.psn;
            self.execute(hca, packet, request)
        } else if ahead == 0 {
            self.responder.stalled = false;
            self.execute(hca, packet, request)
        } else if ahead > MASK_24 / 2 {
            hca.count(self.port(), diagnostics::RECEIVE_DUPLICATES);
            self.repeat(hca, packet, request)
        } else {
            if !std::mem::replace(&mut self.responder.stalled, true) {
                hca.count(self.port(), diagnostics::RECEIVE_OUT_OF_SEQUENCE);
                self.reply(hca, self.responder.expected, Response::OutOfSequence, Vec::new());
            }
            Ok(())
        };
        if let Err(failure) = outcome {
            let syndrome = self.syndrome(hca, failure);
            self.refuse(hca, packet.psn, syndrome);
        }
    }

    fn reply(&self, hca: &mut Hca, psn: u32, response: Response, payload: Vec<u8>) {
        if self.is_reliable() {
            let packet = self.packet(hca, psn, Body::Response(response, self.responder.messages), payload);
            if let Some(packet) = hca.note(packet, format_args!("QP {:#x}", self.number)) {
                self.send(hca, packet);
            }
        }
    }

    /// Ends the QP, with a NAK for the peer, and a failed receive or else an event for the host.
    fn refuse(&mut self, hca: &mut Hca, psn: u32, syndrome: u8) {
        self.responder.progress = None;
        let (nak, event, counter) = match syndrome {
            syndrome::REMOTE_ACCESS => {
                (syndrome, event::QP_ACCESS_ERROR, Some(diagnostics::RECEIVE_REMOTE_ACCESS))
            }
            syndrome::REMOTE_INVALID_REQUEST => {
                (syndrome, event::QP_INVALID_REQUEST, Some(diagnostics::RECEIVE_INVALID_REQUEST))
            }
            syndrome::LOCAL_LENGTH => (syndrome::REMOTE_INVALID_REQUEST, event::QP_INVALID_REQUEST, None),
            _ => (syndrome::REMOTE_OPERATION, event::QP_FATAL, None),
        };
        if let Some(counter) = counter {
            hca.count(self.port(), counter);
            // An unreliable QP drops what the peer got wrong.
            if !self.is_reliable() {
                return;
            }
        }
        self.reply(hca, psn, Response::Refused(nak), Vec::new());
        let local = if syndrome == syndrome::REMOTE_ACCESS { syndrome::LOCAL_ACCESS } else { syndrome };
        if !self.fail_receive(hca, local) {
            hca.raise_about(event, self.number);
        }
        self.enter_error(hca);
    }

    /// Serves the packet that is next in sequence.
    fn execute(&mut self, hca: &mut Hca, packet: &Packet, request: Request) -> Checked<()> {
        let (len, mtu) = (packet.payload.len() as u64, u64::from(self.mtu()));
        if request.first == self.responder.progress.is_some() || len > mtu || !request.last && len != mtu {
            return Err(INVALID);
        }
        let offset = self.responder.progress.unwrap_or(0);
        let source = self.source(hca, request.srqn)?;
        // On XRC the target's PD holds no regions, so the SRQ's stands in.
        let domain = if self.service == service::XRC { source.domain } else { self.domain() };
        let receives = match request.operation {
            Operation::Send => request.first,
            _ => request.trailer != Trailer::None,
        };
        if receives && !self.take_receive(hca, source)? {
            hca.count(self.port(), diagnostics::RECEIVE_RNR);
            self.responder.stalled = true;
            self.reply(hca, packet.psn, Response::NotReady(self.get(qpc::RNR_TIMER) as u8), Vec::new());
            return Ok(());
        }

        let mut psns = 1;
        match request.operation {
            Operation::Send => self.fill_receive(hca, offset, &packet.payload)?,
            Operation::Write(remote) => {
                if offset + len > u64::from(remote.len)
                    || request.last && offset + len != u64::from(remote.len)
                {
                    return Err(INVALID);
                }
                self.check_access(hca, domain, (qpc::REMOTE_WRITE, mpt::REMOTE_WRITE), remote)?;
                if len > 0 {
                    let address = remote.address.wrapping_add(offset);
                    hca.write_region((domain, mpt::REMOTE_WRITE), remote.rkey, address, &packet.payload)?;
                }
            }
            Operation::Read(remote) => psns = self.serve_read(hca, domain, packet.psn, remote)?,
            Operation::Atomic(remote, atomic) => {
                self.serve_atomic(hca, domain, packet.psn, remote, atomic)?
            }
        }
        if let Trailer::Invalidate(key) = request.trailer {
            hca.invalidate(source.domain.pd, key, mpt::REMOTE_INVALIDATE).map_err(remotely)?;
        }
        self.responder.expected = (packet.psn + psns) & MASK_24;
        self.responder.progress = (!request.last).then_some(offset + len);
        self.responder.messages = self.responder.messages.wrapping_add(request.last.into());

        let opcode = match (request.operation, request.trailer) {
            (Operation::Read(_) | Operation::Atomic(..), _) => return Ok(()),
            (Operation::Send, trailer) if request.last => Some(send_opcode(trailer)),
            (Operation::Write(_), Trailer::Immediate(_)) => Some(cqe_opcode::WRITE_WITH_IMMEDIATE),
            _ => None,
        };
        if let Some(opcode) = opcode {
            self.deliver(hca, opcode, request.trailer, (offset + len) as u32, packet.solicited);
        }
        if request.wants_ack && !self.lost_completion {
            self.reply(hca, packet.psn, Response::Ack, Vec::new());
        }
        Ok(())
    }

    /// Completes the held receive. An XRC completion says nothing of the sender.
    pub(super) fn deliver(&mut self, hca: &mut Hca, opcode: u8, trailer: Trailer, len: u32, solicited: bool) {
        self.finish_receive(hca, solicited, |qp, hca, index| {
            let mut entry = qp.cqe(hca, false, opcode, index);
            cqe::BYTE_COUNT.set(&mut entry, len);
            if let Trailer::Immediate(value) | Trailer::Invalidate(value) = trailer {
                cqe::IMMEDIATE.set(&mut entry, value);
            }
            if qp.service != service::XRC {
                cqe::GRH.set(&mut entry, false);
                cqe::SL.set(&mut entry, qp.path(path::SL));
                cqe::REMOTE_LID.set(&mut entry, qp.path(path::REMOTE_LID));
            }
            entry
        });
    }

    /// Checks the right in the QP and in the region, and the bounds. No key is needed for no bytes.
    fn check_access(&self, hca: &Hca, domain: Domain, rights: (Field, Field), remote: Remote) -> Checked<()> {
        if self.get(rights.0) == 0 {
            return Err(Failure::Code(syndrome::REMOTE_ACCESS));
        }
        if remote.len > 0 {
            let segment = Segment { address: remote.address, lkey: remote.rkey, len: remote.len };
            hca.locate(domain, rights.1, segment).map_err(remotely)?;
        }
        Ok(())
    }

    /// Sends a read's data, and returns the number of packets.
    fn serve_read(&self, hca: &mut Hca, domain: Domain, psn: u32, remote: Remote) -> Checked<u32> {
        self.check_access(hca, domain, (qpc::REMOTE_READ, mpt::REMOTE_READ), remote)?;
        let packets = remote.len.div_ceil(self.mtu()).max(1);
        for nth in 0..packets {
            let offset = nth * self.mtu();
            let mut payload = vec![0; (remote.len - offset).min(self.mtu()) as usize];
            if !payload.is_empty() {
                let address = remote.address.wrapping_add(offset.into());
                hca.read_region((domain, mpt::REMOTE_READ), remote.rkey, address, &mut payload)?;
            }
            self.reply(hca, psn + nth, Response::Data { first: nth == 0, last: nth + 1 == packets }, payload);
        }
        Ok(packets)
    }

    /// The operand in memory, and so the result, is in the host's byte order.
    fn serve_atomic(
        &mut self,
        hca: &mut Hca,
        domain: Domain,
        psn: u32,
        remote: Remote,
        atomic: Atomic,
    ) -> Checked<()> {
        if !remote.address.is_multiple_of(8) {
            return Err(INVALID);
        }
        self.check_access(hca, domain, (qpc::REMOTE_ATOMIC, mpt::ATOMIC), remote)?;
        let mut old = [0; 8];
        hca.read_region((domain, mpt::ATOMIC), remote.rkey, remote.address, &mut old)?;
        let new = atomic.apply(u64::from_ne_bytes(old)).to_ne_bytes();
        if new != old {
            hca.write_region((domain, mpt::ATOMIC), remote.rkey, remote.address, &new)?;
        }
        self.responder.atomics.push_front((psn, old));
        self.responder.atomics.truncate(1 << self.get(qpc::LOG_RESPONDER_READS));
        self.reply(hca, psn, Response::Old, old.to_vec());
        Ok(())
    }

    /// Answers a packet that was served before, since the answer may have been lost.
    fn repeat(&mut self, hca: &mut Hca, packet: &Packet, request: Request) -> Checked<()> {
        match request.operation {
            Operation::Read(remote) => {
                let domain = if self.service == service::XRC {
                    self.source(hca, request.srqn)?.domain
                } else {
                    self.domain()
                };
                self.serve_read(hca, domain, packet.psn, remote)?;
            }
            Operation::Atomic(..) => {
                let (psn, old) =
                    self.responder.atomics.iter().find(|(psn, _)| *psn == packet.psn).ok_or(INVALID)?;
                self.reply(hca, *psn, Response::Old, old.to_vec());
            }
            _ => self.reply(hca, self.responder.expected.wrapping_sub(1), Response::Ack, Vec::new()),
        }
        Ok(())
    }
}

/// The opcode of the completion of a send that ends so.
pub(super) fn send_opcode(trailer: Trailer) -> u8 {
    match trailer {
        Trailer::None => cqe_opcode::SEND,
        Trailer::Immediate(_) => cqe_opcode::SEND_WITH_IMMEDIATE,
        Trailer::Invalidate(_) => cqe_opcode::SEND_WITH_INVALIDATE,
    }
}
