//! Completion queues (CQs): reading the card's entries in place, and handing each to its queue.

mod completion;
mod context;
mod cqe;
mod notify;
mod poll;
mod queue;
mod resize;
mod routes;
#[cfg(all(test, feature = "model"))]
mod tests;

pub use completion::{Completion, DatagramSource, Operation};
pub use context::CqConfig;
pub use notify::Notify;
pub use queue::CompletionQueue;
