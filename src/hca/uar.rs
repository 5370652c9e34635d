//! User access regions (UARs): the pages of BAR2 that hold the doorbells.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::blueflame::{BlueFlame, Registers};
use crate::cmd::Capabilities;
use crate::dma::PAGE;
use crate::error::{Error, Result};
use crate::platform::{Bar, Doorbell, Platform};

const UAR_BAR: u8 = 2;
/// These pages hold EQ doorbells, though the card reports only a few of them as reserved.
const EQ_PAGES: u32 = 128;
const SEND_DOORBELL: u64 = 0x14;
const CQ_DOORBELL: u64 = 0x20;

pub(crate) struct Uars {
    pub(crate) bar: Bar,
    pages: Range<u32>,
    dealt: AtomicU32,
    registers: Option<Registers>,
}

impl Uars {
    pub(crate) fn new(platform: &dyn Platform, caps: &Capabilities, blueflame: bool) -> Result<Self> {
        let (pages, end) = (EQ_PAGES.max(caps.reserved.uars)..caps.uars, u64::from(caps.uars) * PAGE as u64);
        let (bar, registers) = match caps.blueflame {
            _ if !blueflame => (platform.map_bar(UAR_BAR)?, None),
            Some(shape) => {
                let (bar, combining) = platform.map_combining_bar(UAR_BAR, end)?;
                (bar, Some(Registers::new(combining, shape, pages.clone())))
            }
            None => return Err(Error::Unsupported("this card has no BlueFlame; do without it".into())),
        };
        if pages.is_empty() || end > bar.len() {
            let (count, bytes) = (caps.uars, bar.len());
            return Err(Error::Unsupported(format!(
                "the card has {count} UAR pages in a BAR of {bytes} bytes; check LOG_BAR_SIZE with mstconfig"
            )));
        }
        Ok(Self { bar, pages, dealt: AtomicU32::new(0), registers })
    }

    /// A register for one QP, if the device was opened for that.
    pub(crate) fn blueflame(&self) -> Option<(Uar, BlueFlame)> {
        let register = self.registers.as_ref()?.take()?;
        Some((Uar { bar: self.bar.clone(), index: register.uar }, register))
    }

    /// Pages are dealt in turn, and shared once all are taken: a doorbell is one store, so sharing is safe.
    pub(crate) fn next(&self) -> Uar {
        let index = self.pages.start + self.dealt.fetch_add(1, Relaxed) % self.pages.len() as u32;
        Uar { bar: self.bar.clone(), index }
    }
}

pub(crate) struct Uar {
    bar: Bar,
    pub(crate) index: u32,
}

impl Uar {
    pub(crate) fn send_doorbell(&self) -> Result<Doorbell> {
        self.bar.doorbell(self.start() + SEND_DOORBELL)
    }

    pub(crate) fn ring_cq_doorbell(&self, request: u32, index: u32) {
        self.bar.write64(self.start() + CQ_DOORBELL, u64::from(request) << 32 | u64::from(index));
    }

    fn start(&self) -> u64 {
        u64::from(self.index) * PAGE as u64
    }
}
