//! A card over vfio-user, for QEMU or for a driver in another process.

mod memory;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixListener;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_INFO_EVENTFD, VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_IRQ_SET_ACTION_UNMASK,
    VFIO_PCI_CONFIG_REGION_INDEX as CONFIG, VFIO_PCI_INTX_IRQ_INDEX as INTX, VFIO_PCI_MSIX_IRQ_INDEX as MSIX,
    VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS, VFIO_REGION_INFO_FLAG_READ, VFIO_REGION_INFO_FLAG_WRITE,
    vfio_region_info,
};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, ServerBackend, ServerRegion};

use crate::Card;

/// The size of config space, and the most that one access may move.
const CONFIG_SIZE: usize = 4096;

/// Offers a card to one client after another.
pub struct Server {
    protocol: vfio_user::Server,
    card: Card,
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server").field("card", &self.card).finish_non_exhaustive()
    }
}

impl Server {
    /// Offers `card`, which must have a real clock, to the clients of `listener`.
    pub fn new(card: Card, listener: UnixListener) -> Server {
        let regions = (0..VFIO_PCI_NUM_REGIONS).map(|index| {
            let size = if index == CONFIG { CONFIG_SIZE as u64 } else { card.bar_size(index as u8) };
            let flags = if size == 0 { 0 } else { VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE };
            let argsz = size_of::<vfio_region_info>() as u32;
            let region_info = vfio_region_info { argsz, flags, index, size, ..Default::default() };
            ServerRegion { region_info, sparse_areas: Vec::new(), mmap_fd: None }
        });
        let interrupts = (0..VFIO_PCI_NUM_IRQS).map(|index| {
            let count = if index == MSIX { card.vectors().into() } else { u32::from(index == INTX) };
            IrqInfo { index, flags: VFIO_IRQ_INFO_EVENTFD, count }
        });
        let protocol =
            vfio_user::Server::from_owned_fd(listener.into(), true, interrupts.collect(), regions.collect());
        Server { protocol, card }
    }

    /// Waits for a client and serves it until it goes. Then, as VFIO would, it resets the card and
    /// drops the client's memory and interrupts.
    ///
    /// # Errors
    /// If the connection broke or the client did not speak the protocol. The next client can still be served.
    pub fn serve_client(&self) -> io::Result<()> {
        let mut client = Client { card: &self.card, files: memory::Files::default(), intx: None };
        // The protocol crate panics on a malformed greeting.
        let outcome = catch_unwind(AssertUnwindSafe(|| self.protocol.run(&mut client)));
        self.card.reset();
        self.card.unmap_dma(0, u64::MAX);
        (0..self.card.vectors()).for_each(|vector| self.card.set_interrupt(vector, None));
        self.card.set_legacy_interrupt(None);
        outcome
            .map_err(|_| io::Error::other("the client's greeting was malformed"))?
            .map_err(io::Error::other)
    }
}

struct Client<'a> {
    card: &'a Card,
    files: memory::Files,
    intx: Option<Arc<File>>,
}

/// An eventfd that cannot be written belongs to a client that has gone.
fn signal(eventfd: Arc<File>) -> Box<dyn Fn() + Send + Sync> {
    Box::new(move || _ = (&*eventfd).write(&1_u64.to_ne_bytes()))
}

impl ServerBackend for Client<'_> {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        match region {
            _ if data.len() > CONFIG_SIZE => return Err(io::Error::other("the read is too long")),
            CONFIG => self.card.config_read(offset as usize, data),
            bar => self.card.bar_read(bar as u8, offset, data),
        }
        Ok(())
    }

    // It never fails: QEMU posts its writes, and would not expect the reply.
    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        let data = &data[..data.len().min(CONFIG_SIZE)];
        match region {
            CONFIG => self.card.config_write(offset as usize, data),
            bar => self.card.bar_write(bar as u8, offset, data),
        }
        Ok(())
    }

    fn dma_map(
        &mut self,
        _: DmaMapFlags,
        offset: u64,
        iova: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // QEMU's ROMs come without a file. The card has no business there.
        let Some(file) = file else { return Ok(()) };
        let window = self.files.window(file, offset, size)?;
        self.card.map_dma(iova, Arc::new(window)).map_err(io::Error::other)
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, iova: u64, size: u64) -> io::Result<()> {
        let (iova, size) =
            if flags.contains(DmaUnmapFlags::UNMAP_ALL) { (0, u64::MAX) } else { (iova, size) };
        self.card.unmap_dma(iova, size);
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.card.reset();
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        eventfds: Vec<File>,
    ) -> io::Result<()> {
        let mut eventfds = eventfds.into_iter().map(Arc::new);
        if index == INTX && flags & (VFIO_IRQ_SET_ACTION_TRIGGER | VFIO_IRQ_SET_ACTION_UNMASK) != 0 {
            if flags & VFIO_IRQ_SET_ACTION_TRIGGER != 0 {
                self.intx = eventfds.next();
            }
            // A line that is still asserted when the client unmasks it interrupts again.
            self.card.set_legacy_interrupt(self.intx.clone().map(signal));
        }
        if index != MSIX || flags & VFIO_IRQ_SET_ACTION_TRIGGER == 0 {
            return Ok(());
        }
        // A count of 0 turns every vector off, and so does a missing eventfd for its own.
        let all = u32::from(self.card.vectors());
        let vectors = if count == 0 { 0..all } else { start..start.saturating_add(count) };
        if vectors.end > all {
            return Err(io::Error::other("the card has fewer vectors"));
        }
        for vector in vectors {
            self.card.set_interrupt(vector as u16, eventfds.next().map(signal));
        }
        Ok(())
    }
}
