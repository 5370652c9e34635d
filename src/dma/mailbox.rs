//! Copies for the control path: mailboxes, ICM, MTTs, and rings before the card has them.
//!
//! One thread at a time uses such memory, while the card does not. A region's bytes can race with both, so they never
//! come this way: vm-memory's copies are plain `memcpy`.
#![allow(unsafe_code)]

use vm_memory::{Bytes, VolatileMemoryError, VolatileSlice};
use zerocopy::{Immutable, IntoBytes};

use super::{DmaBuf, PAGE};
use crate::error::{Error, Result};

fn out_of_bounds(cause: VolatileMemoryError) -> Error {
    Error::io("copying memory of the card's")(std::io::Error::other(cause))
}

impl DmaBuf {
    fn slice(&self) -> VolatileSlice<'_> {
        // SAFETY: the bytes are mapped for as long as `self` is borrowed, and no reference to them exists.
        unsafe { VolatileSlice::new(self.at(0, self.len()).as_ptr(), self.len()) }
    }

    pub(crate) fn store(&self, offset: usize, value: &(impl IntoBytes + Immutable + ?Sized)) -> Result<()> {
        self.slice().write_slice(value.as_bytes(), offset).map_err(out_of_bounds)
    }

    pub(crate) fn load(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.slice().read_slice(into, offset).map_err(out_of_bounds)
    }

    pub(crate) fn fill(&self, byte: u8) {
        let (page, mut rest) = ([byte; PAGE], Ok(self.slice()));
        while let Ok(slice) = rest {
            slice.copy_from(&page);
            rest = slice.offset(PAGE);
        }
    }
}
