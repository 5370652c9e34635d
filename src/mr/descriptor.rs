//! Pieces of regions, in the form in which work requests carry them.

use zerocopy::big_endian::{U32, U64};

layout! {
    /// One entry of a gather or scatter list.
    pub(crate) struct DataSegment[16] {
        0x00 => byte_count: U32,
        0x04 => lkey: U32,
        0x08 => address: U64,
    }
}

impl DataSegment {
    /// In a send's byte count: the bytes follow in the WQE itself.
    pub(crate) const INLINE: u32 = 1 << 31;
    /// The key that ends a short scatter list.
    const INVALID_LKEY: u32 = 0x100;

    #[inline(always)]
    pub(super) fn new(byte_count: u32, lkey: u32, address: u64) -> Self {
        Self {
            byte_count: byte_count.into(),
            lkey: lkey.into(),
            address: address.into(),
            ..zerocopy::FromZeros::new_zeroed()
        }
    }

    #[inline(always)]
    pub(crate) fn end_of_list() -> Self {
        Self::new(0, Self::INVALID_LKEY, 0)
    }
}

macro_rules! descriptor {
    ($(#[doc = $doc:literal])+ $name:ident) => {
        $(#[doc = $doc])+
        ///
        /// It does not keep its region alive. Once the region is dropped, a request that uses it fails with
        /// [`Syndrome::LocalProtection`](crate::Syndrome::LocalProtection) and touches no memory.
        #[derive(Clone, Copy)]
        pub struct $name(pub(crate) DataSegment);

        impl $name {
            /// Its length in bytes.
            pub fn len(&self) -> usize {
                (self.0.byte_count.get() & !DataSegment::INLINE) as usize
            }

            /// Whether it has no bytes.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The address by which the card knows its first byte. It is not a pointer.
            pub fn address(&self) -> u64 {
                self.0.address.get()
            }
        }

        debug_by!($name: address, len);
    };
}

descriptor! {
    /// Bytes of a [`Region`](crate::Region) for the card to read.
    Source
}

descriptor! {
    /// Bytes of a [`Region`](crate::Region) for the card to write.
    Destination
}
