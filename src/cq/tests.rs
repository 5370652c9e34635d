//! Ring indices and entries that no test of the whole driver could reach in time.

use super::clean::clean;
use super::completion::{Completion, Outcome};
use super::cqe::{Entry, Flags, RECEIVE, RECEIVE_IMMEDIATE};
use crate::dma::{Dma, ENTRY_BYTES, EntryRing};
use crate::ids::Qpn;
use crate::ledger::Taken;
use crate::platform::Locator;

const ENTRIES: u32 = 8;

/// Plays the card: entry `n` from `start` has QPN `n` and opcode `n`.
fn ring_with_six_entries(start: u32, stride: usize) -> EntryRing {
    let platform = "model:clock=virtual".parse::<Locator>().unwrap().open().unwrap();
    let memory = Dma::new(platform.into()).unwrap().allocate(ENTRIES as usize * stride).unwrap();
    let ring = EntryRing::new(memory.clone(), ENTRIES, stride, 0);
    for n in 0..ENTRIES {
        // The last two are leftovers of the lap before.
        let index = start.wrapping_add(n).wrapping_sub(if n < 6 { 0 } else { ENTRIES });
        let mut entry = [0; ENTRY_BYTES];
        entry[3] = n as u8;
        entry[31] = n as u8 | if index & ENTRIES == 0 { 0 } else { 0x80 };
        memory.write((index % ENTRIES + 1) as usize * stride - ENTRY_BYTES, &entry);
    }
    ring
}

/// Existing drivers compare indices by signed subtraction, and once moved the owner bit with the entry.
#[test]
fn survivors_keep_their_order_and_stay_valid_across_every_wrap() {
    let wraps = [ENTRIES, 2 * ENTRIES, 1 << 24, 1 << 31, 0];
    for (wrap, before, stride) in
        wraps.into_iter().flat_map(|w| (0..7).flat_map(move |b| [(w, b, 32), (w, b, 64)]))
    {
        let start = u32::wrapping_sub(wrap, before);
        let mut ring = ring_with_six_entries(start, stride);
        let removed = clean(&mut ring, start, 6, |_, entry| matches!(entry.qpn.get(), 1 | 4 | 5));
        let left: Vec<_> = (removed..)
            .map(|position| start.wrapping_add(position))
            .map_while(|index| Entry::read(&ring, index).map(|entry| (entry.qpn.get(), entry.flags.opcode())))
            .collect();
        assert_eq!(left, [(0, 0), (2, 2), (3, 3)], "from {start:#x}, stride {stride}");
    }
}

#[test]
fn a_datagrams_pkey_index_gives_way_to_immediate_data() {
    let pkey_index = |opcode| {
        let entry =
            Entry { flags: Flags(opcode), immediate: 0xffff_ff85, ..Entry::flushed(Qpn::MULTICAST, false) };
        let completion =
            Completion { entry, taken: Taken::Token(0), srqn: None, outcome: Outcome::ReceivedDatagram };
        completion.source().unwrap().pkey_index
    };
    assert_eq!([RECEIVE, RECEIVE_IMMEDIATE].map(pkey_index), [5, 0]);
}
