//! Where each message goes, as functions of its number, so that nothing is remembered.

use super::Shape;

impl Shape {
    pub(super) fn sender_of(&self, message: u32) -> usize {
        (message % self.senders) as usize
    }

    /// Each round visits every SRQ once, and starts one further on, so that every sender meets every SRQ.
    pub(super) fn srq_of(&self, message: u32) -> usize {
        (message % self.srqs + message / self.srqs) as usize % self.srqs as usize
    }
}
