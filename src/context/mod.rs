//! A device as one process has it, like verbs' `ibv_context`: its own memory and doorbells, and the way to the owner.
//! Every handle keeps it alive.
//!
//! rdma-core: `struct mlx4_context`. Notes: `docs/hw-notes.md#objects`.

mod blueflame;
mod object;
mod uar;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use blueflame::BlueFlame;
pub(crate) use object::{HeldNumber, Object, Parent, pages_of};
pub(crate) use uar::Uar;

use crate::cmd::{Command, Commands};
use crate::dma::Dma;
use crate::error::Result;
use crate::event::{Failure, Listeners};
use crate::fw::Capabilities;
use crate::owner::{Bar2, CardInfo, EthernetPort, Owner};
use crate::platform::Platform;

pub(crate) struct Context {
    /// Before `dma`, so that the card has let go when the memory is freed.
    pub(crate) owner: Box<dyn Owner>,
    /// Whether the owner is another process.
    pub(crate) is_client: bool,
    pub(crate) card: CardInfo,
    pub(crate) dma: Arc<Dma>,
    pub(crate) bar2: Bar2,
    pub(crate) listeners: Arc<Listeners>,
    pub(crate) failure: Arc<Failure>,
    pub(crate) platform: Arc<dyn Platform>,
}

impl Context {
    pub(crate) fn caps(&self) -> &Capabilities {
        &self.card.caps
    }

    /// `None` unless the port runs RoCE. Its number must have been checked.
    pub(crate) fn ethernet(&self, port: u8) -> Option<EthernetPort> {
        self.card.ethernet[usize::from(port - 1)]
    }

    /// Sleeps on a descriptor that the card's failure wakes too, and gives that failure.
    pub(crate) fn wait_readable(&self, descriptor: BorrowedFd<'_>, timeout: Duration) -> Result<()> {
        self.failure.check()?;
        self.platform.wait_readable(descriptor, timeout);
        self.failure.check()
    }

    /// For a wait that is about to sleep. A client saves the round trip: its owner watches the card, and tells it.
    pub(crate) fn look_for_failure(&self) -> Result<()> {
        if self.is_client { self.failure.check() } else { self.owner.check_health() }
    }
}

impl Commands for Context {
    fn execute(&self, command: Command, input: &[u8], output: &mut [u8]) -> Result<u64> {
        self.owner.command(None, command, input, output)
    }
}
