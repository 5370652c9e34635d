//! The raw layer, and what else verbs programs need: chains, batches, timestamps and rates. `tests/verbs/` has much more.
#![allow(unsafe_code)]

use mlx4_vfio::raw::{
    Access, AttributeMask as Mask, Mr, MrAttributes, Qp, QpInit, QpType, ReceiveSource, Recipient,
};
use mlx4_vfio::*;

use crate::rig::{Rig, assert_fails, bytes_of};

fn looped(rig: &Rig, cq: &CompletionQueue) -> RcQp {
    let mut qp = RcQp::new(rig.pd(), cq, Receives::own(cq, 8), SendQueueConfig::new(8)).unwrap();
    qp.connect(&rig.to(&qp).remote_access(RemoteAccess::all())).unwrap();
    qp
}

/// A responder's error would flush the request on a QP that is its own peer.
fn pair(rig: &Rig, cq: &CompletionQueue) -> (RcQp, RcQp) {
    let [mut a, mut b] =
        [(); 2].map(|()| RcQp::new(rig.pd(), cq, Receives::own(cq, 1), SendQueueConfig::new(1)).unwrap());
    a.connect(&rig.to(&b)).unwrap();
    b.connect(&rig.to(&a).remote_access(RemoteAccess::all())).unwrap();
    (a, b)
}

#[test]
fn a_region_has_a_chosen_address_and_keeps_its_key_when_registered_again() {
    static CONSTANT: [u8; 8] = *b"constant";
    let rig = Rig::new();
    let (mut cq, landing, large) = (rig.cq(32), rig.region(8), vec![7_u8; 5 << 20]);
    let mut read = |address, key| {
        let (mut qp, _peer) = pair(&rig, &cq);
        qp.post(SendRequest::read(0, RemoteAddress { address, key }, &[landing.destination(0, 8).unwrap()]))
            .unwrap();
        rig.next(&mut cq).status().map(|()| bytes_of(&landing)).map_err(|error| error.syndrome)
    };
    let at = |bytes: &[u8], page: u64| {
        let start = bytes.as_ptr().expose_provenance();
        MrAttributes {
            start,
            len: bytes.len(),
            address: page + start as u64 % 4096,
            access: Access::REMOTE_READ,
        }
    };
    let (first, second) = (at(&CONSTANT, 0), at(&large, 0x7000));
    // SAFETY: both outlive the region, and the card may only read them.
    unsafe {
        let mut mr = Mr::register(rig.pd(), first).unwrap();
        let key = mr.key();
        assert_eq!(read(first.address, key), Ok(CONSTANT.to_vec()));
        let writable = mr.reregister(rig.pd(), MrAttributes { access: Access::LOCAL_WRITE, ..first });
        assert_eq!(writable.unwrap_err().kind(), ErrorKind::System(nix::libc::EFAULT));
        assert_fails(
            mr.reregister(rig.pd(), MrAttributes { address: first.address + 1, ..first }),
            "cannot have the address",
        );
        assert_eq!(read(first.address, key), Ok(CONSTANT.to_vec()));

        mr.reregister(rig.pd(), second).unwrap();
        assert_eq!((mr.key(), read(second.address + (5 << 20) - 8, key)), (key, Ok(vec![7; 8])));
        assert_eq!(read(first.address, key), Err(Syndrome::RemoteAccess));
        mr.reregister(&rig.device().protection_domain().unwrap(), second).unwrap();
        assert_eq!(read(second.address, key), Err(Syndrome::RemoteAccess));
    }
}

#[test]
fn each_qp_of_an_srq_has_its_own_cq_and_a_reset_frees_its_unpolled_slots() {
    let rig = Rig::new();
    let (mut srq, handle) = raw::SrqQueue::new(rig.pd(), None, SrqConfig::new(3), 0).unwrap();
    let mut cqs = [(); 2].map(|()| rig.device().completion_queue(CqConfig::new(8).overcommit(true)).unwrap());
    assert_fails(RcQp::new(rig.pd(), &cqs[0], &handle, SendQueueConfig::new(1)), "has no CQ");
    let mut qps = cqs.each_ref().map(|cq| {
        let kind = QpType::Uc(ReceiveSource::Srq(&handle, cq.as_ref()));
        Qp::new(QpInit { kind, pd: rig.pd(), send_cq: cq.as_ref(), sends: SendQueueConfig::new(1) }).unwrap()
    });
    let change = |qp: &mut Qp, to, mask| {
        qp.control.modify(to, &QpAttributes::to(rig.lid, qp.control.number()), mask)?;
        // SAFETY: it is this QP's queue.
        unsafe { qp.control.follow(to, qp.sends.as_mut().unwrap(), None) };
        Ok::<_, Error>(())
    };
    (0..3).for_each(|token| srq.batch().post(token, &[]).unwrap());
    for (qp, count) in qps.iter_mut().zip([2, 1]) {
        assert_fails(change(qp, QpState::Init, Mask::PORT), "needs");
        change(qp, QpState::Init, Mask::PORT | Mask::PKEY_INDEX | Mask::ACCESS_FLAGS).unwrap();
        change(qp, QpState::ReadyToReceive, Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN)
            .unwrap();
        change(qp, QpState::ReadyToSend, Mask::SQ_PSN).unwrap();
        let sends = qp.sends.as_mut().unwrap();
        (0..count).for_each(|_| {
            // SAFETY: it is a UC QP.
            unsafe { sends.append(Recipient::Uc, &SendRequest::inline(0, &[]).signaled(false)) }.unwrap()
        });
        sends.ring_doorbell();
        rig.settle();
    }
    assert_eq!(srq.batch().post(3, &[]), Err(PostError::QueueFull));
    change(&mut qps[0], QpState::Reset, Mask::empty()).unwrap();
    raw::catch_up(&mut cqs[0]);
    assert_eq!([3, 4, 5].map(|token| srq.batch().post(token, &[]).is_ok()), [true, true, false]);
    assert_eq!(cqs.each_mut().map(|cq| rig.tokens(cq)), [vec![], vec![2]]);
}

#[test]
fn a_chain_of_receives_completes_in_batches_with_the_cards_time() {
    let rig = Rig::new();
    let mut cq = rig.device().completion_queue(CqConfig::new(16).timestamps(true)).unwrap();
    let (mut qp, before) = (looped(&rig, &cq), rig.device().clock().unwrap());
    let mut chain = qp.receive_batch().unwrap();
    assert_eq!((0..9).filter(|&token| chain.post(token, &[]).is_ok()).count(), 8);
    drop(chain);
    for _ in 0..5 {
        qp.post(SendRequest::inline(0, &[]).signaled(false)).unwrap();
        rig.settle();
    }
    let mut completions = Vec::new();
    assert_eq!(
        [0, 3, 3, 3].map(|limit| cq.poll_batch(limit, |one| completions.push(one))),
        [0, 3, 2, 0].map(Ok)
    );
    assert_eq!(completions.iter().map(Completion::token).collect::<Vec<_>>(), [0, 1, 2, 3, 4]);
    let times: Vec<_> = completions.iter().map(|one| cq.timestamp(one).unwrap()).collect();
    let after = rig.device().clock().unwrap();
    assert!(
        before.ticks <= times[0] && times.is_sorted_by(|a, b| a < b) && times[4] <= after.ticks,
        "{before:?} {times:?} {after:?}"
    );
    assert!(after.khz > 100_000 && rig.cq(1).timestamp(&completions[0]).is_none());
}

#[test]
fn a_paths_rate_bits_and_flow_label_reach_the_card() {
    const SDR: u8 = 2;
    let rig = Rig::new();
    let cq = rig.cq(2);
    let mut qp = UcQp::new(rig.pd(), &cq, Receives::own(&cq, 1), SendQueueConfig::new(1)).unwrap();
    let route = GlobalRoute::to(rig.device().port(1).unwrap().gid(0).unwrap()).flow_label(0xabcde);
    assert_fails(qp.connect(&rig.to(&qp).path_bits(128)), "path bits");
    assert_fails(qp.connect(&rig.to(&qp).global_route(route.flow_label(1 << 20))), "flow label");
    qp.connect(&rig.to(&qp).static_rate(SDR).path_bits(5).global_route(route)).unwrap();
    let known = qp.query().unwrap().attributes;
    assert_eq!((known.static_rate, known.path_bits, known.global_route), (SDR, 5, Some(route)));
}
