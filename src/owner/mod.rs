//! What only the process that booted the card can do: deal out numbers, context memory and MTTs, send commands, route
//! events, and set the ports up.
//!
//! Queues reach all that through [`Owner`], and see nothing else of this folder. It is cut at the object: a process asks
//! for one, builds its context itself, and hands that over. The owner keeps a [record](resource) of each object, from
//! which it can destroy the object with no help. mlx4's virtual functions work in this way.
//!
//! Linux: `resource_tracker.c`, and the allocators of `qp.c`, `srq.c`, `cq.c`, `mr.c` and `pd.c`.
//! Notes: `docs/hw-notes.md#objects`.

mod check;
mod hca;
mod multicast;
pub(crate) mod op_req;
mod port;
mod resource;
mod roce;
mod seam;
mod session;
mod uar;

pub(crate) use hca::Hca;
pub(crate) use multicast::{check_group, steering_group};
pub(crate) use roce::{EthernetPort, ROCE_UDP_PORT, Resolver, RoceTables};
pub(crate) use seam::{CardInfo, Counts, Grant, Handle, Kind, Memory, Owner, Spec};
pub use seam::{Membership, Quotas};
pub(crate) use session::Session;
pub(crate) use uar::{Bar2, UarAllocator};
