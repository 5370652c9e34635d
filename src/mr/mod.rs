//! Protection domains, memory regions and windows, and the descriptors that requests carry.
//!
//! Linux: `mr.c` and `pd.c`. Notes: `docs/hw-notes.md#keys`.

mod access;
mod descriptor;
mod fast;
mod mpt;
mod pd;
mod pinned;
mod raw;
mod region;
mod window;

pub(crate) use access::Rights;
pub use access::{RemoteAccess, RemoteAddress};
pub(crate) use descriptor::Sge;
pub use descriptor::{Destination, Source};
pub(crate) use fast::Binding;
pub use fast::{FastRegion, Piece};
pub use pd::ProtectionDomain;
pub(crate) use pinned::Pending;
pub use raw::{Access, Mr, MrAttributes};
pub use region::Region;
pub use window::{Bind, MemoryWindow, Mw, WindowType};
