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

fn seeds() -> u64 {
    std::env::var("MLX4_FUZZ_SEEDS").map_or(150, |count| count.parse().unwrap())
}

#[test]
fn corrupt_wqes_mailboxes_and_doorbells_are_survived() {
    for seed in 0..seeds() {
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

#[test]
fn a_bus_reset_undoes_any_register_access() {
    const COMMAND_REGISTER: u64 = 0x80680;
    const RESET_BLOCK: u64 = 0xf0000;
    for seed in 0..seeds() {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut host = Host::active("");
        for _ in 0..300 {
            let mut bytes = (rng.u64(..) >> rng.u8(..64)).to_le_bytes();
            let bytes = &mut bytes[..[4, 4, rng.usize(..=8)][rng.usize(..3)]];
            let places =
                [COMMAND_REGISTER + 4 * rng.u64(..8), RESET_BLOCK + 4 * rng.u64(..0x100), rng.u64(..)];
            let (place, bar) = (places[rng.usize(..3)] >> rng.u8(..64).saturating_sub(40), rng.u8(..7));
            match rng.u8(..12) {
                0 => host.card.config_write(place as usize & 0x1fff, bytes),
                1 => host.card.config_read(place as usize, bytes),
                2 => host.card.bar_read(bar, place, bytes),
                3 => host.card.bar_write(bar, place, bytes),
                4 => host.run(1),
                _ => host.card.bar_write(0, place, bytes),
            }
        }
        host.card.reset();
        let mut ids = [0; 4];
        host.card.config_read(0, &mut ids);
        assert_eq!((u32::from_le_bytes(ids), host.card.census().eqs), (0x1007_15b3, 0), "seed {seed}");
        host.forgive();
    }
}
