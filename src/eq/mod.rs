//! Event queues (EQs): how the card reports what has happened, and how it interrupts.

mod backlog;
mod dispatch;
mod event;
mod queue;
mod service;
mod signal;
mod watchdog;

pub use backlog::EventStream;
pub use event::{Event, QpFault};
pub(crate) use service::{Events, Interrupts};
pub(crate) use signal::Signal;
