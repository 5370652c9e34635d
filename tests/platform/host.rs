//! A port of the driver to another host, made outside the crate: its own memory, clock, counters and interrupts.
//!
//! The card behind it is the model. It starts no thread: the handler runs whenever the driver waits, or a test calls it.
#![allow(unsafe_code)]

use std::io::{PipeReader, PipeWriter, Read, Write};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use mlx4_vfio::model::{self, Card};
use mlx4_vfio::platform::*;
use mlx4_vfio::{Error, Result};

const PAGE: usize = 4096;
const DOORBELL_BAR: u8 = 2;

/// What a test does after each doorbell, before the driver goes on.
type AfterDoorbell = Arc<dyn Fn(&Arc<Interrupts>) + Send + Sync>;

#[derive(Default)]
pub struct Interrupts {
    fired: AtomicU64,
    handler: Mutex<Weak<Mutex<InterruptHandler>>>,
}

impl Interrupts {
    /// Calls the handler for the vectors that have fired. `begun` runs once no other call can come first.
    pub fn serve(&self, begun: impl FnOnce()) {
        let handler = self.handler.lock().unwrap().upgrade().unwrap();
        let (mut handler, fired) = (handler.lock().unwrap(), self.fired.swap(0, SeqCst));
        begun();
        if fired != 0 {
            handler(Wake::Interrupts(fired.into()));
        }
    }
}

pub struct Host {
    card: Card,
    interrupts: Arc<Interrupts>,
    counters: Mutex<Vec<Weak<Counter>>>,
    after_doorbell: AfterDoorbell,
}

impl Host {
    pub fn new(card: &Card, after_doorbell: AfterDoorbell) -> Box<Self> {
        let (interrupts, counters) = Default::default();
        Box::new(Self { card: card.clone(), interrupts, counters, after_doorbell })
    }
}

struct Registers {
    card: Card,
    bar: u8,
    interrupts: Arc<Interrupts>,
    after_doorbell: AfterDoorbell,
}

impl RemoteBar for Registers {
    fn read(&self, offset: u64, into: &mut [u8]) {
        self.card.bar_read(self.bar, offset, into);
    }

    fn write(&self, offset: u64, from: &[u8]) {
        self.card.bar_write(self.bar, offset, from);
        if self.bar == DOORBELL_BAR {
            (self.after_doorbell)(&self.interrupts);
        }
    }
}

struct Mapped(Arc<HostMemory>);

fn bytes_of(memory: &HostMemory) -> &[AtomicU8] {
    // SAFETY: the bytes live as long as `memory`, and the card reaches them only as atomics.
    unsafe { std::slice::from_raw_parts(memory.start().as_ptr().cast(), memory.len()) }
}

impl model::HostMemory for Mapped {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        into.iter_mut().zip(&bytes_of(&self.0)[offset..]).for_each(|(into, byte)| *into = byte.load(SeqCst));
    }

    fn write(&self, offset: usize, from: &[u8]) {
        from.iter().zip(&bytes_of(&self.0)[offset..]).for_each(|(&from, byte)| byte.store(from, SeqCst));
    }
}

/// The pipe holds one byte while the count is not zero.
struct Counter(Mutex<u64>, PipeReader, PipeWriter);

impl AsFd for Counter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.1.as_fd()
    }
}

impl EventCounter for Counter {
    fn add(&self, more: u64) {
        let mut count = self.0.lock().unwrap();
        (&self.2).write_all(&[0][..usize::from(*count == 0)]).unwrap();
        *count += more;
    }

    fn take(&self) -> u64 {
        let count = std::mem::take(&mut *self.0.lock().unwrap());
        (&self.1).read_exact(&mut [0][..usize::from(count != 0)]).unwrap();
        count
    }
}

// SAFETY: the model reaches only what `map_dma` has given it, and `allocate` gives new zeroed memory.
unsafe impl Platform for Host {
    fn config_read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.card.config_read(offset, into);
        Ok(())
    }

    fn config_write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.card.config_write(offset, from);
        Ok(())
    }

    fn map_bar(&self, bar: u8) -> Result<Bar> {
        let (interrupts, after_doorbell) = (self.interrupts.clone(), self.after_doorbell.clone());
        let registers = Registers { card: self.card.clone(), bar, interrupts, after_doorbell };
        Ok(Bar::remote(registers, self.card.bar_size(bar)))
    }

    fn reset_function(&self) -> Result<()> {
        self.card.reset();
        Ok(())
    }

    fn reopen(&mut self) -> Result<()> {
        self.reset_function()
    }

    fn iova_ranges(&self) -> Result<Vec<RangeInclusive<u64>>> {
        Ok(vec![1 << 36..=(1 << 37) - 1])
    }

    fn map_dma(&self, iova: u64, memory: &Arc<HostMemory>) -> Result<()> {
        self.card
            .map_dma(iova, Arc::new(Mapped(memory.clone())))
            .map_err(|error| Error::host(error.to_string(), "use less"))
    }

    fn unmap_dma(&self, iova: u64, len: usize) -> Result<()> {
        assert_eq!(self.card.unmap_dma(iova, len as u64), len as u64);
        Ok(())
    }

    fn serve_interrupts(&self, vectors: u8, handler: InterruptHandler) -> Result<Box<dyn Send + Sync>> {
        for vector in 0..vectors {
            let interrupts = self.interrupts.clone();
            self.card.set_interrupt(
                vector.into(),
                Some(Box::new(move || _ = interrupts.fired.fetch_or(1 << vector, SeqCst))),
            );
        }
        let handler = Arc::new(Mutex::new(handler));
        *self.interrupts.handler.lock().unwrap() = Arc::downgrade(&handler);
        Ok(Box::new(handler))
    }

    fn allocate(&self, len: usize) -> Result<HostMemory> {
        let mut heap = vec![0_u8; len + PAGE];
        let start =
            NonNull::new(heap.as_mut_ptr().map_addr(|address| address.next_multiple_of(PAGE))).unwrap();
        // SAFETY: the bytes lie in `heap`, which nothing else uses.
        Ok(unsafe { HostMemory::new(start, len, heap) })
    }

    fn page_size(&self) -> usize {
        PAGE
    }

    fn peek(&self, _memory: &HostMemory, _offset: usize, _into: &mut [u8]) -> Result<()> {
        Err(Error::host("this host cannot copy a ring", "do without"))
    }

    fn fence_threads(&self) -> bool {
        false
    }

    fn event_counter(&self) -> Result<Arc<dyn EventCounter>> {
        let (reader, writer) = std::io::pipe().map_err(Error::io("making a pipe"))?;
        let counter = Arc::new(Counter(Mutex::new(0), reader, writer));
        self.counters.lock().unwrap().push(Arc::downgrade(&counter));
        Ok(counter)
    }

    fn wait_readable(&self, descriptor: BorrowedFd<'_>, timeout: Duration) -> bool {
        self.card.sleep(timeout.min(Duration::from_millis(1)));
        self.interrupts.serve(|| ());
        let counters = self.counters.lock().unwrap();
        let mut live = counters.iter().filter_map(Weak::upgrade);
        live.any(|counter| counter.1.as_raw_fd() == descriptor.as_raw_fd() && *counter.0.lock().unwrap() != 0)
    }

    fn now(&self) -> Duration {
        self.card.now()
    }

    fn sleep(&self, time: Duration) {
        self.card.sleep(time);
    }
}
