//! Shared receive queues (SRQs): receive buffers that many connections draw on.
//!
//! An SRQ is not a ring but a linked list that the card follows, from each WQE to the one it names. It has
//! no doorbell register: software counts its posts in a record in host memory.
//!
//! Linux: `srq.c`; rdma-core: `mlx4_post_srq_recv`. Notes: `docs/hw-notes.md#work-queues`.

mod context;
mod owned;
mod repost;
mod tokens;
mod wqe;

pub(crate) use context::{Reports, Scope};
pub use context::{SrqHandle, SrqStatus};
pub use owned::{ForeignTicket, OwnedSrq, OwnedSrqConfig, RepostBatch, Ticket};
pub(crate) use repost::repost_dropped;
pub use tokens::{ReceiveBatch, Srq, SrqConfig};
pub(crate) use wqe::WqeList;
