//! Protection domains, memory regions and the descriptors that requests carry.

mod descriptor;
mod mpt;
mod pd;
mod region;

pub(crate) use descriptor::Segment;
pub use descriptor::{Destination, Source};
pub use pd::ProtectionDomain;
pub use region::Region;
