//! Completion queues (CQs): reading the card's entries in place, and handing each to its queue.

mod clean;
mod completion;
mod context;
mod cqe;
mod notify;
mod poll;
mod resize;
mod routes;

pub use completion::{Completion, DatagramSource, Operation};
pub use context::CqConfig;
pub use notify::Notify;
pub use poll::CompletionQueue;
