//! Snapshots, and commands by hand.

use mlx4_vfio::inspect::{Call, Inspector, Snapshot, Subject};
use mlx4_vfio::*;

use crate::bring_up::assert_left_clean;
use crate::rig::{Rig, assert_fails, stepped};

fn numbers(snapshot: &Snapshot, subject: Subject) -> Vec<u32> {
    snapshot.records.iter().filter(|record| record.subject == subject).map(|record| record.number).collect()
}

#[test]
fn a_snapshot_has_the_objects_that_the_card_owns_and_their_rings() {
    let inspector = Inspector::new();
    assert!(inspector.snapshot().is_none());
    let rig = Rig::with(OpenOptions::new().inspector(inspector.clone()));
    let (domain, mut cq) = (rig.domain(), rig.cq(3));
    let srq = domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(1, 64)).unwrap();
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    cq.resize(200).unwrap();
    link.send(srq.number(), b"in the ring");

    let snapshot = inspector.snapshot().unwrap();
    assert!(snapshot.records.iter().all(|record| record.reply.is_ok()), "{snapshot:?}");
    assert_eq!(numbers(&snapshot, Subject::Qp), [link.initiator.number().get(), link.target.number().get()]);
    assert_eq!(
        snapshot.mappings.iter().map(|range| range.end - range.start).sum::<u64>(),
        rig.device().usage().pinned_bytes
    );
    let ring = |subject, number| {
        &snapshot
            .records
            .iter()
            .find(|record| (record.subject, record.number) == (subject, number))
            .unwrap()
            .ring
    };
    assert!(
        ring(Subject::Qp, link.initiator.number().get()).windows(11).any(|bytes| bytes == b"in the ring")
    );
    assert!(ring(Subject::Cq, cq.number()).len() >= 256 * 32, "it is the ring from before the resize");

    drop((link, srq));
    let snapshot = inspector.snapshot().unwrap();
    assert_eq!([numbers(&snapshot, Subject::Qp), numbers(&snapshot, Subject::Srq)], [[0; 0]; 2]);
}

#[test]
fn snapshots_race_safely_with_queues_that_come_and_go() {
    let inspector = Inspector::new();
    let rig = Rig::on(
        "model".parse().unwrap(),
        OpenOptions::new().inspector(inspector.clone()).reset(Reset::Function),
    );
    std::thread::scope(|scope| {
        let churn = scope.spawn(|| (0..300).for_each(|_| drop(rig.cq(1))));
        while !churn.is_finished() {
            assert!(inspector.snapshot().unwrap().records.iter().all(|record| record.reply.is_ok()));
        }
    });
}

#[test]
fn a_failed_bring_up_leaves_its_snapshot() {
    let (locator, inspector) = (stepped("hang=INIT_PORT"), Inspector::new());
    assert_fails(OpenOptions::new().inspector(inspector.clone()).open(&locator), "INIT_PORT");
    let snapshot = inspector.snapshot().unwrap();
    assert_eq!((snapshot.tables.len(), snapshot.error_buffer.len(), snapshot.records.len()), (14, 16, 4));
    let eq = &snapshot.records[0];
    assert!(!eq.ring.is_empty() && eq.reply.as_ref().unwrap_err().contains("INIT_PORT did not finish"));
    assert_left_clean(&locator);
}

#[test]
fn bring_up_stops_after_any_stage() {
    let locator = stepped("");
    for (count, &stage) in (1..).zip(Stage::ALL) {
        let console = OpenOptions::new().boot(&locator, stage).unwrap();
        assert_eq!((console.stages().len(), console.stages()[count - 1].0), (count, stage));
        console.close().unwrap();
        assert_left_clean(&locator);
    }
}

#[test]
fn a_console_that_has_changed_the_cards_state_still_closes() {
    const QUERY_FW: u16 = 0x04;
    const CLOSE_HCA: u16 = 0x08;
    let locator = stepped("");
    let console = OpenOptions::new().boot(&locator, Stage::Ports).unwrap();
    assert_eq!(console.call(&Call::new(QUERY_FW).output_bytes(4)).unwrap().output, [0x06, 0x06, 0, 2]);
    console.call(&Call::new(CLOSE_HCA)).unwrap();
    assert_fails(console.call(&Call::new(0x1000)), "an opcode must be from 0 to 4095");
    assert_fails(console.call(&Call::new(QUERY_FW).output_bytes(4097)), "a mailbox's size");
    console.close().unwrap();
    assert_left_clean(&locator);
}
