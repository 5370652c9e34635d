//! Queue pairs (QPs): their contexts, their changes of state, and their send queues.

mod attributes;
mod context;
mod control;
mod rc;
mod request;
mod send_queue;
mod sender;
mod wqe;

pub use attributes::{QpAttributes, QpState, QpStatus};
pub use control::QueuePair;
pub(crate) use control::{Control, Controlled, Role};
pub use rc::{RcBatch, RcQp};
pub use request::SendRequest;
pub use send_queue::SendQueueConfig;
pub(crate) use sender::{Batch, Sender};
pub(crate) use wqe::idle_ring;
