//! Routing by srqn, and the destruction of SRQs.

use mlx4_vfio::*;

use crate::rig::{Rig, assert_fails, stepped};

fn one_target_delivers_to_many_srqs(rig: &Rig) {
    let (domain, mut cq, region) = (rig.domain(), rig.cq(15), rig.region(64));
    let mut srqs: Vec<_> = (0..3).map(|_| domain.srq(rig.pd(), &cq, SrqConfig::new(2)).unwrap()).collect();
    let mut link = rig.link(&domain, SendQueueConfig::new(4));
    // More messages than either ring has entries.
    for n in 0..40 {
        let (srq, offset) = (&mut srqs[n * 2 % 3], n % 8 * 8);
        srq.post(n as u64, &[region.destination(offset, 8).unwrap()]).unwrap();
        link.send(srq.number(), &[n as u8; 5]);

        let completion = rig.next(&mut cq);
        assert_eq!((completion.status(), completion.operation()), (Ok(()), Operation::Receive));
        assert_eq!(
            (completion.token(), completion.byte_count(), completion.immediate()),
            (n as u64, 5, None)
        );
        assert_eq!((completion.srqn(), completion.qpn()), (Some(srq.number()), link.target.number()));
        let mut bytes = [0; 5];
        region.read(offset, &mut bytes).unwrap();
        assert_eq!(bytes, [n as u8; 5]);
    }
}

#[test]
fn receives_are_routed_by_srqn() {
    one_target_delivers_to_many_srqs(&Rig::new());
}

#[test]
fn receives_are_routed_with_32_byte_entries() {
    one_target_delivers_to_many_srqs(&Rig::with(OpenOptions::new().cqe_size(CqeSize::Bytes32)));
}

#[test]
fn receives_are_routed_on_every_card() {
    for card in ["cx2", "cx3", "cx3pro"] {
        one_target_delivers_to_many_srqs(&Rig::model(&format!("card={card}")));
    }
}

#[test]
fn each_srq_completes_on_its_own_cq() {
    let rig = Rig::new();
    let (domain, mut first_cq, mut second_cq) = (rig.domain(), rig.cq(3), rig.cq(3));
    let (first, second) = (rig.srq(&domain, &first_cq, 10..12), rig.srq(&domain, &second_cq, 20..22));
    let mut link = rig.link(&domain, SendQueueConfig::new(4));
    [&second, &first, &second].into_iter().for_each(|srq| link.send(srq.number(), &[]));
    assert_eq!((rig.tokens(&mut first_cq), rig.tokens(&mut second_cq)), (vec![10], vec![20, 21]));
}

#[test]
fn a_target_reaches_no_srq_outside_its_domain() {
    let rig = Rig::new();
    let (domain, other_domain, mut cq) = (rig.domain(), rig.domain(), rig.cq(7));
    let foreign = rig.srq(&other_domain, &cq, 0..1);
    let mut plain = Srq::new(rig.pd(), &cq, SrqConfig::new(1)).unwrap();
    plain.post(0, &[]).unwrap();
    // The first domain has the lowest number, the one nearest to that of plain SRQs.
    for srqn in [foreign.number(), plain.number()] {
        let outcome = rig.link(&domain, SendQueueConfig::new(1)).run(srqn, SendRequest::inline(0, &[]));
        assert_eq!(outcome, Err(Syndrome::RemoteInvalidRequest));
    }
    rig.assert_empty(&mut cq);
}

#[test]
fn destroying_an_srq_leaves_the_others_completions() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(7));
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    // Six entries a round, in a ring of eight, put the wrap at every even place.
    for _ in 0..8 {
        let (kept, doomed) = (rig.srq(&domain, &cq, 0..3), rig.srq(&domain, &cq, 10..13));
        (0..3).for_each(|_| [&doomed, &kept].into_iter().for_each(|srq| link.send(srq.number(), &[])));
        rig.settle();
        drop(doomed);
        assert_eq!(rig.tokens(&mut cq), [0, 1, 2]);
    }
}

#[test]
fn a_send_to_a_destroyed_srq_breaks_the_connection() {
    let rig = Rig::new();
    let (domain, cq) = (rig.domain(), rig.cq(3));
    let (kept, gone) = (rig.srq(&domain, &cq, 0..1), rig.srq(&domain, &cq, 0..1).number());
    let mut link = rig.link(&domain, SendQueueConfig::new(2));
    assert_eq!(link.run(gone, SendRequest::inline(0, &[])), Err(Syndrome::RemoteInvalidRequest));
    assert_eq!(link.run(kept.number(), SendRequest::inline(0, &[])), Err(Syndrome::Flushed));
}

#[test]
fn an_owned_srq_lends_its_buffers_until_they_are_reposted() {
    let rig = Rig::new();
    let (domain, mut cq) = (rig.domain(), rig.cq(3));
    let mut srq = domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(3, 20)).unwrap();
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    let srqn = srq.number();
    let mut receive = |bytes: &[u8]| {
        link.send(srqn, bytes);
        rig.next(&mut cq).into_ticket().unwrap()
    };

    let kept = receive(b"kept for long");
    for n in 0..10 {
        let (first, second) = (receive(&[n; 20]), receive(&[!n]));
        assert_eq!((srq.payload(&first).unwrap(), srq.payload(&second).unwrap()), (&[n; 20][..], &[!n][..]));
        let mut batch = srq.batch();
        batch.repost(second).unwrap();
        batch.repost(first).unwrap();
    }
    assert_eq!(srq.payload(&kept).unwrap(), b"kept for long");
}

#[test]
fn a_receive_scatters_over_its_list_and_no_further() {
    let rig = Rig::new();
    let (domain, mut cq, region) = (rig.domain(), rig.cq(3), rig.region(16));
    let mut srq = domain.srq(rig.pd(), &cq, SrqConfig::new(1).max_buffers(3)).unwrap();
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    let pieces = [(12, 2), (0, 3), (6, 4)].map(|(offset, len)| region.destination(offset, len).unwrap());
    // Both slots of the ring get a long list.
    for _ in 0..2 {
        srq.post(0, &pieces).unwrap();
        link.send(srq.number(), b"abcdefg");
        assert_eq!(rig.next(&mut cq).byte_count(), 7);
    }
    let mut bytes = [0; 16];
    region.read(0, &mut bytes).unwrap();
    assert_eq!(&bytes, b"cde\0\0\0fg\0\0\0\0ab\0\0");

    srq.post(9, &pieces[..1]).unwrap();
    assert_eq!(link.run(srq.number(), SendRequest::inline(0, b"xyz")), Err(Syndrome::RemoteInvalidRequest));
    // What the card puts in an error entry's srqn is unknown, but it must never pass for a success.
    match rig.wait(|| cq.poll().transpose()) {
        Ok(failed) => {
            assert_eq!((failed.token(), failed.status().unwrap_err().syndrome), (9, Syndrome::LocalLength))
        }
        Err(bad) => assert!(matches!(bad, BadCompletion::UnknownSrq { .. }), "{bad}"),
    }
}

#[test]
fn an_rc_qp_refuses_an_xrc_srq() {
    let rig = Rig::new();
    let cq = rig.cq(7);
    let srq = rig.srq(&rig.domain(), &cq, 0..1);
    assert_fails(RcQp::new(rig.pd(), &cq, &srq, SendQueueConfig::new(1)), "is an XRC SRQ");
}

#[test]
fn two_cards_exchange_messages() {
    let (near, far) = model::Card::pair(&"clock=virtual".parse().unwrap());
    let (near, far) = (Rig::on(near.into(), OpenOptions::new()), Rig::on(far.into(), OpenOptions::new()));
    far.device().port(1).unwrap().activate(2, crate::rig::TIMEOUT).unwrap();
    let (domain, mut far_cq, mut near_cq) = (far.domain(), far.cq(1), near.cq(1));
    let srq = domain.owned_srq(far.pd(), &far_cq, OwnedSrqConfig::new(1, 5000)).unwrap();
    let mut target = XrcTarget::new(&domain).unwrap();
    let mut initiator = XrcInitiator::new(near.pd(), &near_cq, SendQueueConfig::new(1)).unwrap();
    target.connect(&QpAttributes::to(1, initiator.number()).receive_psn(0xff_fffe)).unwrap();
    initiator.connect(&QpAttributes::to(2, target.number()).send_psn(0xff_fffe)).unwrap();

    let (region, message) = (near.region(5000), (0..5000).map(|n| (n % 251) as u8).collect::<Vec<_>>());
    region.write(0, &message).unwrap();
    initiator.post(srq.number(), SendRequest::gather(1, &[region.source(0, 5000).unwrap()])).unwrap();
    assert_eq!(near.tokens(&mut near_cq), [1]);
    assert_eq!(srq.payload(&far.next(&mut far_cq).into_ticket().unwrap()).unwrap(), message);
}

#[test]
fn objects_of_two_devices_do_not_mix() {
    let (one, other) = (Rig::on(stepped(""), OpenOptions::new()), Rig::on(stepped(""), OpenOptions::new()));
    assert_fails(one.domain().srq(one.pd(), &other.cq(1), SrqConfig::new(1)), "two different devices");
    assert_fails(other.domain().srq(one.pd(), &one.cq(1), SrqConfig::new(1)), "two different devices");
    assert_fails(XrcInitiator::new(one.pd(), &other.cq(1), SendQueueConfig::new(1)), "two different devices");
}

#[test]
fn each_domain_has_its_own_number() {
    let rig = Rig::new();
    let (one, other) = (rig.domain(), rig.domain());
    assert_ne!(one.number(), other.number());
}
