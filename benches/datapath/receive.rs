//! `xrc_poll`, `srq_post`, `xrc_cycle` and `empty_poll`, with tokens and with owned buffers.

use mlx4_vfio::{
    Completion, CompletionQueue, OwnedSrq, OwnedSrqConfig, QpAttributes, Qpn, QueuePair, Region, Srq,
    SrqConfig, Ticket, XrcDomain, XrcTarget,
};

use crate::rig::{BUFFER_BYTES, Draws, Rig, timed};
use crate::workload::Kind;
use crate::{OPS, Result};

const CHAIN: usize = 16;

/// One of the two kinds of SRQ. A receive's id is its SRQ's index above its buffer's, as in the peer.
pub trait Receivers: Sized {
    /// What it takes to post a buffer again.
    type Held: Default;
    /// Buffers beyond those that are posted.
    const SPARE: u64;

    /// Full SRQs, and the number of the first. The rest follow it.
    fn create(rig: &Rig, domain: &XrcDomain, cq: &CompletionQueue, depth: u32) -> Result<(Self, u32)>;
    fn id(&self, completion: &Completion) -> u64;
    fn hold(&self, completion: Completion) -> Self::Held;
    fn repost(&mut self, held: &mut Self::Held);
    /// All of `chain` are from one SRQ.
    fn repost_chain(&mut self, chain: &mut [Self::Held; CHAIN]);
}

pub struct Tokens {
    srqs: Vec<Srq>,
    /// Never touched.
    region: Region,
}

/// All SRQs name the same buffers.
fn offset(id: u64) -> usize {
    id as u32 as usize * BUFFER_BYTES
}

impl Receivers for Tokens {
    type Held = u64;
    const SPARE: u64 = 0;

    fn create(rig: &Rig, domain: &XrcDomain, cq: &CompletionQueue, depth: u32) -> Result<(Self, u32)> {
        let count = rig.workload.srqs as u64;
        let srqs = (0..count)
            .map(|_| domain.srq(&rig.pd, cq, SrqConfig::new(depth)))
            .collect::<mlx4_vfio::Result<_>>()?;
        let mut all = Self { srqs, region: Region::new(&rig.pd, offset(depth.into()))? };
        (0..count).for_each(|index| (0..depth).for_each(|n| all.repost(&mut (index << 32 | u64::from(n)))));
        let first = all.srqs.first().map_or(0, |srq| srq.number().get());
        Ok((all, first))
    }

    #[inline(always)]
    fn id(&self, completion: &Completion) -> u64 {
        completion.token()
    }

    #[inline(always)]
    fn hold(&self, completion: Completion) -> u64 {
        completion.token()
    }

    #[inline(always)]
    fn repost(&mut self, &mut id: &mut u64) {
        let buffer = self.region.destination(offset(id), BUFFER_BYTES).unwrap();
        self.srqs[(id >> 32) as usize].post(id, &[buffer]).unwrap();
    }

    #[inline(always)]
    fn repost_chain(&mut self, chain: &mut [u64; CHAIN]) {
        let mut batch = self.srqs[(chain[0] >> 32) as usize].batch();
        for &mut id in chain {
            batch.post(id, &[self.region.destination(offset(id), BUFFER_BYTES).unwrap()]).unwrap();
        }
    }
}

pub struct Owned {
    srqs: Vec<OwnedSrq>,
    first: u32,
}

impl Owned {
    #[inline(always)]
    fn index(&self, completion: &Completion) -> u32 {
        completion.srqn().unwrap().get() - self.first
    }
}

impl Receivers for Owned {
    type Held = (usize, Option<Ticket>);
    const SPARE: u64 = 1;

    fn create(rig: &Rig, domain: &XrcDomain, cq: &CompletionQueue, depth: u32) -> Result<(Self, u32)> {
        let config = OwnedSrqConfig::new(depth, BUFFER_BYTES as u32);
        let srqs: Vec<_> = (0..rig.workload.srqs)
            .map(|_| domain.owned_srq(&rig.pd, cq, config))
            .collect::<mlx4_vfio::Result<_>>()?;
        let first = srqs[0].number().get();
        Ok((Self { srqs, first }, first))
    }

    #[inline(always)]
    fn id(&self, completion: &Completion) -> u64 {
        u64::from(self.index(completion)) << 32 | completion.token()
    }

    #[inline(always)]
    fn hold(&self, completion: Completion) -> Self::Held {
        (self.index(&completion) as usize, completion.into_ticket())
    }

    #[inline(always)]
    fn repost(&mut self, (index, ticket): &mut Self::Held) {
        self.srqs[*index].repost(ticket.take().unwrap()).unwrap();
    }

    #[inline(always)]
    fn repost_chain(&mut self, chain: &mut [Self::Held; CHAIN]) {
        let mut batch = self.srqs[chain[0].0].batch();
        for (_, ticket) in chain {
            batch.repost(ticket.take().unwrap()).unwrap();
        }
    }
}

/// Takes one completion, checks its status, and adds it to the sum.
#[inline(always)]
fn consume<R: Receivers>(cq: &mut CompletionQueue, receivers: &R, sum: &mut u64) -> R::Held {
    let Ok(Some(completion)) = cq.poll() else { panic!("a completion is bad or missing") };
    assert!(completion.status().is_ok());
    let id = receivers.id(&completion);
    *sum = sum.wrapping_add(id ^ u64::from(completion.byte_count()));
    receivers.hold(completion)
}

#[inline(never)]
fn poll<R: Receivers>(cq: &mut CompletionQueue, receivers: &R, held: &mut [R::Held]) -> u64 {
    let mut sum = 0;
    for place in held {
        *place = consume(cq, receivers, &mut sum);
    }
    sum
}

#[inline(never)]
fn post<R: Receivers, const CHAINED: bool>(receivers: &mut R, held: &mut [R::Held]) {
    if !CHAINED {
        for held in held {
            receivers.repost(held);
        }
    } else {
        for chain in held.as_chunks_mut().0 {
            receivers.repost_chain(chain);
        }
    }
}

#[inline(never)]
fn cycle<R: Receivers, const CHAINED: bool>(cq: &mut CompletionQueue, receivers: &mut R) -> u64 {
    let mut sum = 0;
    if !CHAINED {
        for _ in 0..OPS {
            let mut held = consume(cq, receivers, &mut sum);
            receivers.repost(&mut held);
        }
    } else {
        let mut held: [R::Held; CHAIN] = Default::default();
        for _ in 0..OPS / CHAIN {
            for place in &mut held {
                *place = consume(cq, receivers, &mut sum);
            }
            receivers.repost_chain(&mut held);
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

/// The card's side of the SRQs.
struct Deliveries {
    draws: Draws,
    target: u32,
    first_srqn: u32,
    /// Each SRQ's buffers. They are reposted in the order of their completions, so they come round in turn.
    buffers: u64,
    /// For each SRQ, how many messages it has had, and the address of its first buffer.
    progress: Vec<(u64, u64)>,
    /// The SRQs of this round's messages.
    used: Vec<u32>,
}

impl Deliveries {
    /// Delivers one round, and gives the sum that consuming it must come to.
    fn round(&mut self, rig: &Rig) -> Result<u64> {
        let (mut card, chain) = (rig.card.script(), rig.workload.chain);
        let (mut sum, mut index) = (0u64, 0);
        self.used.clear();
        for n in 0..if self.progress.is_empty() { 0 } else { OPS } {
            let mut chosen = n % chain != 0;
            while !chosen {
                index = self.draws.next() % self.progress.len();
                chosen = card.posted(self.first_srqn + index as u32)? as usize >= chain;
            }
            let (srqn, len) = (self.first_srqn + index as u32, 1 + self.draws.next() % BUFFER_BYTES);
            let segment = card.deliver(self.target, srqn, len as u32)?;
            let (taken, base) = &mut self.progress[index];
            if *taken == 0 {
                *base = segment.address;
            }
            let buffer = *taken % self.buffers;
            assert_eq!(
                (segment.address, segment.len),
                (*base + buffer * BUFFER_BYTES as u64, BUFFER_BYTES as u32)
            );
            *taken += 1;
            self.used.push(srqn);
            sum = sum.wrapping_add(((index as u64) << 32 | buffer) ^ len as u64);
        }
        Ok(sum)
    }
}

pub fn run<R: Receivers>(rig: &Rig, rounds: usize) -> Result<Vec<f64>> {
    let (kind, srqs, chain) = (rig.workload.kind, rig.workload.srqs, rig.workload.chain);
    let depth = if srqs == 1 { 2047 } else { 63 };
    let (mut cq, domain) = (rig.completion_queue()?, rig.device.xrc_domain()?);
    let (mut receivers, first_srqn) = R::create(rig, &domain, &cq, depth)?;
    let mut target = XrcTarget::new(&domain)?;
    target.connect(&QpAttributes::to(1, Qpn::new(0x48)?))?;
    let mut deliveries = Deliveries {
        draws: Draws::new(),
        target: target.number().get(),
        first_srqn,
        buffers: u64::from(depth) + R::SPARE,
        progress: vec![(0, 0); srqs],
        used: Vec::new(),
    };

    let mut held: Vec<_> = (0..OPS).map(|_| R::Held::default()).collect();
    let post = if chain == 1 { post::<R, false> } else { post::<R, true> };
    let cycle = if chain == 1 { cycle::<R, false> } else { cycle::<R, true> };
    let mut times = Vec::with_capacity(rounds);
    for _ in 0..rounds {
        let (expected, mut sum) = (deliveries.round(rig)?, 0);
        match kind {
            Kind::XrcPoll => {
                times.push(timed(&mut || sum = poll(&mut cq, &receivers, &mut held)));
                post(&mut receivers, &mut held);
            }
            Kind::SrqPost => {
                sum = poll(&mut cq, &receivers, &mut held);
                times.push(timed(&mut || post(&mut receivers, &mut held)));
            }
            Kind::XrcCycle => times.push(timed(&mut || sum = cycle(&mut cq, &mut receivers))),
            _ => times.push(timed(&mut || sum = poll_empty(&mut cq))),
        }
        assert_eq!(sum, expected);
        rig.assert_drained(&cq)?;
        let mut card = rig.card.script();
        for &srqn in &deliveries.used {
            assert_eq!(card.posted(srqn)?, depth, "an SRQ is not full again");
        }
    }
    Ok(times)
}
