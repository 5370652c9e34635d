//! The objects that a program holds, by the addresses that it knows them by.
//!
//! Calls that are not on the data path look their objects up here. So one that has been destroyed, is of another kind,
//! or belongs to the parent of a forked process is an error, and no crash.

use std::any::Any;
use std::mem::{MaybeUninit, offset_of};
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::errno::{EBUSY, EINVAL, Result, require};
use crate::lock::lock;

/// In the order in which closing a context destroys them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u64)]
pub enum Tag {
    /// Any value will do that memory is unlikely to hold.
    Qp = 0x6d6c_7800,
    Srq,
    Mw,
    Mr,
    Ah,
    Cq,
    Channel,
    Xrcd,
    Pd,
    Context,
}

pub trait Kind: Send + Sync + 'static {
    const TAG: Tag;
    /// How far into the public structure a program's pointer points.
    const OFFSET: usize = 0;
    type Public: Send + Sync;
    /// For the data path. It lies just before the pointer by which a program finds our functions, so its end shares that cache line.
    type Hot: Send + Sync;
}

#[repr(C, align(64))]
pub struct Object<T: Kind> {
    pub hot: T::Hot,
    /// Just before the program's pointer, for the data path to check.
    tag: Tag,
    pub public: T::Public,
    inner: T,
    /// The address of its context. A context has none.
    pub context: usize,
    /// The objects that need it.
    users: AtomicUsize,
    /// Its events that the program has not acknowledged, and whether it is being destroyed.
    unacknowledged: Mutex<(u32, bool)>,
    acknowledged: Condvar,
}

impl<T: Kind> Deref for Object<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: Kind> Object<T> {
    pub fn address(&self) -> usize {
        // The program reaches only `public`, but the data path goes from there to the whole.
        std::ptr::from_ref(self).expose_provenance() + offset_of!(Self, public) + T::OFFSET
    }

    /// Counts an event that the program is about to get, unless the object is being destroyed.
    pub fn begin_event(&self) -> bool {
        let (count, is_dying) = &mut *lock(&self.unacknowledged);
        *count = count.wrapping_add((!*is_dying).into());
        !*is_dying
    }

    pub fn acknowledge(&self, events: u32) {
        let (count, _) = &mut *lock(&self.unacknowledged);
        *count = count.saturating_sub(events);
        self.acknowledged.notify_all();
    }

    /// libibverbs waits for ever, since another thread may be handling an event that names the object.
    fn await_acknowledgements(&self) -> Result<()> {
        const PATIENCE: Duration = Duration::from_secs(10);
        let waited =
            self.acknowledged
                .wait_timeout_while(lock(&self.unacknowledged), PATIENCE, |(count, _)| *count > 0);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.1 = state.0 == 0;
        require(state.1, EBUSY)
    }
}

/// One object's need of another, which cannot be destroyed meanwhile.
pub struct Held<T: Kind>(Arc<Object<T>>);

impl<T: Kind> Held<T> {
    /// The object at `address`, which must be of `context`.
    pub fn new(context: usize, address: usize) -> Result<Self> {
        let object = find::<T>(address)?;
        require(object.context == context, EINVAL).map(|()| Self::of(object))
    }

    pub fn of(object: Arc<Object<T>>) -> Self {
        object.users.fetch_add(1, Relaxed);
        Self(object)
    }

    /// For a pointer that may be null.
    pub fn optional(context: usize, address: usize) -> Result<Option<Self>> {
        (address != 0).then(|| Self::new(context, address)).transpose()
    }
}

impl<T: Kind> Deref for Held<T> {
    type Target = Object<T>;

    #[inline(always)]
    fn deref(&self) -> &Object<T> {
        &self.0
    }
}

impl<T: Kind> Drop for Held<T> {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Release);
    }
}

struct Entry {
    tag: Tag,
    context: usize,
    object: Arc<dyn Any + Send + Sync>,
}

type Table = FxHashMap<usize, Entry>;

/// Nothing is dropped under its lock: MPI libraries hook `munmap`, and may come back here from there.
fn with_table<T>(work: impl FnOnce(&mut Table) -> T) -> T {
    /// A forked child starts a new table, since another thread may have held the lock. It has none of its parent's
    /// rings, so it must not drop what it finds in the old one either.
    static TABLES: [Mutex<Table>; 64] =
        [const { Mutex::new(Table::with_hasher(rustc_hash::FxBuildHasher)) }; _];
    static GENERATION: AtomicU32 = AtomicU32::new(0);
    static WATCH_FORKS: std::sync::Once = std::sync::Once::new();
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
    }
    #[allow(unsafe_code)]
    // SAFETY: the handler is async-signal-safe.
    WATCH_FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    work(&mut lock(&TABLES[(GENERATION.load(Relaxed) as usize).min(TABLES.len() - 1)]))
}

/// Makes an object, which lives until [`destroy`].
pub fn publish<T: Kind<Hot = ()>>(context: usize, public: T::Public, inner: T) -> Arc<Object<T>> {
    publish_in(Arc::new_uninit(), context, (), public, inner)
}

/// `room` has no other reference.
pub fn publish_in<T: Kind>(
    mut room: Arc<MaybeUninit<Object<T>>>,
    context: usize,
    hot: T::Hot,
    public: T::Public,
    inner: T,
) -> Arc<Object<T>> {
    let (users, unacknowledged, acknowledged) = Default::default();
    Arc::get_mut(&mut room).expect("the room is shared").write(Object {
        hot,
        tag: T::TAG,
        public,
        inner,
        context,
        users,
        unacknowledged,
        acknowledged,
    });
    // SAFETY: it has just been written.
    #[allow(unsafe_code)]
    let object = unsafe { room.assume_init() };
    with_table(|table| {
        table.insert(object.address(), Entry { tag: T::TAG, context, object: object.clone() })
    });
    object
}

pub fn find<T: Kind>(address: usize) -> Result<Arc<Object<T>>> {
    let found = with_table(|table| table.get(&address).map(|entry| entry.object.clone()));
    found.and_then(|object| object.downcast().ok()).ok_or(EINVAL)
}

pub fn destroy<T: Kind>(address: usize) -> Result<()> {
    let object = find::<T>(address)?;
    require(object.users.load(Acquire) == 0, EBUSY)?;
    object.await_acknowledgements()?;
    // A leak checker would take an empty table for lost.
    let (entry, _empty) =
        with_table(|table| (table.remove(&address), table.is_empty().then(|| std::mem::take(table))));
    entry.map(drop).ok_or(EINVAL)
}

/// As the kernel does when a context is closed.
pub fn destroy_all_of(context: usize) {
    let mut all: Vec<_> = with_table(|table| table.extract_if(|_, entry| entry.context == context).collect());
    all.sort_by_key(|(_, entry)| entry.tag);
}

/// For the data path: the object at `address`, if it is of this kind.
///
/// # Safety
/// `address` is null, or that of an object of any kind which outlives `'a`.
#[inline(always)]
#[allow(unsafe_code)]
pub unsafe fn borrow<'a, T: Kind>(address: usize) -> Result<&'a Object<T>> {
    const { assert!(offset_of!(Object<T>, public) + T::OFFSET == offset_of!(Object<T>, tag) + size_of::<Tag>()) };
    let tag = std::ptr::with_exposed_provenance::<u64>(address.wrapping_sub(size_of::<Tag>()));
    // SAFETY: a word lies before every public structure, and only an `Object<T>` has this one there.
    match address != 0 && unsafe { *tag } == T::TAG as u64 {
        // SAFETY: as above.
        true => Ok(unsafe { &*tag.byte_sub(offset_of!(Object<T>, tag)).cast() }),
        false => Err(EINVAL),
    }
}
