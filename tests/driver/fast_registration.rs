//! Fast registration, on a connection and through a registrar.

use mlx4_vfio::*;

use crate::rig::{Rig, assert_fails, bytes_of};

const WRITE: RemoteAccess = RemoteAccess::WRITE;

/// The owner of the memory, and a peer that writes to it.
struct Pair<'a> {
    rig: &'a Rig,
    owner: RcQp,
    peer: RcQp,
    owner_cq: CompletionQueue,
    peer_cq: CompletionQueue,
}

impl<'a> Pair<'a> {
    fn new(rig: &'a Rig) -> Self {
        let (owner_cq, peer_cq) = (rig.cq(7), rig.cq(7));
        let new_qp = |cq, fast| {
            RcQp::new(rig.pd(), cq, Receives::own(cq, 1), SendQueueConfig::new(2).fast_registration(fast))
        };
        let (mut owner, mut peer) = (new_qp(&owner_cq, true).unwrap(), new_qp(&peer_cq, false).unwrap());
        owner.connect(&rig.to(&peer).remote_access(RemoteAccess::all())).unwrap();
        peer.connect(&rig.to(&owner).remote_access(WRITE)).unwrap();
        Self { rig, owner, peer, owner_cq, peer_cq }
    }

    fn finish(&mut self) -> Result<Operation, Syndrome> {
        let completion = self.rig.next(&mut self.owner_cq);
        completion.status().map(|()| completion.operation()).map_err(|error| error.syndrome)
    }

    #[track_caller]
    fn register(&mut self, fast: &mut FastRegion, piece: Piece<'_>) -> RemoteAddress {
        let place = self.owner.register(0, fast, piece).unwrap();
        assert_eq!(self.finish(), Ok(Operation::Register));
        place
    }

    #[track_caller]
    fn invalidate(&mut self, fast: &mut FastRegion) {
        self.owner.invalidate(0, fast).unwrap();
        assert_eq!(self.finish(), Ok(Operation::Invalidate));
    }

    fn write(&mut self, place: RemoteAddress, bytes: &[u8]) -> Result<(), Syndrome> {
        self.peer.post(SendRequest::inline(0, bytes).write_to(place)).unwrap();
        self.rig.next(&mut self.peer_cq).status().map_err(|error| error.syndrome)
    }
}

#[track_caller]
fn assert_refused(rig: &Rig, place: RemoteAddress) {
    assert_eq!(Pair::new(rig).write(place, b"!"), Err(Syndrome::RemoteAccess));
}

#[test]
fn a_key_gives_exactly_its_piece_until_it_is_invalidated() {
    let rig = Rig::new();
    let (mut pair, region, mut fast) =
        (Pair::new(&rig), rig.region(8192), FastRegion::new(rig.pd(), 2).unwrap());
    let place = pair.register(&mut fast, region.piece(4094, 4, WRITE));
    pair.write(place, b"abcd").unwrap();
    assert_refused(&rig, place.offset(4));
    assert_refused(&rig, place.offset(u64::MAX));
    pair.invalidate(&mut fast);
    assert_refused(&rig, place);

    let next = pair.register(&mut fast, region.piece(0, 8192, WRITE));
    assert_refused(&rig, RemoteAddress { key: place.key, ..next });
    pair.invalidate(&mut fast);
    let read_only = pair.register(&mut fast, region.piece(0, 8192, RemoteAccess::READ));
    assert_refused(&rig, read_only);
    pair.invalidate(&mut fast);
    let last = pair.register(&mut fast, region.piece(0, 1, WRITE));
    drop(fast);
    assert_refused(&rig, last);
    assert_eq!(bytes_of(&region), [&[0; 4094][..], b"abcd", &[0; 4094]].concat());
}

#[test]
fn a_peers_send_invalidates() {
    let rig = Rig::new();
    let (mut pair, region, mut fast) =
        (Pair::new(&rig), rig.region(8), FastRegion::new(rig.pd(), 1).unwrap());
    let place = pair.register(&mut fast, region.piece(0, 8, WRITE));
    pair.owner.post_receive(0, &[]).unwrap();
    pair.peer.post(SendRequest::inline(0, &[]).invalidate(place.key).signaled(false)).unwrap();
    let received = rig.next(&mut pair.owner_cq);
    assert_eq!(
        (received.operation(), received.invalidated_key(), received.immediate()),
        (Operation::Receive, Some(place.key), None)
    );
    assert_refused(&rig, place);

    let again = pair.register(&mut fast, region.piece(0, 8, WRITE));
    pair.owner.post_receive(0, &[]).unwrap();
    pair.peer.post(SendRequest::inline(0, &[]).invalidate(place.key)).unwrap();
    assert!(rig.next(&mut pair.peer_cq).status().is_err(), "a stale key invalidated its successor");
    Pair::new(&rig).write(again, b"still").unwrap();
}

#[test]
fn lists_of_1_to_511_pages_work_and_512_are_refused() {
    let rig = Rig::new();
    let (mut pair, region, mut fast) =
        (Pair::new(&rig), rig.region(512 * 4096), FastRegion::new(rig.pd(), 511).unwrap());
    for pages in 1..=511 {
        let place = pair.register(&mut fast, region.piece(0, pages * 4096, WRITE));
        pair.write(place.offset(pages as u64 * 4096 - 1), &[1]).unwrap();
        pair.invalidate(&mut fast);
    }
    let marked: Vec<_> =
        bytes_of(&region).iter().enumerate().filter(|&(_, &byte)| byte != 0).map(|(at, _)| at).collect();
    assert_eq!(marked, (1..=511).map(|pages| pages * 4096 - 1).collect::<Vec<_>>());

    let key = fast.key();
    assert_fails(
        pair.owner.register(0, &mut fast, region.piece(1, 511 * 4096, WRITE)),
        "from 1 to 511, not 512",
    );
    assert_fails(pair.owner.register(0, &mut fast, region.piece(0, 0, WRITE)), "bytes must be from 1");
    assert_fails(pair.owner.register(0, &mut fast, region.piece(512 * 4096, 1, WRITE)), "do not fit");
    assert_fails(pair.peer.register(0, &mut fast, region.piece(0, 1, WRITE)), "without fast registration");
    assert_fails(FastRegion::new(rig.pd(), 512), "from 1 to 511");
    assert_eq!(fast.key(), key);
    rig.assert_empty(&mut pair.owner_cq);
}

#[test]
fn a_failed_post_leaves_the_key_through_the_wrap_of_its_tag() {
    let rig = Rig::new();
    let (mut pair, region, mut fast) =
        (Pair::new(&rig), rig.region(8), FastRegion::new(rig.pd(), 1).unwrap());
    let (index, piece) = (fast.key() >> 8, region.piece(0, 8, WRITE));
    let scratch = Region::with_access(rig.pd(), 8, WRITE).unwrap();
    for _ in 0..260 {
        let key = fast.key();
        // Two requests fill the queue until they are polled.
        (0..2).for_each(|_| pair.owner.post(SendRequest::inline(0, &[]).write_to(scratch.remote())).unwrap());
        assert!(matches!(pair.owner.register(0, &mut fast, piece), Err(Error::Post(PostError::QueueFull))));
        assert_eq!(
            (fast.key(), pair.finish(), pair.finish()),
            (key, Ok(Operation::Write), Ok(Operation::Write))
        );

        let place = pair.register(&mut fast, piece);
        assert_eq!((place.key >> 8, place.key as u8), (index, (key as u8).wrapping_add(1)));
        pair.write(place, b"ok").unwrap();
        pair.invalidate(&mut fast);
    }
}

#[test]
fn registering_twice_or_in_another_domain_fails() {
    let rig = Rig::new();
    let (mut pair, region, mut fast) =
        (Pair::new(&rig), rig.region(8), FastRegion::new(rig.pd(), 1).unwrap());
    pair.register(&mut fast, region.piece(0, 8, WRITE));
    pair.owner.register(0, &mut fast, region.piece(0, 8, WRITE)).unwrap();
    assert_eq!(pair.finish(), Err(Syndrome::Bind));

    let (mut pair, mut foreign) =
        (Pair::new(&rig), FastRegion::new(&rig.device().protection_domain().unwrap(), 1).unwrap());
    pair.owner.register(0, &mut foreign, region.piece(0, 8, WRITE)).unwrap();
    assert_eq!(pair.finish(), Err(Syndrome::Bind));
}

#[test]
fn memory_is_held_until_the_card_confirms_the_invalidation() {
    const LEN: usize = 100_000;
    let rig = Rig::new();
    let (registrar, mut pair) =
        (Registrar::new(rig.pd(), &rig.device().port(1).unwrap()).unwrap(), Pair::new(&rig));
    let (mut fast, idle) = (FastRegion::new(rig.pd(), 1).unwrap(), rig.device().usage().dma_bytes);
    let held = || rig.device().usage().dma_bytes - idle;

    let place = registrar.register(&mut fast, rig.region(LEN).piece(0, 8, WRITE)).unwrap();
    assert!(held() > LEN as u64);
    pair.write(place, b"safe").unwrap();
    registrar.invalidate(&mut fast).unwrap();
    assert_eq!(held(), 0);

    // A request that has not run yet keeps its memory, and its key's number, after the fast region has gone.
    pair.owner.modify(QpState::Drained, &QpAttributes::default()).unwrap();
    rig.expect_event(Event::SendQueueDrained(pair.owner.number()));
    pair.owner.register(0, &mut fast, rig.region(LEN).piece(0, 8, WRITE)).unwrap();
    let regions = rig.device().usage().regions;
    drop(fast);
    assert!(held() > LEN as u64 && rig.device().usage().regions == regions);
    pair.owner.reset().unwrap();
    assert_eq!((held(), rig.device().usage().regions), (0, regions - 1));
}

#[test]
fn one_threads_failure_costs_the_registrars_other_users_nothing() {
    let rig = Rig::new();
    let (registrar, region) =
        (Registrar::new(rig.pd(), &rig.device().port(1).unwrap()).unwrap(), rig.region(8));
    let piece = region.piece(0, 8, WRITE);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let mut fast = FastRegion::new(rig.pd(), 1).unwrap();
                for _ in 0..50 {
                    registrar.register(&mut fast, piece).unwrap();
                    registrar.invalidate(&mut fast).unwrap();
                }
            });
        }
        for _ in 0..10 {
            let mut fast = FastRegion::new(rig.pd(), 1).unwrap();
            registrar.register(&mut fast, piece).unwrap();
            assert_fails(registrar.register(&mut fast, piece), "bind error");
            assert!(fast.is_stale());
            assert_fails(registrar.invalidate(&mut fast), "is stale");
        }
    });
}

#[test]
fn a_registrar_that_cannot_be_rebuilt_fails_its_callers() {
    let rig = Rig::model("");
    let (registrar, region) =
        (Registrar::new(rig.pd(), &rig.device().port(1).unwrap()).unwrap(), rig.region(8));
    let [mut culprit, mut bystander] = [(); 2].map(|()| FastRegion::new(rig.pd(), 1).unwrap());
    registrar.register(&mut culprit, region.piece(0, 8, WRITE)).unwrap();
    rig.card().inject("fail=INIT2RTR_QP".parse().unwrap());
    assert_fails(registrar.register(&mut culprit, region.piece(0, 8, WRITE)), "bind error");
    assert_fails(
        registrar.register(&mut bystander, region.piece(0, 8, WRITE)),
        "the registrar is broken: INIT2RTR_QP",
    );
    assert!(!bystander.is_stale());
}

#[test]
fn a_peer_can_invalidate_only_a_fast_region() {
    let rig = Rig::new();
    for access in [RemoteAccess::empty(), WRITE] {
        let (mut pair, region) = (Pair::new(&rig), Region::with_access(rig.pd(), 8, access).unwrap());
        pair.owner.post_receive(0, &[]).unwrap();
        pair.peer.post(SendRequest::inline(0, &[]).invalidate(region.key())).unwrap();
        assert!(rig.next(&mut pair.peer_cq).status().is_err());

        let mut pair = Pair::new(&rig);
        pair.peer.post_receive(0, &[region.destination(0, 8).unwrap()]).unwrap();
        pair.owner.post(SendRequest::gather(0, &[region.source(0, 8).unwrap()])).unwrap();
        assert_eq!(pair.finish(), Ok(Operation::Send));
    }
}

#[test]
fn a_reused_number_goes_on_from_its_last_tag() {
    let rig = Rig::with(OpenOptions::new().profile(Profile::default().regions(1)));
    let region = rig.region(8);
    for registrations in [0, 1, 255] {
        let (mut pair, mut fast) = (Pair::new(&rig), FastRegion::new(rig.pd(), 1).unwrap());
        for _ in 0..registrations {
            pair.register(&mut fast, region.piece(0, 8, WRITE));
            pair.invalidate(&mut fast);
        }
        let last = fast.key();
        drop((fast, pair));
        let heir = (0..1000).map(|_| rig.region(8).key()).find(|key| key >> 8 == last >> 8).unwrap();
        assert_eq!(heir as u8, (last as u8).wrapping_add(1));
    }
}

#[test]
fn memory_is_held_until_a_request_that_must_come_later_succeeds() {
    let rig = Rig::new();
    let (mut stalled, mut other, mut fast) =
        (Pair::new(&rig), Pair::new(&rig), FastRegion::new(rig.pd(), 1).unwrap());
    let idle = rig.device().usage().dma_bytes;
    stalled.owner.modify(QpState::Drained, &QpAttributes::default()).unwrap();
    rig.expect_event(Event::SendQueueDrained(stalled.owner.number()));
    stalled.owner.register(0, &mut fast, rig.region(8).piece(0, 8, WRITE)).unwrap();
    // This overtakes the registration, on another QP.
    other.invalidate(&mut fast);
    stalled.owner.modify(QpState::ReadyToSend, &QpAttributes::default()).unwrap();
    assert_eq!(stalled.finish(), Ok(Operation::Register));
    [&mut stalled, &mut other].into_iter().for_each(|pair| pair.owner.reset().unwrap());
    assert!(rig.device().usage().dma_bytes > idle);

    Registrar::new(rig.pd(), &rig.device().port(1).unwrap()).unwrap().invalidate(&mut fast).unwrap();
    assert_eq!(rig.device().usage().dma_bytes, idle);
}
