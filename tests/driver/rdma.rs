//! Writes, reads and atomics, over RC and over XRC.

use mlx4_vfio::*;

use crate::rig::{Link, Rig, assert_fails, bytes_of};

const ALL: RemoteAccess = RemoteAccess::all();

/// A connection of either kind, whose far end has an SRQ of four buffers.
struct Way<'a> {
    rig: &'a Rig,
    ends: Ends<'a>,
    srq: OwnedSrq,
    receive_cq: CompletionQueue,
}

enum Ends<'a> {
    Rc { near: Box<RcQp>, _far: Box<RcQp>, cq: Box<CompletionQueue> },
    Xrc(Box<Link<'a>>),
}

impl<'a> Way<'a> {
    /// `rights` are the far QP's.
    fn new(rig: &'a Rig, xrc: bool, rights: RemoteAccess) -> Self {
        let (receive_cq, config) = (rig.cq(4), OwnedSrqConfig::new(4, 16));
        let sends = SendQueueConfig::new(8).max_buffers(32).max_inline(100);
        if xrc {
            let domain = rig.domain();
            let mut link = rig.unconnected_link(&domain, sends);
            link.target.connect(&rig.to(&link.initiator).remote_access(rights).reads_served(4)).unwrap();
            link.initiator.connect(&rig.to(&link.target).reads_outstanding(4)).unwrap();
            let srq = domain.owned_srq(rig.pd(), &receive_cq, config).unwrap();
            return Self { rig, ends: Ends::Xrc(link.into()), srq, receive_cq };
        }
        let (srq, cq) = (OwnedSrq::new(rig.pd(), &receive_cq, config).unwrap(), rig.cq(16));
        let [mut near, mut far] = [(); 2].map(|()| RcQp::new(rig.pd(), &cq, &srq, sends).unwrap());
        far.connect(&rig.to(&near).remote_access(rights).reads_served(4)).unwrap();
        near.connect(&rig.to(&far).reads_outstanding(4)).unwrap();
        Self { rig, ends: Ends::Rc { near: near.into(), _far: far.into(), cq: cq.into() }, srq, receive_cq }
    }

    fn post(&mut self, request: SendRequest<'_>) -> Result<(), PostError> {
        match &mut self.ends {
            Ends::Rc { near, .. } => near.post(request),
            Ends::Xrc(link) => link.initiator.post(self.srq.number(), request),
        }
    }

    /// Gives the operation and byte count of the request's completion.
    #[track_caller]
    fn run(&mut self, request: SendRequest<'_>) -> Result<(Operation, u32), Syndrome> {
        self.post(request).unwrap();
        let completion = self.rig.next(match &mut self.ends {
            Ends::Rc { cq, .. } => cq,
            Ends::Xrc(link) => &mut link.cq,
        });
        completion
            .status()
            .map(|()| (completion.operation(), completion.byte_count()))
            .map_err(|error| error.syndrome)
    }
}

fn over_both(test: impl Fn(&Rig, &mut Way<'_>)) {
    let rig = Rig::new();
    for xrc in [false, true] {
        test(&rig, &mut Way::new(&rig, xrc, ALL));
    }
}

fn exposed(rig: &Rig, len: usize, access: RemoteAccess) -> Region {
    Region::with_access(rig.pd(), len, access).unwrap()
}

#[test]
fn a_write_changes_only_its_bytes_and_takes_no_receive() {
    over_both(|rig, way| {
        let (local, remote) = (rig.region(5000), exposed(rig, 5200, RemoteAccess::WRITE));
        local.write(0, &[7; 5000]).unwrap();
        let buffers = [local.source(0, 5000).unwrap()];
        assert_eq!(
            way.run(SendRequest::gather(0, &buffers).write_to(remote.remote().offset(3))),
            Ok((Operation::Write, 0))
        );
        way.run(SendRequest::inline(0, &[9; 100]).write_to(remote.remote().offset(5003))).unwrap();
        assert_eq!(bytes_of(&remote), [&[0; 3][..], &[7; 5000], &[9; 100], &[0; 97]].concat());
        rig.assert_empty(&mut way.receive_cq);
    });
}

#[test]
fn a_write_with_immediate_data_takes_a_receive_and_leaves_its_buffer() {
    over_both(|rig, way| {
        let remote = exposed(rig, 40, RemoteAccess::WRITE);
        way.run(SendRequest::inline(0, &[5; 40]).immediate(77).write_to(remote.remote())).unwrap();
        let received = rig.next(&mut way.receive_cq);
        assert_eq!(
            (received.operation(), received.immediate(), received.byte_count()),
            (Operation::ReceiveWrite, Some(77), 40)
        );
        assert_eq!(way.srq.payload(&received.into_ticket().unwrap()).unwrap(), b"");
        assert_eq!(bytes_of(&remote), [5; 40]);
    });
}

#[test]
fn a_read_scatters_the_peers_bytes() {
    over_both(|rig, way| {
        let (local, remote) = (rig.region(6000), exposed(rig, 6000, RemoteAccess::READ));
        let bytes: Vec<_> = (0..6000).map(|n| (n % 253) as u8).collect();
        remote.write(0, &bytes).unwrap();
        let buffers: Vec<_> = (0..30).rev().map(|n| local.destination(n * 200, 200).unwrap()).collect();
        assert_eq!(way.run(SendRequest::read(0, remote.remote(), &buffers)), Ok((Operation::Read, 6000)));
        assert_eq!(bytes_of(&local), bytes.chunks(200).rev().flatten().copied().collect::<Vec<_>>());
    });
}

#[test]
fn atomics_give_the_old_value() {
    over_both(|rig, way| {
        let (local, remote) = (rig.region(8), exposed(rig, 16, RemoteAccess::ATOMIC));
        let (word, old) = (remote.remote().offset(8), local.destination(0, 8).unwrap());
        for (request, operation, before) in [
            (SendRequest::fetch_add(0, word, 0x1ff, old), Operation::FetchAdd, 0u64),
            (SendRequest::compare_swap(0, word, 5, 6, old), Operation::CompareSwap, 0x1ff),
            (SendRequest::compare_swap(0, word, 0x1ff, u64::MAX, old), Operation::CompareSwap, 0x1ff),
            (SendRequest::fetch_add(0, word, 3, old), Operation::FetchAdd, u64::MAX),
        ] {
            assert_eq!(way.run(request), Ok((operation, 8)));
            assert_eq!(bytes_of(&local), before.to_ne_bytes());
        }
        assert_eq!(bytes_of(&remote), [0u64.to_ne_bytes(), 2u64.to_ne_bytes()].concat());
    });
}

#[test]
fn a_fenced_send_carries_what_the_read_before_it_fetched() {
    over_both(|rig, way| {
        let (local, remote) = (rig.region(8), exposed(rig, 8, RemoteAccess::READ));
        remote.write(0, b"fetched!").unwrap();
        way.post(SendRequest::read(0, remote.remote(), &[local.destination(0, 8).unwrap()]).signaled(false))
            .unwrap();
        way.run(SendRequest::gather(0, &[local.source(0, 8).unwrap()]).fenced(true)).unwrap();
        assert_eq!(
            way.srq.payload(&rig.next(&mut way.receive_cq).into_ticket().unwrap()).unwrap(),
            b"fetched!"
        );
    });
}

#[test]
fn only_solicited_messages_wake_a_cq_that_asks_for_them() {
    over_both(|rig, way| {
        way.receive_cq.arm(Notify::Solicited).unwrap();
        way.run(SendRequest::inline(0, &[])).unwrap();
        assert!(!rig.has_fired(&mut way.receive_cq));
        way.run(SendRequest::inline(0, &[]).solicited(true)).unwrap();
        rig.wait(|| rig.has_fired(&mut way.receive_cq).then_some(()));
    });
}

#[test]
fn a_wrong_key_right_bound_or_domain_fails_and_changes_nothing() {
    let rig = Rig::new();
    let (local, open) = (rig.region(8), exposed(&rig, 16, ALL));
    let foreign = Region::with_access(&rig.device().protection_domain().unwrap(), 16, ALL).unwrap();
    let gone = exposed(&rig, 16, ALL).remote();
    let heir = exposed(&rig, 16, ALL);
    assert_ne!(heir.key(), gone.key);

    let old = [local.destination(0, 8).unwrap()];
    let verbs: [(_, &dyn Fn(_) -> _); 5] = [
        (RemoteAccess::READ, &|place| SendRequest::read(0, place, &old)),
        (RemoteAccess::WRITE, &|place| SendRequest::inline(0, &[1; 8]).write_to(place)),
        (RemoteAccess::WRITE, &|place| SendRequest::inline(0, &[1; 8]).write_to(place).immediate(1)),
        (RemoteAccess::ATOMIC, &|place| SendRequest::fetch_add(0, place, 1, old[0])),
        (RemoteAccess::ATOMIC, &|place| SendRequest::compare_swap(0, place, 0, 1, old[0])),
    ];
    for ((right, request), xrc) in verbs.into_iter().flat_map(|verb| [(verb, false), (verb, true)]) {
        let closed = exposed(&rig, 16, ALL - right);
        for (case, place, qp_rights) in [
            ("tag", RemoteAddress { key: open.key() ^ 1, ..open.remote() }, ALL),
            ("dropped region", RemoteAddress { key: gone.key, ..heir.remote() }, ALL),
            ("bound", open.remote().offset(16), ALL),
            ("domain", foreign.remote(), ALL),
            ("region's right", closed.remote(), ALL),
            ("QP's right", open.remote(), ALL - right),
        ] {
            let outcome = Way::new(&rig, xrc, qp_rights).run(request(place));
            // The specification lets a card call an operation that the QP does not allow an invalid request.
            let is_allowed_too = qp_rights != ALL && outcome == Err(Syndrome::RemoteInvalidRequest);
            assert!(
                outcome == Err(Syndrome::RemoteAccess) || is_allowed_too,
                "{right:?}, {case}: {outcome:?}"
            );
        }
        [&open, &foreign, &heir, &closed]
            .into_iter()
            .for_each(|region| assert_eq!(bytes_of(region), [0; 16]));
    }
}

#[test]
fn an_unaligned_atomic_fails() {
    over_both(|rig, way| {
        let (local, remote) = (rig.region(8), exposed(rig, 16, ALL));
        let request =
            SendRequest::fetch_add(0, remote.remote().offset(4), 1, local.destination(0, 8).unwrap());
        assert_eq!(way.run(request), Err(Syndrome::RemoteInvalidRequest));
        assert_eq!(bytes_of(&remote), [0; 16]);
    });
}

#[test]
fn requests_that_cannot_exist_are_refused() {
    over_both(|rig, way| {
        let region = exposed(rig, 16, ALL);
        let (place, small) = (region.remote(), [region.destination(0, 4).unwrap(); 31]);
        for request in [
            SendRequest::read(0, place, &small[..1]).immediate(1),
            SendRequest::read(0, place, &small[..1]).write_to(place),
            SendRequest::inline(0, &[]).write_to(place).invalidate(1),
            SendRequest::inline(0, &[]).invalidate(1).immediate(1),
        ] {
            assert_eq!(way.post(request), Err(PostError::Unsupported));
        }
        assert_eq!(way.post(SendRequest::fetch_add(0, place, 1, small[0])), Err(PostError::AtomicLength));
        assert_fails(way.post(SendRequest::read(0, place, &small)), "limit of 30");
    });
}

#[test]
#[allow(unsafe_code)]
fn the_callers_own_memory_can_be_registered() {
    over_both(|rig, way| {
        let pinned = rig.device().usage().pinned_bytes;
        let mut memory = vec![0u8; 10_000];
        let middle = std::ptr::NonNull::from(&mut memory[1001..9001]);
        // SAFETY: `memory` outlives the region, and is not touched until that has been dropped.
        let region = unsafe { Region::from_raw(rig.pd(), middle, ALL) }.unwrap();
        way.run(SendRequest::inline(0, b"first").write_to(region.remote())).unwrap();
        way.run(SendRequest::inline(0, b"last").write_to(region.remote().offset(7996))).unwrap();
        assert_eq!(
            way.run(SendRequest::inline(0, b"!").write_to(region.remote().offset(8000))),
            Err(Syndrome::RemoteAccess)
        );
        drop(region);
        assert_eq!((&memory[1000..1007], &memory[8996..9002]), (&b"\0first\0"[..], &b"\0last\0"[..]));
        assert_eq!(rig.device().usage().pinned_bytes, pinned);
    });
}
