//! What a client asks of its owner, and of the firmware, to make an object.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::proxy::{Proxy, Verdict};
use super::*;

#[test]
fn an_object_takes_at_most_three_round_trips_and_one_command() {
    let ((owner, card), trips) = (owner_on("model"), AtomicUsize::new(0));
    let proxy = Proxy::before(&owner);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            proxy.relay(TIMEOUT, |_, request| {
                // A request with a descriptor maps memory, which on a card the client does itself.
                trips.fetch_add(request.descriptors.is_empty().into(), Relaxed);
                Verdict::Pass
            })
        });
        let client = Client::open(&proxy.name(), owner.directory.path()).unwrap();
        let (Client { pd, domain, .. }, cq) = (&client, client.device.completion_queue(1 << 16).unwrap());
        let cost = |make: &dyn Fn() -> Box<dyn Send>| {
            // The first of a kind may need a new piece of context memory, as it does on Linux.
            let (_first, before) = (make(), [trips.load(Relaxed), card.census().commands as usize]);
            let _second = make();
            [trips.load(Relaxed) - before[0], card.census().commands as usize - before[1]]
        };
        // Rings and regions over 512 KiB have a mapping of their own, whose bus addresses the owner deals.
        for (depth, bytes, mapping) in [(16, 4096, 0), (16_000, 64 << 20, 1)] {
            let qp = || {
                let mut qp = XrcInitiator::new(pd, &cq, SendQueueConfig::new(depth)).unwrap();
                qp.modify(QpState::Init, &QpAttributes::default()).map(|()| Box::new(qp) as _).unwrap()
            };
            let srq = || Box::new(domain.srq(pd, &cq, SrqConfig::new(depth).max_buffers(3)).unwrap()) as _;
            let region = || Box::new(Region::new(pd, bytes).unwrap()) as _;
            assert_eq!([cost(&qp), cost(&srq), cost(&region)], [[2 + mapping, 1]; 3]);
        }
    });
}
