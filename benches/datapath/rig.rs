//! What every workload needs: a scripted card, the peer's random draws, and a stopwatch.

use std::time::Instant;

use mlx4_vfio::model::Card;
use mlx4_vfio::{CompletionQueue, CqConfig, CqeSize, Device, OpenOptions, Profile, ProtectionDomain};

use crate::workload::Workload;
use crate::{OPS, Result};

const CQ_ENTRIES: u32 = 2048;
pub const BUFFER_BYTES: usize = 4096;

pub struct Rig {
    pub workload: Workload,
    pub card: Card,
    pub device: Device,
    pub pd: ProtectionDomain,
}

impl Rig {
    pub fn new(workload: Workload) -> Result<Self> {
        let card = Card::new(&"clock=virtual,doorbells=memory".parse()?);
        let cqe_size = if workload.cqe_bytes == 32 { CqeSize::Bytes32 } else { CqeSize::Bytes64 };
        let options =
            OpenOptions::new().cqe_size(cqe_size).profile(Profile::default().srqs(4096).regions(4096));
        let device = options.open(&card.clone().into())?;
        Ok(Self { workload, pd: device.protection_domain()?, card, device })
    }

    /// The peer's one CQ serves more receives than it holds.
    pub fn completion_queue(&self) -> Result<CompletionQueue> {
        Ok(self.device.completion_queue(CqConfig::new(CQ_ENTRIES - 1).overcommit(true))?)
    }

    /// Checks that every entry has been given back to the card.
    pub fn assert_drained(&self, cq: &CompletionQueue) -> Result {
        let mut card = self.card.script();
        assert_eq!(card.consumer_index(cq.number())?, card.producer_index(cq.number())?);
        Ok(())
    }
}

pub struct Draws(u64);

impl Draws {
    pub fn new() -> Self {
        Self(1)
    }

    pub fn next(&mut self) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize
    }
}

/// Runs one phase, and gives nanoseconds for each operation. It keeps its symbol for callgrind.
#[inline(never)]
pub fn timed(phase: &mut dyn FnMut()) -> f64 {
    let start = Instant::now();
    phase();
    start.elapsed().as_nanos() as f64 / OPS as f64
}
