//! Handles dropped in any order, stale descriptors and tickets, and a card that will not let go.

use std::any::Any;

use mlx4_vfio::*;

use crate::rig::{Rig, TIMEOUT, assert_fails, stepped};

/// One of everything, with completions pending.
fn everything(locator: &Locator) -> Result<Vec<Box<dyn Any + Send>>> {
    let device = OpenOptions::new().open(locator)?;
    let port = device.port(1)?;
    port.activate(1, TIMEOUT)?;
    let (pd, domain, cq) = (device.protection_domain()?, device.xrc_domain()?, device.completion_queue(15)?);
    let region = Region::new(&pd, 8)?;
    let xrc_srq = domain.owned_srq(&pd, &cq, OwnedSrqConfig::new(1, 8))?;
    let mut plain_srq = Srq::new(&pd, &cq, SrqConfig::new(1))?;
    let mut rc = RcQp::new(&pd, &cq, &plain_srq, SendQueueConfig::new(1))?;
    let (mut initiator, mut target) =
        (XrcInitiator::new(&pd, &cq, SendQueueConfig::new(1))?, XrcTarget::new(&domain)?);
    rc.connect(&QpAttributes::to(1, rc.number()))?;
    target.connect(&QpAttributes::to(1, initiator.number()))?;
    initiator.connect(&QpAttributes::to(1, target.number()))?;
    plain_srq.post(0, &[region.destination(0, 8)?])?;
    rc.post(SendRequest::inline(0, b"rc"))?;
    initiator.post(xrc_srq.number(), SendRequest::inline(0, b"xrc"))?;
    device.sleep(std::time::Duration::from_millis(1));
    Ok(vec![
        Box::new(device),
        Box::new(port),
        Box::new(pd),
        Box::new(domain),
        Box::new(cq),
        Box::new(region),
        Box::new(xrc_srq),
        Box::new(plain_srq),
        Box::new(rc),
        Box::new(initiator),
        Box::new(target),
    ])
}

#[test]
fn handles_drop_in_any_order() {
    // There are 11 handles, so every first one and every step gives an order, and each pair comes both ways.
    for (first, step) in (0..11).flat_map(|first| [1, 3, 7, 10].map(|step| (first, step))) {
        let locator = stepped("");
        let mut handles: Vec<_> = everything(&locator).unwrap().into_iter().map(Some).collect();
        let card = locator.model().unwrap();
        for turn in 0..11 {
            assert_ne!(card.census().eqs, 0, "the card stopped while handles were left");
            drop(handles[(first + turn * step) % 11].take().unwrap());
        }
        let census = card.census();
        assert_eq!([census.qps, census.srqs, census.cqs, census.eqs, census.mpts], [0; 5]);
        assert!(census.dma_bytes == 0 && card.violations().is_empty(), "{:#?}", card.violations());
    }
}

#[test]
fn closing_too_early_says_so_and_loses_nothing() {
    let locator = stepped("");
    let device = OpenOptions::new().open(&locator).unwrap();
    let pd = device.protection_domain().unwrap();
    assert_fails(device.close(), "still has");
    assert_fails(OpenOptions::new().open(&locator), "already open");
    assert_eq!(Region::new(&pd, 100).unwrap().size(), 100);
    drop(pd);
    assert_eq!(locator.model().unwrap().census().dma_bytes, 0);
}

#[test]
fn a_stale_descriptor_faults_even_when_its_key_is_back_in_use() {
    let rig = Rig::with(OpenOptions::new().profile(Profile::default().regions(1)));
    let (domain, mut cq) = (rig.domain(), rig.cq(3));
    let mut srq = domain.srq(rig.pd(), &cq, SrqConfig::new(1)).unwrap();
    let old = rig.region(8);
    let (key, source, destination) = (old.key(), old.source(0, 8).unwrap(), old.destination(0, 8).unwrap());
    drop(old);
    // The same index comes round within 256 regions. All 256 tags would take too long on a card.
    let new = std::iter::repeat_with(|| rig.region(8)).find(|region| region.key() >> 8 == key >> 8).unwrap();
    assert!(new.key() != key && new.source(0, 8).unwrap().address() != source.address());

    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    assert_eq!(link.run(srq.number(), SendRequest::gather(0, &[source])), Err(Syndrome::LocalProtection));
    srq.post(0, &[destination]).unwrap();
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    assert_eq!(link.run(srq.number(), SendRequest::inline(0, &[0xff; 8])), Err(Syndrome::RemoteOperation));
    assert!(!rig.wait(|| cq.poll().transpose()).is_ok_and(|completion| completion.status().is_ok()));
    let mut bytes = [1; 8];
    new.read(0, &mut bytes).unwrap();
    assert_eq!(bytes, [0; 8]);
}

#[test]
fn a_region_of_another_protection_domain_faults() {
    let rig = Rig::new();
    let (domain, cq) = (rig.domain(), rig.cq(1));
    let srq = rig.srq(&domain, &cq, 0..1);
    let foreign = Region::new(&rig.device().protection_domain().unwrap(), 8).unwrap();
    let buffers = [foreign.source(0, 8).unwrap()];
    let outcome =
        rig.link(&domain, SendQueueConfig::new(1)).run(srq.number(), SendRequest::gather(0, &buffers));
    assert_eq!(outcome, Err(Syndrome::LocalProtection));
}

#[test]
fn a_ticket_is_good_only_for_the_srq_that_issued_it() {
    let rig = Rig::with(OpenOptions::new().profile(Profile::default().srqs(1)));
    let (domain, mut cq) = (rig.domain(), rig.cq(3));
    let new_srq = |cq: &CompletionQueue| domain.owned_srq(rig.pd(), cq, OwnedSrqConfig::new(1, 8)).unwrap();
    let (issuer, mut other) = (new_srq(&cq), new_srq(&cq));
    let srqn = issuer.number();
    rig.link(&domain, SendQueueConfig::new(1)).send(srqn, b"mine");
    let ticket = rig.next(&mut cq).into_ticket().unwrap();
    assert_fails(other.payload(&ticket), "another SRQ");
    let ForeignTicket(ticket) = other.repost(ticket).unwrap_err();
    assert_eq!(issuer.payload(&ticket).unwrap(), b"mine");

    drop(issuer);
    let mut heir =
        std::iter::repeat_with(|| new_srq(&cq)).take(200).find(|srq| srq.number() == srqn).unwrap();
    assert_fails(heir.payload(&ticket), "another SRQ");
    assert_fails(heir.repost(ticket), "another SRQ");
}

#[test]
fn a_leaked_batch_loses_no_buffer() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(3));
    let mut srq = domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(2, 8)).unwrap();
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    let [first, second] = [b"one", b"two"].map(|bytes| {
        link.send(srq.number(), bytes);
        rig.next(&mut cq).into_ticket().unwrap()
    });
    let mut batch = srq.batch();
    batch.repost(first).unwrap();
    std::mem::forget(batch);
    assert_eq!(srq.payload(&second).unwrap(), b"two");
    srq.repost(second).unwrap();
    let tickets = [b"six", b"ten"].map(|bytes| {
        link.send(srq.number(), bytes);
        rig.next(&mut cq).into_ticket().unwrap()
    });
    assert_eq!(tickets.each_ref().map(|ticket| srq.payload(ticket).unwrap()), [b"six", b"ten"]);
}

#[test]
fn a_length_beyond_the_buffer_is_not_lent() {
    let rig = Rig::model("");
    let mut cq = rig.cq(1);
    let srq = rig.domain().owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(1, 8)).unwrap();
    let mut cqe = [0; 32];
    cqe[8..12].copy_from_slice(&srq.number().get().to_be_bytes());
    (cqe[1], cqe[23], cqe[31]) = (0x80, 9, 0x01);
    rig.card().script().write_cqe(cq.number(), cqe).unwrap();
    // The card never took this WQE, so it must not be posted again.
    let ticket = std::mem::ManuallyDrop::new(cq.poll().unwrap().unwrap().into_ticket().unwrap());
    assert_fails(srq.payload(&ticket), "do not fit in a buffer of 8");
}

#[test]
fn a_cq_that_nobody_polls_gives_everything_back() {
    let rig = Rig::new();
    let (domain, cq) = (rig.domain(), rig.cq(1));
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    drop(rig.srq(&domain, &cq, 0..1));
    let before = rig.device().usage();
    // Each takes all of the CQ's room.
    (0..100).for_each(|_| drop(rig.srq(&domain, &cq, 0..1)));
    assert_eq!(rig.device().usage(), before);

    let (handle, srq) = (cq.handle(), rig.srq(&domain, &cq, 0..1));
    link.send(srq.number(), &[]);
    rig.settle();
    drop(srq);
    assert_eq!((rig.device().usage().srqs, rig.device().usage().dma_bytes), (1, before.dma_bytes));
    drop(cq);
    assert_eq!(rig.device().usage(), before);
    assert_fails(domain.srq(rig.pd(), &handle, SrqConfig::new(1)), "has been dropped");
}

#[test]
fn what_the_card_will_not_let_go_of_stays_out_of_use() {
    for command in ["2RST_QP", "HW2SW_SRQ", "HW2SW_CQ", "HW2SW_MPT"] {
        let mut rig = Rig::model("");
        let (cq, region) = (rig.cq(3), rig.region(8));
        let srq = Srq::new(rig.pd(), &cq, SrqConfig::new(1)).unwrap();
        let mut qp = RcQp::new(rig.pd(), &cq, &srq, SendQueueConfig::new(1)).unwrap();
        qp.connect(&rig.to(&qp)).unwrap();
        let full = rig.device().usage();
        rig.card().inject(format!("fail={command}@1").parse().unwrap());
        drop((qp, srq, cq, region));

        // Whatever the stuck object's context names is stuck with it.
        let Usage { qps, srqs, cqs, regions, dma_bytes, .. } = rig.device().usage();
        let (census, expected) = (
            rig.card().census(),
            match command {
                "2RST_QP" => [1, 1, 1, 0],
                "HW2SW_SRQ" => [0, 1, 1, 0],
                "HW2SW_CQ" => [0, 0, 1, 0],
                _ => [0, 0, 0, 1],
            },
        );
        assert_eq!([qps, srqs, cqs, regions], expected, "{command}");
        assert_eq!([census.qps, census.srqs, census.cqs, census.mpts].map(|count| count as u32), expected);
        if command == "2RST_QP" {
            assert_eq!(dma_bytes, full.dma_bytes - 8);
        }
        assert_fails(rig.close(), command);
    }
}

#[test]
fn after_a_crash_a_dropped_queues_flushed_work_is_discarded() {
    let mut rig = Rig::model("");
    let (domain, mut cq) = (rig.domain(), rig.cq(15));
    let mut plain = Srq::new(rig.pd(), &cq, SrqConfig::new(2)).unwrap();
    let mut qp = RcQp::new(rig.pd(), &cq, Receives::own(&cq, 2), SendQueueConfig::new(1)).unwrap();
    qp.connect(&rig.to(&qp)).unwrap();
    for token in 0..2 {
        plain.post(token, &[]).unwrap();
        qp.post_receive(token, &[]).unwrap();
    }
    let (xrc, kept) = (rig.srq(&domain, &cq, 0..2), rig.srq(&domain, &cq, 10..12));
    rig.card().inject("fatal=now".parse().unwrap());
    rig.wait(|| rig.device().check_health().err());
    assert_eq!(rig.next(&mut cq).qpn(), qp.number());
    drop((qp, plain, xrc));
    let left: Vec<_> = std::iter::from_fn(|| cq.poll().unwrap()).map(|done| done.token()).collect();
    assert_eq!(left, [10, 11]);
    drop((kept, cq, domain));
    rig.close().unwrap_err();
}
