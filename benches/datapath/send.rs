//! `send_post`: sends on one XRC initiator.

use mlx4_vfio::{QpAttributes, Qpn, QueuePair, Region, SendQueueConfig, SendRequest, Srqn, XrcInitiator};

use crate::rig::{BUFFER_BYTES, Draws, Rig, timed};
use crate::{OPS, Result};

const INLINE_BYTES: usize = 32;
const CHAIN: usize = 16;
const OPCODE_SEND: u8 = 0x0a;

type Rows = [[u8; INLINE_BYTES]; 64];

fn srqn(n: u64) -> Srqn {
    Srqn::new(0x40 + (n % 64) as u32).unwrap()
}

fn signaled(n: u64) -> bool {
    n % 16 == 15
}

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
        ($to:expr, $n:expr) => {
            if INLINE {
                $to.post(srqn($n), SendRequest::inline($n, &rows[$n as usize % 64]).signaled(signaled($n)))
                    .unwrap()
            } else {
                let buffer = [region.source(offset($n), BUFFER_BYTES).unwrap()];
                $to.post(srqn($n), SendRequest::gather($n, &buffer).signaled(signaled($n))).unwrap()
            }
        };
    }
    if CHAINED {
        for start in (first..first + OPS as u64).step_by(CHAIN) {
            let mut batch = qp.batch();
            for n in start..start + CHAIN as u64 {
                post_one!(batch, n);
            }
        }
    } else {
        for n in first..first + OPS as u64 {
            post_one!(qp, n);
        }
    }
}

pub fn run(rig: &Rig, rounds: usize) -> Result<Vec<f64>> {
    let inline = rig.workload.inline;
    let mut cq = rig.completion_queue()?;
    let config = SendQueueConfig::new(OPS as u32).max_inline(if inline { INLINE_BYTES as u32 } else { 0 });
    let mut qp = XrcInitiator::new(&rig.pd, &cq, config)?;
    qp.connect(&QpAttributes::to(1, Qpn::new(0x80_0049)?))?;
    let region = Region::new(&rig.pd, OPS * BUFFER_BYTES)?;
    let mut draws = Draws::new();
    let rows: Rows = std::array::from_fn(|_| std::array::from_fn(|_| draws.next() as u8));
    let post = match (inline, rig.workload.chain) {
        (false, 1) => post::<false, false>,
        (false, _) => post::<false, true>,
        (true, 1) => post::<true, false>,
        (true, _) => post::<true, true>,
    };

    let mut times = Vec::with_capacity(rounds);
    for first in (0..).step_by(OPS).take(rounds) {
        times.push(timed(&mut || post(&mut qp, &region, &rows, first)));

        let (mut card, qpn) = (rig.card.script(), qp.number().get());
        for n in first..first + OPS as u64 {
            let wqe = card.take_send(qpn)?.ok_or("a send is missing")?;
            assert_eq!((wqe.opcode, wqe.srqn, wqe.signalled), (OPCODE_SEND, srqn(n).get(), signaled(n)));
            if inline {
                assert!(wqe.gather.is_empty() && wqe.inline == rows[n as usize % 64]);
            } else {
                let expected =
                    (region.source(offset(n), BUFFER_BYTES)?.address(), region.key(), BUFFER_BYTES as u32);
                assert!(matches!(&wqe.gather[..], [only] if (only.address, only.lkey, only.len) == expected));
            }
        }
        assert!(card.take_doorbell(qpn)?);
        drop(card);
        for n in (first..first + OPS as u64).filter(|&n| signaled(n)) {
            let completion = cq.poll()?.ok_or("a completion is missing")?;
            assert_eq!((completion.status(), completion.token()), (Ok(()), n));
        }
        rig.assert_drained(&cq)?;
    }
    Ok(times)
}
