//! Memory that the host lends the card: the firmware area, auxiliary memory and ICM.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

use super::Hca;
use crate::figures::{FIRMWARE_PAGES, PAGE};
use crate::layout::boot::{dev_cap, page};
use crate::layout::command::Stage;
use crate::rules::{self, Checked, only_named_bits, require};

/// Linux maps ICM in chunks of this size, which may run past the end that it announced.
const CHUNK: u64 = 256 << 10;

/// With no real memory behind them, nothing else would bound the pages of a replay.
const MOST_REPLAYED: u64 = 4 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    Firmware,
    Auxiliary,
    Context,
}

#[derive(Default)]
pub(crate) struct Icm {
    /// What SET_ICM_SIZE announced.
    pub size: Option<u64>,
    /// The bus address of each page of ICM. Large pages are split, since UNMAP_ICM may split them.
    pages: BTreeMap<u64, u64>,
    /// The owner of every page on the bus that the card holds.
    lent: BTreeMap<u64, Area>,
    pub auxiliary_pages: u64,
    /// Recent entries of `pages`, by the low bits of the page's number.
    recent: [Cell<Option<(u64, u64)>>; 32],
}

impl Icm {
    pub fn lent_bytes(&self) -> u64 {
        self.lent.len() as u64 * PAGE
    }

    fn pages_of(&self, area: Area) -> impl Iterator<Item = u64> {
        self.lent.iter().filter(move |&(_, &owner)| owner == area).map(|(&iova, _)| iova)
    }

    /// The bus address of a byte of ICM.
    #[inline]
    pub fn translate(&self, address: u64) -> Checked<u64> {
        let page = address - address % PAGE;
        let recent = &self.recent[(address / PAGE) as usize % self.recent.len()];
        if recent.get().is_none_or(|(known, _)| known != page) {
            recent.set(self.pages.get(&page).map(|&iova| (page, iova)));
        }
        let unbacked =
            || rules::ICM_UNBACKED.broken(format_args!("nothing is mapped at ICM address {address:#x}"));
        recent.get().map(|(_, iova)| iova + address % PAGE).ok_or_else(unbacked)
    }
}

impl Hca {
    /// MAP_FA, MAP_ICM_AUX and MAP_ICM.
    pub fn lend(&mut self, area: Area, list: &[u8]) -> Checked<()> {
        if area != Area::Firmware {
            require!(self.icm.size.is_some(), COMMAND_ORDER, "SET_ICM_SIZE must come first");
        }
        if area == Area::Context && self.icm.pages.is_empty() {
            self.check_area(Area::Auxiliary, self.icm.auxiliary_pages, "MAP_ICM_AUX")?;
        }
        let mut lent = BTreeMap::new();
        let mut pages = BTreeMap::new();
        for entry in list.chunks_exact(page::SIZE) {
            self.log.warn(only_named_bits(&page::LAYOUT, entry));
            let size = PAGE << rules::ranged(entry, page::LOG_PAGES, 0..=31)?;
            let (address, iova) = (page::ICM_ADDRESS.get(entry), page::BUS_ADDRESS.in_place(entry));
            require!(
                iova.is_multiple_of(size),
                PAGE_LIST in page::BUS_ADDRESS,
                "{iova:#x} is not aligned to {size:#x}"
            );
            let held = (self.icm.lent.len() + lent.len()) as u64 * PAGE;
            require!(
                !self.bus.blind || held + size <= MOST_REPLAYED,
                NOT_MODELLED,
                "a replay lends at most 4 GiB"
            );
            self.bus.probe(iova, size).map_err(|failure| failure.in_field(page::BUS_ADDRESS))?;
            if area == Area::Context {
                let field = page::ICM_ADDRESS;
                let end = self.icm.size.unwrap_or(0);
                require!(
                    address.is_multiple_of(size),
                    PAGE_LIST in field,
                    "{address:#x} is not aligned to {size:#x}"
                );
                require!(
                    address < end + CHUNK,
                    PAGE_LIST in field,
                    "{address:#x} is past ICM's size, {end:#x}"
                );
            }
            for offset in (0..size).step_by(PAGE as usize) {
                let iova = iova + offset;
                let fresh = !self.icm.lent.contains_key(&iova) && lent.insert(iova, area).is_none();
                require!(
                    fresh,
                    PAGE_LIST in page::BUS_ADDRESS,
                    "the card already holds the page at {iova:#x}"
                );
                if area == Area::Context {
                    let address = address + offset;
                    let fresh =
                        !self.icm.pages.contains_key(&address) && pages.insert(address, iova).is_none();
                    require!(fresh, PAGE_LIST in page::ICM_ADDRESS, "{address:#x} is already mapped");
                }
            }
        }
        self.icm.lent.extend(lent);
        self.icm.pages.extend(pages);
        Ok(())
    }

    fn check_area(&self, area: Area, needed: u64, command: &str) -> Checked<()> {
        let pages = self.icm.pages_of(area).count() as u64;
        require!(pages >= needed, COMMAND_ORDER, "{command} gave {pages} of the {needed} pages needed");
        Ok(())
    }

    /// RUN_FW. Firmware writes to its area, so memory that the driver uses twice is corrupted.
    pub fn run_firmware(&mut self) -> Checked<()> {
        self.check_area(Area::Firmware, FIRMWARE_PAGES, "MAP_FA")?;
        self.icm
            .pages_of(Area::Firmware)
            .step_by(7)
            .try_for_each(|iova| self.bus.write(iova, &[0xf1; 64]))?;
        self.stage = Stage::Running;
        Ok(())
    }

    /// SET_ICM_SIZE. Returns the auxiliary pages that it takes.
    pub fn set_icm_size(&mut self, size: u64) -> Checked<u64> {
        let largest = dev_cap::MAX_ICM_SIZE.get(&self.figures.capabilities);
        require!(
            (1..=largest).contains(&size),
            COMMAND_PARAMETER,
            "{size:#x} bytes is outside 1 to {largest:#x}"
        );
        require!(
            self.icm.pages_of(Area::Auxiliary).next().is_none(),
            COMMAND_ORDER,
            "UNMAP_ICM_AUX must come first"
        );
        self.icm.size = Some(size);
        // This fits the one small profile that a real card is known to have answered.
        self.icm.auxiliary_pages = (size / 512).div_ceil(PAGE) + 33;
        Ok(self.icm.auxiliary_pages)
    }

    /// Checks that INIT_HCA has its auxiliary memory, and returns ICM's size.
    pub(super) fn icm_size(&self) -> Checked<u64> {
        let size =
            self.icm.size.ok_or_else(|| rules::COMMAND_ORDER.broken("SET_ICM_SIZE must come first"))?;
        self.check_area(Area::Auxiliary, self.icm.auxiliary_pages, "MAP_ICM_AUX")?;
        Ok(size)
    }

    /// UNMAP_FA and UNMAP_ICM_AUX. The pages must have stayed within the card's reach until now.
    pub fn give_back(&mut self, area: Area) -> Checked<()> {
        let mapped = self.icm.pages.len();
        require!(mapped == 0, COMMAND_ORDER, "UNMAP_ICM must come first: {mapped} pages are mapped");
        if area == Area::Firmware {
            require!(
                self.icm.pages_of(Area::Auxiliary).next().is_none(),
                COMMAND_ORDER,
                "UNMAP_ICM_AUX must come first"
            );
        }
        self.icm.pages_of(area).try_for_each(|iova| self.bus.probe(iova, PAGE))?;
        self.icm.lent.retain(|_, owner| *owner != area);
        if area == Area::Firmware {
            self.reset();
        }
        Ok(())
    }

    /// UNMAP_ICM. Only the start must be mapped: Linux names a whole chunk even if it mapped less.
    pub fn unmap_icm(&mut self, range: Range<u64>) -> Checked<()> {
        let start = range.start;
        require!(
            self.icm.pages.contains_key(&start),
            ICM_UNMAP,
            "no page is mapped at ICM address {start:#x}"
        );
        self.icm.pages.range(range.clone()).try_for_each(|(_, &iova)| self.bus.probe(iova, PAGE))?;
        self.icm.recent = Default::default();
        for (_, iova) in self.icm.pages.extract_if(range, |_, _| true) {
            self.icm.lent.remove(&iova);
        }
        Ok(())
    }

    /// Checks that a range of ICM is mapped, and within the card's reach.
    pub(super) fn check_backed(&self, range: Range<u64>, what: &str) -> Checked<()> {
        for page in range.start / PAGE..range.end.div_ceil(PAGE) {
            let address = (page * PAGE).max(range.start);
            let Ok(iova) = self.icm.translate(address) else {
                return Err(rules::ICM_UNBACKED
                    .broken(format_args!("{what} at ICM address {address:#x} is not mapped")));
            };
            self.bus.probe(iova, 1)?;
        }
        Ok(())
    }
}
