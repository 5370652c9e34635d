//! Threads that end with their owner, and the one that runs a protocol on a class of management datagrams.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mlx4_vfio::{Mad, ManagementClass, PostError};

use crate::error::{Error, Result};
use crate::wire::has_known_versions;

/// How late a timer may be, and how long a thread may take to notice that it should stop.
pub(crate) const TICK: Duration = Duration::from_millis(50);
/// How many datagrams may wait to be sent. Later ones are dropped, as the link might drop them.
const OUTBOX: usize = 1024;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Repeats a step until it says to stop, or this is dropped.
pub(crate) struct Worker {
    stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    pub(crate) fn start(name: &str, mut step: impl FnMut() -> bool + Send + 'static) -> Result<Self> {
        let stopping = Arc::new(AtomicBool::new(false));
        let stop = stopping.clone();
        let thread = std::thread::Builder::new()
            .name(name.into())
            .spawn(move || while !stop.load(Relaxed) && step() {});
        Ok(Self { stopping, thread: Some(thread.map_err(Error::io("starting a thread"))?) })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stopping.store(true, Relaxed);
        drop(self.thread.take().map(JoinHandle::join));
    }
}

/// What a protocol is given at each step.
pub(crate) struct Context {
    pub(crate) now: Instant,
    pub(crate) outbox: VecDeque<Mad>,
}

impl Context {
    pub(crate) fn new() -> Self {
        Self { now: Instant::now(), outbox: VecDeque::new() }
    }

    pub(crate) fn send(&mut self, mad: Mad) {
        if self.outbox.len() < OUTBOX {
            self.outbox.push_back(mad);
        }
    }

    /// Sends as much as the QP has room for.
    pub(crate) fn flush(&mut self, send: impl Fn(&Mad) -> mlx4_vfio::Result<()>) {
        while let Some(mad) = self.outbox.front() {
            match send(mad) {
                Err(mlx4_vfio::Error::Post(PostError::QueueFull)) => break,
                Err(error) => log::warn!("a management datagram was not sent: {error}"),
                Ok(()) => {}
            }
            self.outbox.pop_front();
        }
    }
}

/// It never waits, and knows time only from its context.
pub(crate) trait Protocol: Send + 'static {
    fn receive(&mut self, context: &mut Context, mad: &Mad);
    /// Does what is due.
    fn tick(&mut self, context: &mut Context);
}

struct Shared<P> {
    state: Mutex<(P, Context)>,
    changed: Condvar,
    class: ManagementClass,
    has_failed: AtomicBool,
}

impl<P: Protocol> Shared<P> {
    fn with<T>(&self, action: impl FnOnce(&mut P, &mut Context) -> T) -> T {
        let (protocol, context) = &mut *lock(&self.state);
        context.now = Instant::now();
        let value = action(protocol, context);
        protocol.tick(context);
        context.flush(|mad| self.class.send(mad));
        self.changed.notify_all();
        value
    }
}

pub(crate) struct Service<P> {
    shared: Arc<Shared<P>>,
    _worker: Worker,
}

impl<P: Protocol> Service<P> {
    pub(crate) fn start(name: &str, class: ManagementClass, protocol: P) -> Result<Arc<Self>> {
        let state = Mutex::new((protocol, Context::new()));
        let shared = Arc::new(Shared { state, changed: Condvar::new(), class, has_failed: false.into() });
        let own = shared.clone();
        let worker = Worker::start(name, move || {
            let mad = match own.class.receive(TICK) {
                Ok(mad) => mad.filter(|mad| has_known_versions(&mad.bytes)),
                Err(_) => {
                    own.has_failed.store(true, Relaxed);
                    return false;
                }
            };
            own.with(|protocol, context| mad.iter().for_each(|mad| protocol.receive(context, mad)));
            true
        })?;
        Ok(Arc::new(Self { shared, _worker: worker }))
    }

    pub(crate) fn class(&self) -> &ManagementClass {
        &self.shared.class
    }

    /// Acts, and sends what comes of it.
    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut P, &mut Context) -> T) -> T {
        self.shared.with(action)
    }

    pub(crate) fn look<T>(&self, probe: impl FnOnce(&P) -> T) -> T {
        probe(&lock(&self.shared.state).0)
    }

    /// Sleeps until `probe` gives something or the card fails, for up to `timeout`.
    pub(crate) fn wait<T>(
        &self,
        timeout: Duration,
        mut probe: impl FnMut(&mut P) -> Option<T>,
    ) -> Result<Option<T>> {
        let (start, mut state) = (Instant::now(), lock(&self.shared.state));
        loop {
            let left = timeout.saturating_sub(start.elapsed());
            match probe(&mut state.0) {
                // The class says how it failed.
                None if self.shared.has_failed.load(Relaxed) => {
                    return Ok(self.shared.class.receive(Duration::ZERO).map(|_| None)?);
                }
                None if !left.is_zero() => {}
                outcome => return Ok(outcome),
            }
            state = self
                .shared
                .changed
                .wait_timeout(state, left.min(TICK))
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
    }
}
