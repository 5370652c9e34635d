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

/// # Safety
/// `buffer` must be one of the list's own.
#[inline(always)]
unsafe fn append(appender: &mut Appender<'_>, buffer: BufferId) {
    // SAFETY: as the caller says.
    appender.append(|slots| (unsafe { slots.post_owned(buffer) }, true).1);
}

impl Shared {
    /// # Safety
    /// The caller holds the lock of `dropped`, and no [`Appender`] of this list is in use.
    unsafe fn post_dropped(&self, dropped: &mut Vec<BufferId>) {
        // SAFETY: the caller has the list to itself.
        let mut appender = unsafe { &mut *self.list.get() }.appender_of_one_sge();
        // SAFETY: each came here by its SRQ's id.
        dropped.drain(..).for_each(|buffer| unsafe { append(&mut appender, buffer) });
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
pub(super) struct OwnedList {
    shared: Arc<Shared>,
    /// The SRQ whose buffers it takes. That is none while a batch lasts, and so for ever if one is leaked.
    accepts: u64,
}

impl OwnedList {
    pub(super) fn new(srq_id: u64, list: WqeList, platform: Arc<dyn Platform>) -> Self {
        let can_fence = platform.fence_threads();
        let (holder, is_wanted, list, dropped) =
            (IDLE.into(), (!can_fence).into(), list.into(), Mutex::default());
        let shared = Arc::new(Shared { holder, is_wanted, list, dropped, srq_id, platform, can_fence });
        lock(&LISTS).insert(srq_id, shared.clone());
        Self { shared, accepts: srq_id }
    }

    /// Of the cache line that a post needs.
    pub(super) fn address(&self) -> usize {
        Arc::as_ptr(&self.shared).addr()
    }

    /// # Safety
    /// Only for the holder, while it has no other appender.
    #[inline(always)]
    unsafe fn start(shared: &Shared, activity: u8) -> Appender<'_> {
        // SAFETY: as the caller says. From then on, droppers keep off the list.
        unsafe {
            shared.enter(activity);
            (*shared.list.get()).appender_of_one_sge()
        }
    }

    /// Says whether the buffer is this SRQ's.
    #[inline(always)]
    pub(super) fn post(&mut self, buffer: BufferId) -> bool {
        let (shared, is_ours) = (&*self.shared, buffer.srq_id() == self.accepts);
        if is_ours {
            // SAFETY: `&mut self` shows that the holder has no appender, and the buffer has this SRQ's id.
            unsafe {
                let mut appender = Self::start(shared, POSTING_ONE);
                append(&mut appender, buffer);
                appender.announce();
            }
            shared.holder.store(IDLE, Release);
        }
        is_ours
    }

    #[inline(always)]
    pub(super) fn batch(&mut self) -> Batch<'_> {
        let (shared, srq_id) = (&*self.shared, std::mem::take(&mut self.accepts));
        // SAFETY: `&mut self` shows that the holder has no appender.
        let appender = unsafe { Self::start(shared, IN_BATCH) };
        Batch { appender, shared, srq_id, accepts: &mut self.accepts }
    }
}

impl Drop for OwnedList {
    fn drop(&mut self) {
        lock(&LISTS).remove(&self.shared.srq_id);
    }
}

/// Posts that the card is told of when this is dropped.
pub(super) struct Batch<'a> {
    appender: Appender<'a>,
    shared: &'a Shared,
    srq_id: u64,
    accepts: &'a mut u64,
}

impl Batch<'_> {
    #[inline(always)]
    pub(super) fn post(&mut self, buffer: BufferId) -> bool {
        // SAFETY: it has this SRQ's id.
        (buffer.srq_id() == self.srq_id).then(|| unsafe { append(&mut self.appender, buffer) }).is_some()
    }
}

impl Drop for Batch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.appender.announce();
        *self.accepts = self.srq_id;
        // SAFETY: the appender is used no more.
        unsafe { self.shared.enter(IDLE) };
    }
}
