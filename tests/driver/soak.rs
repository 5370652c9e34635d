//! Long runs, always on the model.

use mlx4_vfio::*;

use crate::rig::{Rig, TIMEOUT};

#[test]
fn ten_thousand_qps_retire_from_one_srq_and_leave_nothing_behind() {
    const DEPTH: u64 = 4;
    let rig = Rig::model("");
    let (mut cq, region) = (rig.cq(15), rig.region(8));
    let mut srq = Srq::new(rig.pd(), &cq, SrqConfig::new(DEPTH as u32)).unwrap();
    let buffer = [region.destination(0, 8).unwrap()];
    (0..DEPTH).for_each(|token| srq.post(token, &buffer).unwrap());
    let mut baseline = None;
    for round in 0..10_000 {
        let mut qp = RcQp::new(rig.pd(), &cq, &srq, SendQueueConfig::new(4)).unwrap();
        qp.connect(&rig.to(&qp)).unwrap();
        (0..round % 4).for_each(|_| qp.post(SendRequest::inline(100, b"data").signaled(false)).unwrap());
        qp.flush().unwrap();
        rig.expect_event(Event::LastReceiveTaken(qp.number()));
        qp.post(SendRequest::inline(u64::MAX, &[])).unwrap();
        loop {
            match rig.next(&mut cq) {
                marker if marker.token() == u64::MAX => break,
                receive if receive.srqn().is_some() => srq.post(receive.token(), &buffer).unwrap(),
                _ => {}
            }
        }
        drop(qp);
        // Context memory is lent as QP numbers are first used, and one round of the numbers uses all.
        if round >= 2048 {
            assert_eq!(*baseline.get_or_insert(rig.device().usage()), rig.device().usage());
        }
    }
    assert_eq!((rig.device().usage().qps, srq.post(0, &buffer)), (0, Err(PostError::QueueFull)));
    let mut qp = RcQp::new(rig.pd(), &cq, &srq, SendQueueConfig::new(4)).unwrap();
    qp.connect(&rig.to(&qp)).unwrap();
    (0..DEPTH).for_each(|_| qp.post(SendRequest::inline(100, &[]).signaled(false)).unwrap());
    let mut tokens = rig.tokens(&mut cq);
    tokens.sort();
    assert_eq!(tokens, [0, 1, 2, 3]);
}

/// The model's thread reads the next slot without pause, and so between the stores that fill it.
#[test]
fn a_card_that_reads_ahead_never_finds_a_stale_block() {
    let rig = Rig::on("model:prefetch=eager".parse().unwrap(), OpenOptions::new().reset(Reset::Function));
    let (domain, mut cq, region) = (rig.domain(), rig.cq(1), rig.region(256));
    let mut srq = domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(1, 1024)).unwrap();
    let mut link = rig.link(&domain, SendQueueConfig::new(1).max_inline(912));
    region.write(0, &std::array::from_fn::<_, 256, _>(|n| n as u8)).unwrap();
    for case in 0..=2 * 912 {
        let (len, count) = (case / 2, case / 2 % 33);
        let expected: Vec<_> =
            (0..if case % 2 == 0 { len } else { count }).map(|n| (n + case) as u8).collect();
        let sources: Vec<_> = expected.iter().map(|&byte| region.source(byte.into(), 1).unwrap()).collect();
        let request =
            if case % 2 == 0 { SendRequest::inline(0, &expected) } else { SendRequest::gather(0, &sources) };
        link.run(srq.number(), request).unwrap();
        let ticket = cq.wait(TIMEOUT).unwrap().unwrap().into_ticket().unwrap();
        assert_eq!(srq.payload(&ticket).unwrap(), expected);
        srq.repost(ticket).unwrap();
    }
}
