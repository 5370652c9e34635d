//! A userspace driver for Mellanox ConnectX-3 (mlx4) cards. It takes a PCI function through VFIO, boots
//! the firmware and runs RDMA, with no kernel driver and no `unsafe` in your code.
//!
//! One whole XRC transfer, from a port to itself:
//!
//! ```
//! use std::time::Duration;
//!
//! use mlx4_vfio::{
//!     Device, OwnedSrqConfig, QpAttributes, QueuePair, SendQueueConfig, SendRequest, XrcInitiator, XrcTarget,
//! };
//!
//! # #[cfg(not(feature = "model"))] fn main() {}
//! # #[cfg(feature = "model")]
//! fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     // For a card, give its address: "0000:03:00.0".
//!     let device = Device::open("model")?;
//!     let lid = device.port(1)?.activate(1, Duration::from_secs(30))?.lid;
//!     let pd = device.protection_domain()?;
//!     let mut cq = device.completion_queue(32)?;
//!
//!     // The receiving side: any number of SRQs, and one target for each peer.
//!     let domain = device.xrc_domain()?;
//!     let mut srq = domain.owned_srq(&pd, &cq, OwnedSrqConfig::new(16, 4096))?;
//!     let mut target = XrcTarget::new(&domain)?;
//!
//!     // The sending side. Two hosts would exchange these numbers over TCP.
//!     let mut initiator = XrcInitiator::new(&pd, &cq, SendQueueConfig::new(16))?;
//!     target.connect(&QpAttributes::to(lid, initiator.number()))?;
//!     initiator.connect(&QpAttributes::to(lid, target.number()))?;
//!     initiator.post(srq.number(), SendRequest::inline(0, b"hello").signaled(false))?;
//!
//!     let deadline = device.now() + Duration::from_secs(5);
//!     let completion = loop {
//!         match cq.poll()? {
//!             Some(completion) => break completion,
//!             None if device.now() < deadline => device.sleep(Duration::from_micros(10)),
//!             None => return Err("no message came".into()),
//!         }
//!     };
//!     completion.status()?;
//!     assert_eq!(completion.srqn(), Some(srq.number()));
//!
//!     // The ticket lends the message where the card put it, and is spent to post the buffer again.
//!     let ticket = completion.into_ticket().ok_or("not a receive")?;
//!     assert_eq!(srq.payload(&ticket)?, b"hello");
//!     srq.repost(ticket)?;
//!     Ok(())
//! }
//! ```
//!
//! **Nothing here has yet run on silicon.** It runs on a strict software model of the card.
//!
//! # The objects
//!
//! | Object | Made by | Job |
//! |---|---|---|
//! | [`Device`] | [`Device::open`], [`OpenOptions`] | The running card |
//! | [`Port`] | [`Device::port`] | Link state and addresses, on InfiniBand or Ethernet |
//! | [`Region`] | [`Region::new`], in a [`ProtectionDomain`] | Memory, as [`Source`]s and [`Destination`]s |
//! | [`CompletionQueue`] | [`Device::completion_queue`] | Gives a [`Completion`] for each request |
//! | [`Srq`], [`OwnedSrq`] | [`XrcDomain`], or their `new` | Receive buffers: yours, or the queue's own |
//! | [`XrcInitiator`], [`XrcTarget`], [`RcQp`], [`UcQp`], [`UdQp`] | their `new` | Carry [`SendRequest`]s: see [`QueuePair`] |
//! | [`FastRegion`], [`Registrar`], [`MemoryWindow`] | their `new` | A key for one I/O at a time |
//!
//! # Ownership
//!
//! - Handles can be dropped in any order, on any thread. Memory is freed only when the card has confirmed
//!   letting go of it.
//! - Each queue is used through `&mut self`, and can be on another thread than its CQ. Posting and polling
//!   take no lock.
//! - A request does not keep its region alive. If the region has gone, the request fails and touches nothing.
//! - A child process must not use or drop its parent's handles: it has none of their memory.

#![warn(
    missing_debug_implementations,
    unnameable_types,
    clippy::missing_errors_doc,
    clippy::missing_panics_doc
)]

#[macro_use]
mod macros;

// Each module imports only from those above it.
mod bits;
mod prefetch;
mod stage;
mod sync;
mod table;
pub mod trace;
mod wrapping;

mod error;

mod addresses;
mod ids;
mod link;

pub mod discovery;
mod mad;

pub mod platform;

mod dma;
mod event;

mod cmd;

mod snapshot;

mod fw;

mod icm;

mod eq;

mod owner;

mod context;

mod mr;
mod port;
mod wq;

mod srq;

mod qp;

mod xrc;

mod cq;

mod agent;
mod registrar;

pub mod share;

mod device;

pub mod raw;

#[cfg(doctest)]
mod compile_fail;

pub use addresses::{Gid, GlobalRoute, Mac, RoceAddress, RoceVersion};
pub use agent::{Frames, ManagementClass, ManagementPort};
pub use cq::{Completion, CompletionQueue, CqConfig, DatagramSource, Notify, Operation};
pub use device::{CqeSize, Device, Locator, OpenOptions, Reset, Usage};
pub use error::{BadCompletion, BoundsError, Error, ErrorKind, PostError, Result, Syndrome, WorkError};
pub use event::{Event, EventStream, PortChanges, QpFault};
pub use fw::{Capabilities, ClockReading, Features, FirmwareVersion, Identity};
pub use icm::Profile;
pub use ids::{Qpn, Srqn};
pub use link::{LinkLayer, Mtu};
pub use mad::{Mad, MadHeader};
/// The card in software.
#[cfg(feature = "model")]
pub use mlx4_model as model;
pub use mr::{
    Destination, FastRegion, MemoryWindow, Piece, ProtectionDomain, Region, RemoteAccess, RemoteAddress,
    Source, WindowType,
};
pub use owner::Quotas;
pub use port::{PhysicalState, Port, PortInfo, PortState};
pub use qp::{
    AddressConfig, AddressHandle, DatagramAddress, Grh, QpAttributes, QpReceiveBatch, QpState, QpStatus,
    QueuePair, RcBatch, RcQp, ReceiveQueueConfig, Receives, SendQueueConfig, SendRequest, UcBatch, UcQp,
    UdBatch, UdQp,
};
pub use registrar::Registrar;
pub use srq::{
    ForeignTicket, OwnedSrq, OwnedSrqConfig, ReceiveBatch, RepostBatch, Srq, SrqConfig, SrqHandle, SrqStatus,
    Ticket,
};
pub use stage::Stage;
pub use wq::CqHandle;
pub use xrc::{XrcBatch, XrcDomain, XrcInitiator, XrcTarget};

/// For bringing a card up and for bug reports: checks of the host, commands by hand, and snapshots.
pub mod inspect {
    pub use crate::device::{Call, Console, Reply};
    pub use crate::platform::sysfs::PciFunction;
    pub use crate::snapshot::{IcmTable, Inspector, Record, Snapshot, Subject};
}
