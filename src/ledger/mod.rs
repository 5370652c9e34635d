//! What a queue shares with the poller of its CQ.
//!
//! A queue needs its CQ, and a CQ must find its queues. This floor below both cuts that knot. A *ledger*
//! says which requests are outstanding, and has one writer on each side, so neither side takes a lock or
//! an atomic read-modify-write. A queue joins and leaves through the CQ's *door*, by a note in its *inbox*.

mod door;
mod inbox;
mod link;
mod ordered;
mod shared;

pub(crate) use door::Door;
pub(crate) use inbox::{Inbox, Note, Queue, Receiver, Route, Supply, distance};
pub use link::CqHandle;
pub(crate) use link::{CqShared, Membership};
pub(crate) use ordered::OrderedLedger;
pub(crate) use shared::{Poster, Returner, SrqLedger, Taken};
