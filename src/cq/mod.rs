//! Completion queues (CQs): reading the card's entries in place, and handing each to its queue.

mod clean;
mod completion;
mod context;
mod cqe;
mod poll;
mod routes;

pub use completion::{Completion, Operation};
pub use context::CqConfig;
pub use poll::CompletionQueue;
