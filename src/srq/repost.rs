//! Posting an owned buffer again when its ticket is dropped, on whatever thread that happens.
//!
//! The SRQ's holder posts with no lock and no atomic read-modify-write, and that must stay so. So the two sides use
//! Dekker's exclusion, with all of its cost on the rare one. The holder only sets `is_posting` and then reads
//! `is_wanted`. A dropper sets `is_wanted`, has the kernel put a fence into every running thread, and then reads
//! `is_posting`. If the holder is posting, the dropper leaves the buffer for it to pick up on its way out.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, compiler_fence};
use std::sync::{Arc, LazyLock, Mutex};

use rustix::thread::{MembarrierCommand, membarrier};

use super::wqe::{Appender, WqeList};
use crate::sync::lock;

/// An srqn is reused, and another device has the same ones. An id is never used twice.
static NEXT_ID: AtomicU64 = AtomicU64::new(0);
/// By id. A ticket holds no reference to its SRQ, whose count would cost two atomic operations for each message.
static LISTS: Mutex<BTreeMap<u64, Arc<Shared>>> = Mutex::new(BTreeMap::new());
/// Where the kernel refuses, `is_wanted` stays set, and so the holder always takes the lock.
static CAN_FENCE_OTHERS: LazyLock<bool> =
    LazyLock::new(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());

pub(super) fn new_id() -> u64 {
    NEXT_ID.fetch_add(1, Relaxed)
}

/// The flags share a cache line with all that a post needs.
#[repr(C, align(64))]
struct Shared {
    is_posting: AtomicBool,
    /// Changes only under the lock of `dropped`.
    is_wanted: AtomicBool,
    list: UnsafeCell<WqeList>,
    /// The slots that wait to be posted.
    dropped: Mutex<Vec<u32>>,
    srq_id: u64,
}

// SAFETY: `list` is reached only by the holder while it has set `is_posting` and seen no dropper at work, and under the
// lock of `dropped` by a dropper that has seen `is_posting` clear or by the holder.
unsafe impl Sync for Shared {}

impl Shared {
    /// # Safety
    /// The caller holds the lock of `dropped`, and no [`Appender`] of this list is in use.
    unsafe fn post_dropped(&self, dropped: &mut Vec<u32>) {
        // SAFETY: the caller has the list to itself.
        let mut appender = unsafe { &mut *self.list.get() }.appender();
        dropped.drain(..).for_each(|slot| _ = appender.post_owned(self.srq_id, slot));
        appender.announce();
    }

    /// For the holder, after each change of `is_posting`.
    ///
    /// # Safety
    /// The holder has no [`Appender`] in use.
    #[inline(always)]
    unsafe fn meet_droppers(&self) {
        // A dropper's system call makes this a full fence.
        compiler_fence(SeqCst);
        if self.is_wanted.load(Relaxed) {
            // SAFETY: as the caller says.
            unsafe { self.take_over() }
        }
    }

    /// # Safety
    /// As for [`Shared::meet_droppers`].
    #[cold]
    #[inline(never)]
    unsafe fn take_over(&self) {
        let mut dropped = lock(&self.dropped);
        // SAFETY: droppers use the list only under this lock.
        unsafe { self.post_dropped(&mut dropped) };
        self.is_wanted.store(!*CAN_FENCE_OTHERS, Relaxed);
    }
}

/// Posts the buffer of a ticket that was never spent, unless its SRQ has gone.
#[cold]
#[inline(never)]
pub(crate) fn repost_dropped(srq_id: u64, slot: u32) {
    let Some(shared) = lock(&LISTS).get(&srq_id).cloned() else { return };
    let mut dropped = lock(&shared.dropped);
    dropped.push(slot);
    // The flag stays set until the holder next posts, so a run of drops needs one system call.
    if !shared.is_wanted.swap(true, SeqCst) && membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        shared.is_wanted.store(false, Relaxed);
    } else if !shared.is_posting.load(Acquire) {
        // SAFETY: the holder is not posting, and before it does it will see `is_wanted` and wait for the lock.
        unsafe { shared.post_dropped(&mut dropped) };
    }
}

/// The holder's end of an owned SRQ's WQEs.
pub(super) struct OwnedList(Arc<Shared>);

impl OwnedList {
    pub(super) fn new(srq_id: u64, list: WqeList) -> Self {
        let (is_posting, is_wanted) = (false.into(), (!*CAN_FENCE_OTHERS).into());
        let shared =
            Arc::new(Shared { is_posting, is_wanted, list: list.into(), dropped: Mutex::default(), srq_id });
        lock(&LISTS).insert(srq_id, shared.clone());
        Self(shared)
    }

    /// Of the cache line that a post needs.
    pub(super) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    #[inline(always)]
    pub(super) fn start_posting(&mut self) -> Posting<'_> {
        let shared = &*self.0;
        shared.is_posting.store(true, Relaxed);
        // SAFETY: `&mut self` shows that the holder has no appender. From then on, droppers see `is_posting`.
        let list = unsafe {
            shared.meet_droppers();
            &mut *shared.list.get()
        };
        Posting { appender: list.appender(), _end: EndOfPosting(shared) }
    }
}

impl Drop for OwnedList {
    fn drop(&mut self) {
        lock(&LISTS).remove(&self.0.srq_id);
    }
}

/// The holder's turn at the list.
pub(super) struct Posting<'a> {
    appender: Appender<'a>,
    _end: EndOfPosting<'a>,
}

impl Posting<'_> {
    #[inline(always)]
    pub(super) fn post(&mut self, srq_id: u64, slot: u32) -> bool {
        self.appender.post_owned(srq_id, slot)
    }

    #[inline(always)]
    pub(super) fn announce(&mut self) {
        self.appender.announce();
    }

    #[inline(always)]
    pub(super) fn proof_against_leaks(&mut self) {
        self.appender.proof_against_leaks();
    }
}

struct EndOfPosting<'a>(&'a Shared);

impl Drop for EndOfPosting<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.is_posting.store(false, Release);
        // SAFETY: the appender goes with this.
        unsafe { self.0.meet_droppers() };
    }
}
