//! Event queues (EQs): how the card reports everything but completions, and how it interrupts.

mod event;
mod queue;
mod service;

pub use event::{Event, QpFault};
pub(crate) use service::Events;
