//! CQs, and scripts.

use mlx4_model::layout::context::cqc;
use mlx4_model::layout::queue::{cqe, cqe_opcode, event};
use mlx4_model::layout::wqe::{control, opcode, service};
use mlx4_model::{HostMemory, Segment};

use crate::host::{Host, Memory};
use crate::queues::{Queue, UAR};

fn arm(host: &Host, cq: &Queue, sequence: u64, command: u64) {
    let doorbell = sequence << 60 | command << 56 | u64::from(cq.number) << 32 | u64::from(cq.count);
    host.write(cq.record + 4, &((sequence << 28 | command << 24) as u32 | cq.count).to_be_bytes());
    host.card.bar_write(2, UAR * 4096 + 0x20, &doorbell.to_be_bytes());
    host.run(0);
}

#[test]
fn an_armed_cq_raises_one_event() {
    let mut host = Host::active("");
    let mut cq = host.cq(&[]);
    let (mut qp, mut peer) = host.connect(service::RC, &cq, &[], &[]);
    let events = |host: &Host| host.told(event::COMPLETION).len();
    arm(&host, &cq, 1, 1);
    for (solicited, expected) in [(0, 0), (1, 1), (1, 1)] {
        host.post_receive(&mut peer, &[]);
        host.send(&mut qp, opcode::SEND, &[(control::SOLICITED, solicited)], &[]);
        assert_eq!(events(&host), expected);
    }
    arm(&host, &cq, 1, 2);
    assert_eq!(events(&host), 1, "the last event has not been read");
    arm(&host, &cq, 2, 2);
    assert_eq!(events(&host), 2, "completions are waiting");
    arm(&host, &cq, 3, 2);
    assert_eq!(events(&host), 2, "the last event told of them all");
    assert_eq!(host.outcomes(&mut cq).len(), 6);
}

#[test]
fn moderation_waits_for_a_count_or_a_period() {
    let mut host = Host::active("");
    let mut cq = host.cq(&[(cqc::MAX_COUNT, 3), (cqc::PERIOD, 2000)]);
    let (mut qp, _) = host.connect(service::RC, &cq, &[], &[]);
    arm(&host, &cq, 1, 2);
    for expected in [0, 0, 1] {
        host.send(&mut qp, opcode::NOP, &[], &[]);
        assert_eq!(host.told(event::COMPLETION).len(), expected);
    }
    host.outcomes(&mut cq);
    arm(&host, &cq, 2, 2);
    host.send(&mut qp, opcode::NOP, &[], &[]);
    for expected in [1, 2] {
        host.run(1);
        assert_eq!(host.told(event::COMPLETION).len(), expected);
    }
}

#[test]
fn an_overrun_ends_the_cq_and_its_qp() {
    let mut host = Host::active("");
    let cq = host.cq(&[(cqc::LOG_SIZE, 2)]);
    let (mut qp, _) = host.connect(service::RC, &cq, &[], &[]);
    (0..3).for_each(|_| host.send(&mut qp, opcode::NOP, &[], &[]));
    assert!(host.told(event::CQ_ERROR).is_empty());
    host.send(&mut qp, opcode::NOP, &[], &[]);
    assert_eq!((host.told(event::CQ_ERROR), host.told(event::QP_FATAL)), (vec![cq.number], vec![qp.number]));
}

#[test]
fn a_resize_marks_the_old_ring_and_goes_on_in_the_new() {
    let mut host = Host::active("");
    let mut cq = host.cq(&[]);
    let (mut qp, _) = host.connect(service::RC, &cq, &[], &[]);
    for _ in 0..200 {
        host.outcomes(&mut cq);
        host.send(&mut qp, opcode::NOP, &[], &[]);
    }
    host.send(&mut qp, opcode::NOP, &[], &[]);
    let new = host.queue(4096);
    assert_eq!(host.command("MODIFY_CQ", 0, cq.number, &Host::cq_context(&new, &[(cqc::LOG_SIZE, 1)])), 0x40);
    host.ok("MODIFY_CQ", cq.number, &Host::cq_context(&new, &[]));
    let opcodes = [0; 3].map(|_| cqe::OPCODE.get(&host.poll(&mut cq).unwrap()) as u8);
    assert_eq!(opcodes, [opcode::NOP, opcode::NOP, cqe_opcode::RESIZE]);
    cq.buffer = new.buffer;
    for _ in 0..200 {
        assert_eq!(host.outcomes(&mut cq), []);
        host.send(&mut qp, opcode::NOP, &[], &[]);
        assert_eq!(host.outcomes(&mut cq), [(true, 0)]);
    }
}

#[test]
fn a_command_overtakes_no_old_doorbell_while_the_cards_thread_is_held_up() {
    let mut host = Host::active("clock=real");
    let (mut cq, small) = (host.cq(&[]), host.queue(4096));
    let (mut qp, _) = host.connect(service::RC, &cq, &[], &[]);
    let context = Host::cq_context(&small, &[(cqc::LOG_SIZE, 1)]);
    let mailbox = host.alloc(4096);
    host.write(mailbox, &context);
    for _ in 0..100 {
        // A script keeps the thread out, as a busy host may.
        let script = host.card.script();
        (0..2).for_each(|_| host.send(&mut qp, opcode::NOP, &[], &[]));
        host.run(1);
        drop(script);
        host.post("MODIFY_CQ", cq.number, mailbox, &[]);
        assert_eq!(host.wait(), Some(0x40), "it shrank below the sends' completions");
        assert_eq!(host.outcomes(&mut cq), [(true, 0); 2]);
    }
}

#[test]
fn a_script_plays_the_transport() {
    let mut host = Host::active("doorbells=memory");
    let doorbells = Memory::new(1 << 20);
    host.card.set_doorbell_memory(doorbells.clone());
    let (mut cq, region) = (host.cq(&[]), host.region(0x1000, &[]));
    let mut srq = host.srq(&cq, &[]);
    let (mut qp, target) = host.connect(service::XRC, &cq, &[], &[]);
    (0..2).for_each(|_| host.post_srq(&mut srq, &region.entry(8, 64)));
    let segments = [&0x8000_0002_u32.to_be_bytes()[..], b"hi..........", &region.entry(8, 64)].concat();
    host.write_wqe(&mut qp, opcode::SEND, &[(control::SRQN, 0x77)], &segments);
    doorbells.write(UAR as usize * 4096 + 0x14, &(qp.number << 8).to_be_bytes());
    host.run(10);

    let mut script = host.card.script();
    let segment = Segment { address: region.start + 8, lkey: region.key, len: 64 };
    assert_eq!(script.deliver(target.number, srq.number, 64), Ok(segment));
    assert_eq!(script.posted(srq.number), Ok(1));
    assert!(script.deliver(qp.number, srq.number, 1).is_err(), "an initiator is in no domain");
    assert!(script.deliver(target.number, srq.number, 65).is_err());
    assert_eq!([0; 2].map(|_| script.take_doorbell(qp.number)), [Ok(true), Ok(false)]);
    let wqe = script.take_send(qp.number).unwrap().unwrap();
    assert_eq!(
        (wqe.srqn, wqe.signalled, wqe.gather, wqe.inline),
        (0x77, true, vec![segment], b"hi".to_vec())
    );
    assert_eq!(script.take_send(qp.number), Ok(None));
    script.write_cqe(cq.number, [0x81; 32]).unwrap();
    assert_eq!(host.outcomes(&mut cq), [(false, 0), (true, 0), (false, 0)]);
    assert_eq!((script.producer_index(cq.number), script.consumer_index(cq.number)), (Ok(3), Ok(3)));
}
