//! Queue pairs (QPs): their contexts, their changes of state, and their work queues.
//!
//! Linux: `qp.c`, above all `__mlx4_ib_modify_qp`; rdma-core: `mlx4_post_send`. Notes: `docs/hw-notes.md#work-queues`.

mod address;
mod attributes;
mod context;
mod control;
mod mask;
pub(crate) mod opcode;
mod queue_pair;
mod queues;
mod rc;
mod receive_queue;
mod request;
mod role;
mod route;
mod send_queue;
mod transition;
mod uc;
mod ud;
mod wqe;

pub use address::{AddressConfig, AddressHandle, DatagramAddress, Grh};
pub use attributes::{QpAttributes, QpState, QpStatus};
pub(crate) use context::{Fixed, RingShape};
pub(crate) use control::Control;
pub use mask::AttributeMask;
pub(crate) use queue_pair::Controlled;
pub use queue_pair::QueuePair;
pub(crate) use queues::{Batch, QpInit, Queues, follow_state};
pub use rc::{RcBatch, RcQp};
pub(crate) use receive_queue::{Origin, ReceiveQueue};
pub use receive_queue::{QpReceiveBatch, ReceiveQueueConfig, Receives};
pub use request::SendRequest;
pub(crate) use role::{Mlx, Role, Service};
pub(crate) use route::{Hop, ethernet_hop};
pub(crate) use send_queue::SendQueue;
pub use send_queue::SendQueueConfig;
pub use uc::{UcBatch, UcQp};
pub use ud::{UdBatch, UdQp};
pub(crate) use wqe::{ControlSegment, MlxSegment, Transport, unused_slot};
