//! QP states, RC, and connections that are set up wrongly.

use mlx4_vfio::*;

use crate::rig::{Rig, assert_fails};

/// Walks `qp` through every state, and gives what the card said of it when it was ready to send.
fn walk(rig: &Rig, qp: &mut impl QueuePair, attributes: &QpAttributes) -> QpAttributes {
    use QpState::*;
    let mut connected = None;
    for state in [
        Reset,
        Init,
        Init,
        ReadyToReceive,
        ReadyToSend,
        ReadyToSend,
        Drained,
        Drained,
        ReadyToSend,
        Error,
        Error,
        Reset,
    ] {
        qp.modify(state, attributes).unwrap();
        let status = rig.wait(|| Some(qp.query().unwrap()).filter(|status| status.state != Draining));
        assert_eq!(status.state, state);
        if state != Reset {
            assert_eq!(status.attributes.port, attributes.port, "in {state}");
        }
        if state == ReadyToSend {
            connected = Some(status.attributes);
        }
    }
    connected.unwrap()
}

#[test]
fn every_kind_of_qp_passes_through_every_state() {
    let rig = Rig::new();
    let (cq, port) = (rig.cq(7), rig.device().capabilities().ports);
    let srq = Srq::new(rig.pd(), &cq, SrqConfig::new(1)).unwrap();
    let wanted = QpAttributes::to(0x1234, Qpn::new(0xab_cdef).unwrap())
        .port(port)
        .pkey_index(1)
        .mtu(Mtu::Bytes2048)
        .service_level(9)
        .send_psn(0x12_3456)
        .receive_psn(0x65_4321)
        .ack_timeout(19)
        .retries(3)
        .rnr_retries(5)
        .rnr_timer(21);

    let mut rc = RcQp::new(rig.pd(), &cq, &srq, SendQueueConfig::new(1)).unwrap();
    assert_eq!(walk(&rig, &mut rc, &wanted), wanted);
    let mut initiator = XrcInitiator::new(rig.pd(), &cq, SendQueueConfig::new(1)).unwrap();
    assert_eq!(walk(&rig, &mut initiator, &wanted).rnr_timer(21), wanted);
    let mut target = XrcTarget::new(&rig.domain()).unwrap();
    assert_eq!(walk(&rig, &mut target, &wanted).retries(3).rnr_retries(5), wanted);
    assert_eq!([rc.number(), initiator.number(), target.number()].map(|qpn| qpn.get() >> 23), [0, 0, 1]);
}

#[test]
fn a_refused_change_says_why_and_changes_nothing() {
    let rig = Rig::new();
    let mut qp = XrcTarget::new(&rig.domain()).unwrap();
    let good = rig.to(&qp);
    assert_fails(qp.modify(QpState::ReadyToSend, &good), "cannot go from RESET to RTS");
    assert_fails(qp.flush(), "cannot go from RESET to ERR");
    for (attributes, text) in [
        (QpAttributes::default().remote_lid(1), "remote_qpn"),
        (QpAttributes::default().remote_qpn(qp.number()), "remote_lid"),
        (good.remote_lid(0), "LID must be from 1 to 49151"),
        (good.port(3), "port number"),
        (good.service_level(16), "service level"),
        (good.receive_psn(1 << 24), "PSN"),
        (good.ack_timeout(32), "timeout"),
    ] {
        assert_fails(qp.connect(&attributes), text);
        assert_eq!(qp.query().unwrap().state, QpState::Reset);
    }
    qp.connect(&good).unwrap();
    assert_fails(qp.connect(&good), "cannot go from RTS to INIT");
    assert_eq!(qp.query().unwrap().state, QpState::ReadyToSend);
}

#[test]
fn a_drained_qp_holds_its_sends_until_it_resumes() {
    let rig = Rig::new();
    let (domain, cq) = (rig.domain(), rig.cq(1));
    let srq = rig.srq(&domain, &cq, 0..1);
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    link.initiator.modify(QpState::Drained, &QpAttributes::default()).unwrap();
    rig.expect_event(Event::SendQueueDrained(link.initiator.number()));
    link.initiator.post(srq.number(), SendRequest::inline(8, &[])).unwrap();
    rig.assert_empty(&mut link.cq);
    link.initiator.modify(QpState::ReadyToSend, &QpAttributes::default()).unwrap();
    assert_eq!(rig.tokens(&mut link.cq), [8]);
}

#[test]
fn flushing_completes_every_send() {
    let rig = Rig::new();
    let (domain, cq) = (rig.domain(), rig.cq(1));
    let empty = domain.srq(rig.pd(), &cq, SrqConfig::new(1)).unwrap();
    let mut link = rig.link(&domain, SendQueueConfig::new(3));
    (0..3).for_each(|n| {
        link.initiator.post(empty.number(), SendRequest::inline(n, &[]).signaled(false)).unwrap()
    });
    link.initiator.flush().unwrap();
    for token in 0..3 {
        let completion = rig.next(&mut link.cq);
        assert_eq!(
            (completion.token(), completion.status().unwrap_err().syndrome),
            (token, Syndrome::Flushed)
        );
    }
}

#[test]
fn a_reset_qp_forgets_its_old_completions_and_keeps_its_new_ones() {
    let rig = Rig::new();
    let (domain, cq) = (rig.domain(), rig.cq(15));
    let srq = rig.srq(&domain, &cq, 0..8);
    let mut link = rig.link(&domain, SendQueueConfig::new(3));
    (0..2).for_each(|n| link.initiator.post(srq.number(), SendRequest::inline(n, &[])).unwrap());
    rig.settle();
    link.initiator.reset().unwrap();
    link.target.reset().unwrap();
    rig.connect(&mut link.target, &mut link.initiator);

    // The two old entries are still in the CQ, so only one more fits the queue's share of it.
    link.initiator.post(srq.number(), SendRequest::inline(10, &[])).unwrap();
    assert_eq!(link.initiator.post(srq.number(), SendRequest::inline(11, &[])), Err(PostError::QueueFull));
    assert_eq!(rig.tokens(&mut link.cq), [10]);
    (11..14).for_each(|n| link.initiator.post(srq.number(), SendRequest::inline(n, &[])).unwrap());
    assert_eq!(rig.tokens(&mut link.cq), [11, 12, 13]);
}

#[test]
fn a_wrong_connection_fails_as_on_a_card() {
    let rig = Rig::new();
    let (domain, mut cq, region) = (rig.domain(), rig.cq(7), rig.region(4096));
    let mut srq = domain.srq(rig.pd(), &cq, SrqConfig::new(1)).unwrap();
    let srqn = srq.number();
    let attempt = |spoil: fn(QpAttributes) -> QpAttributes| {
        let mut link = rig.unconnected_link(&domain, SendQueueConfig::new(1));
        link.target.connect(&rig.to(&link.initiator)).unwrap();
        link.initiator
            .connect(&spoil(rig.to(&link.target).ack_timeout(10).retries(1).rnr_retries(1)))
            .unwrap();
        link.run(srqn, SendRequest::gather(0, &[region.source(0, 4096).unwrap()]))
    };
    assert_eq!(attempt(|right| right), Err(Syndrome::RnrRetriesExceeded));
    srq.post(0, &[region.destination(0, 4096).unwrap()]).unwrap();
    assert_eq!(attempt(|right| right.remote_lid(0x777)), Err(Syndrome::RetriesExceeded));
    assert_eq!(
        attempt(|right| right.remote_qpn(Qpn::new(0x80_07ff).unwrap())),
        Err(Syndrome::RetriesExceeded)
    );
    assert_eq!(attempt(|right| right.send_psn(500)), Err(Syndrome::RetriesExceeded));
    assert_eq!(attempt(|right| right.pkey_index(5)), Err(Syndrome::RetriesExceeded));
    rig.assert_empty(&mut cq);
    assert_eq!(attempt(|right| right.mtu(Mtu::Bytes2048)), Err(Syndrome::RemoteInvalidRequest));
}

#[test]
fn a_send_waits_for_a_late_receive() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(1));
    let mut srq = domain.srq(rig.pd(), &cq, SrqConfig::new(1)).unwrap();
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    link.initiator.post(srq.number(), SendRequest::inline(1, &[])).unwrap();
    rig.assert_empty(&mut link.cq);
    srq.post(2, &[]).unwrap();
    assert_eq!((rig.tokens(&mut link.cq), rig.tokens(&mut cq)), (vec![1], vec![2]));
}

#[test]
fn rc_qps_share_a_plain_srq() {
    let rig = Rig::new();
    let (mut send_cq, mut receive_cq) = (rig.cq(7), rig.cq(3));
    let mut srq = OwnedSrq::new(rig.pd(), &receive_cq, OwnedSrqConfig::new(2, 8)).unwrap();
    let [mut one, mut other] =
        [(); 2].map(|()| RcQp::new(rig.pd(), &send_cq, &srq, SendQueueConfig::new(2)).unwrap());
    rig.connect(&mut one, &mut other);
    for n in 0..6 {
        let (from, to) = if n % 2 == 0 { (&mut one, &other) } else { (&mut other, &one) };
        from.batch().post(SendRequest::inline(n.into(), &[n; 8])).unwrap();
        let (sent, received) = (rig.next(&mut send_cq), rig.next(&mut receive_cq));
        assert_eq!(
            (sent.operation(), sent.token(), sent.qpn(), sent.srqn()),
            (Operation::Send, n.into(), from.number(), None)
        );
        assert_eq!((received.qpn(), received.srqn()), (to.number(), Some(srq.number())));
        let ticket = received.into_ticket().unwrap();
        assert_eq!(srq.payload(&ticket).unwrap(), [n; 8]);
        srq.repost(ticket).unwrap();
    }
}

#[test]
fn dropping_an_rc_qp_discards_its_sends_and_delivers_its_receives() {
    let rig = Rig::new();
    let mut cq = rig.cq(15);
    let mut srq = Srq::new(rig.pd(), &cq, SrqConfig::new(4)).unwrap();
    (0..4).for_each(|token| srq.post(token, &[]).unwrap());
    let [mut kept, mut doomed] =
        [(); 2].map(|()| RcQp::new(rig.pd(), &cq, &srq, SendQueueConfig::new(2)).unwrap());
    rig.connect(&mut kept, &mut doomed);
    for n in 0..2 {
        kept.post(SendRequest::inline(10 + n, &[])).unwrap();
        doomed.post(SendRequest::inline(20 + n, &[])).unwrap();
    }
    rig.settle();
    drop(doomed);
    assert_eq!(rig.device().usage().qps, 2);

    let mut tokens = rig.tokens(&mut cq);
    tokens.sort();
    assert_eq!((tokens, rig.device().usage().qps), (vec![0, 1, 2, 3, 10, 11], 1));
    (0..4).for_each(|token| srq.post(token, &[]).unwrap());
}
