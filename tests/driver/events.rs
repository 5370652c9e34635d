//! Sleeping on a CQ, resizing one, and asynchronous events.

use std::time::Duration;

use mlx4_vfio::inspect::{Inspector, Subject};
use mlx4_vfio::*;

use crate::rig::{Rig, TIMEOUT, assert_fails, is_readable, stepped};

#[test]
fn an_armed_cq_fires_once_for_each_arming_on_every_vector() {
    let rig = Rig::new();
    let domain = rig.domain();
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    for vector in 0..rig.device().completion_vectors() {
        let mut cq = rig.device().completion_queue(CqConfig::new(15).vector(vector)).unwrap();
        let srq = rig.srq(&domain, &cq, 0..12);
        // The sequence number has two bits, so this takes it round.
        for round in 0..6 {
            cq.arm(Notify::Any).unwrap();
            assert!(!rig.has_fired(&mut cq));
            (0..2).for_each(|_| link.send(srq.number(), &[]));
            rig.wait(|| rig.has_fired(&mut cq).then_some(()));
            assert_eq!(rig.tokens(&mut cq), [2 * round, 2 * round + 1]);
        }
    }
    assert_fails(
        rig.device().completion_queue(CqConfig::new(1).vector(100)),
        "a completion vector must be from 0 to",
    );
}

#[test]
fn waiting_ends_with_a_completion_or_at_the_deadline() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(7));
    let srq = rig.srq(&domain, &cq, 0..6);
    let mut link = rig.link(&domain, SendQueueConfig::new(6));
    for token in 0..6 {
        let start = rig.device().now();
        assert!(cq.wait(Duration::from_millis(20)).unwrap().is_none());
        assert!(rig.device().now() - start >= Duration::from_millis(20));
        link.initiator.post(srq.number(), SendRequest::inline(0, &[])).unwrap();
        assert_eq!(cq.wait(TIMEOUT).unwrap().unwrap().token(), token);
        assert!(rig.device().now() - start < TIMEOUT, "the wait was ended by its deadline");
    }
    assert!(cq.wait(Duration::ZERO).unwrap().is_none());
}

#[test]
fn an_event_with_no_completion_neither_ends_a_wait_nor_lengthens_it() {
    let rig = Rig::model("");
    let (domain, mut cq) = (rig.domain(), rig.cq(7));
    let srq = rig.srq(&domain, &cq, 0..1);
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    cq.moderate(9, Duration::from_millis(20)).unwrap();
    cq.arm(Notify::Any).unwrap();
    link.send(srq.number(), &[]);
    assert_eq!(rig.next(&mut cq).token(), 0);
    let start = rig.device().now();
    assert!(cq.wait(Duration::from_millis(50)).unwrap().is_none());
    assert!((50..60).contains(&(rig.device().now() - start).as_millis()));
    assert!(!rig.has_fired(&mut cq), "the event was not taken");
}

#[test]
fn moderation_holds_the_event_for_its_count_or_its_period() {
    let rig = Rig::model("");
    let (domain, mut cq) = (rig.domain(), rig.cq(7));
    let srq = rig.srq(&domain, &cq, 0..4);
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    cq.moderate(3, Duration::from_millis(60)).unwrap();
    let mut send_and_look = |cq: &mut CompletionQueue| {
        link.send(srq.number(), &[]);
        rig.device().next_event();
        is_readable(cq.descriptor().unwrap())
    };
    cq.arm(Notify::Any).unwrap();
    assert_eq!([(); 3].map(|()| send_and_look(&mut cq)), [false, false, true]);
    assert_eq!(rig.tokens(&mut cq), [0, 1, 2]);
    cq.arm(Notify::Any).unwrap();
    assert!(!send_and_look(&mut cq));
    rig.wait(|| rig.has_fired(&mut cq).then_some(()));
    assert_fails(cq.moderate(1, Duration::from_millis(66)), "moderation period");
}

#[test]
fn resizing_keeps_every_completion_in_order() {
    for size in [CqeSize::Bytes32, CqeSize::Bytes64] {
        let rig = Rig::with(OpenOptions::new().cqe_size(size));
        let (domain, mut cq) = (rig.domain(), rig.cq(7));
        let mut srq = domain.srq(rig.pd(), &cq, SrqConfig::new(6)).unwrap();
        let mut link = rig.link(&domain, SendQueueConfig::new(1));
        // Seven indices a round, with the marker, put the resize at every place of every lap.
        for (round, capacity) in (0..18).zip([31, 7, 7, 100, 15, 6].into_iter().cycle()) {
            let mut deliver = |token| {
                srq.post(token, &[]).unwrap();
                link.send(srq.number(), &[]);
            };
            let (first, before) = (round * 6, round % 7);
            (first..first + before).for_each(&mut deliver);
            cq.resize(capacity).unwrap();
            assert_eq!(cq.capacity(), (capacity + 1).next_power_of_two() - 1);
            (first + before..first + 6).for_each(&mut deliver);
            assert_eq!(rig.tokens(&mut cq), (first..first + 6).collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_cq_does_not_shrink_below_what_it_holds_or_serves() {
    let rig = Rig::new();
    let domain = rig.domain();
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    for overcommit in [false, true] {
        let mut cq = rig.device().completion_queue(CqConfig::new(15).overcommit(overcommit)).unwrap();
        let srq = rig.srq(&domain, &cq, 0..9);
        (0..5).for_each(|_| link.send(srq.number(), &[]));
        rig.settle();
        assert_fails(
            cq.resize(3),
            if overcommit { "needs a capacity of 5" } else { "needs a capacity of 9" },
        );
        assert_fails(cq.resize(0), "a CQ's capacity");
        cq.resize(31).unwrap();
        let _uses_the_new_room = rig.srq(&domain, &cq, 0..22);
        assert_eq!(rig.tokens(&mut cq), [0, 1, 2, 3, 4]);
    }
}

#[test]
fn a_cq_that_shrinks_to_what_it_holds_keeps_room_for_the_marker() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(31));
    let srq = rig.srq(&domain, &cq, 0..7);
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    (0..7).for_each(|_| link.send(srq.number(), &[]));
    rig.settle();
    cq.resize(7).unwrap();
    assert_eq!((cq.capacity(), rig.tokens(&mut cq)), (15, (0..7).collect()));
}

#[test]
fn a_refused_resize_changes_nothing() {
    let rig = Rig::model("");
    let (domain, mut cq) = (rig.domain(), rig.cq(3));
    let srq = rig.srq(&domain, &cq, 0..2);
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    link.send(srq.number(), &[]);
    rig.card().inject("fail=MODIFY_CQ".parse().unwrap());
    assert_fails(cq.resize(100), "MODIFY_CQ");
    link.send(srq.number(), &[]);
    assert_eq!((cq.capacity(), rig.tokens(&mut cq)), (3, vec![0, 1]));
}

#[test]
fn an_srq_reports_its_limit_once() {
    let rig = Rig::new();
    let (domain, cq) = (rig.domain(), rig.cq(7));
    let srq = rig.srq(&domain, &cq, 0..5);
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    assert_fails(srq.handle().arm_limit(6), "an SRQ's limit must be from 0 to 5");
    srq.handle().arm_limit(3).unwrap();
    link.send(srq.number(), &[]);
    let status = srq.handle().query().unwrap();
    assert_eq!((status.depth, status.limit), (5, 3));
    (0..3).for_each(|_| link.send(srq.number(), &[]));
    rig.expect_event(Event::SrqLimit(srq.number()));
    assert_eq!(srq.handle().query().unwrap().limit, 0);
    link.send(srq.number(), &[]);
    rig.settle();
    assert_eq!(rig.device().next_event(), None);
}

#[test]
fn qps_report_what_no_completion_does() {
    let rig = Rig::new();
    let (mut cq, region) = (rig.cq(7), rig.region(8));
    let mut srq = Srq::new(rig.pd(), &cq, SrqConfig::new(1)).unwrap();
    let [mut near, mut far] =
        [(); 2].map(|()| RcQp::new(rig.pd(), &cq, &srq, SendQueueConfig::new(2)).unwrap());
    near.connect(&rig.to(&far)).unwrap();
    for state in [QpState::Init, QpState::ReadyToReceive] {
        far.modify(state, &rig.to(&near).remote_access(RemoteAccess::WRITE)).unwrap();
    }
    srq.post(0, &[]).unwrap();
    while rig.device().next_event().is_some() {}
    assert!(!is_readable(rig.device().event_descriptor()));

    near.post(SendRequest::inline(0, &[]).signaled(false)).unwrap();
    rig.wait(|| {
        // The interrupt thread runs in real time, whatever the card's clock.
        std::thread::sleep(Duration::from_millis(5));
        is_readable(rig.device().event_descriptor()).then_some(())
    });
    rig.expect_event(Event::Established(far.number()));
    near.post(SendRequest::inline(1, b"no right").write_to(region.remote())).unwrap();
    rig.expect_event(Event::QpError(far.number(), QpFault::Access));
    rig.expect_event(Event::LastReceiveTaken(far.number()));
    assert_eq!([(); 2].map(|()| rig.next(&mut cq).status().is_ok()), [true, false]);
}

/// On a card this can crash the firmware.
#[test]
fn an_overrun_names_its_cq() {
    let rig = Rig::model("");
    let (domain, cq) =
        (rig.domain(), rig.device().completion_queue(CqConfig::new(1).overcommit(true)).unwrap());
    let srq = rig.srq(&domain, &cq, 0..3);
    let mut link = rig.link(&domain, SendQueueConfig::new(3));
    (0..3).for_each(|_| link.initiator.post(srq.number(), SendRequest::inline(0, &[])).unwrap());
    rig.expect_event(Event::CqOverrun(cq.number()));
}

/// The card's queue holds them all, since nothing empties it in the time that a virtual clock takes.
#[test]
fn every_srq_of_the_profile_can_report_at_once() {
    for count in [1000, 12_000] {
        let options = OpenOptions::new().interrupts(false).profile(Profile::default().srqs(count));
        let rig = Rig::on(stepped(""), options);
        let (domain, cq, sends) = (rig.domain(), rig.cq(2 * count), rig.cq(count));
        let mut initiator = XrcInitiator::new(rig.pd(), &sends, SendQueueConfig::new(count)).unwrap();
        let mut target = XrcTarget::new(&domain).unwrap();
        rig.connect(&mut target, &mut initiator);
        let srqs: Vec<_> = (0..count).map(|_| rig.srq(&domain, &cq, 0..2)).collect();
        srqs.iter().for_each(|srq| srq.handle().arm_limit(2).unwrap());
        events(&rig);
        let mut batch = initiator.batch();
        srqs.iter().for_each(|srq| batch.post(srq.number(), SendRequest::inline(0, &[])).unwrap());
        drop(batch);
        rig.device().sleep(TIMEOUT);
        assert!(events(&rig).into_iter().eq(srqs.iter().map(|srq| Event::SrqLimit(srq.number()))));
    }
}

fn events(rig: &Rig) -> Vec<Event> {
    std::iter::from_fn(|| rig.device().next_event()).collect()
}

#[test]
fn events_that_nobody_collects_are_counted() {
    let rig = Rig::model("");
    let mut link = rig.link(&rig.domain(), SendQueueConfig::new(1));
    events(&rig);
    for _ in 0..8200 {
        link.initiator.modify(QpState::Drained, &QpAttributes::default()).unwrap();
        link.initiator.modify(QpState::ReadyToSend, &QpAttributes::default()).unwrap();
        // This empties the card's queue, as the interrupt thread would in real time.
        rig.device().event_stream().unwrap();
    }
    let events = events(&rig);
    assert_eq!((events.len(), events.last()), (8193, Some(&Event::Lost(8))));
}

#[test]
fn event_queues_are_armed_only_if_the_card_can_interrupt() {
    const ARMED: u8 = 9;
    const FIRED: u8 = 10;
    for (interrupts, expected) in [(true, ARMED), (false, FIRED)] {
        let inspector = Inspector::new();
        let rig = Rig::with(OpenOptions::new().interrupts(interrupts).inspector(inspector.clone()));
        let (domain, mut cq) = (rig.domain(), rig.cq(1));
        let srq = rig.srq(&domain, &cq, 0..1);
        cq.arm(Notify::Any).unwrap();
        rig.link(&domain, SendQueueConfig::new(1)).send(srq.number(), &[]);
        rig.wait(|| rig.has_fired(&mut cq).then_some(()));
        events(&rig);
        let queues = inspector.snapshot().unwrap().records.into_iter().filter(|r| r.subject == Subject::Eq);
        assert_eq!(queues.map(|queue| queue.reply.unwrap()[2] & 0xf).collect::<Vec<_>>(), [expected; 4]);
    }
}
