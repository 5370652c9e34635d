//! Scatter/gather entries: each sge is a piece of a region, in the form in which work requests carry it.

use std::mem::offset_of;

use zerocopy::big_endian::{U32, U64};

use crate::dma::Wqe;

layout! {
    /// One entry of a gather or scatter list.
    struct DataSegment[16] {
        0x00 => byte_count: U32,
        0x04 => lkey: U32,
        0x08 => address: U64,
    }
}

/// A [`DataSegment`] in native integers, which stay in registers. Copied as bytes, it goes through the
/// stack in pieces of another width, and the CPU stalls.
#[derive(Clone, Copy)]
pub(crate) struct Sge {
    pub(super) byte_count: u32,
    pub(super) lkey: u32,
    pub(super) address: u64,
}

impl Sge {
    pub(crate) const BYTES: usize = size_of::<DataSegment>();
    /// In a send's byte count: the bytes follow in the WQE itself.
    pub(crate) const INLINE: u32 = 1 << 31;
    /// Ends a short scatter list, by a key that no region has.
    pub(crate) const END_OF_LIST: Self = Self { byte_count: 0, lkey: 0x100, address: 0 };

    /// A count of zero means 2 GiB to the card. In a send, empty inline data is the way to say nothing.
    #[inline(always)]
    pub(super) fn count_of(len: u32) -> u32 {
        if len == 0 { Self::INLINE } else { len }
    }

    /// Writes a receive's list from `at` on, and ends it if the WQE has room for more.
    #[inline(always)]
    pub(crate) fn write_scatter_list<const MIN: usize>(
        wqe: &mut Wqe<'_, MIN>,
        mut at: usize,
        buffers: &[Destination],
    ) {
        for buffer in buffers {
            buffer.0.write(wqe, at, false);
            at += Self::BYTES;
        }
        if at + Self::BYTES <= wqe.len() {
            Self::END_OF_LIST.write(wqe, at, false);
        }
    }

    /// Writes the segment at `at`. With `count_last`, the card sees the byte count only after the rest.
    #[inline(always)]
    pub(crate) fn write<const MIN: usize>(self, wqe: &mut Wqe<'_, MIN>, at: usize, count_last: bool) {
        wqe.put(at + offset_of!(DataSegment, address), &U64::new(self.address));
        if count_last {
            wqe.put(at + offset_of!(DataSegment, lkey), &U32::new(self.lkey));
            wqe.commit(at + offset_of!(DataSegment, byte_count), self.byte_count);
        } else {
            wqe.put(at, &U64::new(u64::from(self.byte_count) << 32 | u64::from(self.lkey)));
        }
    }
}

/// Bytes of a [`Region`](crate::Region) for the card to read.
///
/// It does not keep its region alive. Once the region is dropped, a request that uses it fails with
/// [`Syndrome::LocalProtection`](crate::Syndrome::LocalProtection) and touches no memory.
#[derive(Clone, Copy)]
#[doc(alias("sge", "ibv_sge"))]
pub struct Source(pub(crate) Sge);

/// Bytes of a [`Region`](crate::Region) for the card to write. Like a [`Source`], it does not keep its region alive.
#[derive(Clone, Copy)]
#[doc(alias("sge", "ibv_sge"))]
pub struct Destination(pub(crate) Sge);

#[allow(unsafe_code)]
impl Source {
    /// Any bytes of any region, as an `ibv_sge` names them. `len` must be below 2 GiB.
    ///
    /// # Safety
    /// The card reads whatever region has `lkey` when the request runs. Nothing may have a mutable reference to those bytes then.
    #[inline(always)]
    pub unsafe fn from_raw(address: u64, len: u32, lkey: u32) -> Self {
        Self(Sge { byte_count: Sge::count_of(len), lkey, address })
    }
}

#[allow(unsafe_code)]
impl Destination {
    /// Like [`Source::from_raw`]. To the card, a `len` of zero is 2 GiB.
    ///
    /// # Safety
    /// The card writes whatever region has `lkey` when the request runs. Nothing may have a reference to those bytes then.
    #[inline(always)]
    pub unsafe fn from_raw(address: u64, len: u32, lkey: u32) -> Self {
        Self(Sge { byte_count: len, lkey, address })
    }
}

macro_rules! describe_sge {
    ($($name:ident),+) => {$(
        impl $name {
            /// Its length in bytes.
            pub fn len(&self) -> usize {
                (self.0.byte_count & !Sge::INLINE) as usize
            }

            /// Whether it has no bytes.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The address by which the card knows its first byte. It is not a pointer.
            pub fn address(&self) -> u64 {
                self.0.address
            }
        }

        debug_by!($name: address, len);
    )+};
}

describe_sge!(Source, Destination);
