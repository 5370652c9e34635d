//! Fields that are narrower than a word. Bit 0 is the lowest, as in the card's manual.

use zerocopy::big_endian::{U16, U32};

/// A range of bits, for both encoding and decoding.
#[derive(Clone, Copy)]
pub(crate) struct Bits {
    low: u32,
    pub(crate) mask: u32,
}

/// The bits from `high` down to `low`.
pub(crate) const fn bits(high: u32, low: u32) -> Bits {
    Bits { low, mask: u32::MAX >> (31 - (high - low)) << low }
}

impl Bits {
    /// Their value in `word`.
    #[inline(always)]
    pub(crate) const fn of(self, word: u32) -> u32 {
        (word & self.mask) >> self.low
    }

    /// A word that has `value` there. What comes from outside the driver must have been checked to fit.
    #[inline(always)]
    pub(crate) fn place(self, value: impl Into<u32>) -> u32 {
        let value = value.into();
        debug_assert!(value <= self.mask >> self.low, "{value:#x} does not fit its field");
        value << self.low
    }
}

/// What a [`layout!`] can divide into bit fields.
pub(crate) trait Word: Copy {
    type Native;
    fn widen(self) -> u32;
    fn native(value: u32) -> Self::Native;
    fn narrow(value: u32) -> Self;
}

macro_rules! words {
    ($($word:ty as $native:ty),+) => {$(
        impl Word for $word {
            type Native = $native;

            #[inline(always)]
            fn widen(self) -> u32 {
                <$native>::from(self).into()
            }

            #[inline(always)]
            fn native(value: u32) -> $native {
                value as $native
            }

            #[inline(always)]
            fn narrow(value: u32) -> Self {
                Self::native(value).into()
            }
        }
    )+};
}

words!(u8 as u8, U16 as u16, U32 as u32);

#[cfg(test)]
mod tests {
    use zerocopy::{FromZeros, IntoBytes};

    use super::*;

    layout! {
        struct Sample[8] {
            0x01 => u8 { high[7:4], is_odd[0] },
            0x04 => U32 { top[31:28], number[23:0] },
        }
    }

    #[test]
    fn a_field_changes_only_its_own_bits_and_reads_back() {
        let sample = Sample::new_zeroed().with_high(0xa_u8).with_is_odd(true).with_top(0xf_u8);
        let sample = sample.with_number(0xff_ffff_u32).with_number(0x12_3456_u32);
        assert_eq!(sample.as_bytes(), [0, 0xa1, 0, 0, 0xf0, 0x12, 0x34, 0x56]);
        assert_eq!(
            (sample.high(), sample.is_odd(), sample.top(), sample.number()),
            (0xa, true, 0xf, 0x12_3456)
        );
    }
}
