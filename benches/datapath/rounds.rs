//! One round of each workload: the card's part, which checks everything, and the program's, of which one phase is timed.

use std::time::Instant;

use mlx4_vfio::model::Script;

use crate::rig::{BUFFER_BYTES, Draws, Rig, inline_rows, remote_srqn};
use crate::workload::{Api, Kind, Workload};
use crate::{OPS, Result};

/// In the order of the peer's `struct driver`.
#[derive(Clone, Copy)]
pub enum Phase {
    Poll,
    /// Posts again what was polled.
    Post,
    Cycle,
    Send,
    /// Polls the signaled sends, and checks them.
    Reap,
    Empty,
}

/// The application's side of a workload.
pub trait Program {
    /// Its CQ's, its QP's and its first SRQ's. The other SRQs follow that.
    fn numbers(&self) -> [u32; 3];

    /// Does a round's operations, and gives the sum of what it has consumed.
    fn run(&mut self, phase: Phase) -> u64;

    /// The address and the key of the buffer that goes with a `wr_id`, if the program chooses them.
    fn buffer(&self, wr_id: u64) -> Option<(u64, u32)>;

    /// Is told the `wr_id`s of the receives that have just completed.
    fn expect(&mut self, _wr_ids: &[u64]) {}
}

pub struct Rounds<'a> {
    rig: &'a Rig,
    program: &'a mut dyn Program,
    draws: Draws,
    /// For each SRQ, how many messages it has had, and the address of its first buffer.
    progress: Vec<(u64, u64)>,
    /// Those of this round's receives. Each is its SRQ's index above its buffer's.
    wr_ids: Vec<u64>,
    sent: u64,
}

/// Runs one phase, and gives nanoseconds for each operation. It keeps its symbol for callgrind.
#[inline(never)]
fn timed(program: &mut dyn Program, phase: Phase, expected: u64) -> f64 {
    let start = Instant::now();
    let sum = program.run(phase);
    let time = start.elapsed();
    assert_eq!(sum, expected);
    time.as_nanos() as f64 / OPS as f64
}

impl<'a> Rounds<'a> {
    pub fn new(rig: &'a Rig, program: &'a mut dyn Program) -> Self {
        let progress = vec![(0, 0); rig.workload.srqs];
        Self { rig, program, draws: Draws::new(), progress, wr_ids: Vec::new(), sent: 0 }
    }

    /// The peer's loops name buffers that are in no region.
    fn card(&self) -> Script<'a> {
        let card = self.rig.card.script();
        if self.rig.workload.api == Api::Verbs { card.without_regions() } else { card }
    }

    /// Gives nanoseconds for each operation.
    pub fn run_one(&mut self) -> Result<f64> {
        let (workload, sum) = (self.rig.workload, self.deliver()?);
        let time = match workload.kind {
            Kind::XrcPoll | Kind::TwoThreads => {
                (timed(self.program, Phase::Poll, sum), self.program.run(Phase::Post)).0
            }
            Kind::SrqPost => {
                assert_eq!(self.program.run(Phase::Poll), sum);
                timed(self.program, Phase::Post, 0)
            }
            Kind::XrcCycle | Kind::RcSrqCycle | Kind::RcOwnCycle => timed(self.program, Phase::Cycle, sum),
            Kind::SendPost | Kind::WritePost => {
                (timed(self.program, Phase::Send, 0), self.take_sends()?, self.program.run(Phase::Reap)).0
            }
            Kind::SendPoll => {
                self.program.run(Phase::Send);
                let sum = self.take_sends()?;
                timed(self.program, Phase::Poll, sum)
            }
            Kind::EmptyPoll => timed(self.program, Phase::Empty, 0),
        };
        let (mut card, [cqn, _, first_srqn]) = (self.card(), self.program.numbers());
        assert_eq!(card.consumer_index(cqn)?, card.producer_index(cqn)?);
        for wr_id in self.wr_ids.iter().filter(|_| workload.kind != Kind::RcOwnCycle) {
            assert_eq!(
                card.posted(first_srqn + (wr_id >> 32) as u32)?,
                workload.depth(),
                "an SRQ is not full again"
            );
        }
        Ok(time)
    }

    /// Gives the sum that consuming the messages must come to.
    fn deliver(&mut self) -> Result<u64> {
        let (mut card, workload, [_, qpn, first_srqn]) =
            (self.card(), self.rig.workload, self.program.numbers());
        // They are reposted in the order of their completions, so they come round in turn. An owned SRQ has a spare.
        let buffers = u64::from(workload.depth()) + u64::from(workload.api == Api::Owned);
        let (mut sum, mut index) = (0u64, 0);
        self.wr_ids.clear();
        for n in 0..if workload.srqs == 0 { 0 } else { OPS } {
            let mut is_chosen = n % workload.chain != 0 || workload.kind == Kind::RcOwnCycle;
            while !is_chosen {
                index = self.draws.next() % workload.srqs;
                is_chosen = card.posted(first_srqn + index as u32)? as usize >= workload.chain;
            }
            let len = 1 + self.draws.next() % BUFFER_BYTES;
            let (segment, (taken, base)) =
                (card.deliver(qpn, first_srqn + index as u32, len as u32)?, &mut self.progress[index]);
            if *taken == 0 {
                *base = segment.address;
            }
            let wr_id = (index as u64) << 32 | (*taken % buffers);
            let owned = (*base + *taken % buffers * BUFFER_BYTES as u64, segment.lkey);
            assert_eq!(
                ((segment.address, segment.lkey), segment.len as usize),
                (self.program.buffer(wr_id).unwrap_or(owned), BUFFER_BYTES)
            );
            *taken += 1;
            self.wr_ids.push(wr_id);
            sum = sum.wrapping_add(wr_id ^ len as u64);
        }
        self.program.expect(&self.wr_ids);
        Ok(sum)
    }

    /// Gives the sum of their `wr_id`s.
    fn take_sends(&mut self) -> Result<u64> {
        const WRITE: u8 = 0x08;
        const SEND: u8 = 0x0a;
        let (mut card, workload, [_, qpn, _], rows) =
            (self.card(), self.rig.workload, self.program.numbers(), inline_rows());
        let all = self.sent..self.sent + OPS as u64;
        for n in all.clone() {
            let wqe = card.take_send(qpn)?.ok_or("a send is missing")?;
            let (opcode, srqn) = match workload.kind {
                Kind::SendPost => (SEND, remote_srqn(n).get()),
                kind => (if kind == Kind::WritePost { WRITE } else { SEND }, 0),
            };
            assert_eq!(
                (wqe.opcode, wqe.srqn, wqe.signalled, wqe.names_qp),
                (opcode, srqn, Workload::is_signaled(workload.kind, n), workload.takes_blueflame())
            );
            match &wqe.gather[..] {
                [only] if !workload.inline => {
                    assert_eq!(
                        (Some((only.address, only.lkey)), only.len as usize),
                        (self.program.buffer(n), BUFFER_BYTES)
                    );
                }
                other => assert!(other.is_empty() && wqe.inline == rows[n as usize % rows.len()]),
            }
        }
        assert_eq!(card.take_doorbell(qpn)?, !workload.takes_blueflame());
        self.sent = all.end;
        Ok(all.sum())
    }
}
