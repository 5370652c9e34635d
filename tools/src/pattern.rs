//! Payloads that can be checked with nothing remembered.

/// Fills `bytes` so that no two messages, and no two places in one, look alike.
pub fn fill(message: u32, bytes: &mut [u8]) {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    for (chunk, place) in bytes.chunks_mut(8).zip(1..) {
        let word = (u64::from(message) << 32 | place).wrapping_mul(GOLDEN_RATIO);
        chunk.copy_from_slice(&(word ^ word >> 32).to_be_bytes()[..chunk.len()]);
    }
}
