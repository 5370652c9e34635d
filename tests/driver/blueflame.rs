//! Requests that are written into the card.

use std::sync::{Arc, Mutex};

use mlx4_vfio::*;

use crate::rig::{Rig, bytes_of, stepped};

fn options() -> OpenOptions {
    OpenOptions::new().blueflame(true)
}

#[test]
fn inline_messages_of_every_length_and_reads_arrive() {
    let rig = Rig::with(options());
    let (domain, mut cq) = (rig.domain(), rig.cq(8));
    let mut srq = domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(4, 300)).unwrap();
    let mut link = rig.unconnected_link(&domain, SendQueueConfig::new(4).max_inline(300));
    link.target.connect(&rig.to(&link.initiator).remote_access(RemoteAccess::READ)).unwrap();
    link.initiator.connect(&rig.to(&link.target)).unwrap();
    // The longer ones outgrow the register, so both ways of posting meet on each slot of the ring.
    for len in 0..=300 {
        let bytes: Vec<_> = (0..len).map(|at| (at + len) as u8).collect();
        link.send(srq.number(), &bytes);
        let ticket = rig.next(&mut cq).into_ticket().unwrap();
        assert_eq!(srq.payload(&ticket).unwrap(), bytes);
        srq.repost(ticket).unwrap();
    }

    let (far, near) = (Region::with_access(rig.pd(), 5, RemoteAccess::READ).unwrap(), rig.region(5));
    far.write(0, b"flame").unwrap();
    link.run(srq.number(), SendRequest::read(0, far.remote(), &[near.destination(0, 5).unwrap()])).unwrap();
    assert_eq!(bytes_of(&near), b"flame");
}

/// A WQE that went by BlueFlame names its QP. On a virtual clock the card reads it only after the post.
#[test]
fn only_lone_requests_that_need_no_fetch_are_pushed_unless_it_is_off() {
    for (options, is_on) in
        [(OpenOptions::new(), true), (options(), true), (options().blueflame(false), false)]
    {
        let rig = Rig::on(stepped(""), options);
        assert_eq!(rig.device().has_blueflame(), is_on);
        let named = Arc::new(Mutex::new(Vec::new()));
        let log = named.clone();
        rig.card().observe(Some(Box::new(move |event| {
            if let model::Event::Send { qpn, wqe, .. } = event {
                log.lock().unwrap().push(wqe[4..7] == qpn.to_be_bytes()[1..]);
            }
        })));
        let (domain, cq, region) = (rig.domain(), rig.cq(8), rig.region(8));
        let srq = domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(8, 300)).unwrap();
        let mut link = rig.link(&domain, SendQueueConfig::new(4).max_inline(300));
        for len in [0, 1, 224, 225] {
            link.send(srq.number(), &vec![7; len]);
        }
        link.run(srq.number(), SendRequest::gather(0, &[region.source(0, 8).unwrap()])).unwrap();
        link.initiator.batch().post(srq.number(), SendRequest::inline(0, b"batch")).unwrap();
        rig.next(&mut link.cq).status().unwrap();
        assert_eq!(*named.lock().unwrap(), [false, is_on, is_on, false, false, false]);
    }
}

#[test]
fn qps_beyond_the_registers_ring_the_doorbell() {
    let rig = Rig::on(stepped(""), options().profile(Profile::default().qps(8000)));
    let (domain, mut cq, idle_cq) = (rig.domain(), rig.cq(8), rig.cq(8000));
    let srq = rig.srq(&domain, &cq, 0..2);
    let idle = || XrcInitiator::new(rig.pd(), &idle_cq, SendQueueConfig::new(1)).unwrap();
    let _others: Vec<_> = std::iter::repeat_with(idle).take(7167).collect();
    // The first has the last register of the last page.
    let links = [(); 2].map(|()| rig.link(&domain, SendQueueConfig::new(1)));
    links.into_iter().for_each(|mut link| link.send(srq.number(), b""));
    assert_eq!(rig.tokens(&mut cq), [0, 1]);
}
