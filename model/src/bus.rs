//! The card's side of PCI Express: DMA through the host's mappings, and interrupts.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::Range;
use std::sync::Arc;

use crate::rules::{self, Checked, require};

/// Memory that the host lets the card reach.
///
/// An aligned access of 4 or 8 bytes must be one access. Longer ones need have no order. The card
/// stays within [`size`](HostMemory::size).
pub trait HostMemory: Send + Sync {
    /// Its size in bytes, which never changes.
    fn size(&self) -> usize;
    /// Copies bytes out.
    fn read(&self, offset: usize, into: &mut [u8]);
    /// Copies bytes in.
    fn write(&self, offset: usize, from: &[u8]);
}

/// Why memory could not be mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DmaError {
    /// The range overlaps the mapping at this address.
    Overlap(u64),
    /// The range is empty, or runs past the end of the address space.
    BadRange,
    /// The injected limit on mappings has been reached.
    TooMany,
    /// An injected fault has struck.
    Refused,
}

impl Display for DmaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            DmaError::Overlap(iova) => write!(f, "the range overlaps the DMA mapping at {iova:#x}"),
            DmaError::TooMany => f.write_str("there are too many DMA mappings"),
            DmaError::Refused => f.write_str("the model was told to refuse it"),
            DmaError::BadRange => f.write_str("the range is empty or runs past the last address"),
        }
    }
}

impl std::error::Error for DmaError {}

/// What raises one MSI-X vector, or INTx.
pub(crate) type Handler = Box<dyn Fn() + Send + Sync>;

#[derive(Default)]
struct Vector {
    handler: Option<Handler>,
    pending: bool,
}

/// Lookups are remembered in this many places, one for each 2 MiB of addresses.
const RECENT: usize = 64;

struct Mapping {
    start: u64,
    size: u64,
    memory: Arc<dyn HostMemory>,
}

pub(crate) struct Bus {
    /// The bus-master bit of config space.
    pub master: bool,
    pub interrupts_lost: bool,
    /// The MSI-X enable bit of config space.
    pub msix_enabled: bool,
    /// The Interrupt Disable bit of config space.
    pub intx_disabled: bool,
    pub intx_handler: Option<Handler>,
    /// A legacy interrupt waits for a write to the clear register.
    pub intx: bool,
    /// How often one began to wait.
    pub intx_count: u64,
    /// There is no host: every address is taken to be mapped, and no access does anything.
    pub blind: bool,
    /// In no order.
    mappings: Vec<Mapping>,
    /// The place of each mapping, by its start.
    places: BTreeMap<u64, usize>,
    /// Guesses at the place of an address's mapping, which may be stale.
    recent: [Cell<u32>; RECENT],
    vectors: Vec<Vector>,
}

impl Bus {
    pub fn new(vectors: u16) -> Bus {
        let vectors = (0..vectors).map(|_| Vector::default()).collect();
        let recent = std::array::from_fn(|_| Cell::new(0));
        Bus {
            master: false,
            interrupts_lost: false,
            msix_enabled: false,
            intx_disabled: false,
            intx_handler: None,
            intx: false,
            intx_count: 0,
            blind: false,
            mappings: Vec::new(),
            places: BTreeMap::new(),
            recent,
            vectors,
        }
    }

    pub fn map(&mut self, iova: u64, memory: Arc<dyn HostMemory>) -> Result<(), DmaError> {
        let size = memory.size() as u64;
        let end = iova.checked_add(size).filter(|_| size > 0).ok_or(DmaError::BadRange)?;
        if let Some((&start, &place)) = self.places.range(..end).next_back()
            && start + self.mappings[place].size > iova
        {
            return Err(DmaError::Overlap(start));
        }
        self.places.insert(iova, self.mappings.len());
        self.mappings.push(Mapping { start: iova, size, memory });
        Ok(())
    }

    /// Removes the mappings that lie wholly in the range: like VFIO, it never splits one.
    pub fn unmap(&mut self, iova: u64, size: u64) -> u64 {
        let end = iova.saturating_add(size);
        let mut bytes = 0;
        while let Some((&start, &place)) = self.places.range(iova..end).next()
            && start + self.mappings[place].size <= end
        {
            self.places.remove(&start);
            bytes += self.mappings.swap_remove(place).size;
            if let Some(moved) = self.mappings.get(place) {
                self.places.insert(moved.start, place);
            }
        }
        bytes
    }

    pub fn mappings(&self) -> usize {
        self.mappings.len()
    }

    pub fn mapped_bytes(&self) -> u64 {
        self.mappings.iter().map(|mapping| mapping.size).sum()
    }

    #[inline]
    fn mapping(&self, iova: u64) -> Option<&Mapping> {
        let holder =
            |place: usize| self.mappings.get(place).filter(|it| iova.wrapping_sub(it.start) < it.size);
        let guess = &self.recent[(iova >> 21) as usize % RECENT];
        holder(guess.get() as usize).or_else(|| {
            let (_, &place) = self.places.range(..=iova).next_back()?;
            guess.set(place as u32);
            holder(place)
        })
    }

    /// Splits an access at the ends of mappings.
    #[inline]
    fn walk(
        &self,
        iova: u64,
        len: usize,
        mut each: impl FnMut(&dyn HostMemory, usize, Range<usize>),
    ) -> Checked<()> {
        if !self.master {
            require!(
                self.blind,
                BUS_MASTER_OFF,
                "the card cannot reach {iova:#x} while bus mastering is off"
            );
            return Ok(());
        }
        let mut done = 0;
        while done < len {
            let at = iova.saturating_add(done as u64);
            let Some(Mapping { start, size, memory }) = self.mapping(at) else {
                return Err(rules::DMA_UNMAPPED.broken(format_args!("nothing is mapped at IOVA {at:#x}")));
            };
            let run = (len - done).min((size - (at - start)) as usize);
            each(&**memory, (at - start) as usize, done..done + run);
            done += run;
        }
        Ok(())
    }

    /// Checks that the card could reach a range.
    pub fn probe(&self, iova: u64, len: u64) -> Checked<()> {
        self.walk(iova, len as usize, |_, _, _| ())
    }

    #[inline]
    pub fn read(&self, iova: u64, into: &mut [u8]) -> Checked<()> {
        self.walk(iova, into.len(), |memory, offset, part| memory.read(offset, &mut into[part]))
    }

    #[inline]
    pub fn write(&self, iova: u64, from: &[u8]) -> Checked<()> {
        self.walk(iova, from.len(), |memory, offset, part| memory.write(offset, &from[part]))
    }

    #[inline]
    pub fn read_u32(&self, iova: u64) -> Checked<u32> {
        let mut bytes = [0; 4];
        self.read(iova, &mut bytes).map(|()| u32::from_be_bytes(bytes))
    }

    pub fn set_handler(&mut self, vector: u16, handler: Option<Handler>) {
        if let Some(slot) = self.vectors.get_mut(usize::from(vector)) {
            slot.handler = handler;
            if slot.pending {
                self.interrupt(vector);
            }
        }
    }

    /// A host that emulates the table may leave config space alone, so a handler also turns MSI-X on.
    pub fn uses_msix(&self) -> bool {
        self.msix_enabled || self.vectors.iter().any(|vector| vector.handler.is_some())
    }

    /// Raises a vector, or INTx while MSI-X is off. A vector without a handler stays pending, as if masked.
    pub fn interrupt(&mut self, vector: u16) {
        if !self.uses_msix() {
            if !std::mem::replace(&mut self.intx, true) {
                self.intx_count += 1;
                self.signal_intx();
            }
        } else if let Some(slot) = self.vectors.get_mut(usize::from(vector))
            && self.master
            && !self.interrupts_lost
        {
            slot.pending = slot.handler.as_ref().map(|raise| raise()).is_none();
        }
    }

    pub fn asserts_intx(&self) -> bool {
        self.intx && !self.intx_disabled && !self.uses_msix()
    }

    /// Tells the host if the line is asserted.
    pub fn signal_intx(&self) {
        if self.asserts_intx() && !self.interrupts_lost {
            self.intx_handler.iter().for_each(|raise| raise());
        }
    }

    pub fn clear_pending(&mut self) {
        self.intx = false;
        self.vectors.iter_mut().for_each(|vector| vector.pending = false);
    }
}
