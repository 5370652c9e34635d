//! Ring indices and entries that no test of the whole driver could reach in time.

use std::sync::Arc;

use super::completion::{Completion, Outcome};
use super::cqe::{Entry, RECEIVE, RECEIVE_IMMEDIATE};
use super::poll::{Consumer, queue_of};
use crate::Locator;
use crate::dma::{Dma, DoorbellRecord, ENTRY_BYTES, EntryRing, IovaSpace};
use crate::error::BadCompletion;
use crate::ids::Qpn;
use crate::wq::{Attachments, Queue, Taken, Unpolled};

const ENTRIES: u32 = 8;

/// Plays the card: entry `n` from `start` is a receive of QP `n`.
fn consumer_with_six_entries(start: u32, stride: usize) -> Consumer {
    let platform = "model:clock=virtual".parse::<Locator>().unwrap().open().unwrap();
    let iovas = Arc::new(IovaSpace::new(&*platform).unwrap());
    let dma = Dma::new(platform.into(), iovas);
    let (memory, record) =
        (dma.allocate(ENTRIES as usize * stride).unwrap(), DoorbellRecord::alone(&dma).unwrap());
    let ring = EntryRing::new(memory.clone(), ENTRIES, stride, 0);
    for n in 0..ENTRIES {
        // The last two are leftovers of the lap before.
        let index = start.wrapping_add(n).wrapping_sub(if n < 6 { 0 } else { ENTRIES });
        let mut entry = [0; ENTRY_BYTES];
        entry[3] = n as u8;
        entry[31] = RECEIVE | if index & ENTRIES == 0 { 0 } else { 0x80 };
        memory.write((index % ENTRIES + 1) as usize * stride - ENTRY_BYTES, &entry);
    }
    let attachments = Attachments::new(0, Unpolled::new(ring.clone(), queue_of), record.clone(), false);
    let mut consumer = Consumer::new(ring, record, Arc::new(attachments));
    consumer.consume_up_to(start);
    consumer
}

/// Existing drivers compare indices by signed subtraction.
#[test]
fn survivors_keep_their_order_across_every_wrap() {
    let wraps = [ENTRIES, 2 * ENTRIES, 1 << 24, 1 << 31, 0];
    for (wrap, before, stride) in
        wraps.into_iter().flat_map(|w| (0..7).flat_map(move |b| [(w, b, 32), (w, b, 64)]))
    {
        let start = u32::wrapping_sub(wrap, before);
        let mut consumer = consumer_with_six_entries(start, stride);
        for qpn in [1, 4, 5] {
            consumer.attachments.detach(Queue::Receiver(Qpn::from_word(qpn)), None, 0, None);
        }
        // No QP is attached, so each survivor is an error that names it.
        let left: Vec<_> = std::iter::from_fn(|| consumer.poll(|| false).err()).collect();
        let expected = [0, 2, 3].map(|qpn| BadCompletion::UnknownQp { cqn: 0, qpn });
        assert_eq!((&left[..], consumer.index), (&expected[..], start.wrapping_add(6)), "from {start:#x}");
    }
}

#[test]
fn a_datagrams_pkey_index_gives_way_to_immediate_data() {
    let pkey_index = |opcode| {
        let mut cqe = [0; ENTRY_BYTES];
        (cqe[7], cqe[31]) = (0x85, opcode);
        let completion =
            Completion::new(Entry::parse(&cqe), Taken::request(0), None, Outcome::ReceivedDatagram);
        completion.source().unwrap().pkey_index
    };
    assert_eq!([RECEIVE, RECEIVE_IMMEDIATE].map(pkey_index), [5, 0]);
}
