//! Memory windows.

use mlx4_vfio::*;

use crate::rig::{Rig, assert_fails, bytes_of};

/// A QP that binds windows, and its peer, which uses them.
struct Pair<'a> {
    rig: &'a Rig,
    qp: RcQp,
    peer: RcQp,
    cq: CompletionQueue,
}

impl<'a> Pair<'a> {
    fn new(rig: &'a Rig) -> Self {
        let cq = rig.cq(16);
        let [mut qp, mut peer] = [(); 2]
            .map(|()| RcQp::new(rig.pd(), &cq, Receives::own(&cq, 4), SendQueueConfig::new(4)).unwrap());
        qp.connect(&rig.to(&peer).remote_access(RemoteAccess::all())).unwrap();
        peer.connect(&rig.to(&qp)).unwrap();
        Self { rig, qp, peer, cq }
    }

    fn outcome(&mut self) -> Result<Operation, Syndrome> {
        let completion = self.rig.next(&mut self.cq);
        completion.status().map(|()| completion.operation()).map_err(|error| error.syndrome)
    }

    fn run(&mut self, request: SendRequest<'_>) -> Result<Operation, Syndrome> {
        self.peer.post(request).unwrap();
        self.outcome()
    }

    fn bind(&mut self, window: &mut MemoryWindow, part: std::ops::Range<usize>) -> RemoteAddress {
        let remote = self.qp.bind(0, window, part, RemoteAccess::WRITE).unwrap();
        assert_eq!(self.outcome(), Ok(Operation::Bind));
        remote
    }

    fn can_write(&mut self, to: RemoteAddress) -> bool {
        let outcome = self.run(SendRequest::inline(0, b"four").write_to(to));
        assert!(matches!(outcome, Ok(Operation::Write) | Err(Syndrome::RemoteAccess)), "{outcome:?}");
        outcome.is_ok()
    }
}

#[test]
fn a_window_of_type_1_serves_every_qp_until_its_next_bind() {
    let rig = Rig::new();
    let (region, mut binder) = (Region::for_windows(rig.pd(), 16).unwrap(), Pair::new(&rig));
    let mut window = MemoryWindow::new(rig.pd(), &region, WindowType::One).unwrap();
    let can_write = |to| Pair::new(&rig).can_write(to);
    let first = binder.bind(&mut window, 4..8);
    assert_eq!([first, first.offset(1), region.remote()].map(can_write), [true, false, false]);
    let second = binder.bind(&mut window, 12..16);
    assert_eq!([first, second].map(can_write), [false, true]);
    assert_eq!(bytes_of(&region), b"\0\0\0\0four\0\0\0\0four");

    assert_fails(binder.qp.bind(0, &mut window, 12..17, RemoteAccess::WRITE), "do not fit");
    assert_eq!(window.key(), second.key);
    // The window keeps its region, which the card would not give back.
    drop(region);
    assert!(can_write(second));
    let empty = binder.bind(&mut window, 12..12);
    assert_eq!([second, empty].map(can_write), [false, false]);
}

#[test]
fn a_window_of_type_2_serves_its_own_qp_until_either_end_invalidates_it() {
    let rig = Rig::new();
    let region = Region::for_windows(rig.pd(), 16).unwrap();
    let mut window = MemoryWindow::new(rig.pd(), &region, WindowType::Two).unwrap();
    for from_afar in [false, true] {
        let mut own = Pair::new(&rig);
        let remote = own.bind(&mut window, 0..4);
        assert!(own.can_write(remote) && !Pair::new(&rig).can_write(remote));
        if from_afar {
            own.qp.post_receive(0, &[]).unwrap();
            assert_eq!(
                own.run(SendRequest::inline(0, &[]).invalidate(remote.key).signaled(false)),
                Ok(Operation::Receive)
            );
        } else {
            own.qp.post(SendRequest::local_invalidate(0, remote.key)).unwrap();
            assert_eq!(own.outcome(), Ok(Operation::Invalidate));
        }
        assert!(!own.can_write(remote));
    }

    let mut own = Pair::new(&rig);
    own.bind(&mut window, 0..4);
    own.qp.bind(0, &mut window, 4..8, RemoteAccess::WRITE).unwrap();
    assert_eq!(own.outcome(), Err(Syndrome::Bind));
}

#[test]
fn a_window_needs_a_region_that_was_made_for_it_in_its_domain() {
    let rig = Rig::new();
    let other = rig.device().protection_domain().unwrap();
    for region in [rig.region(8), Region::for_windows(&other, 8).unwrap()] {
        assert_fails(MemoryWindow::new(rig.pd(), &region, WindowType::One), "for_windows");
    }
}
