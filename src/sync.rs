//! Locks and atomics. What takes them from here is also built on loom's, in `tests/loom`.

pub(crate) use std::sync::Mutex;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};
use std::sync::{MutexGuard, PoisonError};

/// Locks `mutex` even if a holder panicked: handles must still let go of the card while a thread unwinds.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
