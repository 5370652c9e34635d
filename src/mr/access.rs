//! What a peer may do to a region, and how it names one.

bitflags::bitflags! {
    /// What peers may do. An access needs the right from both the region and the QP that serves it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct RemoteAccess: u8 {
        /// RDMA reads.
        const READ = 1 << 0;
        /// RDMA writes.
        const WRITE = 1 << 1;
        /// Compare-and-swap and fetch-and-add.
        const ATOMIC = 1 << 2;
    }
}

impl RemoteAccess {
    /// Local read and write, then these three: an MPT entry and a fast-register WQE have them in that order.
    pub(crate) fn with_local_rights(self) -> u32 {
        u32::from((self & Self::all()).bits()) << 2 | 0b11
    }
}

/// A place in a peer's memory. It is plain data, to be sent to the peer that may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteAddress {
    /// The address by which the peer's card knows the byte.
    pub address: u64,
    /// The key of its region.
    pub key: u32,
}

impl RemoteAddress {
    /// The place `bytes` further on.
    #[must_use]
    #[inline]
    pub fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}
