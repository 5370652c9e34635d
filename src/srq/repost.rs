//! Posting an owned buffer again when its ticket is dropped, on whatever thread that happens.
//!
//! The SRQ's holder posts with no lock and no atomic read-modify-write, and that must stay so. So the two sides use
//! Dekker's exclusion, with all of its cost on the rare one. The holder only sets `holder` and then reads `accepts`.
//! A dropper clears `accepts`, has the host put a fence into every running thread, and then reads `holder`. It waits for
//! a single post to end. A batch can last, so there it leaves the buffer for the holder to pick up on its way out.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64, compiler_fence};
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

/// The id of no SRQ.
const NO_SRQ: u64 = 0;

pub(super) fn new_id() -> u64 {
    NEXT_ID.fetch_add(BufferId::SLOTS, Relaxed)
}

/// The flags share a cache line with all that a post needs.
#[repr(C, align(64))]
struct Shared {
    /// `srq_id`, until a dropper wants the list. So one comparison tells the holder that a ticket is this SRQ's, and that it
    /// may go on. It changes only under the lock of `dropped`.
    accepts: AtomicU64,
    holder: AtomicU8,
    list: UnsafeCell<WqeList>,
    /// The slots of the buffers that wait to be posted.
    dropped: Mutex<Vec<u16>>,
    srq_id: u64,
    platform: Arc<dyn Platform>,
    /// Where the host cannot, `accepts` stays clear, and so the holder always takes the lock.
    can_fence: bool,
}

// SAFETY: `list` is reached only by the holder while it has set `holder` and seen no dropper at work, and under the
// lock of `dropped` by a dropper that has seen `holder` idle or by the holder.
unsafe impl Sync for Shared {}

/// # Safety
/// `slot` must be that of one of the list's own buffers.
#[inline(always)]
unsafe fn append(appender: &mut Appender<'_>, slot: u16) {
    // SAFETY: as the caller says.
    appender.append(|slots| unsafe { slots.post_owned(slot) });
}

impl Shared {
    /// # Safety
    /// The caller has the list to itself for as long as it uses the result.
    #[inline(always)]
    unsafe fn appender(&self) -> Appender<'_> {
        // SAFETY: as the caller says.
        unsafe { &mut *self.list.get() }.appender_of_one_sge()
    }

    /// # Safety
    /// The caller holds the lock of `dropped`, and no [`Appender`] of this list is in use.
    unsafe fn post_dropped(&self, dropped: &mut Vec<u16>) {
        // SAFETY: as the caller says.
        let mut appender = unsafe { self.appender() };
        // SAFETY: each came here by its SRQ's id.
        dropped.drain(..).for_each(|slot| unsafe { append(&mut appender, slot) });
        appender.announce();
    }

    /// Tells droppers what the holder does from now on, and gives `accepts`.
    #[inline(always)]
    fn declare(&self, activity: u8) -> u64 {
        self.holder.store(activity, Release);
        // A dropper's system call makes this a full fence.
        compiler_fence(SeqCst);
        self.accepts.load(Relaxed)
    }

    /// Declares an activity, and takes over from any droppers that are at work. Gives `srq_id`, mostly without a second
    /// cache line.
    ///
    /// # Safety
    /// Only for the holder, while it has no [`Appender`] in use.
    #[inline(always)]
    unsafe fn enter(&self, activity: u8) -> u64 {
        let accepts = self.declare(activity);
        if accepts != NO_SRQ {
            return accepts;
        }
        // SAFETY: as the caller says.
        unsafe { self.take_over(activity, None) };
        self.srq_id
    }

    /// Posts what droppers have left, and then `buffer` if that is this SRQ's. Says whether it is.
    ///
    /// # Safety
    /// As for [`Shared::enter`].
    #[cold]
    #[inline(never)]
    unsafe fn take_over(&self, activity: u8, buffer: Option<BufferId>) -> bool {
        // A dropper that has the lock may be waiting for this.
        self.holder.store(IDLE, Release);
        let (mut dropped, slot) =
            (lock(&self.dropped), buffer.and_then(|buffer| buffer.slot_in(self.srq_id)));
        dropped.extend(slot);
        // SAFETY: droppers use the list only under this lock.
        unsafe { self.post_dropped(&mut dropped) };
        self.holder.store(activity, Relaxed);
        if self.can_fence {
            self.accepts.store(self.srq_id, Relaxed);
        }
        slot.is_some()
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
    dropped.push(buffer.slot());
    // It stays clear until the holder next posts, so a run of drops needs one system call.
    if shared.accepts.swap(NO_SRQ, SeqCst) != NO_SRQ && !shared.platform.fence_threads() {
        return shared.accepts.store(shared.srq_id, Relaxed);
    }
    let settled = || Ok(Some(shared.holder.load(Acquire)).filter(|&activity| activity != POSTING_ONE));
    if let Ok(Some(IDLE)) = shared.platform.wait(PATIENCE, settled) {
        // SAFETY: the holder is not posting, and before it does it will see `accepts` clear and wait for the lock.
        unsafe { shared.post_dropped(&mut dropped) };
    }
}

/// The holder's end of an owned SRQ's WQEs.
pub(super) struct OwnedList(Arc<Shared>);

impl OwnedList {
    pub(super) fn new(srq_id: u64, list: WqeList, platform: Arc<dyn Platform>) -> Self {
        let can_fence = platform.fence_threads();
        let accepts = if can_fence { srq_id } else { NO_SRQ }.into();
        let (holder, list, dropped) = (IDLE.into(), list.into(), Mutex::default());
        let shared = Arc::new(Shared { accepts, holder, list, dropped, srq_id, platform, can_fence });
        lock(&LISTS).insert(srq_id, shared.clone());
        Self(shared)
    }

    /// Of the cache line that a post needs.
    pub(super) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Says whether the buffer is this SRQ's.
    #[inline(always)]
    pub(super) fn post(&mut self, buffer: BufferId) -> bool {
        let shared = &*self.0;
        let Some(slot) = buffer.slot_in(shared.declare(POSTING_ONE)) else {
            // SAFETY: `&mut self` shows that the holder has no appender.
            return unsafe { shared.take_over(IDLE, Some(buffer)) };
        };
        // SAFETY: as above. Droppers keep off the list now, and the buffer has this SRQ's id.
        unsafe {
            let mut appender = shared.appender();
            append(&mut appender, slot);
            appender.announce();
        }
        shared.holder.store(IDLE, Release);
        true
    }

    #[inline(always)]
    pub(super) fn batch(&mut self) -> Batch<'_> {
        let shared = &*self.0;
        // SAFETY: `&mut self` shows that the holder has no appender. From then on, droppers keep off the list.
        unsafe {
            let srq_id = shared.enter(IN_BATCH);
            Batch { appender: shared.appender(), shared, srq_id }
        }
    }
}

impl Drop for OwnedList {
    fn drop(&mut self) {
        lock(&LISTS).remove(&self.0.srq_id);
    }
}

/// Posts that the card is told of when this is dropped, or by the next post if it is leaked.
pub(super) struct Batch<'a> {
    appender: Appender<'a>,
    shared: &'a Shared,
    srq_id: u64,
}

impl Batch<'_> {
    #[inline(always)]
    pub(super) fn post(&mut self, buffer: BufferId) -> bool {
        let Some(slot) = buffer.slot_in(self.srq_id) else { return false };
        // SAFETY: it has this SRQ's id.
        unsafe { append(&mut self.appender, slot) };
        self.appender.save_position();
        true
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
