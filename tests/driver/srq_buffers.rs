//! An SRQ gets every buffer back, however its receive ends.

use std::sync::mpsc;

use mlx4_vfio::*;

use crate::rig::{Rig, TIMEOUT};

/// With no retries, so it shows how many buffers are posted.
fn impatient_link<'a>(rig: &'a Rig, domain: &XrcDomain) -> crate::rig::Link<'a> {
    let mut link = rig.unconnected_link(domain, SendQueueConfig::new(1));
    link.target.connect(&rig.to(&link.initiator)).unwrap();
    link.initiator.connect(&rig.to(&link.target).rnr_retries(0)).unwrap();
    link
}

/// Sends until the SRQ has no buffer left, and says how many it had.
fn posted(rig: &Rig, domain: &XrcDomain, srqn: Srqn) -> usize {
    let mut link = impatient_link(rig, domain);
    (0..).take_while(|_| link.run(srqn, SendRequest::inline(0, b"next")).is_ok()).count()
}

#[test]
fn a_failed_receive_has_a_ticket() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(7));
    let mut srq = domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(2, 8)).unwrap();
    for _ in 0..5 {
        let too_long = SendRequest::inline(0, &[0; 9]);
        assert_eq!(
            impatient_link(&rig, &domain).run(srq.number(), too_long),
            Err(Syndrome::RemoteInvalidRequest)
        );
        let failed = rig.next(&mut cq);
        assert_eq!(failed.status().unwrap_err().syndrome, Syndrome::LocalLength);
        let ticket = failed.into_ticket().unwrap();
        assert_eq!(srq.payload(&ticket).unwrap(), b"");
        srq.repost(ticket).unwrap();
    }
    assert_eq!(posted(&rig, &domain, srq.number()), 2);
}

#[test]
fn a_dropped_completion_or_ticket_posts_its_buffer_at_once() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(7));
    let new_srq = || domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(3, 8)).unwrap();
    let (mut srq, mut other) = (new_srq(), new_srq());
    impatient_link(&rig, &domain).send(srq.number(), b"kept");
    let kept = rig.next(&mut cq).into_ticket().unwrap();
    for way in 0..10 {
        assert_eq!(posted(&rig, &domain, srq.number()), 2, "before way {way}");
        let [first, second] = [(); 2].map(|()| rig.next(&mut cq));
        match way % 5 {
            0 => drop((first, second)),
            1 => drop((first.into_ticket(), second.into_ticket())),
            2 => std::thread::spawn(|| drop((first, second))).join().unwrap(),
            3 => [first, second].into_iter().for_each(|c| drop(other.repost(c.into_ticket().unwrap()))),
            _ => {
                let mut batch = srq.batch();
                drop(first);
                batch.repost(second.into_ticket().unwrap()).unwrap();
            }
        }
    }
    assert_eq!(srq.payload(&kept).unwrap(), b"kept");
    // It can outlive its SRQ.
    drop(srq);
    drop(kept);
}

#[test]
fn tickets_dropped_on_one_thread_never_disturb_reposts_on_another() {
    const DEPTH: u32 = 8;
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(15));
    let mut srq = domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(DEPTH, 8)).unwrap();
    let mut link = rig.link(&domain, SendQueueConfig::new(DEPTH));
    let (to_drop, dropper) = mpsc::sync_channel::<Vec<Ticket>>(0);
    let (done, dropped) = mpsc::channel();
    std::thread::spawn(move || {
        dropper.iter().try_for_each(|tickets| {
            drop(tickets);
            done.send(())
        })
    });
    for round in 0..1000_u32 {
        let payload = |n: u32| (round * DEPTH + n).to_le_bytes();
        for n in 0..DEPTH {
            link.initiator
                .post(srq.number(), SendRequest::inline(0, &payload(n)).signaled(n == DEPTH - 1))
                .unwrap();
        }
        rig.next(&mut link.cq).status().unwrap();
        let mut tickets: Vec<_> = (0..DEPTH).map(|_| rig.next(&mut cq).into_ticket().unwrap()).collect();
        (0..).zip(&tickets).for_each(|(n, ticket)| assert_eq!(srq.payload(ticket).unwrap(), payload(n)));
        to_drop.send(tickets.split_off(DEPTH as usize / 2)).unwrap();
        tickets.into_iter().for_each(|ticket| srq.repost(ticket).unwrap());
        dropped.recv_timeout(TIMEOUT).unwrap();
    }
    assert_eq!(posted(&rig, &domain, srq.number()), DEPTH as usize);
}

/// The sender gives up on a lossy link, as if it had died.
#[test]
fn a_qp_that_ends_in_mid_message_returns_the_buffer() {
    fn end(mut qp: impl QueuePair + 'static, by_reset: bool) -> Option<Box<dyn std::any::Any>> {
        by_reset.then(|| qp.reset().map(|()| Box::new(qp) as _).unwrap())
    }
    for (is_xrc, by_reset) in [(false, false), (false, true), (true, false), (true, true)] {
        let rig = Rig::model("");
        let (domain, mut cq, mut sends, region) = (rig.domain(), rig.cq(3), rig.cq(7), rig.region(1 << 20));
        let config = SrqConfig::new(1);
        let mut srq =
            if is_xrc { domain.srq(rig.pd(), &cq, config) } else { Srq::new(rig.pd(), &cq, config) }.unwrap();
        srq.post(7, &[region.destination(0, 1 << 20).unwrap()]).unwrap();
        while rig.device().next_event().is_some() {}
        rig.card().inject("loss=2".parse().unwrap());
        let (source, one) = ([region.source(0, 1 << 20).unwrap()], SendQueueConfig::new(1));
        let _kept = if is_xrc {
            let mut link = rig.unconnected_link(&domain, one);
            link.target.connect(&rig.to(&link.initiator)).unwrap();
            link.initiator.connect(&rig.to(&link.target).retries(0)).unwrap();
            assert_eq!(
                link.run(srq.number(), SendRequest::gather(0, &source)),
                Err(Syndrome::RetriesExceeded)
            );
            rig.assert_empty(&mut cq);
            end(link.target, by_reset)
        } else {
            let mut sender = RcQp::new(rig.pd(), &sends, Receives::own(&sends, 1), one).unwrap();
            let mut receiver = RcQp::new(rig.pd(), &sends, &srq, one).unwrap();
            receiver.connect(&rig.to(&sender)).unwrap();
            sender.connect(&rig.to(&receiver).retries(0)).unwrap();
            sender.post(SendRequest::gather(0, &source)).unwrap();
            assert_eq!(rig.next(&mut sends).status().unwrap_err().syndrome, Syndrome::RetriesExceeded);
            rig.assert_empty(&mut cq);
            end(receiver, by_reset)
        };
        let flushed = cq.poll().unwrap().unwrap();
        assert_eq!((flushed.token(), flushed.status().unwrap_err().syndrome), (7, Syndrome::Flushed));
        // The user never asked for the error state, and hears nothing of it.
        assert_eq!(rig.device().next_event(), None);
    }
}

#[test]
fn a_message_that_ends_a_qp_before_it_is_ready_to_send_shows_as_any_other() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(1));
    let srq = rig.srq(&domain, &cq, 0..1);
    let mut link = rig.unconnected_link(&domain, SendQueueConfig::new(1));
    let attributes = rig.to(&link.initiator);
    for state in [QpState::Init, QpState::ReadyToReceive] {
        link.target.modify(state, &attributes).unwrap();
    }
    link.initiator.connect(&rig.to(&link.target)).unwrap();
    link.run(srq.number(), SendRequest::inline(0, b"too long")).unwrap_err();
    link.target.modify(QpState::ReadyToSend, &attributes).unwrap();
    assert_eq!(rig.next(&mut cq).status().unwrap_err().syndrome, Syndrome::LocalLength);
    assert_eq!(link.target.query().unwrap().state, QpState::Error);
}
