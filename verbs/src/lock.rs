//! The lock of a queue. Threads may share any queue, but most queues only ever see one thread.
//!
//! So the first thread to come gets a bias: it locks with plain stores, and no atomic read-modify-write. A second thread
//! ends that for good, by Dekker's exclusion with `membarrier` as the fence for both. It is then a spin lock, as libmlx4's is.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::thread::{MembarrierCommand, membarrier};

// In place of the thread that has the bias.
const UNUSED: usize = 0;
const SHARED: usize = 1;

/// For what is not on the data path. A holder's panic has been reported, and must not fail every later call.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Differs between any two live threads. A `thread_local!` would cost a shared library a call.
#[inline(always)]
fn this_thread() -> usize {
    let pointer;
    // SAFETY: both only read the thread pointer, which each ABI keeps there.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, nomem, pure, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, pure, preserves_flags));
    }
    pointer
}

#[repr(C)]
pub struct Lock<T> {
    bias: AtomicUsize,
    /// Only the thread that got the bias writes it.
    is_inside: AtomicBool,
    is_held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: one guard exists at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self { bias: UNUSED.into(), is_inside: false.into(), is_held: false.into(), value: value.into() }
    }

    /// Locks if this thread has the bias. It calls nothing.
    #[inline(always)]
    pub fn lock_if_biased(&self) -> Option<Guard<'_, T>> {
        let thread = this_thread();
        if self.bias.load(Relaxed) == thread {
            self.is_inside.store(true, Relaxed);
            // Another thread's system call makes this a full fence.
            compiler_fence(SeqCst);
            if self.bias.load(Relaxed) == thread {
                return Some(Guard { lock: self, flag: &self.is_inside });
            }
            std::hint::cold_path();
            self.is_inside.store(false, Release);
        }
        std::hint::cold_path();
        None
    }

    /// A thread must not lock what it already holds.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        if let Some(guard) = self.lock_if_biased() {
            return guard;
        }
        while self.is_held.swap(true, Acquire) {
            await_clear(&self.is_held);
        }
        if self.bias.load(Relaxed) != SHARED {
            change_bias(&self.bias, &self.is_inside, this_thread());
        }
        Guard { lock: self, flag: &self.is_held }
    }

    /// The value, for a thread whose guard has been [kept](Guard::keep).
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.value.get()
    }
}

/// For the holder of the spin lock. The bias goes only to the first thread, so `is_inside` never has two writers.
#[cold]
fn change_bias(bias: &AtomicUsize, is_inside: &AtomicBool, thread: usize) {
    if bias.load(Relaxed) == UNUSED {
        let can_fence = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        return bias.store(if can_fence { thread } else { SHARED }, Relaxed);
    }
    bias.store(SHARED, SeqCst);
    // Once registered, it fails only if a filter has since forbidden it. A sleep also lets every store arrive.
    if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    await_clear(is_inside);
}

/// The holder may have been descheduled, or be waiting for the firmware.
#[cold]
fn await_clear(flag: &AtomicBool) {
    const SPINS: u32 = 200;
    let mut spins = 0;
    while flag.load(Acquire) {
        spins += u32::from(spins < SPINS);
        if spins < SPINS { std::hint::spin_loop() } else { std::thread::yield_now() }
    }
}

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    flag: &'a AtomicBool,
}

impl<T> Guard<'_, T> {
    /// Holds the lock beyond this call, until `false` is stored in the result with `Release`.
    #[inline(always)]
    pub fn keep(self) -> *const AtomicBool {
        std::mem::ManuallyDrop::new(self).flag
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the one guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the one guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.flag.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_increment_is_lost_while_the_bias_ends() {
        for _ in 0..200 {
            let counter = Lock::new(0_u32);
            let count = || (0..2000).for_each(|_| *std::hint::black_box(&mut *counter.lock()) += 1);
            std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(count))));
            assert_eq!((*counter.lock(), counter.bias.load(Relaxed)), (6000, SHARED));
        }
    }
}
