//! What a peer may do to a region, and how it names one.

bitflags::bitflags! {
    /// What peers may do. An access needs the right from both the region and the QP that serves it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    #[doc(alias = "ibv_access_flags")]
    pub struct RemoteAccess: u8 {
        /// RDMA reads.
        const READ = 1 << 0;
        /// RDMA writes.
        const WRITE = 1 << 1;
        /// Compare-and-swap and fetch-and-add.
        const ATOMIC = 1 << 2;
    }
}

bitflags::bitflags! {
    /// In the order that an MPT entry and a fast-register WQE have them. The WQE lacks the last.
    #[derive(Clone, Copy, Debug)]
    pub(crate) struct Rights: u8 {
        const LOCAL_READ = 1 << 0;
        const LOCAL_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_WRITE = 1 << 3;
        const ATOMIC = 1 << 4;
        const BIND = 1 << 5;
    }
}

impl From<RemoteAccess> for Rights {
    fn from(access: RemoteAccess) -> Self {
        let mut rights = Self::LOCAL_READ | Self::LOCAL_WRITE;
        rights.set(Self::REMOTE_READ, access.contains(RemoteAccess::READ));
        rights.set(Self::REMOTE_WRITE, access.contains(RemoteAccess::WRITE));
        rights.set(Self::ATOMIC, access.contains(RemoteAccess::ATOMIC));
        rights
    }
}

/// A place in a peer's memory. It is plain data, to be sent to the peer that may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteAddress {
    /// The address by which the peer's card knows the byte.
    pub address: u64,
    /// The rkey of its region.
    #[doc(alias = "rkey")]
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
