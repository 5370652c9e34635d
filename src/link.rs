//! What a link speaks, and how large its packets are.

use crate::error::{Error, Result};

/// The most payload in one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Mtu {
    Bytes256 = 1,
    Bytes512,
    Bytes1024,
    Bytes2048,
    Bytes4096,
}

impl Mtu {
    const ALL: [Self; 5] =
        [Self::Bytes256, Self::Bytes512, Self::Bytes1024, Self::Bytes2048, Self::Bytes4096];

    /// The MTU of exactly this size.
    ///
    /// # Errors
    /// [`Error::Invalid`] if InfiniBand has none.
    pub fn from_bytes(bytes: u32) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|mtu| mtu.bytes() == bytes);
        found.ok_or_else(|| {
            Error::Invalid(format!("an MTU must be 256, 512, 1024, 2048 or 4096, not {bytes}"))
        })
    }

    /// Its size.
    pub fn bytes(self) -> u32 {
        128 << self.code()
    }

    /// InfiniBand's number for it, from 1 to 5.
    pub fn code(self) -> u8 {
        self as u8
    }

    pub(crate) fn from_code(code: u8) -> Self {
        Self::ALL[usize::from(code.clamp(1, 5)) - 1]
    }
}

/// What a port speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// InfiniBand.
    InfiniBand,
    /// Ethernet, with RoCE.
    Ethernet,
}
