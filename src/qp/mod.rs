//! Queue pairs (QPs): their contexts, their changes of state, and their work queues.

mod address;
mod attributes;
mod context;
mod control;
mod kinds;
pub(crate) mod opcode;
mod queue_pair;
mod queues;
mod receive_queue;
mod request;
mod role;
mod route;
mod send_queue;
mod transition;
mod wqe;

pub use address::{AddressConfig, AddressHandle, DatagramAddress, Grh};
pub use attributes::{QpAttributes, QpState, QpStatus};
pub(crate) use control::Control;
pub use kinds::{RcBatch, RcQp, UcBatch, UcQp, UdBatch, UdQp};
pub(crate) use queue_pair::Controlled;
pub use queue_pair::QueuePair;
pub(crate) use queues::{Batch, Plan, Queues, idle_rings};
pub use receive_queue::{ReceiveQueueConfig, Receives};
pub use request::SendRequest;
pub(crate) use role::{Role, Service};
pub use route::GlobalRoute;
pub use send_queue::SendQueueConfig;
pub(crate) use wqe::Transport;
