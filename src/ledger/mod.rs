//! What a queue shares with the poller of its CQ.
//!
//! A queue needs its CQ, and a CQ must find its queues. This floor below both cuts that knot. A *ledger*
//! says which requests are outstanding, and has one writer on each side, so neither side takes a lock or
//! an atomic read-modify-write.

mod attachments;
mod link;
mod ordered;
mod route;
mod shared;
mod unpolled;

pub(crate) use attachments::{Attachments, Locked};
pub use link::CqHandle;
pub(crate) use link::{Attachment, CqShared};
pub(crate) use ordered::OrderedLedger;
pub(crate) use route::{Queue, Receiver, Route, SrqUser};
pub(crate) use shared::{Poster, Returner, SrqLedger, Taken};
pub(crate) use unpolled::{CqeBytes, CqeCopy, Unpolled};
