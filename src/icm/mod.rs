//! Interconnect context memory (ICM): host memory in which the card keeps the state of every object.
//!
//! The card sees one large virtual space. A [`Profile`] sizes the tables in it, and each table is backed
//! block by block, as its entries come into use.
//!
//! Linux: `icm.c` and `profile.c`. Notes: `docs/hw-notes.md#context-memory`.

mod backing;
mod layout;
mod mtt;
mod numbers;
mod profile;

pub(crate) use backing::Icm;
pub(crate) use layout::{ContextKind, Layout, Table};
pub(crate) use mtt::{Mtt, MttPlace, PRESENT, Translation};
pub(crate) use numbers::{Number, Numbers};
pub use profile::Profile;
