//! Event queues (EQs): how the card reports what has happened, and how it interrupts. Only its owner has them.
//!
//! Linux: `eq.c`. Notes: `docs/hw-notes.md#completions-and-events`.

mod dispatch;
mod eqe;
mod queue;
mod service;
mod watchdog;

pub(crate) use dispatch::{Holder, OWNER_SESSION};
pub(crate) use service::{Events, Interrupts};
