//! Messages, and the ways in which they fail on a card.

use mlx4_model::layout::context::{mcg, mpt, path, qpc, srqc};
use mlx4_model::layout::queue::{cqe, event, syndrome};
use mlx4_model::layout::wqe::{
    atomic, control, datagram, fast_register, invalidate, opcode, remote, service,
};

use crate::host::{HCR, Host, build};
use crate::queues::{Changes, PD, Region, UAR, of_path};

const SEND_OK: (bool, u8) = (true, 0);
const RECEIVE_OK: (bool, u8) = (false, 0);

fn far(region: Region, offset: u64) -> Vec<u8> {
    build(remote::SIZE, &[(remote::ADDRESS, region.start + offset), (remote::RKEY, region.key.into())])
}

fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u8(..)).collect()
}

#[test]
fn xrc_delivers_each_message_once_and_in_order_through_loss() {
    let mut host = Host::active("loss=10,seed=7");
    let (mut cq, region) = (host.cq(&[]), host.region(0x4000, &[]));
    let mut srqs = [host.srq(&cq, &[]), host.srq(&cq, &[])];
    let (mut qp, target) = host.connect(service::XRC, &cq, &[], &[]);
    for n in 0..400 {
        let (srq, message) = (&mut srqs[n % 2], pattern(n as u64, 12 + 1 + n * 7));
        host.write(region.start, &message[12..]);
        host.post_srq(srq, &region.entry(0x2f00, 0x1000));
        let segments =
            [&0x8000_000c_u32.to_be_bytes(), &message[..12], &region.entry(0, 1 + n as u64 * 7)].concat();
        let fields = [(control::SRQN, srq.number.into()), (control::IMMEDIATE, n as u64)];
        host.send(&mut qp, opcode::SEND_WITH_IMMEDIATE, &fields, &segments);
        host.run(100);
        let entry = host.poll(&mut cq).unwrap();
        let seen = [cqe::QPN, cqe::REMOTE_QPN_OR_SRQN, cqe::IMMEDIATE, cqe::BYTE_COUNT, cqe::WQE_INDEX]
            .map(|f| f.get32(&entry));
        assert_eq!(
            seen,
            [target.number, srq.number, n as u32, message.len() as u32, (1 - srq.count as i32) as u32 % 64]
        );
        assert_eq!(host.read(region.start + 0x2f00, message.len()), message);
        assert_eq!(host.outcomes(&mut cq), [SEND_OK]);
    }
}

#[test]
fn a_connection_that_is_wrong_fails_as_on_a_card() {
    let exceeded = [(true, syndrome::RETRIES_EXCEEDED)];
    let cases: [(Changes, &[_]); 6] = [
        (&[], &[RECEIVE_OK, SEND_OK]),
        (&[(of_path(path::REMOTE_LID), 9)], &exceeded),
        (&[(qpc::REMOTE_QPN, 0x99)], &exceeded),
        (&[(qpc::SEND_PSN, 5)], &exceeded),
        (&[(of_path(path::PKEY_INDEX), 1)], &exceeded),
        (&[(qpc::MTU, 2)], &[(true, syndrome::REMOTE_INVALID_REQUEST), (false, syndrome::FLUSHED)]),
    ];
    for (changes, expected) in cases {
        let mut host = Host::active("");
        let (mut cq, region) = (host.cq(&[]), host.region(0x1000, &[]));
        let (mut qp, mut peer) = host.connect(service::RC, &cq, changes, &[]);
        host.post_receive(&mut peer, &region.entry(0, 600));
        host.send(&mut qp, opcode::SEND, &[], &region.entry(0, 600));
        host.run(100);
        let mut outcomes = host.outcomes(&mut cq);
        outcomes.sort_by_key(|&(_, syndrome)| std::cmp::Reverse(syndrome));
        assert_eq!(outcomes, expected, "{changes:?}");
    }
}

#[test]
fn an_empty_srq_is_waited_for_but_not_for_ever() {
    let mut host = Host::active("");
    let (mut cq, region) = (host.cq(&[]), host.region(0x1000, &[]));
    let mut srq = host.srq(&cq, &[]);
    let (mut qp, _) = host.connect(service::XRC, &cq, &[], &[]);
    let to = [(control::SRQN, srq.number.into())];
    (0..3).for_each(|_| host.send(&mut qp, opcode::SEND, &to, &[]));
    assert_eq!(host.outcomes(&mut cq), []);
    host.post_srq(&mut srq, &region.entry(0, 1));
    host.run(10);
    let failed = [(true, syndrome::RNR_RETRIES_EXCEEDED), (true, syndrome::FLUSHED)];
    assert_eq!(host.outcomes(&mut cq), [[RECEIVE_OK, SEND_OK], failed].concat());
}

#[test]
fn an_srq_of_another_domain_ends_both_qps() {
    let mut host = Host::active("");
    let (mut cq, region) = (host.cq(&[]), host.region(0x1000, &[]));
    let mut srq = host.srq(&cq, &[(srqc::XRCD, 6)]);
    host.post_srq(&mut srq, &region.entry(0, 1));
    let (mut qp, target) = host.connect(service::XRC, &cq, &[], &[]);
    host.send(&mut qp, opcode::SEND, &[(control::SRQN, srq.number.into())], &[]);
    assert_eq!(host.outcomes(&mut cq), [(true, syndrome::REMOTE_INVALID_REQUEST)]);
    assert_eq!(host.told(event::QP_INVALID_REQUEST), [target.number]);
    assert_eq!([host.state(&qp), host.state(&target)], [6, 6]);
}

#[test]
fn loopback_needs_an_active_port_unless_it_is_forced_and_allowed() {
    for (options, force, arrives) in [
        ("manager=on", 0, true),
        ("cable=off", 1, false),
        ("cable=off,loopback=forced", 0, false),
        ("cable=off,loopback=forced", 1, true),
    ] {
        let mut host = Host::new(options);
        host.open();
        host.start_ports();
        let (mut cq, mut qp) = (host.cq(&[]), host.qp_buffer());
        let own = [
            (qpc::REMOTE_QPN, qp.number.into()),
            (of_path(path::REMOTE_LID), 0x11),
            (of_path(path::FORCE_LOOPBACK), force),
        ];
        host.bring_up(&qp, &cq, &own);
        host.send(&mut qp, opcode::WRITE, &[], &[0; 16]);
        host.run(100);
        assert_eq!(
            host.outcomes(&mut cq),
            [(true, if arrives { 0 } else { syndrome::RETRIES_EXCEEDED })],
            "{options}"
        );
    }
}

#[test]
fn writes_reads_and_atomics_survive_loss() {
    let mut host = Host::active("loss=5,seed=3");
    let (mut cq, region) = (host.cq(&[]), host.region(0x2_0000, &[]));
    let (mut qp, _) = host.connect(service::RC, &cq, &[], &[]);
    for round in 0..40 {
        let message = pattern(round, 0x7001);
        host.write(region.start, &message);
        host.send(&mut qp, opcode::WRITE, &[], &[far(region, 0x8000), region.entry(0, 0x7001)].concat());
        host.send(
            &mut qp,
            opcode::READ,
            &[],
            &[far(region, 0x8000), region.entry(0x1_0000, 0x7001)].concat(),
        );
        let add = build(atomic::SIZE, &[(atomic::SWAP_OR_ADD, 3)]);
        host.send(
            &mut qp,
            opcode::FETCH_ADD,
            &[],
            &[far(region, 0x1_f000), add, region.entry(0x1_f008, 8)].concat(),
        );
        host.run(500);
        assert_eq!(host.outcomes(&mut cq), [SEND_OK; 3]);
        assert_eq!(host.read(region.start + 0x1_0000, 0x7001), message);
        assert_eq!(
            host.read(region.start + 0x1_f000, 16),
            [3 * round + 3, 3 * round].map(u64::to_ne_bytes).concat()
        );
    }
}

#[test]
fn a_wrong_key_right_bound_or_domain_changes_no_memory() {
    let cases: [(Changes, u32, u64); 4] =
        [(&[], 1, 0), (&[(mpt::REMOTE_WRITE, 0)], 0, 0), (&[], 0, 0xff9), (&[(mpt::PD, PD + 1)], 0, 0)];
    for (changes, tag, offset) in cases {
        let mut host = Host::active("");
        let (mut cq, source, region) = (host.cq(&[]), host.region(0x1000, &[]), host.region(0x1000, changes));
        let (mut qp, peer) = host.connect(service::RC, &cq, &[], &[]);
        host.write(source.start, &[1; 8]);
        let target = far(Region { key: region.key ^ tag, ..region }, offset);
        host.send(&mut qp, opcode::WRITE, &[], &[target, source.entry(0, 8)].concat());
        assert_eq!(host.outcomes(&mut cq), [(true, syndrome::REMOTE_ACCESS)]);
        assert_eq!(host.told(event::QP_ACCESS_ERROR), [peer.number]);
        assert_eq!(host.read(region.start, 0x1000), [0; 0x1000]);
    }
}

#[test]
fn a_fast_registered_key_works_until_it_is_invalidated() {
    let mut host = Host::active("");
    let (mut cq, memory) = (host.cq(&[]), host.region(0x2000, &[]));
    let flags =
        [mpt::FAST_REGISTER, mpt::REMOTE_ACCESS, mpt::INVALIDATE, mpt::REMOTE_INVALIDATE, mpt::MTT_COUNT];
    let fast = Region {
        start: 0x5000,
        ..host.region(0x1000, &[&flags.map(|f| (f, 1))[..], &[(mpt::STATUS, 3)]].concat())
    };
    let (mut qp, mut peer) = host.connect(service::RC, &cq, &[], &[]);
    let register = |list: u64| {
        use fast_register::*;
        let rights = [(REMOTE_WRITE, 1), (LOG_PAGE_SIZE, 12), (LENGTH, 0x1000)];
        build(SIZE, &[rights, [(KEY, fast.key.into()), (PAGE_LIST, list), (START, fast.start)]].concat())
    };
    host.write(memory.start, &((memory.start + 0x1000) | 1).to_be_bytes());
    let write = [far(fast, 0), memory.entry(0, 8)].concat();
    host.send(&mut qp, opcode::FAST_REGISTER, &[], &register(memory.start));
    host.send(&mut qp, opcode::WRITE, &[], &write);
    assert_eq!(host.read(memory.start + 0x1000, 8), host.read(memory.start, 8));
    host.send(
        &mut qp,
        opcode::LOCAL_INVALIDATE,
        &[],
        &build(invalidate::SIZE, &[(invalidate::KEY, fast.key.into())]),
    );
    host.send(&mut qp, opcode::FAST_REGISTER, &[], &register(memory.start));
    assert_eq!(host.outcomes(&mut cq), [SEND_OK; 4]);
    host.post_receive(&mut peer, &[]);
    host.send(&mut qp, opcode::SEND_WITH_INVALIDATE, &[(control::IMMEDIATE, fast.key.into())], &[]);
    host.send(&mut qp, opcode::WRITE, &[], &write);
    assert_eq!(host.outcomes(&mut cq), [RECEIVE_OK, SEND_OK, (true, syndrome::REMOTE_ACCESS)]);

    let (mut qp, _) = host.connect(service::RC, &cq, &[], &[]);
    host.send(&mut qp, opcode::FAST_REGISTER, &[], &register(memory.start + 8));
    host.broke("page-list", Some("page_list"));
}

#[test]
fn a_qp_drains_resumes_and_flushes() {
    let mut host = Host::active("");
    let (mut cq, region) = (host.cq(&[]), host.region(0x1000, &[]));
    let (mut qp, mut peer) = host.connect(service::RC, &cq, &[(qpc::RNR_RETRY, 7)], &[]);
    host.send(&mut qp, opcode::SEND, &[], &[]);
    assert_eq!(host.immediate("RTS2SQD_QP", 0, qp.number | 1 << 31, 0), 0);
    host.send(&mut qp, opcode::SEND, &[], &[]);
    assert_eq!(host.state(&qp), 7);
    (0..3).for_each(|_| host.post_receive(&mut peer, &region.entry(0, 8)));
    host.run(10);
    assert_eq!((host.state(&qp), host.told(event::SQ_DRAINED)), (5, vec![qp.number]));
    assert_eq!(host.outcomes(&mut cq), [RECEIVE_OK, SEND_OK]);
    host.ok("SQD2RTS_QP", qp.number, &[]);
    assert_eq!(host.outcomes(&mut cq), [RECEIVE_OK, SEND_OK]);
    host.ok("2ERR_QP", peer.number, &[]);
    host.post_receive(&mut peer, &region.entry(0, 8));
    host.run(10);
    assert_eq!(host.outcomes(&mut cq), [(false, syndrome::FLUSHED); 2]);
}

#[test]
fn an_srq_tells_of_its_limit_and_a_qp_of_its_last_wqe() {
    let mut host = Host::active("");
    let (cq, region) = (host.cq(&[]), host.region(0x1000, &[]));
    let mut srq = host.srq(&cq, &[(srqc::CQN, 0), (srqc::XRCD, 4)]);
    let shared = [(qpc::USES_SRQ, 1), (qpc::NO_CREDITS, 1), (qpc::SRQN, srq.number.into())];
    let (mut qp, peer) = host.connect(service::UC, &cq, &[], &shared);
    (0..4).for_each(|_| host.post_srq(&mut srq, &region.entry(0, 8)));
    assert_eq!(host.immediate("ARM_SRQ", 0, srq.number, 3), 0);
    for events in [0, 1, 1] {
        host.send(&mut qp, opcode::SEND, &[], &[]);
        assert_eq!(host.told(event::SRQ_LIMIT).len(), events);
    }
    host.ok("2ERR_QP", peer.number, &[]);
    assert_eq!(host.told(event::LAST_WQE), [peer.number]);
    assert_eq!(srqc::WQE_COUNT.get(&host.ok("QUERY_SRQ", srq.number, &[])), 1);
}

#[test]
fn a_datagram_reaches_a_group_with_its_grh_unless_its_qkey_is_wrong() {
    let mut host = Host::active("");
    let (mut cq, region) = (host.cq(&[]), host.region(0x1000, &[]));
    let (mut qp, mut peer) = host.connect(service::UD, &cq, &[], &[(qpc::QKEY, 7)]);
    let gid = [0xff; 16];
    host.ok("MGID_HASH", 0, &gid);
    let mut group = build(0x80, &[(mcg::MEMBER_COUNT, 1)]);
    group[0x10..0x24].copy_from_slice(&[&gid[..], &peer.number.to_be_bytes()].concat());
    let hash = host.register(HCR + 0x10);
    host.ok("WRITE_MCG", hash, &group);
    host.post_receive(&mut peer, &region.entry(0x100, 48));
    host.write(region.start, b"datagram");
    for (qkey, expected) in [(8, &[SEND_OK][..]), (7, &[SEND_OK, RECEIVE_OK])] {
        let to =
            [(datagram::PD, PD), (datagram::GRH, 1), (datagram::REMOTE_LID, 0xc001), (datagram::QKEY, qkey)];
        let mut address = build(datagram::SIZE, &to);
        datagram::REMOTE_GID.set_run(&mut address, &gid);
        host.send(&mut qp, opcode::SEND, &[], &[address, region.entry(0, 8)].concat());
        assert_eq!(host.outcomes(&mut cq), expected);
    }
    assert_eq!(host.read(region.start + 0x100 + 24, 24), [&gid[..], b"datagram"].concat());
}

#[test]
fn blueflame_sends_a_wqe_that_is_also_in_the_ring() {
    let mut host = Host::active("");
    let mut cq = host.cq(&[]);
    let (mut qp, _) = host.connect(service::RC, &cq, &[], &[]);
    for corrupt in [0, 1] {
        let fields = [(control::BLUEFLAME_QPN, qp.number.into()), (control::BLUEFLAME_INDEX, qp.sent.into())];
        let mut wqe = host.write_wqe(&mut qp, opcode::WRITE, &fields, &[0; 16]);
        wqe.resize(64, 0);
        wqe[20] ^= corrupt;
        host.card.bar_write(2, (4 << 20) + UAR * 4096 + 256 * u64::from(corrupt), &wqe);
        host.run(0);
        assert_eq!(host.outcomes(&mut cq), [SEND_OK]);
    }
    host.warned("doorbell", None);
}
