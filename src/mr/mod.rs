//! Protection domains, memory regions and the descriptors that requests carry.

mod access;
mod descriptor;
mod fast;
mod mpt;
mod pd;
mod region;

pub use access::{RemoteAccess, RemoteAddress};
pub(crate) use descriptor::Segment;
pub use descriptor::{Destination, Source};
pub(crate) use fast::{Binding, Pending};
pub use fast::{FastRegion, Piece};
pub use pd::ProtectionDomain;
pub use region::Region;
