//! The workloads of receive queues, through the safe API.

use mlx4_vfio::{
    Completion, CompletionQueue, OwnedSrq, OwnedSrqConfig, QpAttributes, Qpn, QueuePair, RcQp, Receives,
    Region, SendQueueConfig, Srq, SrqConfig, Ticket, XrcDomain, XrcTarget,
};

use crate::rig::{BATCH, BUFFER_BYTES, Rig};
use crate::rounds::{Phase, Program};
use crate::workload::{Kind, Workload};
use crate::{OPS, Result};

/// One kind of receive queue. A receive's id is its queue's index above its buffer's, as in the peer.
pub trait Queues: Sized {
    /// What it takes to post a buffer again.
    type Held: Default;

    /// Full queues, with the number of their QP and of the first SRQ.
    fn create(rig: &Rig, cq: &CompletionQueue) -> Result<(Self, [u32; 2])>;
    fn region(&self) -> Option<&Region>;
    /// Gives the receive's id too.
    fn hold(&self, completion: Completion) -> (u64, Self::Held);
    fn repost(&mut self, held: &mut Self::Held);

    /// What an id alone gives. As in the peer, a poll that is timed by itself then need keep nothing.
    fn from_id(_id: u64) -> Option<Self::Held> {
        None
    }

    /// All of `chain` are from one queue.
    fn repost_chain(&mut self, chain: &mut [Self::Held; BATCH]) {
        chain.iter_mut().for_each(|held| self.repost(held));
    }
}

/// Gives the QP's number.
fn connect(qp: &mut impl QueuePair) -> Result<u32> {
    qp.connect(&QpAttributes::to(1, Qpn::new(0x48)?))?;
    Ok(qp.number().get())
}

fn target(domain: &XrcDomain) -> Result<(u32, Box<dyn Send>)> {
    let mut target = XrcTarget::new(domain)?;
    Ok((connect(&mut target)?, Box::new(target)))
}

/// All queues name the same buffers.
#[inline(always)]
fn offset(id: u64) -> usize {
    id as u32 as usize * BUFFER_BYTES
}

pub struct OwnQueue {
    qp: RcQp,
    region: Region,
}

impl Queues for OwnQueue {
    type Held = u64;

    fn create(rig: &Rig, cq: &CompletionQueue) -> Result<(Self, [u32; 2])> {
        let depth = rig.workload.depth();
        let mut qp = RcQp::new(&rig.pd, cq, Receives::own(cq, depth), SendQueueConfig::new(1))?;
        let qpn = connect(&mut qp)?;
        let mut queue = Self { qp, region: Region::new(&rig.pd, offset(depth.into()))? };
        (0..depth.into()).for_each(|mut id| queue.repost(&mut id));
        Ok((queue, [qpn, 0]))
    }

    fn region(&self) -> Option<&Region> {
        Some(&self.region)
    }

    #[inline(always)]
    fn hold(&self, completion: Completion) -> (u64, u64) {
        (completion.token(), completion.token())
    }

    #[inline(always)]
    fn repost(&mut self, &mut id: &mut u64) {
        self.qp.post_receive(id, &[self.region.destination(offset(id), BUFFER_BYTES).unwrap()]).unwrap();
    }
}

pub struct Tokens {
    srqs: Vec<Srq>,
    /// Never touched.
    region: Region,
    _qp: Box<dyn Send>,
}

impl Queues for Tokens {
    type Held = u64;

    fn create(rig: &Rig, cq: &CompletionQueue) -> Result<(Self, [u32; 2])> {
        let (count, depth, domain) =
            (rig.workload.srqs as u64, rig.workload.depth(), rig.device.xrc_domain()?);
        let (srqs, (qpn, _qp)) = if rig.workload.kind == Kind::RcSrqCycle {
            let srq = Srq::new(&rig.pd, cq, SrqConfig::new(depth))?;
            let mut qp = RcQp::new(&rig.pd, cq, &srq, SendQueueConfig::new(1))?;
            (vec![srq], (connect(&mut qp)?, Box::new(qp) as _))
        } else {
            let srqs = (0..count).map(|_| domain.srq(&rig.pd, cq, SrqConfig::new(depth)));
            (srqs.collect::<mlx4_vfio::Result<_>>()?, target(&domain)?)
        };
        let mut all = Self { srqs, region: Region::new(&rig.pd, offset(depth.into()))?, _qp };
        (0..count).for_each(|index| (0..depth).for_each(|n| all.repost(&mut (index << 32 | u64::from(n)))));
        let first = all.srqs.first().map_or(0, |srq| srq.number().get());
        Ok((all, [qpn, first]))
    }

    fn region(&self) -> Option<&Region> {
        Some(&self.region)
    }

    #[inline(always)]
    fn hold(&self, completion: Completion) -> (u64, u64) {
        (completion.token(), completion.token())
    }

    #[inline(always)]
    fn from_id(id: u64) -> Option<u64> {
        Some(id)
    }

    #[inline(always)]
    fn repost(&mut self, &mut id: &mut u64) {
        let buffer = self.region.destination(offset(id), BUFFER_BYTES).unwrap();
        self.srqs[(id >> 32) as usize].post(id, &[buffer]).unwrap();
    }

    #[inline(always)]
    fn repost_chain(&mut self, chain: &mut [u64; BATCH]) {
        let mut batch = self.srqs[(chain[0] >> 32) as usize].batch();
        for &mut id in chain {
            batch.post(id, &[self.region.destination(offset(id), BUFFER_BYTES).unwrap()]).unwrap();
        }
    }
}

pub struct Owned {
    srqs: Vec<OwnedSrq>,
    first: u32,
    _qp: Box<dyn Send>,
}

impl Queues for Owned {
    type Held = (usize, Option<Ticket>);

    fn create(rig: &Rig, cq: &CompletionQueue) -> Result<(Self, [u32; 2])> {
        let (config, domain) =
            (OwnedSrqConfig::new(rig.workload.depth(), BUFFER_BYTES as u32), rig.device.xrc_domain()?);
        let srqs = (0..rig.workload.srqs).map(|_| domain.owned_srq(&rig.pd, cq, config));
        let srqs: Vec<_> = srqs.collect::<mlx4_vfio::Result<_>>()?;
        let (first, (qpn, _qp)) = (srqs[0].number().get(), target(&domain)?);
        Ok((Self { srqs, first, _qp }, [qpn, first]))
    }

    fn region(&self) -> Option<&Region> {
        None
    }

    #[inline(always)]
    fn hold(&self, completion: Completion) -> (u64, Self::Held) {
        let (srqn, token) = (completion.srqn(), completion.token());
        let ticket = completion.into_ticket().unwrap();
        let index = srqn.unwrap().get() - self.first;
        (u64::from(index) << 32 | token, (index as usize, Some(ticket)))
    }

    #[inline(always)]
    fn repost(&mut self, (index, ticket): &mut Self::Held) {
        self.srqs[*index].repost(ticket.take().unwrap()).unwrap();
    }

    #[inline(always)]
    fn repost_chain(&mut self, chain: &mut [Self::Held; BATCH]) {
        let mut batch = self.srqs[chain[0].0].batch();
        for (_, ticket) in chain {
            batch.repost(ticket.take().unwrap()).unwrap();
        }
    }
}

/// Checks a completion's status, and adds it to the sum.
#[inline(always)]
fn consume<Q: Queues>(completion: Completion, queues: &Q, sum: &mut u64) -> Q::Held {
    assert!(completion.status().is_ok());
    let (len, (id, held)) = (completion.byte_count(), queues.hold(completion));
    *sum = sum.wrapping_add(id ^ u64::from(len));
    held
}

#[inline(always)]
fn poll_batch(cq: &mut CompletionQueue, each: impl FnMut(Completion)) {
    assert!(matches!(cq.poll_batch(BATCH, each), Ok(BATCH)), "a completion is bad or missing");
}

#[inline(always)]
fn poll_into<Q: Queues>(cq: &mut CompletionQueue, queues: &Q, held: &mut [Q::Held; BATCH], sum: &mut u64) {
    let mut place = 0;
    poll_batch(
        cq,
        #[inline(always)]
        |completion| {
            held[place % BATCH] = consume(completion, queues, sum);
            place += 1;
        },
    );
}

#[inline(never)]
fn poll<Q: Queues, const BATCHED: bool>(cq: &mut CompletionQueue, queues: &Q, held: &mut [Q::Held]) -> u64 {
    let mut sum = 0;
    if BATCHED && Q::from_id(0).is_some() {
        for _ in 0..OPS / BATCH {
            poll_batch(
                cq,
                #[inline(always)]
                |completion| drop(consume(completion, queues, &mut sum)),
            );
        }
    } else if BATCHED {
        for batch in held.as_chunks_mut().0 {
            poll_into(cq, queues, batch, &mut sum);
        }
    } else {
        for place in held {
            let Ok(Some(completion)) = cq.poll() else { panic!("a completion is bad or missing") };
            *place = consume(completion, queues, &mut sum);
        }
    }
    sum
}

#[inline(never)]
fn post<Q: Queues, const CHAINED: bool>(queues: &mut Q, held: &mut [Q::Held]) -> u64 {
    if CHAINED {
        for chain in held.as_chunks_mut().0 {
            queues.repost_chain(chain);
        }
    } else {
        for held in held {
            queues.repost(held);
        }
    }
    0
}

#[inline(never)]
fn cycle<Q: Queues, const CHAINED: bool>(cq: &mut CompletionQueue, queues: &mut Q) -> u64 {
    let (mut sum, mut held) = (0, Default::default());
    for _ in 0..OPS / BATCH {
        if CHAINED {
            poll_into(cq, queues, &mut held, &mut sum);
            queues.repost_chain(&mut held);
        } else if Q::from_id(0).is_some() {
            poll_into(cq, queues, &mut held, &mut sum);
            for held in &mut held {
                queues.repost(held);
            }
        } else {
            poll_batch(
                cq,
                #[inline(always)]
                |completion| {
                    let mut held = consume(completion, queues, &mut sum);
                    queues.repost(&mut held);
                },
            );
        }
    }
    sum
}

#[inline(never)]
fn poll_empty(cq: &mut CompletionQueue) -> u64 {
    for _ in 0..OPS {
        assert!(matches!(cq.poll(), Ok(None)));
    }
    0
}

pub struct Receiver<Q: Queues> {
    workload: Workload,
    held: Vec<Q::Held>,
    queues: Q,
    cq: CompletionQueue,
    numbers: [u32; 3],
}

impl<Q: Queues> Receiver<Q> {
    pub fn new(rig: &Rig) -> Result<Self> {
        let cq = rig.completion_queue()?;
        let (queues, [qpn, srqn]) = Q::create(rig, &cq)?;
        let held = (0..OPS).map(|_| Q::Held::default()).collect();
        Ok(Self { workload: rig.workload, held, queues, numbers: [cq.number(), qpn, srqn], cq })
    }
}

impl<Q: Queues> Program for Receiver<Q> {
    fn numbers(&self) -> [u32; 3] {
        self.numbers
    }

    fn run(&mut self, phase: Phase) -> u64 {
        let Self { workload, held, queues, cq, .. } = self;
        match (phase, workload.batch, workload.chain) {
            (Phase::Poll, 1, _) => poll::<Q, false>(cq, queues, held),
            (Phase::Poll, ..) => poll::<Q, true>(cq, queues, held),
            (Phase::Post, _, 1) => post::<Q, false>(queues, held),
            (Phase::Post, ..) => post::<Q, true>(queues, held),
            (Phase::Cycle, _, 1) => cycle::<Q, false>(cq, queues),
            (Phase::Cycle, ..) => cycle::<Q, true>(cq, queues),
            _ => poll_empty(cq),
        }
    }

    fn expect(&mut self, wr_ids: &[u64]) {
        self.held
            .iter_mut()
            .zip(wr_ids.iter().flat_map(|&id| Q::from_id(id)))
            .for_each(|(place, held)| *place = held);
    }

    fn buffer(&self, wr_id: u64) -> Option<(u64, u32)> {
        self.queues.region().map(|region| (region.remote().address + offset(wr_id) as u64, region.key()))
    }
}
