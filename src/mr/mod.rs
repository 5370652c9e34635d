//! Protection domains, memory regions and the descriptors that requests carry.

mod access;
mod descriptor;
mod fast;
mod mpt;
mod pd;
mod pinned;
mod region;

pub use access::{RemoteAccess, RemoteAddress};
pub(crate) use descriptor::Segment;
pub use descriptor::{Destination, Source};
pub(crate) use fast::Binding;
pub use fast::{FastRegion, Piece};
pub use pd::ProtectionDomain;
pub(crate) use pinned::Pending;
pub use region::Region;
