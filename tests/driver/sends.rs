//! What a send queue takes, and what it reports.

use mlx4_vfio::*;

use crate::rig::Rig;

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|n| (n * 7 + seed) as u8).collect()
}

/// Runs `send` for each case, and checks that the bytes which it gives arrive.
fn deliver_each(
    rig: &Rig,
    config: SendQueueConfig,
    cases: impl Iterator<Item = usize>,
    send: impl Fn(&mut XrcInitiator, Srqn, usize) -> Vec<u8>,
) {
    let (domain, mut cq) = (rig.domain(), rig.cq(1));
    let mut srq = domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(1, 16384)).unwrap();
    let mut link = rig.link(&domain, config);
    for case in cases {
        let expected = send(&mut link.initiator, srq.number(), case);
        rig.next(&mut link.cq).status().unwrap();
        let ticket = rig.next(&mut cq).into_ticket().unwrap();
        assert_eq!(srq.payload(&ticket).unwrap(), expected, "case {case}");
        srq.repost(ticket).unwrap();
    }
}

/// Long and short requests take turns in each slot, so a block that was not stamped would be found.
#[test]
fn inline_data_of_every_length_arrives() {
    let lengths = (0..=456).flat_map(|n| [n, 912 - n, n % 50]);
    deliver_each(&Rig::new(), SendQueueConfig::new(1).max_inline(912), lengths, |initiator, srqn, len| {
        let bytes = pattern(len, len);
        initiator.post(srqn, SendRequest::inline(0, &bytes)).unwrap();
        bytes
    });
}

#[test]
fn gather_lists_of_every_length_arrive() {
    let rig = Rig::new();
    let (region, bytes) = (rig.region(16384), pattern(16384, 3));
    region.write(0, &bytes).unwrap();
    let counts = (0..=32).flat_map(|n| [n, 32 - n, 1]);
    deliver_each(&rig, SendQueueConfig::new(1).max_buffers(32), counts, |initiator, srqn, count| {
        // Every fifth piece is empty, and the pieces run backwards through the region.
        let pieces: Vec<_> = (0..count).map(|n| (15000 - n * 450 - count, (n + count) % 5 * 100)).collect();
        let sources: Vec<_> =
            pieces.iter().map(|&(offset, len)| region.source(offset, len).unwrap()).collect();
        initiator.post(srqn, SendRequest::gather(0, &sources)).unwrap();
        pieces.iter().flat_map(|&(offset, len)| &bytes[offset..offset + len]).copied().collect()
    });
}

#[test]
fn a_message_crosses_the_pages_of_large_regions() {
    let rig = Rig::new();
    let (domain, mut cq, from, to) = (rig.domain(), rig.cq(1), rig.region(5 << 20), rig.region(3 << 20));
    let (sent, mut received) = (pattern(100_003, 1), vec![0; 100_003]);
    let (source, destination) = ((4 << 20) - 50_001, (2 << 20) - 7);
    from.write(source, &sent).unwrap();
    let mut srq = domain.srq(rig.pd(), &cq, SrqConfig::new(1)).unwrap();
    srq.post(0, &[to.destination(destination, sent.len()).unwrap()]).unwrap();
    let buffers = [from.source(source, sent.len()).unwrap()];
    rig.link(&domain, SendQueueConfig::new(1)).run(srq.number(), SendRequest::gather(0, &buffers)).unwrap();
    assert_eq!(rig.next(&mut cq).byte_count(), 100_003);
    to.read(destination, &mut received).unwrap();
    assert!(received == sent);
}

#[test]
fn immediate_data_reaches_the_completion() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(3));
    let srq = rig.srq(&domain, &cq, 0..2);
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    for immediate in [0x0102_0304, 0] {
        link.run(srq.number(), SendRequest::inline(0, &[]).immediate(immediate)).unwrap();
        assert_eq!(rig.next(&mut cq).immediate(), Some(immediate));
    }
}

#[test]
fn a_signaled_send_frees_the_unsignaled_ones_before_it() {
    let rig = Rig::new();
    let (domain, cq) = (rig.domain(), rig.cq(15));
    let srq = rig.srq(&domain, &cq, 0..12);
    let mut link = rig.link(&domain, SendQueueConfig::new(4));
    for round in 0..3 {
        let mut batch = link.initiator.batch();
        for n in 0..4 {
            batch.post(srq.number(), SendRequest::inline(round * 10 + n, &[]).signaled(n % 2 == 1)).unwrap();
        }
        assert_eq!(batch.post(srq.number(), SendRequest::inline(99, &[])), Err(PostError::QueueFull));
        drop(batch);
        assert_eq!(rig.tokens(&mut link.cq), [round * 10 + 1, round * 10 + 3]);
    }
}

#[test]
fn a_batch_rings_one_doorbell_when_it_ends() {
    let rig = Rig::model("doorbells=memory");
    let mut link = rig.link(&rig.domain(), SendQueueConfig::new(4));
    let (qpn, srqn) = (link.initiator.number().get(), Srqn::new(0xab_cdef).unwrap());
    let rung = || rig.card().script().take_doorbell(qpn).unwrap();
    drop(link.initiator.batch());
    let mut batch = link.initiator.batch();
    (0..3).for_each(|n| batch.post(srqn, SendRequest::inline(n, &[])).unwrap());
    assert!(!rung());
    drop(batch);
    assert!(rung());
    assert_eq!(rig.card().script().take_send(qpn).unwrap().unwrap().srqn, 0xab_cdef);
}

/// The card reports only the low 16 bits of a send's count, and is told as few of an SRQ's.
#[test]
fn tokens_stay_right_past_65536_requests() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(255));
    let mut srq = rig.srq(&domain, &cq, 0..200);
    let mut link = rig.link(&domain, SendQueueConfig::new(200));
    for first in (0..66_000).step_by(200) {
        let mut batch = link.initiator.batch();
        for n in first..first + 200 {
            batch.post(srq.number(), SendRequest::inline(n, &[]).signaled(n % 200 == 199)).unwrap();
        }
        drop(batch);
        assert_eq!(rig.next(&mut link.cq).token(), first + 199);
        let mut batch = srq.batch();
        for n in first..first + 200 {
            assert_eq!(rig.next(&mut cq).token(), n);
            batch.post(n + 200, &[]).unwrap();
        }
    }
}

#[test]
fn a_refused_request_leaves_the_queue_as_it_was() {
    let rig = Rig::new();
    let (domain, mut cq, region) = (rig.domain(), rig.cq(3), rig.region(8));
    let mut srq = domain.srq(rig.pd(), &cq, SrqConfig::new(1)).unwrap();
    let (srqn, destination) = (srq.number(), region.destination(0, 8).unwrap());
    assert!(matches!(srq.post(1, &[destination; 2]), Err(PostError::TooManyBuffers { limit: 1, .. })));
    srq.post(2, &[destination]).unwrap();
    assert_eq!(srq.post(3, &[destination]), Err(PostError::QueueFull));

    let mut link = rig.unconnected_link(&domain, SendQueueConfig::new(1));
    assert_eq!(link.initiator.post(srqn, SendRequest::inline(4, &[])), Err(PostError::NotConnected));
    rig.connect(&mut link.target, &mut link.initiator);
    let too_long = link.initiator.post(srqn, SendRequest::inline(5, &[0; 29]));
    assert!(matches!(too_long, Err(PostError::InlineTooLong { limit: 28, .. })));
    let too_many = link.initiator.post(srqn, SendRequest::gather(6, &[region.source(0, 1).unwrap(); 3]));
    assert!(matches!(too_many, Err(PostError::TooManyBuffers { limit: 2, .. })));
    link.initiator.post(srqn, SendRequest::inline(7, b"ok")).unwrap();
    assert_eq!((rig.tokens(&mut link.cq), rig.tokens(&mut cq)), (vec![7], vec![2]));
}

#[test]
fn an_entry_for_a_send_that_is_not_outstanding_is_refused() {
    let rig = Rig::model("doorbells=memory");
    let mut link = rig.link(&rig.domain(), SendQueueConfig::new(4));
    link.initiator.post(Srqn::new(1).unwrap(), SendRequest::inline(5, &[])).unwrap();
    let mut poll = |index: u8| {
        let mut cqe = [0; 32];
        cqe[..4].copy_from_slice(&link.initiator.number().get().to_be_bytes());
        (cqe[25], cqe[31]) = (index, 0x4a);
        rig.card().script().write_cqe(link.cq.number(), cqe).unwrap();
        link.cq.poll().map(|completion| completion.unwrap().token())
    };
    assert!(matches!(poll(1), Err(BadCompletion::NotOutstanding { index: 1, .. })));
    assert_eq!(poll(0), Ok(5));
    assert!(matches!(poll(0), Err(BadCompletion::NotOutstanding { index: 0, .. })));
}
