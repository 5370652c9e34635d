//! Events as one process sees them: asynchronous ones, completion events, and the card's failure.
//!
//! Linux: `ib_uverbs_async_handler` and `ib_uverbs_comp_handler`. Notes: `docs/hw-notes.md#completions-and-events`.

mod channel;
mod failure;
mod kinds;
mod listeners;
mod stream;

pub(crate) use channel::CompChannel;
pub(crate) use failure::{Cause, Failure};
pub(crate) use kinds::{ECC_ERROR, EE_FATAL, FATAL_WARNING};
pub use kinds::{Event, PortChanges, QpFault};
pub(crate) use listeners::{Listeners, Subscription};
pub use stream::EventStream;
