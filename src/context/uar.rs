//! A user access region (UAR): the page of BAR2 that holds an object's doorbells.

use super::Object;
use crate::dma::PAGE;
use crate::error::Result;
use crate::platform::{Bar, Doorbell};

const SEND_DOORBELL: u64 = 0x14;
const CQ_DOORBELL: u64 = 0x20;

pub(crate) struct Uar<'a> {
    bar: &'a Bar,
    start: u64,
}

impl<'a> Uar<'a> {
    /// The card takes an object's doorbells only from the page in its context.
    pub(crate) fn of(object: &'a Object) -> Self {
        Self { bar: &object.context.bar2.uars, start: u64::from(object.grant.uar) * PAGE as u64 }
    }

    pub(crate) fn send_doorbell(&self) -> Result<Doorbell> {
        self.bar.doorbell(self.start + SEND_DOORBELL)
    }

    pub(crate) fn ring_cq_doorbell(&self, request: u32, index: u32) {
        self.bar.write64(self.start + CQ_DOORBELL, u64::from(request) << 32 | u64::from(index));
    }
}
