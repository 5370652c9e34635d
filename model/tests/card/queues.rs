//! The least driver's objects.

use mlx4_model::layout::Field;
use mlx4_model::layout::context::{PRIMARY_PATH, QP_CONTEXT, cqc, eqc, modify_qp, mpt, path, qpc, srqc};
use mlx4_model::layout::queue::{cqe, cqe_opcode, eqe};
use mlx4_model::layout::wqe::{END_OF_LIST, control, data, link, service};

use crate::host::{Host, build};

pub const PD: u64 = 4;
pub const XRCD: u64 = 5;
pub const UAR: u64 = 128;
pub const EQN: u32 = 28;
pub const SLOTS: u32 = 64;
pub const STRIDE: u64 = 128;
/// The EQ has the first MTT that is not reserved.
const EQ_MTT: u64 = 0x200;

pub type Changes<'a> = &'a [(Field, u64)];

/// A CQ, an SRQ or a QP. `count` is the CQEs read, or the receives posted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Queue {
    pub number: u32,
    pub buffer: u64,
    pub record: u64,
    pub mtt: u64,
    pub count: u32,
    pub sent: u32,
}

#[derive(Clone, Copy)]
pub struct Region {
    pub key: u32,
    pub start: u64,
}

impl Region {
    pub fn entry(self, offset: u64, len: u64) -> Vec<u8> {
        build(
            data::SIZE,
            &[(data::BYTE_COUNT, len), (data::LKEY, self.key.into()), (data::ADDRESS, self.start + offset)],
        )
    }
}

pub fn of_path(field: Field) -> Field {
    field.at(PRIMARY_PATH)
}

impl Host {
    pub fn queue(&mut self, size: u64) -> Queue {
        let (buffer, mtt) = (self.alloc(size.max(4096)), self.next_mtt);
        for page in (buffer..buffer + size).step_by(4096) {
            self.write(self.tables + self.next_mtt, &(page | 1).to_be_bytes());
            self.next_mtt += 8;
        }
        self.next_number += 1;
        Queue { number: self.next_number, buffer, record: self.alloc(8), mtt, ..Queue::default() }
    }

    pub fn create_eq(&mut self) {
        let eq = self.queue(32 * 128);
        assert_eq!(eq.mtt, EQ_MTT);
        self.ok(
            "SW2HW_EQ",
            EQN,
            &build(eqc::SIZE, &[(eqc::STATE, 9), (eqc::LOG_SIZE, 7), (eqc::MTT_ADDRESS, eq.mtt)]),
        );
        assert_eq!(self.immediate("MAP_EQ", 0, EQN, u64::MAX), 0);
    }

    /// Writes the EQ's doorbell.
    pub fn ring_eq(&self, consumed: u32, arm: bool) {
        self.card.bar_write(
            2,
            u64::from(EQN / 4) * 4096 + 0x800,
            &(u32::from(arm) << 31 | consumed).to_be_bytes(),
        );
        self.run(0);
    }

    /// The events of the EQ's first lap that have this type.
    pub fn events(&self, kind: u8) -> Vec<Vec<u8>> {
        let ring = u64::from_be_bytes(self.read(self.tables + EQ_MTT, 8).try_into().unwrap()) - 1;
        let entries = (0..128).map(|index| self.read(ring + 32 * index, 32));
        entries.filter(|entry| !eqe::OWNER.is_set(entry) && eqe::TYPE.get(entry) == u64::from(kind)).collect()
    }

    /// The objects that events of this type named.
    pub fn told(&self, kind: u8) -> Vec<u32> {
        self.events(kind).iter().map(|entry| eqe::NUMBER.get32(entry)).collect()
    }

    pub fn cq_context(cq: &Queue, changes: Changes) -> Vec<u8> {
        let fields = [
            (cqc::LOG_SIZE, 7),
            (cqc::UAR, UAR),
            (cqc::EQN, EQN.into()),
            (cqc::MTT_ADDRESS, cq.mtt),
            (cqc::DOORBELL_RECORD, cq.record),
        ];
        build(cqc::SIZE, &[&fields, changes].concat())
    }

    pub fn cq(&mut self, changes: Changes) -> Queue {
        let cq = self.queue(32 * 128);
        self.ok("SW2HW_CQ", cq.number, &Host::cq_context(&cq, changes));
        cq
    }

    pub fn poll(&self, cq: &mut Queue) -> Option<Vec<u8>> {
        let entry = self.read(cq.buffer + 32 * u64::from(cq.count % 128), 32);
        (cqe::OWNER.is_set(&entry) == (cq.count & 128 != 0)).then(|| {
            cq.count += 1;
            self.write(cq.record, &cq.count.to_be_bytes());
            entry
        })
    }

    /// Whether each waiting completion is a send's, and its syndrome or else 0.
    pub fn outcomes(&self, cq: &mut Queue) -> Vec<(bool, u8)> {
        let syndrome = |entry: &[u8]| {
            (cqe::OPCODE.get(entry) == u64::from(cqe_opcode::ERROR)).then(|| cqe::SYNDROME.get(entry))
        };
        std::iter::from_fn(|| self.poll(cq))
            .map(|e| (cqe::IS_SEND.is_set(&e), syndrome(&e).unwrap_or(0) as u8))
            .collect()
    }

    pub fn region(&mut self, size: u64, changes: Changes) -> Region {
        let pages = self.queue(size);
        let key = pages.number << 8 | 0x5a;
        let rights = [
            mpt::REGION,
            mpt::LOCAL_READ,
            mpt::LOCAL_WRITE,
            mpt::REMOTE_READ,
            mpt::REMOTE_WRITE,
            mpt::ATOMIC,
        ];
        let fields = [
            (mpt::KEY, key.rotate_right(8).into()),
            (mpt::PD, PD),
            (mpt::START, pages.buffer),
            (mpt::LENGTH, size),
            (mpt::MTT_ADDRESS, pages.mtt),
            (mpt::LOG_PAGE_SIZE, 12),
        ];
        self.ok(
            "SW2HW_MPT",
            pages.number,
            &build(mpt::SIZE, &[&rights.map(|right| (right, 1)), &fields, changes].concat()),
        );
        Region { key, start: pages.buffer }
    }

    pub fn srq_context(srq: &Queue, cq: &Queue, changes: Changes) -> Vec<u8> {
        let fields = [
            (srqc::SRQN, srq.number.into()),
            (srqc::LOG_SIZE, SLOTS.ilog2().into()),
            (srqc::LOG_STRIDE, 1),
            (srqc::XRCD, XRCD),
            (srqc::CQN, cq.number.into()),
            (srqc::PD, PD),
            (srqc::MTT_ADDRESS, srq.mtt),
            (srqc::DOORBELL_RECORD, srq.record),
        ];
        build(srqc::SIZE, &[&fields, changes].concat())
    }

    pub fn srq(&mut self, cq: &Queue, changes: Changes) -> Queue {
        let srq = self.queue(4096);
        self.ok("SW2HW_SRQ", srq.number, &Host::srq_context(&srq, cq, changes));
        srq
    }

    /// Posts to an SRQ whose list runs backwards, so that a card that takes it for a ring fails.
    pub fn post_srq(&self, srq: &mut Queue, entry: &[u8]) {
        let slot = |count: u32| u64::from(count.wrapping_neg() % SLOTS);
        let next = build(link::SIZE, &[(link::NEXT, slot(srq.count + 1))]);
        self.write(srq.buffer + 32 * slot(srq.count), &[&next, entry].concat());
        srq.count += 1;
        self.write(srq.record, &(srq.count & 0xffff).to_be_bytes());
    }

    /// A QP's buffer, prepared, and a number whose cMPT entry is backed.
    pub fn qp_buffer(&mut self) -> Queue {
        let qp = self.queue(3 * 4096);
        self.write(qp.buffer, &[0xff; SLOTS as usize * STRIDE as usize]);
        Queue { number: qp.number - 0xb0, ..qp }
    }

    pub fn modify(&mut self, name: &str, qp: &Queue, cq: &Queue, changes: Changes) -> u8 {
        let fields = [
            (qpc::QPN, qp.number.into()),
            (qpc::MIGRATION, 3),
            (qpc::PD, PD),
            (qpc::UAR, UAR),
            (qpc::LOG_SQ_SIZE, SLOTS.ilog2().into()),
            (qpc::LOG_SQ_STRIDE, 3),
            (qpc::LOG_RQ_SIZE, SLOTS.ilog2().into()),
            (qpc::LOG_RQ_STRIDE, 1),
            (qpc::SEND_CQN, cq.number.into()),
            (qpc::RECEIVE_CQN, cq.number.into()),
            (qpc::MTT_ADDRESS, qp.mtt),
            (qpc::DOORBELL_RECORD, qp.record),
            (qpc::MTU, 1),
            (qpc::LOG_MAX_MESSAGE, 30),
            (qpc::SEND_PSN, 0xff_fff0),
            (qpc::RECEIVE_PSN, 0xff_fff0),
            (qpc::RETRY_COUNT, 7),
            (qpc::RNR_RETRY, 2),
            (qpc::RNR_TIMER, 12),
            (qpc::REMOTE_READ, 1),
            (qpc::REMOTE_WRITE, 1),
            (qpc::REMOTE_ATOMIC, 1),
            (qpc::FAST_REGISTER, 1),
            (qpc::LOG_REQUESTER_READS, 2),
            (qpc::LOG_RESPONDER_READS, 2),
            (of_path(path::ACK_TIMEOUT), 8),
        ];
        let context = build(qpc::SIZE, &[&fields, changes].concat());
        self.command(name, 0, qp.number, &[&[0; QP_CONTEXT], &context[..]].concat())
    }

    pub fn bring_up(&mut self, qp: &Queue, cq: &Queue, changes: Changes) {
        for name in ["RST2INIT_QP", "INIT2RTR_QP", "RTR2RTS_QP"] {
            assert_eq!(self.modify(name, qp, cq, changes), 0, "{name}: {:?}", self.card.violations());
        }
    }

    /// A requester on port 1 and a responder on port 2, connected through the cable.
    pub fn connect(
        &mut self,
        kind: u8,
        cq: &Queue,
        requester: Changes,
        responder: Changes,
    ) -> (Queue, Queue) {
        let (near, mut far) = (self.qp_buffer(), self.qp_buffer());
        let is_xrc = u64::from(kind == service::XRC);
        far.number |= (is_xrc as u32) << 23;
        let to = |peer: &Queue, port: u64| {
            [
                (qpc::SERVICE, kind.into()),
                (qpc::REMOTE_QPN, peer.number.into()),
                (qpc::XRCD, XRCD * port * is_xrc),
                (of_path(path::PORT), port),
                (of_path(path::REMOTE_LID), 0x12 - port),
            ]
        };
        self.bring_up(&near, cq, &[&to(&far, 0), requester].concat());
        self.bring_up(&far, cq, &[&to(&near, 1), responder].concat());
        (near, far)
    }

    pub fn state(&mut self, qp: &Queue) -> u64 {
        qpc::STATE.get(&self.ok("QUERY_QP", qp.number, &[])[QP_CONTEXT..modify_qp::SIZE])
    }

    pub fn post_receive(&self, qp: &mut Queue, entries: &[u8]) {
        let end = build(data::SIZE, &[(data::LKEY, END_OF_LIST.into())]);
        let slot = qp.buffer + u64::from(SLOTS) * STRIDE + 32 * u64::from(qp.count % SLOTS);
        self.write(slot, &[entries, &end, &end].concat()[..32]);
        qp.count += 1;
        self.write(qp.record, &(qp.count & 0xffff).to_be_bytes());
    }

    /// Writes a signalled WQE, with no stamp and no doorbell.
    pub fn write_wqe(&self, qp: &mut Queue, opcode: u8, changes: Changes, segments: &[u8]) -> Vec<u8> {
        let fields = [
            (control::OWNER, (qp.sent & SLOTS != 0).into()),
            (control::OPCODE, opcode.into()),
            (control::SIZE_16, 1 + segments.len().div_ceil(16) as u64),
            (control::COMPLETION, 3),
        ];
        let wqe = [&build(control::SIZE, &[&fields, changes].concat()), segments].concat();
        let slot = qp.buffer + STRIDE * u64::from(qp.sent % SLOTS);
        self.write(slot + 4, &wqe[4..]);
        self.write(slot, &wqe[..4]);
        qp.sent += 1;
        wqe
    }

    pub fn ring(&self, qp: &Queue) {
        self.card.bar_write(2, UAR * 4096 + 0x14, &(qp.number << 8).to_be_bytes());
    }

    pub fn send(&self, qp: &mut Queue, opcode: u8, changes: Changes, segments: &[u8]) {
        self.write(qp.buffer + STRIDE * u64::from((qp.sent + 17) % SLOTS) + 64, &[0xff; 4]);
        self.write_wqe(qp, opcode, changes, segments);
        self.ring(qp);
        self.run(0);
    }
}
