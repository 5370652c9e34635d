//! Completion queues (CQs): reading the card's entries in place, and handing each to its queue.
//!
//! Linux: `cq.c`; rdma-core: `mlx4_poll_cq`. Notes: `docs/hw-notes.md#completions-and-events`.

mod completion;
mod context;
mod cqe;
mod notify;
mod poll;
mod queue;
mod resize;
mod run;
#[cfg(all(test, feature = "model"))]
mod tests;

pub use completion::{Completion, DatagramSource, Operation};
pub use context::CqConfig;
pub(crate) use context::create_idle;
pub use notify::Notify;
pub use queue::CompletionQueue;
