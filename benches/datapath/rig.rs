//! What every workload needs: a scripted card, and the peer's random draws.

use mlx4_vfio::model::Card;
use mlx4_vfio::{CompletionQueue, CqConfig, CqeSize, Device, OpenOptions, Profile, ProtectionDomain, Srqn};

use crate::Result;
use crate::workload::Workload;

const CQ_ENTRIES: u32 = 2048;
pub const BUFFER_BYTES: usize = 4096;
/// The most completions in one poll, and requests in one chain.
pub const BATCH: usize = 16;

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
        let options = OpenOptions::new().cqe_size(cqe_size).blueflame(workload.blueflame);
        let device =
            options.profile(Profile::default().srqs(4096).regions(4096)).open(&card.clone().into())?;
        Ok(Self { workload, pd: device.protection_domain()?, card, device })
    }

    /// The peer's one CQ serves more receives than it holds.
    pub fn completion_queue(&self) -> Result<CompletionQueue> {
        Ok(self.device.completion_queue(CqConfig::new(CQ_ENTRIES - 1).overcommit(true))?)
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

pub type Rows = [[u8; 32]; 64];

/// What inline sends carry, in turn.
pub fn inline_rows() -> Rows {
    let mut draws = Draws::new();
    std::array::from_fn(|_| std::array::from_fn(|_| draws.next() as u8))
}

/// That of send number `n`.
#[inline(always)]
pub fn remote_srqn(n: u64) -> Srqn {
    Srqn::new(0x40 + (n % 64) as u32).unwrap()
}
