//! UC, UD and multicast, and receive queues that are a QP's own.

use mlx4_vfio::*;

use crate::rig::{Rig, assert_fails, bytes_of};

const QKEY: u32 = 0x1122_3344;
const MULTICAST_LID: u16 = 0xc001;

fn group(n: u16) -> Gid {
    Gid(std::net::Ipv6Addr::new(0xff12, 0x401b, 0xffff, 0, 0, 0, 0, n).octets())
}

/// A UD QP whose sends and receives share a CQ, and whose receives share a buffer.
struct Station {
    qp: UdQp,
    cq: CompletionQueue,
    buffer: Region,
}

impl Station {
    fn new(rig: &Rig) -> Self {
        let (cq, buffer) = (rig.cq(63), rig.region(Grh::BYTES + 200));
        let mut qp =
            UdQp::new(rig.pd(), &cq, Receives::own(&cq, 32), SendQueueConfig::new(4).max_inline(200))
                .unwrap();
        qp.connect(&QpAttributes::default().qkey(QKEY)).unwrap();
        (0..32).for_each(|token| {
            qp.post_receive(token, &[buffer.destination(0, buffer.size()).unwrap()]).unwrap()
        });
        Self { qp, cq, buffer }
    }

    fn send(&mut self, to: DatagramAddress<'_>, bytes: &[u8]) {
        self.qp.post(to, SendRequest::inline(99, bytes).signaled(false)).unwrap();
    }

    fn multicast(&mut self, rig: &Rig, gid: Gid) {
        let way =
            AddressHandle::new(rig.pd(), AddressConfig::to(MULTICAST_LID).global_route(GlobalRoute::to(gid)))
                .unwrap();
        self.qp.post(way.qp(Qpn::MULTICAST, QKEY), SendRequest::inline(99, b"to all")).unwrap();
        assert_eq!(rig.tokens(&mut self.cq), [99]);
    }
}

fn way_home(rig: &Rig, route: Option<GlobalRoute>) -> AddressHandle {
    AddressHandle::new(rig.pd(), AddressConfig::to(rig.lid).service_level(3).global_route(route)).unwrap()
}

#[test]
fn a_datagram_says_where_it_came_from() {
    let rig = Rig::new();
    let (mut from, mut to, gid) =
        (Station::new(&rig), Station::new(&rig), rig.device().port(1).unwrap().gid(0).unwrap());
    for (route, len) in [(None, 0), (None, 61), (Some(GlobalRoute::to(gid).hop_limit(9)), 200)] {
        from.send(way_home(&rig, route).qp(to.qp.number(), QKEY), &vec![len as u8; len]);
        let received = rig.next(&mut to.cq);
        let DatagramSource { lid, qpn, service_level, has_grh, .. } = received.source().unwrap();
        assert_eq!((lid, qpn, service_level, has_grh), (rig.lid, from.qp.number(), 3, route.is_some()));
        assert_eq!(received.byte_count() as usize, Grh::BYTES + len);
        assert_eq!(bytes_of(&to.buffer)[Grh::BYTES..][..len], vec![len as u8; len]);
    }
    let grh = Grh::parse(&bytes_of(&to.buffer)).unwrap();
    assert_eq!((grh.source, grh.destination, grh.hop_limit), (gid, gid, 9));
}

#[test]
fn only_a_datagram_that_arrived_has_a_source() {
    let rig = Rig::new();
    let mut station = Station::new(&rig);
    station.qp.flush().unwrap();
    let flushed = rig.next(&mut station.cq);
    assert_eq!((flushed.status().unwrap_err().syndrome, flushed.source()), (Syndrome::Flushed, None));

    let mut cq = rig.cq(3);
    let mut qp = RcQp::new(rig.pd(), &cq, Receives::own(&cq, 1), SendQueueConfig::new(1)).unwrap();
    qp.connect(&rig.to(&qp)).unwrap();
    qp.post_receive(0, &[]).unwrap();
    qp.post(SendRequest::inline(0, &[]).signaled(false)).unwrap();
    assert_eq!(rig.next(&mut cq).source(), None);
}

#[test]
fn a_datagram_with_the_wrong_qkey_is_dropped() {
    let rig = Rig::new();
    let (mut from, mut to, way) = (Station::new(&rig), Station::new(&rig), way_home(&rig, None));
    from.send(way.qp(to.qp.number(), QKEY + 1), b"wrong");
    rig.assert_empty(&mut to.cq);
    from.qp.batch().post(way.qp(to.qp.number(), QKEY), SendRequest::inline(0, &[]).immediate(5)).unwrap();
    assert_eq!(rig.next(&mut to.cq).immediate(), Some(5));
}

#[test]
fn a_failed_datagram_stops_only_the_sends_and_they_can_resume() {
    let rig = Rig::new();
    let (mut station, mut other, way) = (Station::new(&rig), Station::new(&rig), way_home(&rig, None));
    let stale = rig.region(8).source(0, 8).unwrap();
    station.qp.post(way.qp(other.qp.number(), QKEY), SendRequest::gather(0, &[stale])).unwrap();
    assert_eq!(rig.next(&mut station.cq).status().unwrap_err().syndrome, Syndrome::LocalProtection);
    assert_eq!(station.qp.query().unwrap().state, QpState::SendError);
    other.send(way.qp(station.qp.number(), QKEY), &[]);
    assert_eq!(rig.tokens(&mut station.cq), [0]);

    station.qp.modify(QpState::ReadyToSend, &QpAttributes::default()).unwrap();
    station.send(way.qp(other.qp.number(), QKEY), &[]);
    assert_eq!(rig.tokens(&mut other.cq), [0]);
}

#[test]
fn an_address_handle_is_good_only_in_its_domain() {
    let rig = Rig::new();
    let mut station = Station::new(&rig);
    let foreign =
        AddressHandle::new(&rig.device().protection_domain().unwrap(), AddressConfig::to(rig.lid)).unwrap();
    station.send(foreign.qp(station.qp.number(), QKEY), &[]);
    let failed = rig.next(&mut station.cq);
    assert!(failed.token() == 99 && failed.status().is_err());

    assert_fails(AddressHandle::new(rig.pd(), AddressConfig::to(1).port(3)), "port number");
    assert_fails(AddressHandle::new(rig.pd(), AddressConfig::to(0)), "LID");
    let write = SendRequest::inline(0, &[]).write_to(station.buffer.remote());
    assert_eq!(station.qp.post(foreign.qp(station.qp.number(), QKEY), write), Err(PostError::Unsupported));
}

/// The bug of the 2008 XRC patch: a datagram's CQE has its sender's QPN where an XRC receive's has the srqn.
#[test]
fn destroying_srq_n_spares_a_datagram_from_qp_n() {
    let rig = Rig::new();
    let (domain, mut from, mut to) = (rig.domain(), Station::new(&rig), Station::new(&rig));
    let mut srqs = std::iter::repeat_with(|| rig.srq(&domain, &to.cq, 0..1)).take(2048);
    let namesake = srqs.find(|srq| srq.number().get() == from.qp.number().get()).unwrap();
    let way = way_home(&rig, None);
    from.send(way.qp(to.qp.number(), QKEY), b"one");
    rig.link(&domain, SendQueueConfig::new(1)).send(namesake.number(), &[]);
    from.send(way.qp(to.qp.number(), QKEY), b"two");
    rig.settle();
    drop(namesake);
    assert_eq!(rig.tokens(&mut to.cq), [0, 1]);
}

#[test]
fn multicast_reaches_the_attached_qps_and_no_others() {
    let rig = Rig::new();
    let [mut sender, mut first, mut second] = [(); 3].map(|()| Station::new(&rig));
    first.qp.attach(group(1)).unwrap();
    first.qp.attach(group(1)).unwrap();
    second.qp.attach(group(1)).unwrap();
    sender.multicast(&rig, group(2));
    sender.multicast(&rig, group(1));
    assert_eq!((rig.tokens(&mut first.cq), rig.tokens(&mut second.cq)), (vec![0], vec![0]));
    assert_eq!(Grh::parse(&bytes_of(&first.buffer)).unwrap().destination, group(1));

    first.qp.detach(group(1)).unwrap();
    sender.multicast(&rig, group(1));
    assert_eq!((rig.tokens(&mut first.cq), rig.tokens(&mut second.cq)), (vec![], vec![1]));
    assert_fails(first.qp.detach(group(1)), "is not attached");
    assert_fails(first.qp.attach(Gid::default()), "not a multicast GID");
    drop(second);
    sender.multicast(&rig, group(1));
}

#[test]
fn groups_that_share_a_bucket_come_and_go_in_any_order() {
    // Four buckets, and four more places: five groups always fit, and at least two share a chain.
    let rig = Rig::with(OpenOptions::new().profile(Profile::default().multicast_groups(4)));
    let [mut sender, mut member] = [(); 2].map(|()| Station::new(&rig));
    for order in [[0, 1, 2, 3, 4], [4, 2, 0, 3, 1]] {
        (0..5).for_each(|n| member.qp.attach(group(n)).unwrap());
        for (gone, n) in (1..).zip(order) {
            member.qp.detach(group(n)).unwrap();
            (0..5).for_each(|n| sender.multicast(&rig, group(n)));
            assert_eq!(rig.tokens(&mut member.cq).len(), 5 - gone);
        }
    }
    let refusal = (0..9).find_map(|n| member.qp.attach(group(n)).err()).unwrap();
    assert!(refusal.to_string().contains("out of multicast groups"), "{refusal}");
}

#[test]
fn uc_sends_and_writes_and_drops_what_finds_no_receive() {
    let rig = Rig::new();
    let (mut send_cq, mut receive_cq) = (rig.cq(8), rig.cq(8));
    let region = Region::with_access(rig.pd(), 8, RemoteAccess::all()).unwrap();
    let new_qp =
        || UcQp::new(rig.pd(), &send_cq, Receives::own(&receive_cq, 1), SendQueueConfig::new(4)).unwrap();
    let (mut near, mut far) = (new_qp(), new_qp());
    near.connect(&rig.to(&far)).unwrap();
    far.connect(&rig.to(&near).remote_access(RemoteAccess::WRITE)).unwrap();

    near.post(SendRequest::inline(0, b"lost")).unwrap();
    assert_eq!(rig.tokens(&mut send_cq), [0]);
    far.post_receive(7, &[region.destination(0, 4).unwrap()]).unwrap();
    let mut batch = near.batch();
    batch.post(SendRequest::inline(1, b"sent")).unwrap();
    batch.post(SendRequest::inline(2, b"put").write_to(region.remote().offset(4))).unwrap();
    // Nobody tells the sender of a wrong key.
    batch
        .post(
            SendRequest::inline(3, b"bad")
                .write_to(RemoteAddress { key: region.key() ^ 1, ..region.remote() }),
        )
        .unwrap();
    let read = batch.post(SendRequest::read(4, region.remote(), &[region.destination(0, 4).unwrap()]));
    drop(batch);
    assert_eq!((read, rig.tokens(&mut send_cq)), (Err(PostError::Unsupported), vec![1, 2, 3]));
    assert_eq!(rig.next(&mut receive_cq).token(), 7);
    assert_eq!(bytes_of(&region), b"sentput\0");
}

#[test]
fn a_qps_own_receives_scatter_and_complete_in_order() {
    let rig = Rig::new();
    // The receive ring comes first in the QP's buffer only if its stride is the larger.
    for max_buffers in [2, 32] {
        let (mut cq, region) = (rig.cq(15), rig.region(8));
        let mut qp = RcQp::new(
            rig.pd(),
            &cq,
            Receives::own(&cq, ReceiveQueueConfig::new(3).max_buffers(max_buffers)),
            SendQueueConfig::new(12),
        )
        .unwrap();
        let halves = [4, 0].map(|offset| region.destination(offset, 4).unwrap());
        assert_eq!(qp.post_receive(0, &halves), Err(PostError::NotConnected));
        qp.connect(&rig.to(&qp)).unwrap();
        for first in [0, 3, 6] {
            (first..first + 3).for_each(|token| qp.post_receive(token, &halves).unwrap());
            assert_eq!(qp.post_receive(0, &halves), Err(PostError::QueueFull));
            (0..3).for_each(|_| qp.post(SendRequest::inline(0, b"abcdefgh").signaled(false)).unwrap());
            assert_eq!(rig.tokens(&mut cq), [first, first + 1, first + 2]);
        }
        assert_eq!(bytes_of(&region), b"efghabcd");
        assert_fails(qp.post_receive(0, &[halves[0]; 33]), "more buffers");
    }
}

#[test]
fn own_receives_are_flushed_and_then_forgotten_by_a_reset() {
    let rig = Rig::new();
    let mut cq = rig.cq(7);
    let mut qp = RcQp::new(rig.pd(), &cq, Receives::own(&cq, 4), SendQueueConfig::new(1)).unwrap();
    qp.connect(&rig.to(&qp)).unwrap();
    (0..3).for_each(|token| qp.post_receive(token, &[]).unwrap());
    qp.flush().unwrap();
    let flushed = rig.next(&mut cq);
    assert_eq!((flushed.token(), flushed.operation()), (0, Operation::Receive));
    assert_eq!(flushed.status().unwrap_err().syndrome, Syndrome::Flushed);

    rig.settle();
    qp.reset().unwrap();
    qp.connect(&rig.to(&qp)).unwrap();
    qp.post_receive(10, &[]).unwrap();
    qp.post(SendRequest::inline(0, &[]).signaled(false)).unwrap();
    assert_eq!(rig.tokens(&mut cq), [10]);

    let srq = Srq::new(rig.pd(), &cq, SrqConfig::new(1)).unwrap();
    let mut on_srq = RcQp::new(rig.pd(), &cq, &srq, SendQueueConfig::new(1)).unwrap();
    assert_eq!(on_srq.post_receive(0, &[]), Err(PostError::NoReceiveQueue));
}

#[test]
fn dropping_a_qp_spares_anothers_entries_across_the_wrap() {
    for size in [CqeSize::Bytes32, CqeSize::Bytes64] {
        let rig = Rig::with(OpenOptions::new().cqe_size(size));
        let mut cq = rig.cq(15);
        // Ten entries a round, in a ring of sixteen.
        for _ in 0..8 {
            let [mut kept, mut doomed] = [(); 2]
                .map(|()| RcQp::new(rig.pd(), &cq, Receives::own(&cq, 3), SendQueueConfig::new(3)).unwrap());
            rig.connect(&mut kept, &mut doomed);
            for n in 0..5 {
                let (from, to) = if n % 2 == 0 { (&mut kept, &mut doomed) } else { (&mut doomed, &mut kept) };
                to.post_receive(n, &[]).unwrap();
                from.post(SendRequest::inline(n, &[])).unwrap();
                rig.settle();
            }
            drop(doomed);
            assert_eq!(rig.tokens(&mut cq), [0, 1, 2, 3, 4]);
        }
    }
}
