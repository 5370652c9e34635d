//! Asking the CPU for a cache line before it is needed.
#![allow(unsafe_code)]

use std::arch::asm;

/// Any address will do: a prefetch never faults.
#[inline(always)]
pub(crate) fn prefetch(address: usize) {
    // SAFETY: the instruction has no effect that a program can observe.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
}
