//! The rules on contexts, rings and doorbells.

use mlx4_model::layout::boot::set_port;
use mlx4_model::layout::context::{QP_CONTEXT, cqc, modify_qp, path, qpc, srqc, write_mtt};
use mlx4_model::layout::queue::syndrome;
use mlx4_model::layout::wqe::{control, opcode, service};

use crate::host::{Host, build};
use crate::queues::{Queue, SLOTS, STRIDE, UAR, of_path};

#[test]
fn a_context_is_checked_field_by_field() {
    let mut host = Host::active("");
    let cq = host.cq(&[]);
    let srq = host.queue(4096);
    for (field, value, rule) in [
        (srqc::LOG_STRIDE, 0, "field-range"),
        (srqc::CQN, 0x1ff, "object-missing"),
        (srqc::MTT_ADDRESS, 0x8, "mtt-entry"),
        (srqc::MTT_ADDRESS, 0x4000, "mtt-entry"),
        (srqc::DOORBELL_RECORD, srq.record + 2, "doorbell-record"),
        (srqc::DOORBELL_RECORD, 0x1000, "dma-unmapped"),
    ] {
        assert_ne!(
            host.command("SW2HW_SRQ", 0, srq.number, &Host::srq_context(&srq, &cq, &[(field, value)])),
            0
        );
        host.broke(rule, Some(&field.name()));
    }
    host.command("SW2HW_SRQ", 0, 0x3f, &Host::srq_context(&srq, &cq, &[(srqc::SRQN, 0x3f)]));
    host.broke("object-number", None);
    assert_eq!(host.card.census().srqs, 0);
}

#[test]
fn what_ipxe_gives_a_card_earns_only_a_warning() {
    let mut host = Host::active("");
    let mut cq = host.cq(&[]);
    for (field, value) in [(qpc::PD, 0x12_3456), (qpc::QPN, 0), (qpc::LOG_MAX_MESSAGE, 31)] {
        let (mut qp, mut peer) = host.connect(service::RC, &cq, &[(field, value)], &[]);
        host.warned("field-range", Some(&field.name()));
        host.post_receive(&mut peer, &[]);
        host.send(&mut qp, opcode::SEND, &[], &[]);
        assert_eq!(host.outcomes(&mut cq), [(false, 0), (true, 0)]);
    }
    for (limit, size) in [
        (set_port::SET_PKEY_TABLE_SIZE, set_port::PKEY_TABLE_SIZE),
        (set_port::SET_GID_TABLE_SIZE, set_port::GID_TABLE_SIZE),
    ] {
        host.ok("SET_PORT", 1, &build(set_port::SIZE, &[(limit, 1), (size, 1)]));
        host.warned("not-modelled", Some(&limit.name()));
    }
}

#[test]
fn stray_bits_earn_only_a_warning() {
    let mut host = Host::active("");
    let mut cq = host.queue(4096);
    let mut context = Host::cq_context(&cq, &[]);
    context[4] = 1;
    host.ok("SW2HW_CQ", cq.number, &context);
    host.warned("reserved-bits", None);
    let (mut qp, _) = host.connect(service::RC, &cq, &[], &[]);
    host.send(&mut qp, opcode::NOP, &[(control::COMPLETION, 1)], &[]);
    host.warned("wqe-format", Some("completion"));
    assert_eq!(host.outcomes(&mut cq), [(true, 0)]);
    let last = host.card.violations().pop().unwrap().to_string();
    assert!(last.starts_with(&format!("warning: wqe-format: QP {:#x}", qp.number)), "{last}");
}

#[test]
fn write_mtt_takes_a_byte_offset() {
    let mut host = Host::active("");
    let entry = 0x1234_5001_u64.to_be_bytes();
    host.ok("WRITE_MTT", 1, &[build(0x10, &[(write_mtt::FIRST, 0x400)]), entry.to_vec()].concat());
    assert_eq!(host.read(host.tables + 0x400, 8), entry);
}

#[test]
fn objects_go_in_the_reverse_order_of_their_making() {
    let mut host = Host::active("");
    let cq = host.cq(&[]);
    let srq = host.srq(&cq, &[]);
    assert_eq!(host.command("SW2HW_CQ", 0, cq.number, &Host::cq_context(&cq, &[])), 0x09);
    host.broke("object-state", None);
    host.command("HW2SW_CQ", 1, cq.number, &[]);
    host.broke("object-in-use", None);
    host.immediate("UNMAP_ICM", 0, 1, (1 << 30) + 0x4000);
    host.broke("icm-unmap", None);
    assert_eq!(srqc::CQN.get32(&host.ok("HW2SW_SRQ", srq.number, &[])), cq.number);
    host.ok("HW2SW_CQ", cq.number, &[]);
    assert_eq!((host.card.census().srqs, host.card.census().cqs), (0, 0));
}

#[test]
fn rings_that_look_full_earn_a_warning() {
    let mut host = Host::active("");
    let zeroed = host.queue(3 * 4096);
    host.command("SW2HW_CQ", 1, zeroed.number, &Host::cq_context(&zeroed, &[]));
    host.warned("ring-ownership", None);
    let cq = host.cq(&[]);
    host.modify("RST2INIT_QP", &Queue { number: 0x48, ..zeroed }, &cq, &[]);
    host.warned("ring-ownership", None);
    let qp = host.qp_buffer();
    host.modify("RST2INIT_QP", &qp, &cq, &[(qpc::LOG_SQ_SIZE, 4)]);
    host.warned("send-headroom", Some("log_sq_size"));
    host.command("2RST_QP", 2, qp.number, &[]);
    host.write(qp.buffer + 64, &[0; 4]);
    host.modify("RST2INIT_QP", &qp, &cq, &[]);
    host.warned("ring-ownership", None);
}

#[test]
fn a_qp_changes_state_only_as_the_table_allows() {
    let mut host = Host::active("");
    let (cq, qp) = (host.cq(&[]), host.qp_buffer());
    host.modify("RST2INIT_QP", &Queue { number: 0x100, ..qp }, &cq, &[]);
    host.broke("icm-unbacked", Some("cmpt_base"));
    for (name, op_modifier) in [("2RST_QP", 2), ("2ERR_QP", 0)] {
        assert_eq!(host.command(name, op_modifier, qp.number, &[]), 0x09);
        host.broke("qp-transition", None);
    }
    assert_eq!(host.modify("RST2INIT_QP", &qp, &cq, &[]), 0);
    host.modify("RTR2RTS_QP", &qp, &cq, &[]);
    host.broke("qp-transition", None);
    host.command("INIT2INIT_QP", 0, qp.number, &build(modify_qp::SIZE, &[(modify_qp::OPTIONAL, 1 << 12)]));
    host.warned("qp-optional-mask", Some("optional"));
    host.modify("INIT2RTR_QP", &qp, &cq, &[(qpc::MTU, 6)]);
    host.broke("field-range", Some("mtu"));
    host.command("QUERY_QP", 0, qp.number | 1 << 23, &[]);
    host.broke("object-number", None);
    host.ring(&qp);
    host.broke("doorbell", None);

    // A field counts only at its own transition, or with its bit of the mask.
    let late = [(qpc::PD, 9), (of_path(path::PKEY_INDEX), 3), (qpc::REMOTE_QPN, 0x77)];
    assert_eq!(host.modify("INIT2RTR_QP", &qp, &cq, &late), 0);
    let context = host.ok("QUERY_QP", qp.number, &[]);
    assert_eq!(late.map(|(field, _)| field.at(QP_CONTEXT).get(&context)), [4, 0, 0x77]);
}

#[test]
fn doorbells_must_name_their_own_page_and_a_possible_index() {
    let mut host = Host::active("");
    let cq = host.cq(&[]);
    let (qp, _) = host.connect(service::RC, &cq, &[], &[]);
    host.card.bar_write(2, (UAR + 1) * 4096 + 0x14, &(qp.number << 8).to_be_bytes());
    host.broke("doorbell", Some(&cqc::UAR.name()));
    let arm = |sequence: u64, index: u64| {
        (sequence << 60 | 2 << 56 | u64::from(cq.number) << 32 | index).to_be_bytes()
    };
    host.write(cq.record + 4, &[0x12, 0, 0, 0]);
    host.card.bar_write(2, UAR * 4096 + 0x20, &arm(0, 0));
    host.broke("doorbell", None);
    host.card.bar_write(2, UAR * 4096 + 0x20, &arm(1, 5));
    host.broke("consumer-index", None);
    host.write(cq.record + 4, &[0; 4]);
    host.card.bar_write(2, UAR * 4096 + 0x20, &arm(1, 0));
    host.warned("doorbell-record", None);
}

#[test]
fn malformed_wqes_fail_and_are_named() {
    let crossing = [&0x8000_0030_u32.to_be_bytes()[..], &[0; 60]].concat();
    for (changes, segments, field) in [
        (&[(control::SIZE_16, 9)][..], &[][..], "size_16"),
        (&[(control::OPCODE, 0x1d)], &[], "opcode"),
        (&[], &crossing, "byte_count"),
    ] {
        let mut host = Host::active("");
        let mut cq = host.cq(&[]);
        let (mut qp, _) = host.connect(service::RC, &cq, &[], &[]);
        host.send(&mut qp, opcode::SEND, changes, segments);
        host.broke("wqe-format", Some(field));
        assert_eq!(host.outcomes(&mut cq), [(true, syndrome::LOCAL_OPERATION)]);
    }
}

#[test]
fn a_block_that_is_not_stamped_is_read_too_early() {
    let mut host = Host::active("");
    let mut cq = host.cq(&[]);
    let (mut qp, _) = host.connect(service::RC, &cq, &[], &[]);
    for n in 0..=SLOTS {
        host.write_wqe(&mut qp, opcode::NOP, &[], &[n as u8; 64]);
        host.ring(&qp);
        host.run(0);
        assert_eq!(host.outcomes(&mut cq), [(true, 0)]);
    }
    host.warned("stale-prefetch", None);
}

#[test]
fn a_block_must_get_its_first_dword_last() {
    for (order, is_stale) in [([4..16, 0..4], false), ([0..4, 4..16], true)] {
        let mut host = Host::active("");
        let mut cq = host.cq(&[]);
        let (mut qp, _) = host.connect(service::RC, &cq, &[], &[]);
        for part in order {
            host.write(qp.buffer + 64 + part.start, &vec![1; part.count()]);
            host.card.script().read_ahead(qp.number).unwrap();
        }
        host.send(&mut qp, opcode::NOP, &[], &[1; 64]);
        assert_eq!(host.outcomes(&mut cq), [(true, 0)]);
        if is_stale {
            host.warned("stale-prefetch", None);
        }
    }
}

#[test]
fn an_eager_card_needs_only_the_first_doorbell() {
    let mut host = Host::on(mlx4_model::Card::new(&"prefetch=eager".parse().unwrap()));
    host.open();
    let mut cq = host.cq(&[]);
    let (mut qp, _) = host.connect(service::RC, &cq, &[], &[]);
    host.ring(&qp);
    for _ in 0..3 {
        host.write_wqe(&mut qp, opcode::NOP, &[], &[]);
        assert!((0..10_000).inspect(|_| host.run(1)).any(|_| host.poll(&mut cq).is_some()));
    }
}

#[test]
fn the_send_ring_needs_its_spare_slots() {
    let spare = 2048 / STRIDE as u32 + 1;
    for posted in [SLOTS - spare, SLOTS - spare + 1] {
        let mut host = Host::active("");
        let mut cq = host.cq(&[]);
        let (mut qp, _) = host.connect(service::RC, &cq, &[], &[]);
        (0..posted).for_each(|_| drop(host.write_wqe(&mut qp, opcode::NOP, &[], &[])));
        host.ring(&qp);
        host.run(0);
        assert_eq!(host.outcomes(&mut cq).len(), posted as usize);
        if posted > SLOTS - spare {
            host.warned("send-headroom", None);
        }
    }
}

#[test]
fn an_srq_needs_a_possible_count_a_good_link_and_a_domain_of_its_own() {
    for (count, changes, rule, field) in [
        (SLOTS, &[][..], "receive-count", "doorbell_record"),
        (1, &[], "srq-link", "next"),
        (1, &[(srqc::CQN, 0)], "xrc-domain", "xrcd"),
    ] {
        let mut host = Host::active("");
        let mut cq = host.cq(&[]);
        let srq = host.srq(&cq, changes);
        let (mut qp, _) = host.connect(service::XRC, &cq, &[], &[]);
        host.write(srq.record, &count.to_be_bytes());
        host.send(&mut qp, opcode::SEND, &[(control::SRQN, srq.number.into())], &[]);
        host.broke(rule, Some(field));
        assert_eq!(host.outcomes(&mut cq), [(true, syndrome::REMOTE_OPERATION)]);
    }
}

#[test]
fn the_manual_explains_every_rule() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/model.md")).unwrap();
    for rule in mlx4_model::RULES {
        assert!(manual.contains(&format!("| `{}` |", rule.name)), "{}", rule.name);
    }
}
