//! A QP's state changes. Each takes only some fields from its mailbox: those that it always needs,
//! and those that the optional mask names.

use super::receive::ReceiveQueue;
use super::route::ETHERNET;
use super::send_queue::SendQueue;
use super::{Qp, State};
use crate::hca::{Hca, MAX_RECEIVE_WQE};
use crate::layout::Field;
use crate::layout::boot::{dev_cap, init_hca};
use crate::layout::command::{Op, status};
use crate::layout::context::{PRIMARY_PATH, modify_qp, path, qpc};
use crate::layout::wqe::service;
use crate::observer::Log;
use crate::port::MAX_MTU;
use crate::rules::{Checked, Failure, advise, ranged, require, unmodelled};

// The bits of the optional mask.
const ALTERNATE_PATH: u32 = 1 << 0;
const ACCESS: u32 = 0b111 << 1;
const PKEY_INDEX: u32 = 1 << 4;
const QKEY: u32 = 1 << 5;
const RNR_TIMER: u32 = 1 << 6;
const PATH: u32 = 1 << 7;
const REQUESTER_READS: u32 = 1 << 8;
const RESPONDER_READS: u32 = 1 << 9;
const MIGRATION: u32 = 1 << 10;
const RETRY_COUNT: u32 = 1 << 12;
const RNR_RETRY: u32 = 1 << 13;
const ACK_TIMEOUT: u32 = 1 << 14;
const SCHEDULE: u32 = 1 << 16;
const COUNTER: u32 = 1 << 20;

const MIGRATED: u32 = 3;

/// The fields of the context, and of its primary path, that each bit of the mask stands for.
const OPTIONAL: [(u32, &[Field], &[Field]); 15] = [
    (1 << 1, &[qpc::REMOTE_READ], &[]),
    (1 << 2, &[qpc::REMOTE_ATOMIC], &[]),
    (1 << 3, &[qpc::REMOTE_WRITE], &[]),
    (PKEY_INDEX, &[], &[path::PKEY_INDEX]),
    (QKEY, &[qpc::QKEY], &[]),
    (RNR_TIMER, &[qpc::RNR_TIMER], &[]),
    (PATH, &[], ADDRESS),
    (REQUESTER_READS, &[qpc::LOG_REQUESTER_READS], &[]),
    (RESPONDER_READS, &[qpc::LOG_RESPONDER_READS], &[]),
    (MIGRATION, &[qpc::MIGRATION], &[]),
    (RETRY_COUNT, &[qpc::RETRY_COUNT], &[]),
    (RNR_RETRY, &[qpc::RNR_RETRY], &[]),
    (ACK_TIMEOUT, &[], &[path::ACK_TIMEOUT]),
    (SCHEDULE, &[], &[path::SCHEDULE_HIGH, path::PORT, path::SL, path::SCHEDULE_LOW]),
    (COUNTER, &[], &[path::COUNTER]),
];

const ADDRESS: &[Field] = &[
    path::FORCE_LOOPBACK,
    path::GRH,
    path::PATH_BITS,
    path::REMOTE_LID,
    path::LINK_TYPE,
    path::GID_INDEX,
    path::STATIC_RATE,
    path::HOP_LIMIT,
    path::TRAFFIC_CLASS,
    path::FLOW_LABEL,
    path::REMOTE_GID,
    path::HAS_VLAN,
    path::VLAN_INDEX,
    path::ETHERNET_CONTROLS,
    path::REMOTE_MAC,
];

/// What only RST2INIT sets.
const AT_INIT: &[Field] = &[
    qpc::SERVICE,
    qpc::MIGRATION,
    qpc::PD,
    qpc::LOG_RQ_SIZE,
    qpc::LOG_RQ_STRIDE,
    qpc::SQ_NO_PREFETCH,
    qpc::LOG_SQ_SIZE,
    qpc::LOG_SQ_STRIDE,
    qpc::RESERVED_LKEY,
    qpc::UAR,
    qpc::QPN,
    qpc::FAST_REGISTER,
    qpc::SEND_CQN,
    qpc::PAGE_OFFSET,
    qpc::NO_CREDITS,
    qpc::XRCD,
    qpc::RECEIVE_CQN,
    qpc::DOORBELL_RECORD,
    qpc::USES_SRQ,
    qpc::SRQN,
    qpc::LOG_PAGE_SIZE,
    qpc::MTT_ADDRESS,
];

struct Transition {
    from: State,
    to: State,
    fields: &'static [Field],
    /// The bits of the mask that it acts on whether or not they are set.
    implied: u32,
    /// The bits that it may be given besides.
    optional: u32,
}

fn transition(op: Op) -> Transition {
    const INIT: u32 = ACCESS | PKEY_INDEX | QKEY;
    const RUNNING: u32 = ALTERNATE_PATH | ACCESS | QKEY | RNR_TIMER | MIGRATION;
    const RESPONDER: u32 = PATH | SCHEDULE | RESPONDER_READS | RNR_TIMER;
    const REQUESTER: u32 = REQUESTER_READS | RETRY_COUNT | RNR_RETRY | ACK_TIMEOUT;
    const AT_RTR: &[Field] =
        &[qpc::MTU, qpc::LOG_MAX_MESSAGE, qpc::REMOTE_QPN, qpc::RECEIVE_PSN, qpc::ROCE_MODE];
    const AT_RTS: &[Field] = &[qpc::SEND_PSN, qpc::LOG_ACK_FREQUENCY, qpc::ROCE_ENTROPY];
    let (from, to, fields, implied, optional) = match op {
        Op::Rst2Init => (State::Init, State::Init, AT_INIT, INIT, 0),
        Op::Init2Init => (State::Init, State::Init, &[][..], 0, INIT),
        Op::Init2Rtr => (State::Init, State::Rtr, AT_RTR, RESPONDER, INIT | ALTERNATE_PATH | COUNTER),
        Op::Rtr2Rts => (State::Rtr, State::Rts, AT_RTS, REQUESTER, RUNNING),
        Op::SqErr2Rts => (State::SendError, State::Rts, &[][..], 0, ACCESS | QKEY),
        Op::Rts2Sqd => (State::Rts, State::Draining, &[][..], 0, 0),
        Op::Sqd2Sqd => (State::Drained, State::Drained, &[][..], 0, INIT | RUNNING | RESPONDER | REQUESTER),
        Op::Sqd2Rts => (State::Drained, State::Rts, &[][..], 0, RUNNING),
        _ => (State::Rts, State::Rts, &[][..], 0, RUNNING),
    };
    Transition { from, to, fields, implied, optional }
}

fn is_raw(context: &[u8]) -> bool {
    qpc::SERVICE.get(context) == u64::from(service::MLX)
        && path::LINK_TYPE.at(PRIMARY_PATH).get32(context) == ETHERNET
}

impl Transition {
    /// The QP's context after this transition.
    fn apply(&self, log: &Log, old: &[u8; qpc::SIZE], mask: u32, mailbox: &[u8]) -> Checked<[u8; qpc::SIZE]> {
        let surplus = mask & !(self.implied | self.optional);
        advise!(
            log,
            surplus == 0,
            QP_OPTIONAL_MASK in modify_qp::OPTIONAL,
            "this transition does not take bits {surplus:#x}"
        );
        let (mask, mut new) = (mask & !surplus, *old);
        // `mlx4_en` gives the whole context each time, with no mask.
        if is_raw(mailbox) && (is_raw(old) || !qpc::SERVICE.is_set(old) && self.fields == AT_INIT) {
            unmodelled(mailbox, &[qpc::INLINE_RECEIVE, qpc::TUNNEL_MODE])?;
            new.copy_from_slice(mailbox);
            AT_INIT.iter().filter(|_| is_raw(old)).for_each(|field| field.copy(old, &mut new));
            return Ok(new);
        }
        self.fields.iter().for_each(|field| field.copy(mailbox, &mut new));
        for (_, own, of_path) in OPTIONAL.iter().filter(|(bit, ..)| (mask | self.implied) & bit != 0) {
            own.iter().for_each(|field| field.copy(mailbox, &mut new));
            of_path.iter().for_each(|field| field.at(PRIMARY_PATH).copy(mailbox, &mut new));
        }
        let alternate = mask & ALTERNATE_PATH != 0 || qpc::MIGRATION.get32(&new) != MIGRATED;
        require!(
            !alternate,
            NOT_MODELLED in qpc::MIGRATION,
            "the model lacks path migration, so the state must be 3"
        );
        unmodelled(mailbox, &[qpc::RSS, qpc::INLINE_RECEIVE])?;
        Ok(new)
    }
}

impl Qp {
    /// RST2INIT_QP.
    pub(super) fn new(hca: &Hca, number: u32, mask: u32, mailbox: &[u8], is_special: bool) -> Checked<Qp> {
        let mut context = transition(Op::Rst2Init).apply(&hca.log, &[0; qpc::SIZE], mask, mailbox)?;
        qpc::QPN.set(&mut context, number);
        let service = qpc::SERVICE.get(&context) as u8;
        let known = matches!(service, service::RC | service::UC | service::UD | service::XRC | service::MLX);
        require!(known, FIELD_RANGE in qpc::SERVICE, "{service} is no service type");
        hca.check_pd(&context, qpc::PD)?;
        hca.check_uar(&context, qpc::UAR)?;
        hca.check_cq(&context, qpc::SEND_CQN)?;
        hca.check_cq(&context, qpc::RECEIVE_CQN)?;

        // Any domain but 0 will do: Linux counts them from 1, whatever the card reserves.
        let is_target = service == service::XRC && qpc::XRCD.is_set(&context);
        let uses_srq = qpc::USES_SRQ.is_set(&context);
        if uses_srq {
            let srqn = qpc::SRQN.get32(&context);
            require!(
                service != service::XRC,
                FIELD_RANGE in qpc::USES_SRQ,
                "an XRC QP has no SRQ of its own"
            );
            require!(
                hca.objects.srqs.get(srqn).is_some(),
                OBJECT_MISSING in qpc::SRQN,
                "the card does not own SRQ {srqn:#x}"
            );
            hca.log.warn(ranged(&context, qpc::NO_CREDITS, 1..=1));
        }

        let log_most = hca.figures.cap(dev_cap::LOG_MAX_QP_SIZE);
        let log_slots = ranged(&context, qpc::LOG_SQ_SIZE, 0..=log_most)?;
        let log_stride = ranged(&context, qpc::LOG_SQ_STRIDE, 1..=6)? + 4;
        let mut sq = hca.ring(
            &context,
            [qpc::MTT_ADDRESS, qpc::LOG_PAGE_SIZE, qpc::PAGE_OFFSET],
            log_slots,
            log_stride,
        )?;
        // Without a receive queue Linux leaves 0xfc in that queue's size and stride.
        let mut rq = None;
        // `mlx4_en` gives each QP one queue or none, and leaves the other's size 0.
        let is_raw = is_raw(&context);
        if !uses_srq && service != service::XRC && (!is_raw || qpc::LOG_RQ_SIZE.is_set(&context)) {
            let log_rq_slots = ranged(&context, qpc::LOG_RQ_SIZE, 0..=log_most)?;
            let log_rq_stride = ranged(&context, qpc::LOG_RQ_STRIDE, 0..=MAX_RECEIVE_WQE.ilog2() - 4)? + 4;
            // The queues share a buffer, and the larger stride comes first.
            let ring = sq.sibling(
                if log_rq_stride > log_stride { 0 } else { sq.bytes() },
                log_rq_slots,
                log_rq_stride,
            );
            if log_rq_stride > log_stride {
                sq = sq.sibling(ring.bytes(), log_slots, log_stride);
            }
            [sq, ring]
                .into_iter()
                .try_for_each(|ring| hca.check_ring(ring))
                .map_err(|f| f.in_field(qpc::MTT_ADDRESS))?;
            rq = Some((ring, hca.check_record(&context, qpc::DOORBELL_RECORD, 4)?));
        }
        let mut sq = if is_raw {
            SendQueue::raw(sq)
        } else {
            SendQueue::new(sq, !qpc::SQ_NO_PREFETCH.is_set(&context))
        };
        // Linux leaves the ring of a user's XRC target zeroed: it is never rung.
        if !is_target && !is_raw {
            sq.check_prepared(hca)?;
        }
        Ok(Qp {
            number,
            state: State::Init,
            service,
            is_special,
            is_raw,
            context,
            sq,
            rq: ReceiveQueue::new(rq),
            requester: Default::default(),
            responder: Default::default(),
            scheduled: false,
            deadline: None,
            alarm: None,
            announce_drained: false,
            lost_completion: false,
        })
    }

    /// Counts this QP among the users of its CQs and its SRQ, or no longer.
    pub(super) fn hold_queues(&self, hca: &mut Hca, change: i32) {
        hca.use_cq(self.get(qpc::SEND_CQN), change);
        hca.use_cq(self.get(qpc::RECEIVE_CQN), change);
        if let Some(srq) = self.srqn().and_then(|srqn| hca.objects.srqs.get_mut(srqn)) {
            srq.users = srq.users.saturating_add_signed(change);
        }
    }

    pub(super) fn modify(
        &mut self,
        hca: &mut Hca,
        op: Op,
        mask: u32,
        mailbox: &[u8],
        announce: bool,
    ) -> Checked<()> {
        if op == Op::ToErr {
            self.enter_error(hca);
            return Ok(());
        }
        require!(op != Op::Rst2Init, QP_TRANSITION, "the QP is in {:?}, not in RESET", self.state);
        let transition = transition(op);
        if self.state != transition.from {
            // A QP enters these states by itself, so the driver may not know.
            let surprise = matches!(self.state, State::Error | State::SendError | State::Draining);
            require!(surprise, QP_TRANSITION, "the QP is in {:?}, not in {:?}", self.state, transition.from);
            return Err(Failure::Code(status::BAD_RESOURCE_STATE));
        }
        let context = transition.apply(&hca.log, &self.context, mask, mailbox)?;
        // Linux reads both back as whole bytes.
        hca.log.warn(ranged(&context, path::GID_INDEX.at(PRIMARY_PATH), 0..=0x7f));
        hca.log.warn(ranged(&context, path::STATIC_RATE.at(PRIMARY_PATH), 0..=0xf));
        ranged(&context, path::PORT.at(PRIMARY_PATH), 0..=hca.node.port_count as u32 - 1)?;
        if transition.to != State::Init && !self.is_raw {
            ranged(&context, qpc::MTU, 1..=MAX_MTU)?;
            if op == Op::Init2Rtr {
                // iPXE gives 31.
                hca.log.warn(ranged(
                    &context,
                    qpc::LOG_MAX_MESSAGE,
                    8..=hca.figures.cap(dev_cap::LOG_MAX_MESSAGE),
                ));
            }
            ranged(
                &context,
                qpc::LOG_RESPONDER_READS,
                0..=hca.objects.profile.get(init_hca::LOG_READS_PER_QP),
            )?;
            if self.is_special {
                // The special QPs alternate between the ports.
                ranged(&context, path::PORT.at(PRIMARY_PATH), self.number % 2..=self.number % 2)?;
            }
        }
        let before = std::mem::replace(&mut self.context, context);
        if matches!(op, Op::Init2Rtr | Op::Sqd2Sqd) {
            self.check_path(hca).inspect_err(|_| self.context = before)?;
        }
        self.state = transition.to;
        match op {
            Op::Init2Rtr => self.responder.expected = self.get(qpc::RECEIVE_PSN),
            Op::Rtr2Rts => self.start_requester(),
            Op::Rts2Sqd => {
                self.announce_drained = announce;
                self.check_drained(hca);
            }
            Op::Sqd2Rts | Op::SqErr2Rts => self.schedule(hca),
            _ => {}
        }
        Ok(())
    }

    /// The context as it is now.
    pub(super) fn query(&self) -> [u8; qpc::SIZE] {
        let mut context = self.context;
        qpc::STATE.set(&mut context, self.state as u8);
        qpc::SEND_PSN.set(&mut context, self.requester.next);
        qpc::LAST_ACKED_PSN.set(&mut context, self.requester.acked.wrapping_sub(1));
        qpc::RECEIVE_PSN.set(&mut context, self.responder.expected);
        qpc::MSN.set(&mut context, self.responder.messages);
        qpc::SQ_COUNTER.set(&mut context, self.sq.next);
        qpc::RQ_COUNTER.set(&mut context, self.rq.taken);
        context
    }
}
