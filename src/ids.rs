//! The 24-bit numbers by which peers address queues.

use std::fmt;

use crate::error::{Error, check_range};

/// Queue numbers, packet sequence numbers and ring indices are all this wide.
pub(crate) const MASK_24: u32 = 0xff_ffff;

/// The number of a queue pair.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[doc(alias = "qp_num")]
pub struct Qpn(#[serde(deserialize_with = "within_24_bits")] u32);

/// The number of a shared receive queue. Every XRC send names one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[doc(alias = "srq_num")]
pub struct Srqn(#[serde(deserialize_with = "within_24_bits")] u32);

fn within_24_bits<'de, D: serde::Deserializer<'de>>(from: D) -> Result<u32, D::Error> {
    check_range("a queue's number", serde::Deserialize::deserialize(from)?, 0..=MASK_24)
        .map_err(serde::de::Error::custom)
}

macro_rules! queue_number {
    ($name:ident, $what:literal) => {
        impl $name {
            /// Checks a number that came from a peer.
            ///
            /// # Errors
            /// [`Error::OutOfRange`] if it needs more than 24 bits.
            #[inline]
            pub fn new(number: u32) -> Result<Self, Error> {
                check_range($what, number, 0..=MASK_24).map(Self)
            }

            /// The number.
            #[inline(always)]
            pub fn get(self) -> u32 {
                self.0
            }

            /// Takes the number from a word of the card's, whose top byte holds other things.
            #[inline(always)]
            pub(crate) fn from_word(word: u32) -> Self {
                Self(word & MASK_24)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#08x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }
    };
}

queue_number!(Qpn, "a QP number");
queue_number!(Srqn, "an SRQ number");

impl Qpn {
    /// What a datagram for a multicast group is sent to.
    pub const MULTICAST: Self = Self(MASK_24);
}
