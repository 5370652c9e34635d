//! Sizes at the card's limits work, and sizes beyond them give one clear error.

use mlx4_vfio::*;

use crate::rig::{Rig, assert_fails, stepped};

#[test]
fn sizes_of_zero_or_past_the_limit_are_refused() {
    let rig = Rig::new();
    let (pd, domain, cq, caps) = (rig.pd(), rig.domain(), rig.cq(7), rig.device().capabilities());
    let before = rig.device().usage();
    let around = |limit: u32| [0, limit + 1, u32::MAX];
    for capacity in around(caps.max_cq_capacity) {
        assert_fails(rig.device().completion_queue(capacity), "a CQ's capacity must be from 1 to");
    }
    for depth in around(caps.max_srq_depth) {
        assert_fails(domain.srq(pd, &cq, SrqConfig::new(depth)), "an SRQ's depth");
        assert_fails(OwnedSrq::new(pd, &cq, OwnedSrqConfig::new(depth, 8)), "an SRQ's depth");
    }
    for buffers in around(caps.max_buffers - 1) {
        assert_fails(Srq::new(pd, &cq, SrqConfig::new(1).max_buffers(buffers)), "buffers in one receive");
    }
    for bytes in around(caps.max_message_bytes) {
        assert_fails(domain.owned_srq(pd, &cq, OwnedSrqConfig::new(1, bytes)), "receive buffer's size");
    }
    let initiator = |config| XrcInitiator::new(pd, &cq, config);
    for (depth, buffers) in around(caps.max_send_depth).into_iter().zip(around(caps.max_buffers)) {
        assert_fails(initiator(SendQueueConfig::new(depth)), "a send queue's depth");
        assert_fails(initiator(SendQueueConfig::new(1).max_buffers(buffers)), "buffers in one send");
    }
    assert_fails(initiator(SendQueueConfig::new(1).max_inline(913)), "from 0 to 912, not 913");
    for len in [0, usize::MAX] {
        assert_fails(Region::new(pd, len), "a region's size");
    }
    assert_fails(Region::new(pd, 1 << 47), "allocating");
    assert_fails(rig.device().port(0), "a port number");
    assert_fails(Srqn::new(1 << 24), "an SRQ number must be from 0 to 16777215");
    assert_eq!(rig.device().usage(), before);
}

#[test]
fn queues_of_the_advertised_size_work() {
    let rig = Rig::new();
    let (domain, caps) = (rig.domain(), rig.device().capabilities());
    let mut cq = rig.cq(caps.max_srq_depth + caps.max_send_depth);
    let mut srq = domain
        .srq(rig.pd(), &cq, SrqConfig::new(caps.max_srq_depth).max_buffers(caps.max_buffers - 1))
        .unwrap();
    let mut initiator = XrcInitiator::new(rig.pd(), &cq, SendQueueConfig::new(caps.max_send_depth)).unwrap();
    let mut target = XrcTarget::new(&domain).unwrap();
    rig.connect(&mut target, &mut initiator);
    assert_eq!((0..).take_while(|&token| srq.post(token, &[]).is_ok()).count() as u32, caps.max_srq_depth);
    let (mut batch, srqn) = (initiator.batch(), srq.number());
    let sent = (0..).take_while(|&token| batch.post(srqn, SendRequest::inline(token, &[])).is_ok()).count();
    drop(batch);
    assert_eq!(sent as u32, caps.max_send_depth);
    (0..2 * sent).for_each(|_| rig.next(&mut cq).status().unwrap());
}

#[test]
fn a_region_checks_every_range() {
    let rig = Rig::new();
    let region = rig.region(100);
    for (offset, len) in [(0, 101), (100, 1), (101, 0), (usize::MAX, 2)] {
        assert_fails(region.source(offset, len), "do not fit in a buffer of 100 bytes");
        assert_fails(region.destination(offset, len), "do not fit");
        assert_fails(region.write(offset, &vec![1; len]), "do not fit");
        assert_fails(region.read(offset, &mut vec![0; len]), "do not fit");
    }
    assert_fails(region.destination(0, 0), "cannot receive anything");
    assert!(region.source(100, 0).unwrap().is_empty());
    let mut bytes = [1; 100];
    region.read(0, &mut bytes).unwrap();
    assert_eq!(bytes, [0; 100]);
}

#[test]
fn a_queue_that_could_overrun_its_cq_is_refused() {
    let rig = Rig::new();
    let (domain, cq) = (rig.domain(), rig.cq(7));
    let _srq = rig.srq(&domain, &cq, 0..5);
    let initiator =
        |cq: &CompletionQueue, depth| XrcInitiator::new(rig.pd(), cq, SendQueueConfig::new(depth));
    assert_fails(initiator(&cq, 3), "has room for 2 more completions, but the queue needs 3");
    initiator(&cq, 2).unwrap();
    initiator(&rig.device().completion_queue(CqConfig::new(1).overcommit(true)).unwrap(), 100).unwrap();
}

/// Were the consumer index published only once a batch, this would overrun.
#[test]
fn a_full_cq_has_room_again_as_soon_as_a_slot_is_free() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(3));
    let mut srq = rig.srq(&domain, &cq, 0..3);
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    (0..3).for_each(|_| link.send(srq.number(), &[]));
    for token in 0..10 {
        assert_eq!(rig.next(&mut cq).token(), token);
        srq.post(token + 3, &[]).unwrap();
        link.send(srq.number(), &[]);
    }
    assert_eq!(rig.tokens(&mut cq), [10, 11, 12]);
}

#[test]
fn a_used_up_profile_says_so_and_recovers() {
    let rig = Rig::with(OpenOptions::new().profile(Profile::default().srqs(64)));
    let (domain, cq) = (rig.domain(), rig.cq(255));
    let new_srq = || domain.srq(rig.pd(), &cq, SrqConfig::new(1));
    let mut srqs: Vec<_> = (0..64).map(|_| new_srq().unwrap()).collect();
    assert_fails(new_srq(), "out of SRQ numbers");
    srqs.pop();
    new_srq().unwrap();
}

#[test]
fn a_profile_can_reach_the_cards_limits_and_no_further() {
    let largest = Profile::default()
        .qps((1 << 23) - 520)
        .srqs((1 << 24) - 64)
        .cqs((1 << 24) - 128)
        .regions((1 << 24) - 256);
    let rig = Rig::on(stepped(""), OpenOptions::new().profile(largest.clone().translations(1 << 30)));
    let (domain, mut cq) = (rig.domain(), rig.cq(1));
    let srq = domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(1, 8)).unwrap();
    rig.link(&domain, SendQueueConfig::new(1)).send(srq.number(), b"large");
    assert_eq!(rig.next(&mut cq).byte_count(), 5);

    let open = |profile| OpenOptions::new().profile(profile).open(&stepped(""));
    assert_fails(
        open(largest.clone().qps(largest.qps + 1)),
        "the profile's QP count must be from 1 to 8388088",
    );
    assert_fails(open(largest.clone().srqs(u32::MAX)), "the profile's SRQ count");
    assert_fails(open(largest.cqs(0)), "the profile's CQ count");
}

#[test]
fn thousands_of_queues_share_a_few_mappings_and_give_them_back() {
    let rig = Rig::on(stepped(""), OpenOptions::new().profile(Profile::default().srqs(5000)));
    let (domain, cq) = (rig.domain(), rig.cq(5000));
    let before = rig.card().census().dma_mappings;
    let srqs: Vec<_> = (0..5000).map(|_| rig.srq(&domain, &cq, 0..1)).collect();
    assert!(rig.card().census().dma_mappings <= before + 12);
    drop(srqs);
    // Context memory that was lent meanwhile stays, and keeps its arenas.
    assert!(rig.card().census().dma_mappings <= before + 4);
}
