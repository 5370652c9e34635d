//! The entry point: opening a card, creating what needs no other object, and closing it.

mod bring_up;
mod console;
mod init_hca;
mod options;
mod ports;
mod requests;
mod reset;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

pub use console::{Call, Console, Reply};
pub use options::{CqeSize, OpenOptions};
pub use reset::Reset;

use crate::agent::{Agent, ManagementClass};
use crate::cmd::{Capabilities, FirmwareVersion};
use crate::cq::{CompletionQueue, CqConfig};
use crate::eq::{Event, EventStream};
use crate::error::{Error, Result};
use crate::hca::Hca;
use crate::icm::Kind;
use crate::mr::ProtectionDomain;
use crate::port::Port;
use crate::stage::Stage;
use crate::xrc::XrcDomain;

/// Which card this is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// Its maker's IEEE number.
    pub vendor_oui: u32,
    /// Its PCI device id.
    pub device_id: u16,
    /// Its silicon's revision.
    pub hardware_version: u32,
    /// Its firmware's version.
    pub firmware: FirmwareVersion,
    /// Its product id, such as `MT_1090111019`.
    pub board_id: String,
    /// Its GUID.
    pub node_guid: u64,
    /// The GUID of the system that it is part of.
    pub system_image_guid: u64,
}

/// What a device holds at one moment. An object counts until its number can be used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Memory that is mapped for the card, and counts against the locked-memory limit.
    pub pinned_bytes: u64,
    /// The part of that which is in use, with the firmware's and the context tables'.
    pub dma_bytes: u64,
    /// The part of that which backs the context tables. It grows with the most objects that there have been.
    pub table_bytes: u64,
    /// The part of that which holds the contexts of the objects below. The card caches these.
    pub context_bytes: u64,
    /// Queue pairs.
    pub qps: u32,
    /// Shared receive queues.
    pub srqs: u32,
    /// Completion queues.
    pub cqs: u32,
    /// Memory regions.
    pub regions: u32,
}

/// A running card.
///
/// Every handle made from it keeps the card running, so they can be dropped in any order. The last one
/// shuts the card down. [`Device::close`] does the same, and reports how it went.
pub struct Device {
    agent: Option<Arc<Agent>>,
    hca: Arc<Hca>,
    identity: Identity,
    stages: Vec<(Stage, Duration)>,
}

impl Device {
    /// Resets and boots the card that `name` gives as a [`Locator`](crate::Locator), with the default
    /// [`OpenOptions`].
    ///
    /// # Errors
    /// [`Error::BadLocator`], and those of [`OpenOptions::open`].
    pub fn open(name: &str) -> Result<Self> {
        OpenOptions::new().open(&name.parse()?)
    }

    /// Which card this is.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// What it can do at most.
    pub fn capabilities(&self) -> &Capabilities {
        &self.hca.caps
    }

    /// How long each stage of bring-up took.
    pub fn stages(&self) -> &[(Stage, Duration)] {
        &self.stages
    }

    /// What it holds now.
    pub fn usage(&self) -> Usage {
        let Hca { firmware, icm, pools, .. } = &*self.hca;
        let counts = [&pools.qps, &pools.srqs, &pools.cqs, &pools.mpts].map(|pool| pool.in_use());
        let each = [Kind::Qp, Kind::Srq, Kind::Cq, Kind::Mpt].map(|kind| icm.context_bytes(kind));
        let [qps, srqs, cqs, regions] = counts;
        Usage {
            pinned_bytes: firmware.dma.pinned_bytes(),
            dma_bytes: firmware.dma.bytes_in_use(),
            table_bytes: icm.lent_bytes(),
            context_bytes: counts.into_iter().zip(each).map(|(count, bytes)| u64::from(count) * bytes).sum(),
            qps,
            srqs,
            cqs,
            regions,
        }
    }

    /// One of its ports, which count from 1.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] if there is no such port.
    pub fn port(&self, number: u8) -> Result<Port> {
        Port::new(&self.hca, number)
    }

    /// Creates a protection domain.
    ///
    /// # Errors
    /// [`Error::Exhausted`].
    pub fn protection_domain(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(&self.hca)
    }

    /// Creates a CQ, from its capacity or a [`CqConfig`].
    ///
    /// # Errors
    /// [`Error::OutOfRange`] for a capacity beyond the card's limit, [`Error::Exhausted`], or a failed command.
    pub fn completion_queue(&self, config: impl Into<CqConfig>) -> Result<CompletionQueue> {
        CompletionQueue::new(&self.hca, config.into())
    }

    /// Creates an XRC domain.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if the card has no XRC, and those of [`Device::completion_queue`].
    pub fn xrc_domain(&self) -> Result<XrcDomain> {
        XrcDomain::new(&self.hca, self.completion_queue(1)?.handle())
    }

    /// Takes the oldest event, if there is one.
    ///
    /// There is room for every queue of the [`Profile`](crate::Profile) to report at once: from 4096 to 131072
    /// events, and 8192 by default. [`Event::Lost`] stands for those that found none.
    pub fn next_event(&self) -> Option<Event> {
        self.hca.events.next()
    }

    /// A descriptor for `poll` or an event loop, readable while [`Device::next_event`] has something. Do not read it.
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        self.hca.events.descriptor()
    }

    /// Another copy of all events from now on, for a part of the program that must not take those of
    /// [`Device::next_event`].
    ///
    /// # Errors
    /// If the process has no descriptor left.
    pub fn event_stream(&self) -> Result<EventStream> {
        self.hca.events.stream()
    }

    /// Takes one class of management datagrams on an InfiniBand port.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless the device was opened with [`OpenOptions::management`], and [`Error::Port`] if the
    /// port is not InfiniBand or the class has an owner.
    pub fn management_class(&self, port: u8, class: u8) -> Result<ManagementClass> {
        let unmanaged =
            || Error::Invalid("the firmware has QP0 and QP1; open the device with management".into());
        ManagementClass::new(self.agent.as_ref().ok_or_else(unmanaged)?, self.port(port)?.number(), class)
    }

    /// How many MSI-X vectors its CQs are spread over.
    pub fn completion_vectors(&self) -> u8 {
        self.hca.events.completion_vectors()
    }

    /// Looks whether the firmware is alive, as a thread of the device does ten times a second.
    ///
    /// Once the card has failed, every outstanding request completes as [flushed](crate::Syndrome::Flushed), and
    /// this says why. Drop the handles and open the device again.
    ///
    /// # Errors
    /// [`Error::Fatal`] or [`Error::NotResponding`].
    pub fn check_health(&self) -> Result<()> {
        self.hca.firmware.health.check()
    }

    /// The device's clock, which has an arbitrary start. It is real time, unless a model runs on a virtual clock.
    pub fn now(&self) -> Duration {
        self.hca.firmware.platform.now()
    }

    /// Lets `time` pass on the device's clock. A model on a virtual clock works only during this.
    pub fn sleep(&self, time: Duration) {
        self.hca.firmware.platform.sleep(time);
    }

    /// Shuts the card down and frees its memory.
    ///
    /// # Errors
    /// [`Error::Invalid`] if other handles exist; the card then shuts down when the last one is dropped.
    /// [`Error::Shutdown`] if the card failed a command now, or would not let go of an object earlier.
    pub fn close(self) -> Result<()> {
        drop(self.agent);
        let mut hca = Arc::into_inner(self.hca).ok_or_else(|| {
            Error::Invalid(
                "the device still has ports, domains, regions or queues; it closes with the last of them"
                    .into(),
            )
        })?;
        hca.events.stop();
        hca.firmware.shut_down()
    }
}

debug_by!(Device: identity, usage);
