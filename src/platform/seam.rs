//! What the driver asks of its host.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::{Bar, EventCounter, HUGE_PAGE, HostMemory, linux};
use crate::error::Result;

/// Why an [`InterruptHandler`] is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    /// Bit `i` is set if MSI-X vector `i` has fired since the last call. With none set, the driver only looks.
    Interrupts(u128),
    /// [`Wake::PERIOD`] has passed. An interrupt may be lost, and crashed firmware raises none.
    Timer,
}

impl Wake {
    /// How often the timer is due, however many interrupts come.
    pub const PERIOD: Duration = Duration::from_millis(100);
}

/// Serves the card's event queues. It takes locks and sends commands, so it must run where it may sleep.
pub type InterruptHandler = Box<dyn FnMut(Wake) + Send>;

/// One PCI function, held exclusively, and the services of its host.
///
/// The required methods reach the function. The provided ones are those of a Linux process, and a port to another
/// system replaces them all.
///
/// # Safety
/// The driver's safe API rests on these:
///
/// - Nothing else drives the function, and each [`Bar`] is that function's.
/// - The card reaches host memory only through [`map_dma`](Platform::map_dma), and at the address given there it reaches
///   exactly that memory, coherently with the CPU's caches. Any other access faults, and changes nothing.
/// - Once [`unmap_dma`](Platform::unmap_dma) has succeeded, the card reaches that memory no more.
/// - [`allocate`](Platform::allocate) gives zeroed memory that nothing else uses.
/// - [`fence_threads`](Platform::fence_threads) says yes only if it has done what it says.
#[allow(clippy::missing_errors_doc, reason = "each fails as its host does, and the driver passes that on")]
pub unsafe trait Platform: Any + Send + Sync {
    /// Reads configuration space.
    fn config_read(&self, offset: usize, into: &mut [u8]) -> Result<()>;

    /// Writes configuration space.
    fn config_write(&self, offset: usize, from: &[u8]) -> Result<()>;

    /// Maps BAR 0 or 2, uncached. The driver may ask for one several times.
    fn map_bar(&self, index: u8) -> Result<Bar>;

    /// In place of [`Platform::map_bar`]: the BAR up to `boundary`, and the rest of it with write combining.
    /// After an [`Error::Host`](crate::Error::Host), which is the default, the driver can do without BlueFlame.
    fn map_combining_bar(&self, _index: u8, _boundary: u64) -> Result<(Bar, Bar)> {
        Err(crate::Error::host(
            "this platform has no write combining, which BlueFlame needs",
            "do without BlueFlame",
        ))
    }

    /// Resets the function by PCI's own means, and restores its configuration.
    fn reset_function(&self) -> Result<()>;

    /// Lets go of the function and takes it again, which restores the configuration that it first had.
    /// No BAR, DMA mapping or interrupt exists at that time.
    fn reopen(&mut self) -> Result<()>;

    /// The bus addresses that mappings may use: those that the IOMMU translates, less the bridges' windows.
    fn iova_ranges(&self) -> Result<Vec<RangeInclusive<u64>>>;

    /// Lets the card read and write all of `memory` at `iova`, and keeps `memory` until it is unmapped. If that is
    /// [read-only](HostMemory::is_read_only), the card may only read.
    fn map_dma(&self, iova: u64, memory: &Arc<HostMemory>) -> Result<()>;

    /// Undoes exactly one [`Platform::map_dma`].
    fn unmap_dma(&self, iova: u64, len: usize) -> Result<()>;

    /// Enables so many MSI-X vectors, or none, and calls `handler` for each [`Wake`] until the result is dropped.
    /// That drop waits for a call that is under way.
    fn serve_interrupts(&self, vectors: u8, handler: InterruptHandler) -> Result<Box<dyn Send + Sync>>;

    /// Zeroed memory for [`Platform::map_dma`]. `len` is a multiple of 64 KiB.
    fn allocate(&self, len: usize) -> Result<HostMemory> {
        linux::memory::private(len)
    }

    /// Buffers of up to so many bytes share mappings of 2 MiB, and larger ones get their own. More than 512 KiB counts
    /// as that. VFIO allows only 65535 mappings, and each costs a system call.
    fn packing_limit(&self) -> usize {
        HUGE_PAGE / 4
    }

    /// The size of the host's pages, to which the user's own memory is rounded for [`Platform::map_dma`].
    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }

    /// Copies bytes that another thread may be writing with plain stores, as a device would. Only snapshots need it.
    fn peek(&self, memory: &HostMemory, offset: usize, into: &mut [u8]) -> Result<()> {
        linux::memory::peek(memory, offset, into)
    }

    /// Puts a full memory fence into every running thread of the program, like Linux's `membarrier`, and says whether
    /// it could. Without that, reposting an owned buffer takes a lock.
    fn fence_threads(&self) -> bool {
        linux::fence_threads()
    }

    /// A new counter, at zero.
    fn event_counter(&self) -> Result<Arc<dyn EventCounter>> {
        Ok(Arc::new(linux::EventFd::new()?))
    }

    /// Sleeps until a counter's descriptor is readable, and says whether it is. It may return early.
    fn wait_readable(&self, descriptor: BorrowedFd<'_>, timeout: Duration) -> bool {
        linux::is_readable_within(descriptor, timeout)
    }

    /// A monotonic clock with an arbitrary start.
    fn now(&self) -> Duration {
        linux::now()
    }

    /// Lets at least `time` pass on that clock.
    fn sleep(&self, time: Duration) {
        std::thread::sleep(time);
    }
}

impl dyn Platform + '_ {
    /// Repeats `probe` until it gives a value or an error, or gives `None` once `timeout` has passed.
    pub(crate) fn wait<T>(
        &self,
        timeout: Duration,
        mut probe: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        const SHORTEST_NAP: Duration = Duration::from_micros(10);
        const LONGEST_NAP: Duration = Duration::from_millis(50);
        let start = self.now();
        loop {
            // The clock is read first, so that a stalled thread still gets a last look.
            let waited = self.now().saturating_sub(start);
            match probe()? {
                None if waited < timeout => self.sleep((waited / 8).clamp(SHORTEST_NAP, LONGEST_NAP)),
                outcome => return Ok(outcome),
            }
        }
    }

    /// [`Platform::wait_readable`] on a clock that moves only in [`Platform::sleep`]. No other thread gets its turn in
    /// such time, so `serve` does the interrupt thread's work.
    pub(crate) fn step_until_readable(
        &self,
        descriptor: BorrowedFd<'_>,
        timeout: Duration,
        serve: impl Fn(),
    ) -> bool {
        let outcome = self.wait(timeout, || {
            serve();
            Ok(linux::is_readable_within(descriptor, Duration::ZERO).then_some(()))
        });
        matches!(outcome, Ok(Some(())))
    }
}
