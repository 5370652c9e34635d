//! Ordering between the CPU and the card.
//!
//! On x86-64, loads from write-back memory stay in order and so do stores, so only the compiler needs
//! telling. On aarch64 the card is outside the inner-shareable domain that Rust's fences order.
#![allow(unsafe_code)]

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("DMA barriers and copies exist only for x86-64 and aarch64");

/// Earlier loads finish before any later load or store.
#[inline(always)]
pub(crate) fn after_reads() {
    #[cfg(target_arch = "x86_64")]
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::AcqRel);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier has no operands, and no effect but order.
    unsafe {
        std::arch::asm!("dmb oshld", options(nostack, preserves_flags));
    }
}

/// The card sees earlier stores before any later store.
#[inline(always)]
pub(crate) fn after_writes() {
    #[cfg(target_arch = "x86_64")]
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::AcqRel);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier has no operands, and no effect but order.
    unsafe {
        std::arch::asm!("dmb oshst", options(nostack, preserves_flags));
    }
}

/// Write-combined stores obey no order of their own. This sends out all earlier stores, of whatever kind.
#[inline(always)]
pub(crate) fn around_combined_writes() {
    // SAFETY: a barrier has no operands, and no effect but order.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("sfence", options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("dsb st", options(nostack, preserves_flags));
    }
}
