//! The entry point: opening a card, creating what needs no other object, and closing it.
//!
//! Linux: `mlx4_load_one` in `main.c`, and `reset.c`. Notes: `docs/hw-notes.md#reset`.

mod bring_up;
mod console;
mod init_hca;
mod locator;
mod options;
mod ports;
mod reset;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

pub use console::{Call, Console, Reply};
pub use locator::Locator;
pub use options::{CqeSize, OpenOptions};
pub use reset::Reset;

use crate::agent::{Agent, Frames, Management, ManagementClass, ManagementPort, unmanaged};
use crate::context::Context;
use crate::cq::{CompletionQueue, CqConfig, create_idle};
use crate::error::{Error, Result};
use crate::event::{Event, EventStream};
use crate::fw::{Capabilities, ClockReading, Identity};
use crate::mr::ProtectionDomain;
use crate::owner::{Counts, Hca, Quotas};
use crate::port::Port;
use crate::share::{Connection, Listener, Offer, Server};
use crate::stage::Stage;
use crate::xrc::XrcDomain;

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

/// A running card: one that this process has booted, or one that its [owner](crate::share) shares.
///
/// Every handle made from it keeps the card running, so they can be dropped in any order. The last one
/// shuts the card down, or for a client leaves it to its owner. [`Device::close`] does the same, and reports how it went.
#[doc(alias("ibv_context", "hca"))]
pub struct Device {
    side: Side,
    pub(crate) context: Arc<Context>,
    events: EventStream,
    identity: Identity,
    stages: Vec<(Stage, Duration)>,
}

enum Side {
    Owner { agent: Option<Arc<Agent>>, hca: Arc<Hca>, name: String, is_model: bool },
    Client(Arc<Connection>),
}

impl Device {
    fn attach(socket: &std::path::Path, blueflame: Option<bool>) -> Result<Self> {
        let (context, events, identity, connection) = crate::share::attach(socket, blueflame)?;
        Ok(Self {
            side: Side::Client(connection),
            context: Arc::new(context),
            events,
            identity,
            stages: Vec::new(),
        })
    }

    pub(crate) fn hca(&self) -> Option<&Arc<Hca>> {
        if let Side::Owner { hca, .. } = &self.side { Some(hca) } else { None }
    }

    /// Lets other processes use the card, as [clients](crate::share), until the result is dropped. It starts a thread,
    /// and one more for each client.
    ///
    /// # Errors
    /// [`Error::Invalid`] if this process is a client itself.
    pub fn share(&self, listener: Listener) -> Result<Server> {
        let Side::Owner { agent, hca, name, is_model } = &self.side else {
            return Err(Error::Invalid(
                "only a card's owner can share it, and this process is a client".into(),
            ));
        };
        let (agent, hca, identity) = (agent.clone(), hca.clone(), self.identity.clone());
        Server::start(listener, Offer { agent, hca, identity, device: name.clone(), is_model: *is_model })
    }

    /// Whether another process owns the card.
    pub fn is_client(&self) -> bool {
        self.context.is_client
    }

    /// Whether its QPs use [BlueFlame](OpenOptions::blueflame).
    pub fn has_blueflame(&self) -> bool {
        self.context.bar2.blueflame.is_some()
    }

    /// Opens the card that `name` gives as a [`Locator`](crate::Locator), with the default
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
        self.context.caps()
    }

    /// How much of that is set up.
    pub fn quotas(&self) -> Quotas {
        self.context.card.quotas
    }

    /// How long each stage of bring-up took. A client has none.
    pub fn stages(&self) -> &[(Stage, Duration)] {
        &self.stages
    }

    /// What it holds now. An owner's objects include its clients', and a client has no tables: its contexts
    /// are in its owner's.
    pub fn usage(&self) -> Usage {
        let Counts { objects: [qps, srqs, cqs, regions], context_bytes, table_bytes, idle_bytes } =
            self.context.owner.counts().unwrap_or_default();
        Usage {
            pinned_bytes: self.context.dma.pinned_bytes(),
            dma_bytes: self.context.dma.bytes_in_use() + idle_bytes,
            table_bytes,
            context_bytes,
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
        Port::new(&self.context, number)
    }

    /// Creates a protection domain.
    ///
    /// # Errors
    /// [`Error::Exhausted`].
    pub fn protection_domain(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(&self.context)
    }

    /// Creates a CQ, from its capacity or a [`CqConfig`].
    ///
    /// # Errors
    /// [`Error::OutOfRange`] for a capacity beyond the card's limit, [`Error::Exhausted`], or a failed command.
    pub fn completion_queue(&self, config: impl Into<CqConfig>) -> Result<CompletionQueue> {
        CompletionQueue::new(&self.context, config.into())
    }

    /// Creates an XRC domain.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if the card has no XRC, and those of [`Device::completion_queue`].
    pub fn xrc_domain(&self) -> Result<XrcDomain> {
        XrcDomain::new(&self.context, || create_idle(&self.context))
    }

    /// Opens the XRC domain of `file`, and creates it if no process holds it. As in verbs, the file's inode is the
    /// domain's name, and its contents do not matter.
    ///
    /// # Errors
    /// As for [`Device::xrc_domain`].
    #[doc(alias = "ibv_open_xrcd")]
    pub fn open_xrc_domain(&self, file: impl AsFd) -> Result<XrcDomain> {
        XrcDomain::open(&self.context, file.as_fd(), || self.xrc_domain())
    }

    /// Takes the oldest event, if there is one.
    ///
    /// There is room for every queue of the [`Profile`](crate::Profile) to report at once: from 4096 to 131072
    /// events, and 8192 by default. [`Event::Lost`] stands for those that found none.
    #[doc(alias = "ibv_get_async_event")]
    pub fn next_event(&self) -> Option<Event> {
        self.context.owner.fetch_events();
        self.events.next_event()
    }

    /// A descriptor for `poll` or an event loop, readable while [`Device::next_event`] has something. Do not read it.
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Another copy of all events from now on, for a part of the program that must not take those of
    /// [`Device::next_event`].
    ///
    /// # Errors
    /// If the process has no descriptor left.
    pub fn event_stream(&self) -> Result<EventStream> {
        self.context.owner.fetch_events();
        Ok(self.context.listeners.stream(self.context.platform.event_counter()?))
    }

    /// Takes one class of management datagrams on a port. Ethernet has only the connection manager's.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless the device was opened with [`OpenOptions::management`], and [`Error::Port`] if the
    /// port lacks the class or the class has an owner.
    pub fn management_class(&self, port: u8, class: u8) -> Result<ManagementClass> {
        let agent: Arc<dyn Management> = match &self.side {
            Side::Owner { agent, .. } => agent.clone().ok_or_else(unmanaged)?,
            Side::Client(connection) => connection.clone(),
        };
        ManagementClass::new(agent, &self.context, self.port(port)?.number(), class)
    }

    /// Takes part in all classes of an InfiniBand port, beside their owners.
    ///
    /// # Errors
    /// As for [`Device::management_class`], and [`Error::Invalid`] in a client.
    pub fn management_port(&self, port: u8) -> Result<ManagementPort> {
        ManagementPort::new(self.agent()?.ok_or_else(unmanaged)?, &self.context, self.port(port)?.number())
    }

    /// Takes the frames of an Ethernet port that are not RoCE.
    ///
    /// # Errors
    /// [`Error::Port`] if the port is not Ethernet or they are taken, and [`Error::Invalid`] in a client.
    pub fn frames(&self, port: u8) -> Result<Frames> {
        Frames::new(self.agent()?, &self.context, self.port(port)?.number())
    }

    fn agent(&self) -> Result<Option<Arc<Agent>>> {
        match &self.side {
            Side::Owner { agent, .. } => Ok(agent.clone()),
            Side::Client(_) => {
                Err(Error::Invalid("only the card's owner can do that, and this process is a client".into()))
            }
        }
    }

    /// How many MSI-X vectors its CQs are spread over.
    pub fn completion_vectors(&self) -> u8 {
        self.context.card.completion_vectors
    }

    /// Looks whether the firmware is alive, as a thread of the device does ten times a second.
    ///
    /// Once the card has failed, every outstanding request completes as [flushed](crate::Syndrome::Flushed), and
    /// this says why. Drop the handles and open the device again.
    ///
    /// # Errors
    /// [`Error::Fatal`], [`Error::NotResponding`] or [`Error::OwnerGone`].
    #[doc(alias = "catas")]
    pub fn check_health(&self) -> Result<()> {
        self.context.owner.check_health()
    }

    /// Reads the card's own clock, which [timestamps](CqConfig::timestamps) come from.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if the card has none, or a failed command.
    #[doc(alias = "ibv_query_rt_values_ex")]
    pub fn clock(&self) -> Result<ClockReading> {
        self.context.owner.clock()
    }

    /// The host's clock, which has an arbitrary start. It is real time, unless a model runs on a virtual clock.
    pub fn now(&self) -> Duration {
        self.context.platform.now()
    }

    /// Lets `time` pass on the device's clock. A model on a virtual clock works only during this.
    pub fn sleep(&self, time: Duration) {
        self.context.platform.sleep(time);
    }

    /// Shuts the card down and frees its memory. A client only leaves it.
    ///
    /// # Errors
    /// [`Error::Invalid`] if other handles exist; the card then shuts down when the last one is dropped.
    /// [`Error::Shutdown`] if the card failed a command now, or would not let go of an object earlier.
    pub fn close(self) -> Result<()> {
        let in_use = || {
            Error::Invalid("the device still has ports, domains, regions, queues or a server; it closes with the last of them".into())
        };
        let Self { side, context, .. } = self;
        match side {
            Side::Client(connection) => {
                Arc::into_inner(context).ok_or_else(in_use).and_then(|_context| connection.leave())
            }
            Side::Owner { agent, hca, .. } => {
                drop((agent, context));
                let mut hca = Arc::into_inner(hca).ok_or_else(in_use)?;
                hca.events.stop();
                hca.firmware.shut_down()
            }
        }
    }
}

debug_by!(Device: identity, usage);
