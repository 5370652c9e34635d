//! Whatever a driver writes, the card neither panics nor stops answering.

use mlx4_model::layout::command::COMMANDS;
use mlx4_model::layout::wqe::service;

use crate::host::Host;
use crate::queues::{SLOTS, STRIDE};

fn corrupt(rng: &mut fastrand::Rng, bytes: &mut [u8]) {
    for _ in 0..rng.usize(..3) {
        let byte = &mut bytes[rng.usize(..bytes.len())];
        *byte = if rng.bool() { rng.u8(..) } else { *byte ^ 1 << rng.u8(..8) };
    }
}

#[test]
fn corrupt_wqes_mailboxes_and_doorbells_are_survived() {
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut host = Host::active("");
        let (mut cq, region) = (host.cq(&[]), host.region(0x4000, &[]));
        let srq = host.srq(&cq, &[]);
        for _ in 0..24 {
            let kind = [service::RC, service::UC, service::UD, service::XRC][rng.usize(..4)];
            let (mut qp, mut peer) = host.connect(kind, &cq, &[], &[]);
            let mut entry = region.entry(0, rng.u64(..0x1000));
            corrupt(&mut rng, &mut entry);
            host.post_receive(&mut peer, &entry);
            let remote = [&region.start.to_be_bytes()[..], &region.key.to_be_bytes(), &[0; 4]].concat();
            let segments = [remote, region.entry(0, 8).repeat(rng.usize(..5))].concat();
            let mut wqe = host.write_wqe(&mut qp, rng.u8(..32), &[], &segments[16 * rng.usize(..2)..]);
            corrupt(&mut rng, &mut wqe);
            host.write(qp.buffer, &wqe);
            host.write(qp.buffer + rng.u64(..u64::from(SLOTS) * STRIDE), &[rng.u8(..)]);
            host.ring(&qp);
            host.run(1);
            host.outcomes(&mut cq);
        }
        for _ in 0..200 {
            let fresh = host.queue(8);
            let mut mailbox = match rng.u8(..4) {
                0 => Host::cq_context(&fresh, &[]),
                1 => Host::srq_context(&fresh, &cq, &[]),
                2 => Host::profile(&[]),
                _ => (0..0x200).map(|_| rng.u8(..)).collect(),
            };
            corrupt(&mut rng, &mut mailbox);
            let number =
                [fresh.number, cq.number, srq.number, rng.u32(..3), rng.u32(0x50..0x80), rng.u32(..)]
                    [rng.usize(..6)];
            let (name, op_modifier) =
                (COMMANDS[rng.usize(..COMMANDS.len())].name, rng.u64(..4).saturating_sub(1));
            if rng.u8(..4) == 0 {
                host.immediate(name, op_modifier, number, rng.u64(..) >> rng.u8(..64));
            } else {
                host.command(name, op_modifier, number, &mailbox);
            }
            host.card.bar_write(
                2,
                rng.u64(..9 << 20) & !0x7c3,
                &rng.u64(..).to_be_bytes()[..rng.usize(..=8)],
            );
        }
        assert_eq!(host.immediate("NOP", 0, 0, 0), 0);
        host.forgive();
    }
}
