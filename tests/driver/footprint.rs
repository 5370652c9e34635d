//! Memory and numbers follow the live handles. The heap is counted on the test's thread, where the model runs too.

use allocation_counter::measure;
use mlx4_vfio::*;

use crate::rig::{Rig, stepped};

fn qp_on(rig: &Rig, cq: &CompletionQueue) -> RcQp {
    RcQp::new(rig.pd(), cq, Receives::own(cq, 1), SendQueueConfig::new(1)).unwrap()
}

#[test]
fn a_cqs_tables_follow_its_queues_and_not_their_numbers() {
    let rig = Rig::on(stepped(""), OpenOptions::new().profile(Profile::default().qps(4000).srqs(4000)));
    let (domain, mut shared) = (rig.domain(), rig.cq(8191));
    let table_bytes = || {
        let mut cq = rig.cq(3);
        let _queues = (qp_on(&rig, &cq), rig.srq(&domain, &cq, 0..1));
        measure(|| assert!(cq.poll().unwrap().is_none())).bytes_total
    };
    let with_low_numbers = table_bytes();
    let grown = measure(|| {
        let queues: Vec<_> =
            (0..2000).map(|_| (qp_on(&rig, &shared), rig.srq(&domain, &shared, 0..1))).collect();
        assert!(shared.poll().unwrap().is_none());
        drop(queues);
    });
    assert_eq!(table_bytes(), with_low_numbers);

    // Nor their past: the next poll leaves nothing for the CQ's own drop to free.
    assert!(grown.bytes_current > 2000 * 100 && shared.poll().unwrap().is_none());
    let fresh = rig.cq(8191);
    let freed = [shared, fresh].map(|cq| -measure(|| drop(cq)).bytes_current);
    assert!(freed[0] < freed[1] + 4096, "{freed:?}");
}

#[test]
fn handles_that_come_and_go_on_a_cq_with_an_unpolled_entry_leave_nothing_behind() {
    let profile = Profile::default().qps(64).srqs(64).regions(64).cqs(64);
    let rig = Rig::on(stepped(""), OpenOptions::new().profile(profile));
    let (domain, mut cq) = (rig.domain(), rig.cq(15));
    let srq = rig.srq(&domain, &cq, 7..8);
    rig.link(&domain, SendQueueConfig::new(1)).send(srq.number(), &[]);
    let churn = |rounds| {
        for _ in 0..rounds {
            let mut plain = Srq::new(rig.pd(), &cq, SrqConfig::new(1)).unwrap();
            let mut user = RcQp::new(rig.pd(), &cq, &plain, SendQueueConfig::new(1)).unwrap();
            let (mut own, mut other_cq) = (qp_on(&rig, &cq), rig.cq(1));
            rig.connect(&mut user, &mut own);
            plain.post(0, &[]).unwrap();
            own.post_receive(0, &[]).unwrap();
            other_cq.arm(Notify::Any).unwrap();
            let owned = rig.domain().owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(1, 8)).unwrap();
            drop((owned, FastRegion::new(rig.pd(), 1).unwrap(), rig.device().event_stream().unwrap()));
        }
    };
    // The first rounds of the numbers back their contexts, in the driver and in the model.
    churn(500);
    let (before, left) = (rig.device().usage(), measure(|| churn(1000)).bytes_current);
    assert!(left < 1000, "{left} bytes stayed");
    assert_eq!(rig.device().usage(), before);
    assert_eq!(rig.tokens(&mut cq), [7]);
}

#[test]
fn queued_fast_registrations_cost_the_same_each() {
    let rig = Rig::model("");
    let bytes_each = |pairs: u32| {
        let (mut cq, region, mut fast) =
            (rig.cq(2 * pairs + 1), rig.region(8), FastRegion::new(rig.pd(), 1).unwrap());
        let config = SendQueueConfig::new(2 * pairs).fast_registration(true);
        let mut qp = RcQp::new(rig.pd(), &cq, Receives::own(&cq, 1), config).unwrap();
        qp.connect(&rig.to(&qp)).unwrap();
        let idle = rig.device().usage().dma_bytes;
        let queued = measure(|| {
            for _ in 0..pairs {
                qp.register(0, &mut fast, region.piece(0, 8, RemoteAccess::READ)).unwrap();
                qp.invalidate(1, &mut fast).unwrap();
            }
        });
        (0..2 * pairs).for_each(|_| rig.next(&mut cq).status().unwrap());
        qp.invalidate(1, &mut fast).unwrap();
        assert_eq!(rig.device().usage().dma_bytes, idle);
        queued.bytes_total / u64::from(pairs)
    };
    let (few, many) = (bytes_each(100), bytes_each(1000));
    assert!(many < 2 * few, "{few} bytes each, then {many}");
}
