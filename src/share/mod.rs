//! One card, many processes. The process that booted the card is its *owner*. *Clients* attach over a unix socket, and
//! then post and poll on their own rings and doorbell pages, as the owner would.
//!
//! The owner binds a [`Listener`] and gives it to [`Device::share`](crate::Device::share). A client opens the device
//! `shared:PATH`. Processes meet in an [XRC domain](crate::Device::open_xrc_domain), where one
//! [target](crate::XrcTarget::open) delivers to the SRQs of all.
//!
//! - When a client ends, however it does, the owner stops its QPs, frees its objects, and only then unmaps its memory.
//! - When the owner ends or the card fails, every client's work is flushed, its waits end in an error, and it lets the
//!   card go.
//! - VFIO's descriptors give all of the card, so clients are not guarded from each other. The owner admits only its own
//!   user and root.
//!
//! Linux: `ib_uverbs`, and the comm channel of `cmd.c`. Notes: `docs/hw-notes.md#sharing`.

mod client;
mod connection;
mod lender;
mod listener;
mod protocol;
mod serve;
mod server;
mod socket;
mod wire_error;

pub(crate) use client::attach;
pub(crate) use connection::Connection;
pub use connection::status;
pub use listener::Listener;
pub(crate) use listener::{default_sockets, is_listening};
pub use protocol::{ClientStatus, Status};
pub(crate) use serve::Offer;
pub use server::Server;

/// The environment variable in which `mlx4ctl run` tells its command's processes where their owner listens.
pub const SOCKET_VARIABLE: &str = "MLX4_SOCKET";
/// What the socket for librdmacm's programs adds to the name of the owner's.
pub const RDMA_CM_SUFFIX: &str = ".cm";
/// The same for libibumad's.
pub const UMAD_SUFFIX: &str = ".umad";
