//! Memory that the card can reach: bus addresses, arenas, rings and barriers.
//!
//! Linux: `alloc.c`, and `dma_alloc_coherent`. Notes: `docs/hw-notes.md#bus-addresses`.

mod arena;
pub(crate) mod barrier;
mod buddy;
mod entry_ring;
mod iovas;
mod mailbox;
mod record;
mod work_ring;

pub(crate) use arena::{Dma, DmaBuf};
pub(crate) use buddy::Buddy;
pub(crate) use entry_ring::{ENTRY_BYTES, EntryRing, EntryRun, FILLER, Pattern};
pub(crate) use iovas::{IovaSpace, Iovas};
pub(crate) use record::{DoorbellRecord, RecordLines};
pub(crate) use work_ring::{WorkRing, Wqe, Wqes};

/// No two buffers share one, so no two threads fight over one, and neither does a thread with the card.
pub(crate) const CACHE_LINE: usize = 64;
/// The card's page, whatever the host's is.
pub(crate) const PAGE: usize = 4096;
