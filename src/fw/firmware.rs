//! Running firmware: what it has been lent, and the commands that will take it all back.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use zerocopy::FromZeros;
use zerocopy::big_endian::U64;

use crate::cmd::opcode::{MAP_ICM, Opcode, UNMAP_ICM};
use crate::cmd::{Catas, Command, Commands, Hcr};
use crate::dma::{Dma, DmaBuf, IovaSpace, PAGE};
use crate::error::{Error, Result};
use crate::platform::Platform;
use crate::platform::pci::{BUS_MASTER, Config};
use crate::snapshot::{Inspector, Inventory, Subject, View};
use crate::stage::Stage;
use crate::sync::lock;
use crate::trace::{Event, Tracer};

layout! {
    /// One block in the mailbox of MAP_FA, MAP_ICM_AUX or MAP_ICM. Both addresses are aligned to its size.
    struct PageEntry[16] {
        /// Only for MAP_ICM.
        0x00 => icm_address: U64,
        /// The low bits hold log2 of the size in pages.
        0x08 => bus_address: U64,
    }
}

#[derive(Default)]
struct Teardown {
    /// In the order in which their opposites ran.
    undo: Vec<(Stage, Command)>,
    /// What the card may use until it has shut down or been stopped.
    kept: Vec<Box<dyn Any + Send>>,
    /// Why an orderly shutdown is out of the question.
    obstacle: Option<Error>,
    /// Nothing has failed, but the card's state is not known.
    ends_by_reset: bool,
    is_done: bool,
}

/// Dropping this shuts the card down from wherever bring-up had got to, and only then frees its memory.
pub(crate) struct Firmware {
    /// A clone must be out of use when shutdown begins.
    pub(crate) hcr: Arc<Hcr>,
    pub(crate) catas: Arc<Catas>,
    /// Of all processes.
    pub(crate) iovas: Arc<IovaSpace>,
    teardown: Mutex<Teardown>,
    pub(crate) inventory: Arc<Mutex<Inventory>>,
    inspector: Option<Inspector>,
    tracer: Tracer,
    pub(crate) dma: Arc<Dma>,
    pub(crate) platform: Arc<dyn Platform>,
}

impl Firmware {
    /// The largest block that Linux lends, and so the largest known to work.
    pub(crate) const BLOCK: usize = 256 << 10;

    /// The card must have just been reset.
    pub(crate) fn new(
        platform: Arc<dyn Platform>,
        tracer: Tracer,
        inspector: Option<Inspector>,
    ) -> Result<Self> {
        let iovas = Arc::new(IovaSpace::new(&*platform)?);
        let dma = Dma::new(platform.clone(), iovas.clone());
        let (hcr, inventory) = (Arc::new(Hcr::new(platform.clone(), &dma, tracer.clone())?), Arc::default());
        if let Some(inspector) = &inspector {
            let (hcr, inventory) = (hcr.clone(), Arc::clone(&inventory));
            inspector.attach(View { hcr, inventory, dma: dma.clone(), platform: platform.clone() });
        }
        let firmware = Self {
            catas: hcr.catas.clone(),
            hcr,
            iovas,
            teardown: Mutex::default(),
            inventory,
            inspector,
            tracer,
            dma,
            platform,
        };
        firmware.config().command(BUS_MASTER, 0)?;
        Ok(firmware)
    }

    pub(crate) fn config(&self) -> Config<'_> {
        Config { platform: &*self.platform, tracer: &self.tracer }
    }

    /// Notes a command for shutdown, which undoes later stages first, and later commands within a stage.
    pub(crate) fn on_shutdown(&self, stage: Stage, command: Command) {
        lock(&self.teardown).undo.push((stage, command));
    }

    /// Keeps `memory` until the card can no longer touch it.
    pub(crate) fn keep(&self, memory: impl Any + Send) {
        lock(&self.teardown).kept.push(Box::new(memory));
    }

    /// Notes that the card still holds an object, so that only a reset can end its use of memory.
    pub(crate) fn forbid_orderly_shutdown(&self, cause: Error) {
        lock(&self.teardown).obstacle.get_or_insert(cause);
    }

    pub(crate) fn end_by_reset(&self) {
        lock(&self.teardown).ends_by_reset = true;
    }

    /// Puts something that the card now holds into snapshots.
    pub(crate) fn enlist(&self, subject: Subject, number: u32, ring: Range<u64>) {
        lock(&self.inventory).subjects.insert((subject, number), ring);
    }

    /// Lends `pages` pages that have no ICM address, through MAP_FA or MAP_ICM_AUX.
    pub(crate) fn lend_pages(&self, stage: Stage, map: Opcode, unmap: Opcode, pages: u64) -> Result<()> {
        let mut entries = Vec::new();
        let mut left = pages as usize * PAGE;
        while left > 0 {
            let block = self.dma.allocate(Self::BLOCK.min(1 << left.ilog2()))?;
            left -= block.len();
            entries.push(page_entry(0, &block));
            self.keep(block);
        }
        for (index, list) in entries.chunks(PAGE / size_of::<PageEntry>()).enumerate() {
            self.send(Command::new(map, list.len() as u32), list)?;
            if index == 0 {
                self.on_shutdown(stage, Command::new(unmap, 0));
            }
        }
        Ok(())
    }

    /// Lends `bytes`, a power of two, as the context memory at `icm_address`.
    pub(crate) fn lend_icm(&self, icm_address: u64, bytes: usize) -> Result<Arc<DmaBuf>> {
        let block = self.dma.allocate(bytes)?;
        self.keep(block.clone());
        self.send(Command::new(MAP_ICM, 1), &page_entry(icm_address, &block))?;
        self.on_shutdown(Stage::MapIcm, Command::new(UNMAP_ICM, (bytes / PAGE) as u32).in_param(icm_address));
        Ok(block)
    }

    /// Whatever the result, the card has stopped using host memory.
    pub(crate) fn shut_down(&mut self) -> Result<()> {
        let mut teardown = lock(&self.teardown);
        if std::mem::replace(&mut teardown.is_done, true) {
            return Ok(());
        }
        teardown.undo.sort_by_key(|&(stage, _)| stage);
        let failed = |stage| move |cause| Error::Shutdown { stage, cause: Box::new(cause) };
        if teardown.obstacle.is_none() {
            lock(&self.inventory).subjects.clear();
        }
        let outcome = match teardown.obstacle.take() {
            _ if teardown.ends_by_reset => Ok(()),
            Some(cause) => Err(failed(Stage::InitHca)(cause)),
            None => teardown
                .undo
                .iter()
                .rev()
                .try_for_each(|&(stage, undo)| self.run(undo).map(drop).map_err(failed(stage))),
        };
        if let Some(inspector) = &self.inspector {
            if outcome.is_err() {
                inspector.note_failure();
            }
            inspector.detach();
        }
        if outcome.is_err() || teardown.ends_by_reset || self.hcr.is_halted() {
            self.tracer.report(Event::Reset { kind: "function" });
            if let Err(error) = self.platform.reset_function() {
                log::debug!("could not reset the card: {error}");
            }
        }
        // Should this fail too, the IOMMU still ends the card's access before any page is freed.
        let stopped = self.config().command(0, BUS_MASTER);
        outcome.and(stopped.map_err(failed(Stage::Reset)))
    }
}

fn page_entry(icm_address: u64, block: &DmaBuf) -> PageEntry {
    let log_pages = u64::from((block.len() / PAGE).ilog2());
    PageEntry {
        icm_address: icm_address.into(),
        bus_address: (block.iova() | log_pages).into(),
        ..PageEntry::new_zeroed()
    }
}

impl Commands for Firmware {
    fn execute(&self, command: Command, input: &[u8], output: &mut [u8]) -> Result<u64> {
        self.hcr.execute(command, input, output)
    }
}

impl Drop for Firmware {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            log::error!("{error}");
        }
    }
}
