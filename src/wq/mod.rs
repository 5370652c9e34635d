//! Work queues as the poller of their CQ sees them.
//!
//! A queue needs its CQ, and a CQ must find its queues, so what they share lies here, below both: the `wr_id` of each
//! outstanding request, and the list of the CQ's queues. Each word of the first has one writer, the poster or the poller,
//! so neither takes a lock or an atomic read-modify-write.
//!
//! Linux: `struct mlx4_ib_wq`, the `wrid` arrays, and `__mlx4_ib_cq_clean`.
//! Notes: `docs/hw-notes.md#completions-and-events`.

mod attachments;
mod cq_handle;
mod route;
mod srq_slots;
mod unpolled;
mod wr_ids;

pub(crate) use attachments::{Attachments, Attention, Locked};
pub use cq_handle::CqHandle;
pub(crate) use cq_handle::{Attachment, CqShared};
pub(crate) use route::{Bequest, Queue, Receiver, Route, SharedCompleter, SrqUser};
pub(crate) use srq_slots::{BufferId, PLACE, Posts, SrqCompleter, SrqPoster, SrqSlots, Taken};
pub(crate) use unpolled::{CqeBytes, Unpolled};
pub(crate) use wr_ids::WrIds;
