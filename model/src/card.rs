//! The host's handle on a card.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use crate::bus::{DmaError, HostMemory};
use crate::device::Device;
use crate::engine::Engine;
use crate::figures::{BAR0_SIZE, BAR2_SIZE};
use crate::host::{HostFaults, iova_ranges};
use crate::observer::{Observer, Tap};
use crate::options::{Fault, Options};
use crate::port::Port;
use crate::rules::Violation;
use crate::script::Script;

/// What a card holds and has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Census {
    /// Commands posted since the card was made.
    pub commands: u64,
    /// QPs that are not in RESET.
    pub qps: usize,
    /// SRQs that the card owns.
    pub srqs: usize,
    /// CQs that the card owns.
    pub cqs: usize,
    /// EQs that the card owns.
    pub eqs: usize,
    /// Regions that the card owns.
    pub mpts: usize,
    /// Bytes mapped for DMA.
    pub dma_bytes: u64,
    /// Mappings for DMA.
    pub dma_mappings: usize,
    /// Bytes lent to firmware: its own area, auxiliary memory and ICM.
    pub lent_bytes: u64,
    /// Packets sent since the card was made, acknowledgements and loopback included.
    pub packets: u64,
    /// Bytes that have left its ports since then, with their headers.
    pub link_bytes: u64,
    /// Multicast groups that the built-in manager has its ports in.
    pub memberships: usize,
    /// Legacy interrupts since the card was made. Events before the clear register is written count once.
    pub legacy_interrupts: u64,
    /// Requests that firmware has announced, and that GET_OP_REQ has not acknowledged.
    pub requests_waiting: usize,
    /// Requests acknowledged as carried out, since INIT_HCA.
    pub requests_done: usize,
    /// Requests acknowledged with an error, since INIT_HCA.
    pub requests_refused: usize,
    /// Whether firmware's QP is in the group that [`Request::Join`](crate::Request::Join) names.
    pub firmware_has_joined: bool,
}

/// A modelled card. Clones are the same card, and its thread ends when the last one drops.
///
/// Interrupt handlers, observers and [`HostMemory`] are called with the card locked, so they must
/// not call it.
#[derive(Clone)]
pub struct Card {
    engine: Arc<Engine>,
    index: usize,
}

impl Card {
    /// A lone card, with port 1 cabled to port 2.
    pub fn new(options: &Options) -> Card {
        Card { engine: Arc::new(Engine::new(options, 1)), index: 0 }
    }

    /// Two cards on one clock, cabled back to back: port 1 to port 1, and 2 to 2.
    pub fn pair(options: &Options) -> (Card, Card) {
        let engine = Arc::new(Engine::new(options, 2));
        (Card { engine: Arc::clone(&engine), index: 0 }, Card { engine, index: 1 })
    }

    fn with<T>(&self, action: impl FnOnce(&mut Device) -> T) -> T {
        action(&mut self.engine.lock().devices[self.index])
    }

    fn change(&self, action: impl FnOnce(&mut Device)) {
        self.engine.change(|fabric| action(&mut fabric.devices[self.index]));
    }

    /// Reads PCI config space.
    pub fn config_read(&self, offset: usize, into: &mut [u8]) {
        self.with(|device| device.config_read(offset, into));
    }

    /// Writes PCI config space.
    pub fn config_write(&self, offset: usize, from: &[u8]) {
        self.change(|device| device.config_write(offset, from));
    }

    /// The size of a BAR; 0 if the card lacks it.
    pub fn bar_size(&self, bar: u8) -> u64 {
        match bar {
            0 => BAR0_SIZE,
            2 => BAR2_SIZE,
            _ => 0,
        }
    }

    /// The number of MSI-X vectors.
    pub fn vectors(&self) -> u16 {
        self.with(|device| device.hca.figures.identity.vectors)
    }

    /// Reads from a BAR, in bus order.
    pub fn bar_read(&self, bar: u8, offset: u64, into: &mut [u8]) {
        self.with(|device| device.bar_read(bar, offset, into));
    }

    /// Writes to a BAR, in bus order. A command or a doorbell only latches its work.
    pub fn bar_write(&self, bar: u8, offset: u64, from: &[u8]) {
        if bar == 2 {
            self.engine.post(self.index, offset, from);
        } else {
            self.change(|device| device.bar_write(bar, offset, from));
        }
    }

    /// Lets the card reach `memory` at `iova`.
    ///
    /// # Errors
    /// If the range is empty, wraps, or overlaps another mapping, or if a fault strikes.
    pub fn map_dma(&self, iova: u64, memory: Arc<dyn HostMemory>) -> Result<(), DmaError> {
        self.with(|device| {
            device.host.admit_mapping(device.hca.bus.mappings())?;
            device.hca.bus.map(iova, memory)
        })
    }

    /// For a host in the same process, before it deals out a buffer for DMA.
    ///
    /// # Errors
    /// If [`Fault::FailBuffer`] strikes.
    #[doc(hidden)]
    pub fn admit_buffer(&self) -> Result<(), DmaError> {
        self.with(|device| device.host.admit_buffer())
    }

    /// Removes the mappings that lie wholly in a range, and returns their bytes.
    /// The card never touches them again.
    pub fn unmap_dma(&self, iova: u64, size: u64) -> u64 {
        self.with(|device| if device.host.ignores_unmap { 0 } else { device.hca.bus.unmap(iova, size) })
    }

    /// The addresses that the host's IOMMU offers.
    pub fn iova_ranges(&self) -> Vec<RangeInclusive<u64>> {
        self.with(|device| iova_ranges(device.hca.options.amd_iommu))
    }

    /// The injected faults that the host must carry out.
    #[doc(hidden)]
    pub fn host_faults(&self) -> HostFaults {
        self.with(|device| device.host)
    }

    /// Sets what raises an MSI-X vector. The host owns the table, so a vector with a handler is live.
    pub fn set_interrupt(&self, vector: u16, raise: Option<Box<dyn Fn() + Send + Sync>>) {
        self.with(|device| device.hca.bus.set_handler(vector, raise));
    }

    /// Whether the INTx line is asserted. With MSI-X off, an armed EQ asserts it until the clear register
    /// is written.
    pub fn asserts_intx(&self) -> bool {
        self.with(|device| device.hca.bus.asserts_intx())
    }

    /// Sets what is called when INTx becomes asserted, and at once if it already is.
    pub fn set_legacy_interrupt(&self, raise: Option<Box<dyn Fn() + Send + Sync>>) {
        self.with(|device| {
            device.hca.bus.intx_handler = raise;
            device.hca.bus.signal_intx();
        });
    }

    /// A bus reset: config space and firmware are as at power-on. DMA mappings and handlers stay.
    pub fn reset(&self) {
        self.with(|device| device.reset("bus"));
    }

    /// The time since the card was made.
    pub fn now(&self) -> Duration {
        self.engine.now()
    }

    /// Whether time passes only in [`Card::sleep`].
    pub fn has_virtual_clock(&self) -> bool {
        self.engine.has_virtual_clock()
    }

    /// Sleeps. On a virtual clock it advances the clock instead, and runs all that falls due.
    pub fn sleep(&self, time: Duration) {
        self.engine.sleep(time);
    }

    /// The rules that the driver broke: the first 256 that the card enforced, and the first 256 warnings.
    pub fn violations(&self) -> Vec<Violation> {
        self.with(|device| device.hca.log.violations.borrow().clone())
    }

    /// Sets who hears of the card's commands, resets, WQEs and broken rules.
    pub fn observe(&self, observer: Option<Observer>) {
        self.with(|device| device.hca.log.observer = observer);
    }

    /// Sets who gets each packet that the card sends, also to itself, before any is lost.
    pub fn tap(&self, tap: Option<Tap>) {
        self.with(|device| device.hca.log.tap = tap);
    }

    /// Makes something go wrong.
    pub fn inject(&self, fault: Fault) {
        self.engine.change(|fabric| fabric.inject(self.index, fault));
    }

    /// Counts what the card holds and has done.
    pub fn census(&self) -> Census {
        let fabric = self.engine.lock();
        let device = &fabric.devices[self.index];
        let joined = |port: &Port| {
            fabric.administrator.as_ref().map_or(0, |administrator| administrator.memberships(port))
        };

        let (objects, bus) = (&device.hca.objects, &device.hca.bus);
        Census {
            commands: device.commands.count,
            qps: device.qps.len(),
            srqs: objects.srqs.len(),
            cqs: objects.cqs.len(),
            eqs: objects.eqs.len(),
            mpts: objects.mpts.len(),
            dma_bytes: bus.mapped_bytes(),
            dma_mappings: bus.mappings(),
            lent_bytes: device.hca.icm.lent_bytes(),
            packets: device.packets,
            link_bytes: device.link_bytes,
            memberships: device.hca.node.ports.iter().map(joined).sum(),
            legacy_interrupts: bus.intx_count,
            requests_waiting: objects.requests.waiting.len(),
            requests_done: objects.requests.done,
            requests_refused: objects.requests.refused,
            firmware_has_joined: device.hca.firmware_has_joined(),
        }
    }

    /// Whether the card was made with `doorbells=memory`.
    #[doc(hidden)]
    pub fn wants_doorbell_memory(&self) -> bool {
        self.with(|device| device.hca.options.doorbell_memory)
    }

    /// Gives the card the memory that stands for BAR2, from its first byte.
    #[doc(hidden)]
    pub fn set_doorbell_memory(&self, bar2: Arc<dyn HostMemory>) {
        self.with(|device| device.doorbell_memory = Some(bar2));
    }

    /// Locks the card, so that the caller can play its transport. Other calls wait until the script drops.
    #[doc(hidden)]
    pub fn script(&self) -> Script<'_> {
        Script::new(&self.engine, self.index)
    }
}

impl fmt::Debug for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Card").field("index", &self.index).finish_non_exhaustive()
    }
}
