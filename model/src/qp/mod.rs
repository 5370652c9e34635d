//! Queue pairs: their states, and the transports that run on them.

mod datagram;
mod modify;
mod prebuilt;
mod raw;
mod receive;
mod requester;
mod responder;
mod route;
mod scripted;
mod send_queue;
mod table;
mod work;

use std::cmp::Reverse;
use std::time::Duration;

pub use scripted::SendWqe;
pub(crate) use table::Qps;

use crate::hca::{Cqe, Domain, Hca, Timer};
use crate::layout::Field;
use crate::layout::boot::diagnostics;
use crate::layout::context::{PRIMARY_PATH, path, qpc};
use crate::layout::mad::port_info;
use crate::layout::queue::{cqe, cqe_opcode, event, syndrome};
use crate::layout::wqe::service;
use crate::packet::{Body, MASK_24, Packet};
use crate::rules::{Checked, Failure};

/// How often the card looks for receives to flush. They have no doorbell, so it must poll.
const FLUSH_INTERVAL: Duration = Duration::from_millis(1);

/// A QP's state, as its context codes it. A QP in RESET does not exist in the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Init = 1,
    Rtr = 2,
    Rts = 3,
    SendError = 4,
    Drained = 5,
    Error = 6,
    Draining = 7,
}

pub(crate) struct Qp {
    /// All 24 bits, though only the low ones choose the context.
    number: u32,
    state: State,
    service: u8,
    /// An MLX QP is one of the special ones, a raw Ethernet one, or like QP1 without its number.
    is_special: bool,
    is_raw: bool,
    context: [u8; qpc::SIZE],
    sq: send_queue::SendQueue,
    rq: receive::ReceiveQueue,
    requester: requester::Requester,
    responder: responder::Responder,
    /// It is in the card's list of QPs with work.
    scheduled: bool,
    /// When its one timer ends, and the earliest entry that it has among the card's timers.
    deadline: Option<Duration>,
    alarm: Option<Duration>,
    announce_drained: bool,
    /// A CQ refused one of its completions.
    lost_completion: bool,
}

impl Qp {
    fn get(&self, field: Field) -> u32 {
        field.get32(&self.context)
    }

    fn path(&self, field: Field) -> u32 {
        self.get(field.at(PRIMARY_PATH))
    }

    fn port(&self) -> usize {
        self.path(path::PORT) as usize
    }

    fn mtu(&self) -> u32 {
        128 << self.get(qpc::MTU)
    }

    fn is_reliable(&self) -> bool {
        matches!(self.service, service::RC | service::XRC)
    }

    fn is_datagram(&self) -> bool {
        matches!(self.service, service::UD | service::MLX)
    }

    fn is_mlx(&self) -> bool {
        self.service == service::MLX
    }

    fn domain(&self) -> Domain {
        Domain { pd: self.get(qpc::PD), qpn: self.number, privileged: self.get(qpc::RESERVED_LKEY) != 0 }
    }

    fn srqn(&self) -> Option<u32> {
        (self.get(qpc::USES_SRQ) != 0).then(|| self.get(qpc::SRQN))
    }

    /// Records a broken rule, and returns the syndrome of the work request that met the failure.
    fn syndrome(&self, hca: &mut Hca, failure: Failure) -> u8 {
        if let Failure::Code(syndrome) = failure {
            return syndrome;
        }
        hca.log.record(failure.about(format_args!("QP {:#x}", self.number)));
        syndrome::LOCAL_OPERATION
    }

    fn schedule(&mut self, hca: &mut Hca) {
        if !std::mem::replace(&mut self.scheduled, true) {
            hca.objects.ready.push_back(self.number);
        }
    }

    fn set_deadline(&mut self, hca: &mut Hca, deadline: Duration) {
        self.deadline = Some(deadline);
        // Most deadlines are put off before they pass, so an earlier alarm is left to do for this one.
        if self.alarm.is_none_or(|alarm| deadline < alarm) {
            self.alarm = Some(deadline);
            hca.objects.timers.push(Reverse((deadline, Timer::Qp(self.number))));
        }
    }

    /// The alarm that was set for `at` rings.
    pub fn alarm(&mut self, hca: &mut Hca, at: Duration) {
        if self.alarm.take_if(|alarm| *alarm == at).is_none() {
            return;
        }
        match self.deadline.take() {
            Some(deadline) if deadline > hca.now => self.set_deadline(hca, deadline),
            Some(_) if self.state == State::Error => self.flush_receives(hca),
            Some(_) => self.time_out(hca),
            None => {}
        }
        self.check_completions(hca);
    }

    /// Does some of the send queue's work.
    pub fn run(&mut self, hca: &mut Hca) {
        self.scheduled = false;
        match self.state {
            State::Rts | State::Draining => self.transmit(hca),
            State::SendError | State::Error => self.flush_sends(hca),
            State::Init | State::Rtr | State::Drained => {}
        }
        self.check_completions(hca);
    }

    /// Takes a packet that is addressed to this QP.
    pub fn receive(&mut self, hca: &mut Hca, packet: &Packet) {
        if matches!(self.state, State::Init | State::Error) || packet.route.port != self.port() {
            return;
        }
        match packet.body {
            Body::Raw
                if self.is_raw
                    && let Some(frame) = packet.route.frame =>
            {
                self.receive_frame(hca, packet, frame)
            }
            Body::Datagram { .. } if self.is_datagram() && !self.is_raw => self.receive_datagram(hca, packet),
            Body::Request(request) if self.is_from_peer(hca, packet) => self.respond(hca, packet, request),
            Body::Response(response, _) if self.is_from_peer(hca, packet) => {
                self.take_response(hca, packet, response)
            }
            _ => return,
        }
        hca.objects.counters.entry(self.path(path::COUNTER) as u8).or_default().1.count(packet);
        self.check_completions(hca);
    }

    fn is_from_peer(&self, hca: &mut Hca, packet: &Packet) -> bool {
        packet.service == self.service && self.is_on_path(&packet.route) && self.check_partition(hca, packet)
    }

    fn check_partition(&self, hca: &mut Hca, packet: &Packet) -> bool {
        let port = &mut hca.node.ports[self.port()];
        let admitted = port.admits(self.path(path::PKEY_INDEX) as usize, packet.pkey);
        if !admitted {
            port.count_violation(port_info::PKEY_VIOLATIONS);
        }
        admitted
    }

    /// A packet along a connected QP's path.
    fn packet(&self, hca: &Hca, psn: u32, body: Body, payload: Vec<u8>) -> Checked<Packet> {
        Ok(Packet {
            route: self.connected_route(hca, payload.len())?,
            service: self.service,
            pkey: hca.node.ports[self.port()].pkeys[self.path(path::PKEY_INDEX) as usize],
            qpn: self.get(qpc::REMOTE_QPN),
            psn: psn & MASK_24,
            solicited: false,
            body,
            payload,
        })
    }

    fn send(&self, hca: &mut Hca, packet: Packet) {
        hca.objects.counters.entry(self.path(path::COUNTER) as u8).or_default().0.count(&packet);
        hca.outbox.push_back(packet);
    }

    /// A completion of this QP whose other fields are junk.
    fn cqe(&self, hca: &mut Hca, is_send: bool, opcode: u8, wqe_index: u32) -> Cqe {
        let mut entry = hca.cqe();
        cqe::QPN.set(&mut entry, self.number);
        cqe::WQE_INDEX.set(&mut entry, wqe_index);
        cqe::IS_SEND.set(&mut entry, is_send);
        cqe::OPCODE.set(&mut entry, opcode);
        entry
    }

    fn error_cqe(&self, hca: &mut Hca, is_send: bool, wqe_index: u32, syndrome: u8) -> Cqe {
        let mut entry = self.cqe(hca, is_send, cqe_opcode::ERROR, wqe_index);
        cqe::SYNDROME.set(&mut entry, syndrome);
        cqe::VENDOR_SYNDROME.set(&mut entry, vendor_syndrome(syndrome));
        if let Some(counter) = error_counter(is_send, syndrome) {
            hca.count(self.port(), counter);
        }
        entry
    }

    fn complete(&mut self, hca: &mut Hca, cqn: u32, entry: Cqe, solicited: bool) {
        self.lost_completion |= !hca.complete(cqn, entry, solicited);
    }

    /// A QP cannot go on once its CQ has failed.
    fn check_completions(&mut self, hca: &mut Hca) {
        if self.lost_completion && self.state != State::Error {
            hca.raise_about(event::QP_FATAL, self.number);
            self.enter_error(hca);
        }
    }

    /// Flushes both queues. WQEs that wait in an SRQ belong to no QP, and stay there.
    fn enter_error(&mut self, hca: &mut Hca) {
        if std::mem::replace(&mut self.state, State::Error) == State::Error {
            return;
        }
        self.deadline = None;
        self.flush_sends(hca);
        self.fail_receive(hca, syndrome::FLUSHED);
        self.flush_receives(hca);
        if self.srqn().is_some() {
            hca.raise_about(event::LAST_WQE, self.number);
        }
    }
}

/// Only two of a card's vendor syndromes have been published.
fn vendor_syndrome(syndrome: u8) -> u8 {
    match syndrome {
        syndrome::LOCAL_OPERATION => 0x6f,
        syndrome::RETRIES_EXCEEDED => 0x81,
        _ => 0,
    }
}

fn error_counter(is_send: bool, syndrome: u8) -> Option<Field> {
    use diagnostics::*;
    let either = |send, receive| Some(if is_send { send } else { receive });
    match syndrome {
        syndrome::LOCAL_LENGTH => either(SEND_LENGTH, RECEIVE_LENGTH),
        syndrome::LOCAL_OPERATION => either(SEND_OPERATION, RECEIVE_OPERATION),
        syndrome::LOCAL_PROTECTION => either(SEND_PROTECTION, RECEIVE_PROTECTION),
        syndrome::FLUSHED => either(SEND_FLUSHED, RECEIVE_FLUSHED),
        _ if !is_send => None,
        syndrome::BIND => Some(SEND_BIND),
        syndrome::BAD_RESPONSE => Some(SEND_BAD_RESPONSE),
        syndrome::REMOTE_INVALID_REQUEST => Some(SEND_INVALID_REQUEST),
        syndrome::REMOTE_ACCESS => Some(SEND_REMOTE_ACCESS),
        syndrome::REMOTE_OPERATION => Some(SEND_REMOTE_OPERATION),
        syndrome::RETRIES_EXCEEDED => Some(SEND_RETRIES_EXCEEDED),
        syndrome::RNR_RETRIES_EXCEEDED => Some(SEND_RNR_RETRIES_EXCEEDED),
        _ => None,
    }
}
