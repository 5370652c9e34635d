//! What makes the cards run: a thread in real time, or the caller on a virtual clock.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::fabric::Fabric;
use crate::options::Options;

/// How long the thread looks for more work before it sleeps. Waking it costs more than this.
const LINGER: Duration = Duration::from_micros(50);
/// How many doorbell writes may wait before the writer has to deliver them.
const MAX_POSTED: usize = 4096;
/// A card acts on a doorbell within microseconds. A busy host can hold the thread up for much longer.
const MAX_DOORBELL_AGE: Duration = Duration::from_micros(100);

/// A write to BAR2 that is on its way. As on PCI Express, any other access pushes it through first.
struct Posted {
    card: usize,
    offset: u64,
    bytes: [u8; 8],
    len: usize,
}

#[derive(Default)]
struct Inbox {
    posted: Vec<Posted>,
    /// When the first doorbell since the last step was rung, in real time.
    rung_at: Option<Instant>,
    /// There may be new work.
    stirred: bool,
    asleep: bool,
    stop: bool,
}

enum Clock {
    Real(Instant),
    /// In nanoseconds.
    Virtual(AtomicU64),
}

struct Shared {
    fabric: Mutex<Fabric>,
    inbox: Mutex<Inbox>,
    wake: Condvar,
    /// Callers that wait for the fabric. The thread lets them go first.
    waiting: AtomicUsize,
    clock: Clock,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    fn now(&self) -> Duration {
        match &self.clock {
            Clock::Real(start) => start.elapsed(),
            Clock::Virtual(nanos) => Duration::from_nanos(nanos.load(Ordering::Relaxed)),
        }
    }

    /// Brings the fabric up to the present, with every posted write delivered.
    fn catch_up(&self, fabric: &mut Fabric) {
        fabric.set_time(self.now());
        let posted = std::mem::take(&mut lock(&self.inbox).posted);
        for Posted { card, offset, bytes, len } in posted {
            fabric.devices[card].bar_write(2, offset, &bytes[..len]);
        }
    }

    fn step(&self, fabric: &mut Fabric) {
        lock(&self.inbox).rung_at = None;
        self.catch_up(fabric);
        fabric.step();
    }

    fn is_late(&self) -> bool {
        lock(&self.inbox).rung_at.is_some_and(|at| at.elapsed() > MAX_DOORBELL_AGE)
    }

    fn stir(&self, mut inbox: MutexGuard<'_, Inbox>) {
        inbox.stirred = true;
        if std::mem::take(&mut inbox.asleep) {
            drop(inbox);
            self.wake.notify_one();
        }
    }

    fn run(&self) {
        loop {
            while self.waiting.load(Ordering::Relaxed) > 0 {
                thread::yield_now();
            }
            let mut fabric = lock(&self.fabric);
            self.step(&mut fabric);
            let due = fabric.next_due();
            drop(fabric);
            if !self.rest(due) {
                return;
            }
        }
    }

    /// Waits until `due` or new work. Returns whether to go on.
    fn rest(&self, due: Option<Duration>) -> bool {
        let sleep_at = self.now() + LINGER;
        let mut inbox = lock(&self.inbox);
        loop {
            let now = self.now();
            if inbox.stop || std::mem::take(&mut inbox.stirred) || due.is_some_and(|due| due <= now) {
                inbox.asleep = false;
                return !inbox.stop;
            }
            if now < sleep_at {
                drop(inbox);
                thread::yield_now();
                inbox = lock(&self.inbox);
            } else {
                inbox.asleep = true;
                let time = due.map_or(Duration::from_secs(3600), |due| due - now);
                inbox = self.wake.wait_timeout(inbox, time).unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }
}

pub(crate) struct Engine {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Engine {
    pub fn new(options: &Options, cards: usize) -> Engine {
        let shared = Arc::new(Shared {
            fabric: Mutex::new(Fabric::new(options, cards)),
            inbox: Mutex::default(),
            wake: Condvar::new(),
            waiting: AtomicUsize::new(0),
            clock: if options.virtual_clock {
                Clock::Virtual(AtomicU64::new(0))
            } else {
                Clock::Real(Instant::now())
            },
        });
        let thread = (!options.virtual_clock).then(|| {
            let shared = Arc::clone(&shared);
            let builder = thread::Builder::new().name("mlx4-model".into());
            builder.spawn(move || shared.run()).expect("the system should have room for one more thread")
        });
        Engine { shared, thread }
    }

    pub fn now(&self) -> Duration {
        self.shared.now()
    }

    pub fn has_virtual_clock(&self) -> bool {
        matches!(self.shared.clock, Clock::Virtual(_))
    }

    /// Locks the fabric to look at it. Nothing runs meanwhile.
    pub fn lock(&self) -> MutexGuard<'_, Fabric> {
        self.shared.waiting.fetch_add(1, Ordering::Relaxed);
        let mut fabric = lock(&self.shared.fabric);
        self.shared.waiting.fetch_sub(1, Ordering::Relaxed);
        self.shared.catch_up(&mut fabric);
        fabric
    }

    /// Changes the fabric in a way that may give it work. If the thread is late, the caller first takes a step for it, so
    /// that a command overtakes no old doorbell.
    pub fn change<T>(&self, change: impl FnOnce(&mut Fabric) -> T) -> T {
        let mut fabric = self.lock();
        if self.shared.is_late() {
            self.shared.step(&mut fabric);
        }
        let result = change(&mut fabric);
        let has_work = fabric.next_due().is_some();
        drop(fabric);
        if has_work {
            self.stir();
        }
        result
    }

    pub fn stir(&self) {
        self.shared.stir(lock(&self.shared.inbox));
    }

    /// Writes to BAR2 without waiting for the card.
    pub fn post(&self, card: usize, offset: u64, from: &[u8]) {
        let mut inbox = lock(&self.shared.inbox);
        for (nth, piece) in from.chunks(8).enumerate() {
            let mut bytes = [0; 8];
            bytes[..piece.len()].copy_from_slice(piece);
            inbox.posted.push(Posted {
                card,
                offset: offset.saturating_add(8 * nth as u64),
                bytes,
                len: piece.len(),
            });
        }
        if !self.has_virtual_clock() {
            inbox.rung_at.get_or_insert_with(Instant::now);
        }
        let full = inbox.posted.len() >= MAX_POSTED;
        self.shared.stir(inbox);
        if full {
            drop(self.lock());
        }
    }

    pub fn sleep(&self, time: Duration) {
        let Clock::Virtual(nanos) = &self.shared.clock else { return thread::sleep(time) };
        let set = |fabric: &mut Fabric, now: Duration| {
            nanos.fetch_max(now.as_nanos().try_into().unwrap_or(u64::MAX), Ordering::Relaxed);
            fabric.set_time(self.now());
        };
        let mut fabric = self.lock();
        let end = self.now().saturating_add(time).min(Duration::from_nanos(u64::MAX));
        while let Some(due) = fabric.next_due().filter(|&due| due <= end) {
            set(&mut fabric, due);
            fabric.step();
        }
        set(&mut fabric, end);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let mut inbox = lock(&self.shared.inbox);
        inbox.stop = true;
        self.shared.stir(inbox);
        if let Some(thread) = self.thread.take().filter(|own| own.thread().id() != thread::current().id()) {
            // A panic on the thread has been printed already.
            let _ = thread.join();
        }
    }
}
