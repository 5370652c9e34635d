//! What each message holds and where it goes, as functions of its number, so that nothing is remembered.

use super::Shape;

impl Shape {
    pub(super) fn sender_of(&self, message: u32) -> usize {
        (message % self.senders) as usize
    }

    /// Each round visits every SRQ once, and starts one further on, so that every sender meets every SRQ.
    pub(super) fn srq_of(&self, message: u32) -> usize {
        (message % self.srqs + message / self.srqs) as usize % self.srqs as usize
    }
}

/// Fills `bytes` so that no two messages, and no two places in one, look alike.
pub(super) fn fill(message: u32, bytes: &mut [u8]) {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    for (chunk, place) in bytes.chunks_mut(8).zip(1..) {
        let word = (u64::from(message) << 32 | place).wrapping_mul(GOLDEN_RATIO);
        chunk.copy_from_slice(&(word ^ word >> 32).to_be_bytes()[..chunk.len()]);
    }
}
