//! Taking a departed queue's entries out of the ring, without disturbing any other.

use super::cqe::Entry;
use crate::dma::EntryRing;

/// Removes the entries that `discard` picks from the `count` that start at index `start`, and says how many.
/// `discard` gets each entry's distance from `start`.
///
/// The card may be appending, so the gaps close from the other side: older entries move up, and the
/// consumer then skips as many as were removed.
pub(super) fn clean(
    ring: &mut EntryRing,
    start: u32,
    count: u32,
    discard: impl Fn(u32, &Entry) -> bool,
) -> u32 {
    let mut removed = 0;
    for position in (0..count).rev() {
        let index = start.wrapping_add(position);
        if Entry::read(ring, index).is_some_and(|entry| discard(position, &entry)) {
            removed += 1;
        } else if removed > 0 {
            ring.move_entry(index, index.wrapping_add(removed));
        }
    }
    removed
}
