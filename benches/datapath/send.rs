//! The workloads of a send queue, through the safe API.

use mlx4_vfio::{
    CompletionQueue, QpAttributes, Qpn, QueuePair, RcQp, Receives, Region, RemoteAddress, SendQueueConfig,
    SendRequest, XrcInitiator,
};

use crate::rig::{BATCH, BUFFER_BYTES, Rig, Rows, inline_rows, remote_srqn};
use crate::rounds::{Phase, Program};
use crate::workload::{Kind, Workload};
use crate::{OPS, Result};

#[inline(always)]
fn offset(n: u64) -> usize {
    n as usize % OPS * BUFFER_BYTES
}

#[inline(never)]
fn post<const INLINE: bool, const CHAINED: bool>(
    qp: &mut XrcInitiator,
    region: &Region,
    rows: &Rows,
    first: u64,
) {
    macro_rules! post_one {
        ($to:expr, $n:expr) => {{
            let signaled = Workload::is_signaled(Kind::SendPost, $n);
            if INLINE {
                $to.post(remote_srqn($n), SendRequest::inline($n, &rows[$n as usize % 64]).signaled(signaled))
                    .unwrap()
            } else {
                let buffer = [region.source(offset($n), BUFFER_BYTES).unwrap()];
                $to.post(remote_srqn($n), SendRequest::gather($n, &buffer).signaled(signaled)).unwrap()
            }
        }};
    }
    if CHAINED {
        for start in (first..first + OPS as u64).step_by(BATCH) {
            let mut batch = qp.batch();
            for n in start..start + BATCH as u64 {
                post_one!(batch, n);
            }
        }
    } else {
        for n in first..first + OPS as u64 {
            post_one!(qp, n);
        }
    }
}

#[inline(never)]
fn post_on_rc<const WRITES: bool>(qp: &mut RcQp, region: &Region, first: u64) {
    for n in first..first + OPS as u64 {
        let buffer = [region.source(offset(n), BUFFER_BYTES).unwrap()];
        let (send, remote) =
            (SendRequest::gather(n, &buffer), RemoteAddress { address: buffer[0].address(), key: 0x5678 });
        qp.post(if WRITES {
            send.write_to(remote).signaled(Workload::is_signaled(Kind::WritePost, n))
        } else {
            send
        })
        .unwrap();
    }
}

#[inline(never)]
fn poll(cq: &mut CompletionQueue, count: usize) -> u64 {
    let mut sum = 0;
    for _ in 0..count {
        let Ok(Some(completion)) = cq.poll() else { panic!("a completion is bad or missing") };
        assert!(completion.status().is_ok());
        sum += completion.token();
    }
    sum
}

enum Qp {
    Xrc(XrcInitiator),
    Rc(RcQp),
}

pub struct Sender {
    workload: Workload,
    qp: Qp,
    qpn: Qpn,
    cq: CompletionQueue,
    region: Region,
    rows: Rows,
    sent: u64,
}

impl Sender {
    pub fn new(rig: &Rig) -> Result<Self> {
        let (workload, cq, rows) = (rig.workload, rig.completion_queue()?, inline_rows());
        let config = SendQueueConfig::new(OPS as u32).max_inline(if workload.inline {
            rows[0].len() as u32
        } else {
            0
        });
        let peer = QpAttributes::to(1, Qpn::new(0x80_0049)?);
        let (qpn, qp) = if workload.kind == Kind::SendPost {
            let mut qp = XrcInitiator::new(&rig.pd, &cq, config)?;
            qp.connect(&peer).map(|()| (qp.number(), Qp::Xrc(qp)))?
        } else {
            let mut qp = RcQp::new(&rig.pd, &cq, Receives::own(&cq, 1), config)?;
            qp.connect(&peer).map(|()| (qp.number(), Qp::Rc(qp)))?
        };
        Ok(Self { workload, qp, qpn, cq, region: Region::new(&rig.pd, OPS * BUFFER_BYTES)?, rows, sent: 0 })
    }

    fn send(&mut self) {
        let Self { workload, qp, region, rows, sent, .. } = self;
        match (qp, workload.inline, workload.chain) {
            (Qp::Xrc(qp), false, 1) => post::<false, false>(qp, region, rows, *sent),
            (Qp::Xrc(qp), false, _) => post::<false, true>(qp, region, rows, *sent),
            (Qp::Xrc(qp), true, 1) => post::<true, false>(qp, region, rows, *sent),
            (Qp::Xrc(qp), true, _) => post::<true, true>(qp, region, rows, *sent),
            (Qp::Rc(qp), ..) if workload.kind == Kind::WritePost => post_on_rc::<true>(qp, region, *sent),
            (Qp::Rc(qp), ..) => post_on_rc::<false>(qp, region, *sent),
        }
        *sent += OPS as u64;
    }
}

impl Program for Sender {
    fn numbers(&self) -> [u32; 3] {
        [self.cq.number(), self.qpn.get(), 0]
    }

    fn run(&mut self, phase: Phase) -> u64 {
        match phase {
            Phase::Send => self.send(),
            Phase::Reap => (self.sent - OPS as u64..self.sent)
                .filter(|&n| Workload::is_signaled(self.workload.kind, n))
                .for_each(|n| assert_eq!(poll(&mut self.cq, 1), n)),
            _ => return poll(&mut self.cq, OPS),
        }
        0
    }

    fn buffer(&self, wr_id: u64) -> Option<(u64, u32)> {
        Some((self.region.remote().address + offset(wr_id) as u64, self.region.key()))
    }
}
