//! The host memory behind the tables. Once lent, a block stays until shutdown.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::{ContextKind, Layout, Table};
use crate::cmd::opcode::{MAP_ICM_AUX, SET_ICM_SIZE, UNMAP_ICM_AUX};
use crate::cmd::{Command, Commands};
use crate::dma::{Buddy, DmaBuf, PAGE};
use crate::error::{Error, Result};
use crate::fw::{Firmware, Reserved};
use crate::stage::Stage;
use crate::sync::lock;

pub(crate) struct Icm {
    pub(crate) layout: Layout,
    /// By ICM address.
    blocks: Mutex<HashMap<u64, Arc<DmaBuf>>>,
    pub(super) free_mtts: Arc<Mutex<Buddy>>,
}

impl Icm {
    /// Lends all that INIT_HCA needs: the firmware's own objects, every EQ and the multicast table.
    pub(crate) fn map(firmware: &Firmware, layout: Layout, reserved: &Reserved) -> Result<Self> {
        /// The firmware writes its own entries, so ours start on another cache line.
        const MTTS_PER_LINE: u32 = 16;
        let aux_pages = firmware.run(Command::new(SET_ICM_SIZE, 0).in_param(layout.bytes))?;
        // Cards ask for about 1/500 of the space.
        if aux_pages > layout.bytes / PAGE as u64 / 32 {
            let bytes = layout.bytes;
            return Err(Error::Unsupported(format!(
                "the firmware asks for {aux_pages} pages to serve {bytes} bytes of ICM"
            )));
        }
        firmware.lend_pages(Stage::MapIcm, MAP_ICM_AUX, UNMAP_ICM_AUX, aux_pages)?;

        let mut free_mtts = Buddy::new(layout.mtt.entries.ilog2());
        free_mtts.add(reserved.mtts.next_multiple_of(MTTS_PER_LINE).into()..layout.mtt.entries.into());
        let icm = Self { layout, blocks: Mutex::default(), free_mtts: Arc::new(Mutex::new(free_mtts)) };
        icm.back(firmware, ContextKind::Qp, 0..reserved.qps)?;
        icm.back(firmware, ContextKind::Srq, 0..reserved.srqs)?;
        icm.back(firmware, ContextKind::Cq, 0..reserved.cqs)?;
        icm.back(firmware, ContextKind::Eq, 0..icm.layout.eqc.entries)?;
        icm.back(firmware, ContextKind::Mpt, 0..reserved.mpts)?;
        icm.back_table(firmware, icm.layout.mtt, 0..reserved.mtts)?;
        icm.back_table(firmware, icm.layout.multicast, 0..icm.layout.multicast.entries)?;
        Ok(icm)
    }

    /// Makes sure that the card has memory for these objects.
    pub(crate) fn back(&self, firmware: &Firmware, kind: ContextKind, numbers: Range<u32>) -> Result<()> {
        self.layout
            .tables(kind)
            .into_iter()
            .try_for_each(|table| self.back_table(firmware, table, numbers.clone()))
    }

    /// The host memory behind the tables.
    pub(crate) fn lent_bytes(&self) -> u64 {
        lock(&self.blocks).values().map(|block| block.len() as u64).sum()
    }

    /// What one object takes of it.
    pub(crate) fn context_bytes(&self, kind: ContextKind) -> u64 {
        self.layout.tables(kind).iter().map(|table| table.entry_bytes).sum()
    }

    pub(super) fn back_table(&self, firmware: &Firmware, table: Table, entries: Range<u32>) -> Result<()> {
        let mut address = table.address(entries.start);
        while address < table.address(entries.end) {
            let (block, offset) = self.block_at(firmware, table, address)?;
            address += (block.len() - offset) as u64;
        }
        Ok(())
    }

    /// The block that backs `address`, and the address's offset in it.
    pub(super) fn block_at(
        &self,
        firmware: &Firmware,
        table: Table,
        address: u64,
    ) -> Result<(Arc<DmaBuf>, usize)> {
        // A block larger than its table would cover the next one.
        let bytes = table.bytes().min(Firmware::BLOCK as u64);
        let offset = address % bytes;
        let block = match lock(&self.blocks).entry(address - offset) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => {
                entry.insert(firmware.lend_icm(address - offset, bytes as usize)?).clone()
            }
        };
        Ok((block, offset as usize))
    }
}
