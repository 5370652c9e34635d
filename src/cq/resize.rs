//! Giving a CQ another ring while it is in use.
//!
//! The card ends the old ring with a marker entry, and carries on in the new one at the next index. So
//! the entries before the marker move to the new ring, each one place up.

use std::time::Duration;

use super::cqe::{Flags, RESIZE_MARKER};
use super::{CompletionQueue, context};
use crate::dma::{EntryRing, barrier};
use crate::error::{Error, Result, check_range};
use crate::wq::Locked;

const MARKER_TIMEOUT: Duration = Duration::from_secs(10);

impl CompletionQueue {
    /// Changes the CQ's capacity. Its completions are all kept, in order.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) if it would be too small for its queues or for what it holds, and those
    /// of [`Device::completion_queue`](crate::Device::completion_queue). The CQ is then unchanged.
    pub fn resize(&mut self, capacity: u32) -> Result<()> {
        self.consumer.attachments.clone().with_lock(|locked| {
            self.consumer.catch_up(locked);
            self.replace_ring(locked, capacity)
        })
    }

    fn replace_ring(&mut self, locked: &mut Locked, capacity: u32) -> Result<()> {
        let (device, cqn, start) = (self.object().context.clone(), self.number(), self.consumer.index);
        let waiting = (0..self.consumer.ring.entries())
            .take_while(|&n| self.consumer.ring.is_written(start.wrapping_add(n)))
            .count();
        let needed = locked.least_capacity().max((waiting + locked.unpolled.len()) as u64);
        if check_range("a CQ's capacity", capacity, 1..=device.caps().max_cq_capacity).map(u64::from)?
            < needed
        {
            return Err(Error::Invalid(format!(
                "CQ {cqn:#x} needs a capacity of {needed} for what it holds and serves"
            )));
        }
        // Until the consumer index has passed it, the marker takes up an entry of the new ring too.
        let capacity = capacity.max(needed as u32 + 1).min(device.caps().max_cq_capacity);
        let mut ring = context::new_ring(&device, capacity, start.wrapping_add(1))?;
        context::resize(self.object(), &self.rings, &ring)?;

        let marker = device.platform.wait(MARKER_TIMEOUT, || Ok(find_marker(&self.consumer.ring, start)))?;
        let count = marker.ok_or(Error::Timeout {
            waiting_for: format!("the entry that ends the old ring of CQ {cqn:#x}"),
            after: MARKER_TIMEOUT,
            hint: "the CQ is of no more use",
        })?;
        for index in (0..count).map(|n| start.wrapping_add(n)) {
            ring.adopt(&self.consumer.ring, index, index.wrapping_add(1));
        }
        barrier::after_writes();
        locked.unpolled.replace_ring(ring.clone());
        self.consumer.ring = ring;
        self.consumer.consume_up_to(start.wrapping_add(1));
        Ok(())
    }
}

/// How many entries lie between `start` and the marker. The index must keep its lap bit all the way.
fn find_marker(ring: &EntryRing, start: u32) -> Option<u32> {
    let mut written = (0..ring.entries()).map_while(|n| ring.get::<()>(start.wrapping_add(n)));
    written.position(|((), flags)| Flags(flags).opcode() == RESIZE_MARKER).map(|count| count as u32)
}
