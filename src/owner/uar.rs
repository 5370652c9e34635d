//! Dealing out the pages of BAR2: user access regions (UARs) for doorbells, and above them BlueFlame registers.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::dma::PAGE;
use crate::error::{Error, Result};
use crate::fw::{BlueFlameShape, Capabilities};
use crate::icm::{Number, Numbers};
use crate::platform::{Bar, Platform};

const UAR_BAR: u8 = 2;
/// These pages hold EQ doorbells, though the card reports only a few of them as reserved.
const EQ_PAGES: u32 = 128;

/// One process's mapping of BAR2.
#[derive(Clone)]
pub(crate) struct Bar2 {
    pub(crate) uars: Bar,
    /// With write combining. It has a page for each UAR page, and a QP must use the one of its own UAR.
    pub(crate) blueflame: Option<Bar>,
}

impl Bar2 {
    /// Without a `wish`, it has BlueFlame if it can.
    pub(crate) fn map(platform: &dyn Platform, caps: &Capabilities, wish: Option<bool>) -> Result<Self> {
        let combining = || match caps.blueflame {
            Some(_) => platform.map_combining_bar(UAR_BAR, u64::from(caps.uars) * PAGE as u64),
            None => Err(Error::host("this card has no BlueFlame", "do without BlueFlame")),
        };
        match (wish != Some(false)).then(combining) {
            Some(Ok((uars, registers))) => return Ok(Self { uars, blueflame: Some(registers) }),
            Some(Err(Error::Host { problem, .. })) if wish.is_none() => {
                log::warn!("small messages will take longer: {problem}");
            }
            Some(Err(error)) => return Err(error),
            None => {}
        }
        Ok(Self { uars: platform.map_bar(UAR_BAR)?, blueflame: None })
    }
}

pub(crate) struct UarAllocator {
    pub(crate) bar: Bar2,
    /// Those for CQs and QPs.
    pub(crate) pages: Range<u32>,
    dealt: AtomicU32,
    /// With how many of the pages have any.
    registers: Option<(Arc<Numbers>, BlueFlameShape, u32)>,
}

/// One BlueFlame register, until this is dropped.
pub(super) struct Register {
    pub(super) uar: u32,
    pub(super) offset: u32,
    _number: Number,
}

impl UarAllocator {
    pub(crate) fn new(bar: Bar2, caps: &Capabilities) -> Result<Self> {
        let pages = EQ_PAGES.max(caps.reserved.uars)..caps.uars;
        if pages.is_empty() || u64::from(caps.uars) * PAGE as u64 > bar.uars.len() {
            let (count, bytes) = (caps.uars, bar.uars.len());
            return Err(Error::Unsupported(format!(
                "the card has {count} UAR pages in a BAR of {bytes} bytes; check LOG_BAR_SIZE with mstconfig"
            )));
        }
        let registers = bar.blueflame.as_ref().zip(caps.blueflame).map(|(bar, shape)| {
            let count = pages.end.min((bar.len() / PAGE as u64) as u32).saturating_sub(pages.start);
            (Numbers::new("BlueFlame registers", 0..count * shape.per_page), shape, count)
        });
        Ok(Self { bar, pages, dealt: AtomicU32::new(0), registers })
    }

    /// Pages are dealt in turn, and shared once all are taken: a doorbell is one store, so sharing is safe.
    pub(super) fn next_page(&self) -> u32 {
        self.pages.start + self.dealt.fetch_add(1, Relaxed) % self.pages.len() as u32
    }

    /// Two threads' stores would mix in one register, so each QP gets its own, for as long as there are any.
    pub(super) fn take_register(&self) -> Option<Register> {
        let (numbers, shape, pages) = self.registers.as_ref()?;
        let number = numbers.allocate().inspect_err(|_| log::info!("a QP has no BlueFlame register")).ok()?;
        let (nth, page) = (number.get() / pages, number.get() % pages);
        Some(Register { uar: self.pages.start + page, offset: nth * shape.bytes, _number: number })
    }
}
