//! The mistakes that existing XRC drivers have made, numbered as in `docs/hw-notes.md`.
//!
//! Entries that a card writes only by chance, or by fault, are written by hand.

use std::sync::{Arc, OnceLock};

use mlx4_vfio::model::Card;
use mlx4_vfio::*;

use crate::rig::{Rig, assert_fails, stepped};

const RECEIVE: u8 = 0x01;
const SEND: u8 = 0x40 | 0x0a;
const RECEIVE_ERROR: u8 = 0x1e;
const TARGET: u32 = 0x80_0300;

fn write_cqe(rig: &Rig, cq: &CompletionQueue, opcode: u8, qpn: u32, dword2: u32, index: u16) {
    let mut cqe = [0; 32];
    cqe[0..4].copy_from_slice(&qpn.to_be_bytes());
    cqe[8..12].copy_from_slice(&dword2.to_be_bytes());
    cqe[24..26].copy_from_slice(&index.to_be_bytes());
    cqe[27] = 0x01;
    cqe[31] = opcode;
    rig.card().script().write_cqe(cq.number(), cqe).unwrap();
}

#[test]
fn bug_1_cleaning_spares_a_plain_receive_whose_third_dword_equals_the_srqn() {
    let rig = Rig::model("");
    let mut cq = rig.cq(7);
    let doomed = rig.srq(&rig.domain(), &cq, 0..1);
    let mut plain = Srq::new(rig.pd(), &cq, SrqConfig::new(2)).unwrap();
    let qp = RcQp::new(rig.pd(), &cq, &plain, SendQueueConfig::new(1)).unwrap();
    (10..12).for_each(|token| plain.post(token, &[]).unwrap());
    write_cqe(&rig, &cq, RECEIVE, qp.number().get(), doomed.number().get(), 0);
    write_cqe(&rig, &cq, RECEIVE, TARGET, doomed.number().get(), 0);
    write_cqe(&rig, &cq, RECEIVE, qp.number().get(), doomed.number().get(), 1);
    drop(doomed);
    assert_eq!(rig.tokens(&mut cq), [10, 11]);
}

#[test]
fn bug_2_cleaning_spares_a_send_whose_reserved_dword_equals_the_srqn() {
    let rig = Rig::model("doorbells=memory");
    let mut cq = rig.cq(7);
    let doomed = rig.srq(&rig.domain(), &cq, 0..1);
    let mut initiator = XrcInitiator::new(rig.pd(), &cq, SendQueueConfig::new(1)).unwrap();
    initiator.connect(&QpAttributes::to(1, Qpn::new(TARGET).unwrap())).unwrap();
    initiator.post(doomed.number(), SendRequest::inline(42, &[])).unwrap();
    write_cqe(&rig, &cq, SEND, initiator.number().get(), doomed.number().get(), 0);
    // Not even with a target's number is a send an XRC receive.
    write_cqe(&rig, &cq, SEND, TARGET, doomed.number().get(), 0);
    drop(doomed);
    assert_eq!(cq.poll().unwrap().unwrap().token(), 42);
    assert!(matches!(cq.poll(), Err(BadCompletion::UnknownQp { qpn: TARGET, .. })));
}

#[test]
fn bug_3_a_message_that_lands_just_before_hw2sw_is_cleaned_too() {
    let (locator, last_message) = (stepped(""), Arc::new(OnceLock::<(Card, Qpn, Srqn)>::new()));
    let late = last_message.clone();
    let options = OpenOptions::new().trace(move |event| match (event, late.get()) {
        (&trace::Event::Command { name: "HW2SW_SRQ", in_modifier, .. }, Some((card, target, srqn)))
            if in_modifier == srqn.get() =>
        {
            card.script().deliver(target.get(), srqn.get(), 0).unwrap();
        }
        _ => {}
    });
    let rig = Rig::on(locator, options);
    let (domain, mut cq) = (rig.domain(), rig.cq(7));
    let (kept, doomed) = (rig.srq(&domain, &cq, 0..1), rig.srq(&domain, &cq, 10..11));
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    assert!(cq.poll().unwrap().is_none());

    last_message.get_or_init(|| (rig.card().clone(), link.target.number(), doomed.number()));
    drop(doomed);
    assert_eq!(rig.card().script().producer_index(cq.number()).unwrap(), 1);
    link.send(kept.number(), &[]);
    assert_eq!(rig.tokens(&mut cq), [0]);
}

#[test]
fn bug_3_an_unknown_srqn_is_named_and_costs_no_good_completion() {
    let rig = Rig::model("");
    let mut cq = rig.cq(7);
    let srq = rig.srq(&rig.domain(), &cq, 0..2);
    for (srqn, slot) in [(srq.number().get(), 0), (0x123, 0), (srq.number().get(), 1)] {
        write_cqe(&rig, &cq, RECEIVE, TARGET, srqn, slot);
    }
    assert_eq!(cq.poll().unwrap().unwrap().token(), 0);
    assert_fails(cq.poll(), &format!("CQ {:#x} has an entry for unknown XRC SRQ 0x000123", cq.number()));
    assert_eq!(rig.tokens(&mut cq), [1]);
}

#[test]
fn bug_4_receives_are_delivered_after_their_target_is_gone() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(7));
    let srq = rig.srq(&domain, &cq, 0..2);
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    (0..2).for_each(|_| link.send(srq.number(), &[]));
    drop(link);
    assert_eq!(rig.tokens(&mut cq), [0, 1]);
}

#[test]
fn bug_4_a_destroyed_srq_leaves_no_entry_behind() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(7));
    let srq = rig.srq(&domain, &cq, 0..2);
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    (0..2).for_each(|_| link.send(srq.number(), &[]));
    assert_eq!(rig.next(&mut cq).token(), 0);
    drop(srq);
    rig.assert_empty(&mut cq);
}

#[test]
fn bug_5_a_completion_owes_nothing_to_the_one_before_it() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(15));
    let xrc_srq = rig.srq(&domain, &cq, 0..2);
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    let plain = OwnedSrq::new(rig.pd(), &cq, OwnedSrqConfig::new(1, 8)).unwrap();
    let mut rc = RcQp::new(rig.pd(), &cq, &plain, SendQueueConfig::new(1)).unwrap();
    rc.connect(&rig.to(&rc)).unwrap();

    let describe =
        |c: Completion| (c.qpn(), c.srqn(), c.immediate(), c.byte_count(), c.into_ticket().is_some());
    let expected = (link.target.number(), Some(xrc_srq.number()), None, 0, false);
    link.send(xrc_srq.number(), &[]);
    assert_eq!(describe(rig.next(&mut cq)), expected);
    rc.post(SendRequest::inline(0, b"abc").immediate(7).signaled(false)).unwrap();
    assert_eq!(describe(rig.next(&mut cq)), (rc.number(), Some(plain.number()), Some(7), 3, true));
    link.send(xrc_srq.number(), &[]);
    assert_eq!(describe(rig.next(&mut cq)), expected);
}

#[test]
fn bug_6_no_qpn_stands_for_none() {
    let rig = Rig::model("");
    let (domain, mut cq) = (rig.domain(), rig.cq(7));
    let (kept, doomed) = (rig.srq(&domain, &cq, 0..2), rig.srq(&domain, &cq, 10..11));
    // The top byte of both dwords holds flags.
    write_cqe(&rig, &cq, RECEIVE, 0x00ff_ffff, kept.number().get(), 0);
    write_cqe(&rig, &cq, RECEIVE, u32::MAX, 0xff00_0000 | kept.number().get(), 1);
    write_cqe(&rig, &cq, RECEIVE, 0, doomed.number().get(), 0);
    drop(doomed);
    for token in 0..2 {
        let completion = cq.poll().unwrap().unwrap();
        assert_eq!((completion.token(), completion.qpn().get()), (token, 0xff_ffff));
    }
    assert!(matches!(cq.poll(), Err(BadCompletion::UnknownQp { qpn: 0, .. })));
}

#[test]
fn bug_7_every_part_of_an_entry_is_checked() {
    let rig = Rig::model("");
    let (domain, mut cq, other_cq) = (rig.domain(), rig.cq(15), rig.cq(1));
    let mut srq = domain.srq(rig.pd(), &cq, SrqConfig::new(3)).unwrap();
    let elsewhere = rig.srq(&domain, &other_cq, 0..1);
    let mut plain = Srq::new(rig.pd(), &cq, SrqConfig::new(1)).unwrap();
    srq.post(77, &[]).unwrap();
    plain.post(0, &[]).unwrap();
    let srqn = srq.number().get();
    let mut poll = |opcode, srqn, slot| {
        write_cqe(&rig, &cq, opcode, TARGET, srqn, slot);
        cq.poll().map(|completion| completion.unwrap().token())
    };

    // The same low bits, another CQ's SRQ, and one that is not XRC.
    for wrong in [srqn | 0x800, srqn | 0x1_0000, elsewhere.number().get(), plain.number().get()] {
        assert!(
            matches!(poll(RECEIVE, wrong, 0), Err(BadCompletion::UnknownSrq { srqn, .. }) if srqn == wrong)
        );
    }
    for wrong in [1, 3, 4, 0xffff] {
        assert!(
            matches!(poll(RECEIVE, srqn, wrong), Err(BadCompletion::SrqSlotNotPosted { slot, .. }) if slot == wrong)
        );
    }
    assert!(matches!(poll(0x15, srqn, 0), Err(BadCompletion::UnknownOpcode { opcode: 0x15, .. })));
    assert!(matches!(poll(0x40 | 0x15, srqn, 0), Err(BadCompletion::UnknownOpcode { opcode: 0x15, .. })));
    assert_eq!(poll(RECEIVE, srqn, 0), Ok(77));
    assert!(matches!(poll(RECEIVE, srqn, 0), Err(BadCompletion::SrqSlotNotPosted { .. })));
}

#[test]
fn bug_7_an_error_entry_is_checked_like_any_other() {
    let rig = Rig::model("");
    let (domain, mut cq) = (rig.domain(), rig.cq(3));
    let srq = domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(1, 8)).unwrap();
    let srqn = srq.number().get();
    write_cqe(&rig, &cq, RECEIVE_ERROR, TARGET, srqn + 1, 0);
    assert!(matches!(cq.poll(), Err(BadCompletion::UnknownSrq { .. })));
    write_cqe(&rig, &cq, RECEIVE_ERROR, TARGET, srqn, 1);
    assert!(matches!(cq.poll(), Err(BadCompletion::SrqSlotNotPosted { .. })));

    rig.link(&domain, SendQueueConfig::new(1)).send(srq.number(), b"real");
    assert_eq!(srq.payload(&rig.next(&mut cq).into_ticket().unwrap()).unwrap(), b"real");
}

#[test]
fn bug_8_an_srqn_is_reused_last_and_never_while_entries_name_it() {
    let rig = Rig::with(OpenOptions::new().profile(Profile::default().srqs(64)));
    let (domain, mut cq, idle_cq) = (rig.domain(), rig.cq(3), rig.cq(1));
    let deal = |count| (0..count).map(|_| rig.srq(&domain, &idle_cq, 0..1).number()).collect::<Vec<_>>();
    let mut lap = deal(64);
    lap.sort();
    lap.dedup();
    assert_eq!(lap.len(), 64);

    let doomed = rig.srq(&domain, &cq, 0..1);
    let srqn = doomed.number();
    rig.link(&domain, SendQueueConfig::new(1)).send(srqn, &[]);
    rig.settle();
    drop(doomed);
    assert!(!deal(130).contains(&srqn));
    rig.assert_empty(&mut cq);
    assert!(deal(64).contains(&srqn));
}

/// The wraps at 2^24, 2^31 and 2^32 are tested beside the cleaning loop.
#[test]
fn bug_9_cleaning_spares_the_others_wherever_the_ring_wraps() {
    for size in [CqeSize::Bytes32, CqeSize::Bytes64] {
        let rig = Rig::on(stepped(""), OpenOptions::new().cqe_size(size));
        let (domain, mut cq) = (rig.domain(), rig.cq(7));
        // Seven entries a round start at each of sixteen places in turn: eight on each lap.
        for _ in 0..16 {
            let (kept, doomed) = (rig.srq(&domain, &cq, 0..4), rig.srq(&domain, &cq, 10..13));
            for (srq, slot) in
                [(&kept, 0), (&kept, 1), (&doomed, 0), (&kept, 2), (&doomed, 1), (&doomed, 2), (&kept, 3)]
            {
                write_cqe(&rig, &cq, RECEIVE, TARGET, srq.number().get(), slot);
            }
            drop(doomed);
            assert_eq!(rig.tokens(&mut cq), [0, 1, 2, 3]);
        }
    }
}
