//! Posting an owned buffer again when its ticket is dropped, on whatever thread that happens.
//!
//! The SRQ's holder posts with no lock and no atomic read-modify-write, and that must stay so. So the two sides use
//! Dekker's exclusion, with all of its cost on the rare one. The holder only sets `holder` and then reads `is_wanted`.
//! A dropper sets `is_wanted`, has the host put a fence into every running thread, and then reads `holder`. It waits for
//! a single post to end. A batch can last, so there it leaves the buffer for the holder to pick up on its way out.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, compiler_fence};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::wqe::{Appender, WqeList};
use crate::platform::Platform;
use crate::sync::lock;
use crate::wq::BufferId;

/// An srqn is reused, and another device has the same ones. An id is never used twice.
static NEXT_ID: AtomicU64 = AtomicU64::new(BufferId::SLOTS);
/// By id. A ticket holds no reference to its SRQ, whose count would cost two atomic operations for each message.
static LISTS: Mutex<BTreeMap<u64, Arc<Shared>>> = Mutex::new(BTreeMap::new());

// What the holder is doing.
const IDLE: u8 = 0;
const POSTING_ONE: u8 = 1;
const IN_BATCH: u8 = 2;

pub(super) fn new_id() -> u64 {
    NEXT_ID.fetch_add(BufferId::SLOTS, Relaxed)
}

/// The flags share a cache line with all that a post needs.
#[repr(C, align(64))]
struct Shared {
    holder: AtomicU8,
    /// Changes only under the lock of `dropped`.
    is_wanted: AtomicBool,
    list: UnsafeCell<WqeList>,
    /// The buffers that wait to be posted.
    dropped: Mutex<Vec<BufferId>>,
    srq_id: u64,
    platform: Arc<dyn Platform>,
    /// Where the host cannot, `is_wanted` stays set, and so the holder always takes the lock.
    can_fence: bool,
}

// SAFETY: `list` is reached only by the holder while it has set `holder` and seen no dropper at work, and under the
// lock of `dropped` by a dropper that has seen `holder` idle or by the holder.
unsafe impl Sync for Shared {}

impl Shared {
    /// # Safety
    /// The caller holds the lock of `dropped`, and no [`Appender`] of this list is in use.
    unsafe fn post_dropped(&self, dropped: &mut Vec<BufferId>) {
        // SAFETY: the caller has the list to itself.
        let mut appender = unsafe { &mut *self.list.get() }.appender_of_one_sge();
        dropped.drain(..).for_each(|buffer| _ = appender.post_owned(buffer));
        appender.announce();
    }

    /// Tells droppers what the holder does from now on, and takes over from any that are at work.
    ///
    /// # Safety
    /// Only for the holder, while it has no [`Appender`] in use.
    #[inline(always)]
    unsafe fn enter(&self, activity: u8) {
        self.holder.store(activity, Release);
        // A dropper's system call makes this a full fence.
        compiler_fence(SeqCst);
        if self.is_wanted.load(Relaxed) {
            // SAFETY: as the caller says.
            unsafe { self.take_over(activity) }
        }
    }

    /// # Safety
    /// As for [`Shared::enter`].
    #[cold]
    #[inline(never)]
    unsafe fn take_over(&self, activity: u8) {
        // A dropper that has the lock may be waiting for this.
        self.holder.store(IDLE, Release);
        let mut dropped = lock(&self.dropped);
        // SAFETY: droppers use the list only under this lock.
        unsafe { self.post_dropped(&mut dropped) };
        self.holder.store(activity, Relaxed);
        self.is_wanted.store(!self.can_fence, Relaxed);
    }
}

/// Posts the buffer of a ticket that was never spent, unless its SRQ has gone.
#[cold]
#[inline(never)]
pub(crate) fn repost_dropped(buffer: BufferId) {
    /// A post takes nanoseconds, unless its thread is descheduled. After this, the holder's next post takes the buffer.
    const PATIENCE: Duration = Duration::from_secs(10);
    let Some(shared) = lock(&LISTS).get(&buffer.srq_id()).cloned() else { return };
    let mut dropped = lock(&shared.dropped);
    dropped.push(buffer);
    // The flag stays set until the holder next posts, so a run of drops needs one system call.
    if !shared.is_wanted.swap(true, SeqCst) && !shared.platform.fence_threads() {
        return shared.is_wanted.store(false, Relaxed);
    }
    let settled = || Ok(Some(shared.holder.load(Acquire)).filter(|&activity| activity != POSTING_ONE));
    if let Ok(Some(IDLE)) = shared.platform.wait(PATIENCE, settled) {
        // SAFETY: the holder is not posting, and before it does it will see `is_wanted` and wait for the lock.
        unsafe { shared.post_dropped(&mut dropped) };
    }
}

/// The holder's end of an owned SRQ's WQEs.
pub(super) struct OwnedList(Arc<Shared>);

impl OwnedList {
    pub(super) fn new(srq_id: u64, list: WqeList, platform: Arc<dyn Platform>) -> Self {
        let can_fence = platform.fence_threads();
        let (holder, is_wanted, list, dropped) =
            (IDLE.into(), (!can_fence).into(), list.into(), Mutex::default());
        let shared = Arc::new(Shared { holder, is_wanted, list, dropped, srq_id, platform, can_fence });
        lock(&LISTS).insert(srq_id, shared.clone());
        Self(shared)
    }

    /// Of the cache line that a post needs.
    pub(super) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    #[inline(always)]
    fn start(&mut self, activity: u8) -> (Appender<'_>, &Shared) {
        let shared = &*self.0;
        // SAFETY: `&mut self` shows that the holder has no appender. From then on, droppers keep off the list.
        let list = unsafe {
            shared.enter(activity);
            &mut *shared.list.get()
        };
        (list.appender_of_one_sge(), shared)
    }

    /// Says whether the buffer is this SRQ's.
    #[inline(always)]
    pub(super) fn post(&mut self, buffer: BufferId) -> bool {
        let (mut appender, shared) = self.start(POSTING_ONE);
        let is_ours = appender.post_owned(buffer);
        if is_ours {
            appender.announce();
        }
        shared.holder.store(IDLE, Release);
        is_ours
    }

    #[inline(always)]
    pub(super) fn batch(&mut self) -> Batch<'_> {
        let (mut appender, shared) = self.start(IN_BATCH);
        appender.guard_against_leak();
        Batch { appender, shared }
    }
}

impl Drop for OwnedList {
    fn drop(&mut self) {
        lock(&LISTS).remove(&self.0.srq_id);
    }
}

/// Posts that the card is told of when this is dropped.
pub(super) struct Batch<'a> {
    appender: Appender<'a>,
    shared: &'a Shared,
}

impl Batch<'_> {
    #[inline(always)]
    pub(super) fn post(&mut self, buffer: BufferId) -> bool {
        self.appender.post_owned(buffer)
    }
}

impl Drop for Batch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.appender.announce();
        // SAFETY: the appender is used no more.
        unsafe { self.shared.enter(IDLE) };
    }
}
