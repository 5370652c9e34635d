//! The card's free-running clock, which also stamps completions.

use std::sync::OnceLock;

use zerocopy::big_endian::U16;

use super::Firmware;
use crate::cmd::opcode::QUERY_HCA;
use crate::cmd::{Command, Commands};
use crate::error::Result;
use crate::platform::Bar;

layout! {
    struct QueryHca[0x10] {
        0x0c => clock_mhz: U16,
    }
}

/// One look at the card's clock. [`Device::clock`](crate::Device::clock) gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct ClockReading {
    /// Its count. A completion's timestamp is the low 48 bits of that.
    pub ticks: u64,
    /// Its rate, in kHz.
    #[doc(alias = "hca_core_clock")]
    pub khz: u32,
}

pub(crate) struct Clock {
    bar_index: u8,
    offset: u64,
    /// With the rate. Few programs need them, so bring-up does not.
    bar: OnceLock<(Bar, u32)>,
}

impl Clock {
    pub(super) fn new(bar_index: u8, offset: u64) -> Self {
        Self { bar_index, offset, bar: OnceLock::new() }
    }

    pub(crate) fn read(&self, firmware: &Firmware) -> Result<ClockReading> {
        let (bar, khz) = match self.bar.get() {
            Some(known) => known,
            None => {
                let reply: QueryHca = firmware.query(Command::new(QUERY_HCA, 0))?;
                let found =
                    (firmware.platform.map_bar(self.bar_index)?, 1000 * u32::from(reply.clock_mhz.get()));
                self.bar.get_or_init(|| found)
            }
        };
        let half = |at| u64::from(bar.read32(self.offset.saturating_add(at)));
        let (high, low, high_again) = (half(0), half(4), half(0));
        // If the low half has wrapped meanwhile, it was zero at some time during this call.
        Ok(ClockReading { ticks: high_again << 32 | if high == high_again { low } else { 0 }, khz: *khz })
    }
}
