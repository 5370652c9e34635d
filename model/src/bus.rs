//! The card's side of PCI Express: DMA through the host's mappings, and interrupts.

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
}

impl Display for DmaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            DmaError::Overlap(iova) => write!(f, "the range overlaps the DMA mapping at {iova:#x}"),
            DmaError::BadRange => f.write_str("the range is empty or runs past the last address"),
        }
    }
}

impl std::error::Error for DmaError {}

/// What raises one MSI-X vector.
pub(crate) type Handler = Box<dyn Fn() + Send + Sync>;

#[derive(Default)]
struct Vector {
    handler: Option<Handler>,
    pending: bool,
}

struct Mapping {
    size: u64,
    memory: Arc<dyn HostMemory>,
}

pub(crate) struct Bus {
    /// The bus-master bit of config space.
    pub master: bool,
    pub interrupts_lost: bool,
    mappings: BTreeMap<u64, Mapping>,
    vectors: Vec<Vector>,
}

impl Bus {
    pub fn new(vectors: u16) -> Bus {
        let vectors = (0..vectors).map(|_| Vector::default()).collect();
        Bus { master: false, interrupts_lost: false, mappings: BTreeMap::new(), vectors }
    }

    pub fn map(&mut self, iova: u64, memory: Arc<dyn HostMemory>) -> Result<(), DmaError> {
        let size = memory.size() as u64;
        let end = iova.checked_add(size).filter(|_| size > 0).ok_or(DmaError::BadRange)?;
        if let Some((&start, before)) = self.mappings.range(..end).next_back()
            && start + before.size > iova
        {
            return Err(DmaError::Overlap(start));
        }
        self.mappings.insert(iova, Mapping { size, memory });
        Ok(())
    }

    /// Removes the mappings that lie wholly in the range: like VFIO, it never splits one.
    pub fn unmap(&mut self, iova: u64, size: u64) -> u64 {
        let end = iova.saturating_add(size);
        let inside = self.mappings.extract_if(iova..end, |start, mapping| start + mapping.size <= end);
        inside.map(|(_, mapping)| mapping.size).sum()
    }

    /// The number of mappings, and their bytes.
    pub fn mapped(&self) -> (usize, u64) {
        (self.mappings.len(), self.mappings.values().map(|mapping| mapping.size).sum())
    }

    /// Splits an access at the ends of mappings.
    #[inline]
    fn walk(
        &self,
        iova: u64,
        len: usize,
        mut each: impl FnMut(&dyn HostMemory, usize, Range<usize>),
    ) -> Checked<()> {
        require!(self.master, BUS_MASTER_OFF, "the card cannot reach {iova:#x} while bus mastering is off");
        let mut done = 0;
        while done < len {
            let at = iova.saturating_add(done as u64);
            let found =
                self.mappings.range(..=at).next_back().filter(|(start, mapping)| at - *start < mapping.size);
            let Some((start, mapping)) = found else {
                return Err(rules::DMA_UNMAPPED.broken(format_args!("nothing is mapped at IOVA {at:#x}")));
            };
            let run = (len - done).min((mapping.size - (at - start)) as usize);
            each(&*mapping.memory, (at - start) as usize, done..done + run);
            done += run;
        }
        Ok(())
    }

    /// Checks that the card could reach a range.
    pub fn probe(&self, iova: u64, len: u64) -> Checked<()> {
        self.walk(iova, len as usize, |_, _, _| ())
    }

    pub fn read(&self, iova: u64, into: &mut [u8]) -> Checked<()> {
        self.walk(iova, into.len(), |memory, offset, part| memory.read(offset, &mut into[part]))
    }

    pub fn write(&self, iova: u64, from: &[u8]) -> Checked<()> {
        self.walk(iova, from.len(), |memory, offset, part| memory.write(offset, &from[part]))
    }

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

    /// Raises a vector. Without a handler it stays pending, like one that is masked.
    pub fn interrupt(&mut self, vector: u16) {
        if let Some(slot) = self.vectors.get_mut(usize::from(vector))
            && self.master
            && !self.interrupts_lost
        {
            slot.pending = slot.handler.as_ref().map(|raise| raise()).is_none();
        }
    }

    pub fn clear_pending(&mut self) {
        self.vectors.iter_mut().for_each(|vector| vector.pending = false);
    }
}
