//! A card's state, for a bug report.
//!
//! Linux: nothing like it; `crdump.c` copies registers instead. Notes: `docs/hw-notes.md#objects`.

mod inspector;
mod subjects;

pub(crate) use inspector::View;
pub use inspector::{Inspector, Record, Snapshot};
pub(crate) use subjects::Inventory;
pub use subjects::{IcmTable, Subject};
