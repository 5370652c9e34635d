//! A card that fails, or loses its link, its interrupts or its packets, in the middle of work.

use std::time::Duration;

use mlx4_vfio::*;

use crate::rig::{Rig, TIMEOUT, assert_fails, stepped};

const FAILURES: [(&str, &str); 2] =
    [("fatal=now", "the firmware reports a fatal error, ["), ("bus=dead", "all ones")];

fn in_real_time(locator: &Locator) -> Rig {
    Rig::on(locator.clone(), OpenOptions::new().reset(Reset::Function).management(true))
}

fn assert_carries_a_message(rig: &Rig) {
    let (domain, mut cq) = (rig.domain(), rig.cq(1));
    let srq = rig.srq(&domain, &cq, 5..6);
    rig.link(&domain, SendQueueConfig::new(1)).send(srq.number(), &[]);
    assert_eq!(rig.next(&mut cq).token(), 5);
}

/// What wakes each of two threads that sleep on an idle CQ while `strike` runs.
fn errors_of_waiters(rig: &Rig, strike: impl FnOnce()) -> [Error; 2] {
    let (start, mut cqs) = (rig.device().now(), [rig.cq(1), rig.cq(1)]);
    cqs.iter_mut().for_each(|cq| cq.arm(Notify::Any).unwrap());
    let errors = std::thread::scope(|scope| {
        let waiters = cqs.each_mut().map(|cq| scope.spawn(|| cq.wait(TIMEOUT).unwrap_err()));
        rig.settle();
        strike();
        waiters.map(|waiter| waiter.join().unwrap())
    });
    assert!(rig.device().now() - start < TIMEOUT, "a wait was ended by its deadline");
    errors
}

#[test]
fn a_failed_card_wakes_every_waiter_and_opens_again() {
    for (fault, text) in FAILURES {
        let locator = "model".parse().unwrap();
        let mut rig = in_real_time(&locator);
        let class = rig.device().management_class(1, 0x30).unwrap();
        std::thread::scope(|scope| {
            let reader = scope.spawn(move || class.receive(TIMEOUT));
            let errors = errors_of_waiters(&rig, || rig.card().inject(fault.parse().unwrap()));
            errors.into_iter().for_each(|error| assert_fails(Err::<(), _>(error), text));
            assert_fails(reader.join().unwrap(), text);
        });
        assert!(rig.device().now() < TIMEOUT);
        rig.expect_event(Event::Fatal);
        assert_fails(rig.close(), text);
        rig.card().inject("bus=alive".parse().unwrap());
        assert_carries_a_message(&in_real_time(&locator));
    }
}

#[test]
fn a_failed_cards_work_comes_back_flushed_after_what_it_finished() {
    for (fault, text) in FAILURES {
        let mut rig = Rig::model("");
        {
            let (domain, mut cq) = (rig.domain(), rig.cq(31));
            let (xrc_srq, gone) = (rig.srq(&domain, &cq, 10..13), rig.srq(&domain, &cq, 90..92));
            let _owned = domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(2, 8)).unwrap();
            let mut plain = Srq::new(rig.pd(), &cq, SrqConfig::new(2)).unwrap();
            let mut rc = RcQp::new(rig.pd(), &cq, Receives::own(&cq, 2), SendQueueConfig::new(3)).unwrap();
            rc.connect(&rig.to(&rc)).unwrap();
            rig.link(&domain, SendQueueConfig::new(1)).send(xrc_srq.number(), &[]);
            plain.post(20, &[]).unwrap();
            (30..32).for_each(|token| rc.post_receive(token, &[]).unwrap());
            (40..42).for_each(|token| rc.post(SendRequest::inline(token, &[]).signaled(false)).unwrap());

            rig.card().inject(fault.parse().unwrap());
            assert_fails(rig.device().check_health(), text);
            let mut command = [0; 2];
            rig.card().config_read(4, &mut command);
            assert_eq!(command[0] & 4, 0, "the card still masters the bus");
            drop(gone);
            assert_eq!(cq.poll().unwrap().map(|done| (done.token(), done.status())), Some((10, Ok(()))));
            let flushed: Vec<_> = std::iter::from_fn(|| cq.poll().unwrap())
                .inspect(|done| assert_eq!(done.status().unwrap_err().syndrome, Syndrome::Flushed))
                .map(|done| (done.token(), done.operation(), done.srqn().ok_or(done.qpn())))
                .collect();
            let (send, receive, qp) = (Operation::Send, Operation::Receive, Err(rc.number()));
            let (plain, xrc) = (Ok(plain.number()), Ok(xrc_srq.number()));
            let expected = [
                (40, send, qp),
                (41, send, qp),
                (30, receive, qp),
                (31, receive, qp),
                (20, receive, plain),
                (11, receive, xrc),
                (12, receive, xrc),
            ];
            assert_eq!(flushed, expected);

            rc.post(SendRequest::inline(42, &[])).unwrap();
            assert_eq!(cq.wait(TIMEOUT).unwrap().unwrap().token(), 42);
            assert_fails(cq.wait(TIMEOUT), text);
        }
        assert_fails(rig.close(), text);
    }
}

#[test]
fn a_link_flap_wakes_every_waiter_and_fails_the_sends() {
    let locator = "model".parse().unwrap();
    let rig = in_real_time(&locator);
    {
        let (domain, mut cq) = (rig.domain(), rig.cq(1));
        let srq = rig.srq(&domain, &cq, 0..1);
        let mut link = rig.link(&domain, SendQueueConfig::new(2));
        for error in errors_of_waiters(&rig, || rig.card().inject("flap=1".parse().unwrap())) {
            assert!(matches!(error, Error::LinkDown { port: 1, .. }), "{error}");
        }
        (0..2).for_each(|token| link.initiator.post(srq.number(), SendRequest::inline(token, &[])).unwrap());
        let syndromes = [(); 2].map(|()| rig.next(&mut link.cq).status().unwrap_err().syndrome);
        assert_eq!(syndromes, [Syndrome::RetriesExceeded, Syndrome::Flushed]);
        rig.assert_empty(&mut cq);
    }
    drop(rig);
    assert_carries_a_message(&in_real_time(&locator));
}

#[test]
fn a_wait_hears_once_of_a_link_that_is_in_use_and_still_down() {
    let rig = Rig::model("");
    let mut cq = rig.cq(1);
    let flap = || {
        rig.card().inject("flap=1".parse().unwrap());
        rig.expect_event(Event::PortDown(1));
    };
    let mend = || {
        rig.device().port(1).unwrap().activate(1, TIMEOUT).unwrap();
        rig.expect_event(Event::PortActive(1));
    };
    let mut fails = || cq.wait(Duration::from_millis(1)).is_err();
    assert!(!fails());
    flap();
    assert!(!fails(), "no QP has been on the port");
    mend();
    let _link = rig.link(&rig.domain(), SendQueueConfig::new(1));
    flap();
    assert_eq!([fails(), fails()], [true, false]);
    mend();
    flap();
    mend();
    assert!(!fails(), "the link is back");
}

#[test]
fn lost_interrupts_wake_every_waiter_and_lose_no_work() {
    let locator = "model".parse().unwrap();
    let rig = in_real_time(&locator);
    {
        let (domain, mut cq) = (rig.domain(), rig.cq(2));
        let srq = rig.srq(&domain, &cq, 0..2);
        let mut link = rig.link(&domain, SendQueueConfig::new(1));
        let errors = errors_of_waiters(&rig, || {
            rig.card().inject("interrupts=lost".parse().unwrap());
            cq.arm(Notify::Any).unwrap();
            link.send(srq.number(), &[]);
        });
        assert!(matches!(errors, [Error::InterruptsLost, Error::InterruptsLost]), "{errors:?}");
        rig.expect_event(Event::InterruptsLost);
        link.send(srq.number(), &[]);
        assert_eq!([(); 2].map(|()| cq.wait(TIMEOUT).unwrap().unwrap().token()), [0, 1]);
    }
    rig.card().inject("interrupts=delivered".parse().unwrap());
    drop(rig);
    assert_carries_a_message(&in_real_time(&locator));
}

/// Sends messages of up to three packets, sixteen at a time.
fn assert_delivers_once_and_in_order(
    rig: &Rig,
    cqs: [&mut CompletionQueue; 2],
    srq: &mut OwnedSrq,
    mut post: impl FnMut(SendRequest<'_>),
) {
    const MESSAGES: usize = 2000;
    let ([sends, receives], region) = (cqs, rig.region(8192));
    let bytes: Vec<_> = (0..8192_u32).map(|n| (n * 7 + n / 256) as u8).collect();
    region.write(0, &bytes).unwrap();
    let len = |number: usize| number * 37 % 3000;
    for first in (0..MESSAGES).step_by(16) {
        for number in first..first + 16 {
            let source = [region.source(number, len(number)).unwrap()];
            post(SendRequest::gather(number as u64, &source).immediate(number as u32));
        }
        for number in first..first + 16 {
            let (sent, received) = (rig.next(sends), rig.next(receives));
            assert_eq!(
                (sent.status(), sent.token(), received.immediate()),
                (Ok(()), number as u64, Some(number as u32))
            );
            let ticket = received.into_ticket().unwrap();
            assert_eq!(srq.payload(&ticket).unwrap(), &bytes[number..][..len(number)]);
            srq.repost(ticket).unwrap();
        }
    }
    rig.device().sleep(TIMEOUT);
    rig.assert_empty(receives);
}

#[test]
fn with_a_tenth_of_the_packets_lost_each_message_comes_once_and_in_order() {
    let packets = |options: &str| {
        let rig = Rig::on(stepped(options), OpenOptions::new());
        let (domain, mut sends, mut receives) = (rig.domain(), rig.cq(63), rig.cq(63));
        let (shape, queue) = (OwnedSrqConfig::new(16, 3000), SendQueueConfig::new(16));

        let mut srq = domain.owned_srq(rig.pd(), &receives, shape).unwrap();
        let (srqn, mut target) = (srq.number(), XrcTarget::new(&domain).unwrap());
        let mut initiator = XrcInitiator::new(rig.pd(), &sends, queue).unwrap();
        rig.connect(&mut target, &mut initiator);
        assert_delivers_once_and_in_order(&rig, [&mut sends, &mut receives], &mut srq, |request| {
            initiator.post(srqn, request).unwrap()
        });

        let mut srq = OwnedSrq::new(rig.pd(), &receives, shape).unwrap();
        let [mut near, mut far] = [(); 2].map(|()| RcQp::new(rig.pd(), &sends, &srq, queue).unwrap());
        rig.connect(&mut near, &mut far);
        assert_delivers_once_and_in_order(&rig, [&mut sends, &mut receives], &mut srq, |request| {
            near.post(request).unwrap()
        });
        rig.card().census().packets
    };
    let without_loss = packets("");
    (1..=3).for_each(|seed| assert!(packets(&format!("loss=10,seed={seed}")) > without_loss * 11 / 10));
}

#[test]
fn heat_and_bad_cables_are_reported_in_words() {
    let rig = Rig::model("");
    for (fault, event, text) in [
        ("overheat=now", Event::Overheating { celsius: 112, threshold: 105 }, "overheating: it is at 112 °C"),
        ("bad-cable=2", Event::BadCable(2), "port 2 has a bad cable"),
        ("unsupported-cable=now", Event::UnsupportedCable, "does not support a cable"),
    ] {
        rig.card().inject(fault.parse().unwrap());
        rig.expect_event(event);
        assert!(event.to_string().contains(text), "{event}");
    }
}
