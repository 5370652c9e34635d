//! Sleeping until a CQ has something: arming, its descriptor, and moderation.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::{Completion, CompletionQueue, context};
use crate::dma::barrier;
use crate::eq::{Event, Signal};
use crate::error::{Error, Result, check_range};
use crate::ids::MASK_24;

/// Which completions raise an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Notify {
    /// Failures, and receives whose sender marked them [`solicited`](crate::SendRequest::solicited).
    Solicited = 1,
    /// All.
    Any = 2,
}

impl CompletionQueue {
    fn signal(&mut self) -> Result<&Arc<Signal>> {
        let signal = self.signal.take().map_or_else(|| self.hca().events.subscribe(self.number()), Ok)?;
        Ok(self.signal.insert(signal))
    }

    /// A descriptor for `poll` or an event loop. It is readable from the event that follows
    /// [`arm`](CompletionQueue::arm) until the next `arm`, and after a crash, a lost link or lost
    /// interrupts. Do not read it.
    ///
    /// # Errors
    /// If the process has no descriptor left.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        Ok(self.signal()?.as_fd())
    }

    /// Asks for one event at the next completion.
    ///
    /// Poll until the CQ is empty *after* this and before sleeping: a completion that came earlier may
    /// raise none.
    ///
    /// # Errors
    /// As for [`descriptor`](CompletionQueue::descriptor).
    pub fn arm(&mut self, notify: Notify) -> Result<()> {
        // The card tells a new request from a repeated one by two bits that count events, from 1.
        let sequence = self.signal()?.clear().wrapping_add(1) & 3;
        let (request, index) = (sequence << 28 | (notify as u32) << 24, self.consumer.index & MASK_24);
        self.consumer.record.neighbour().set(request | index);
        // The card may read the record as soon as the doorbell rings.
        barrier::after_writes();
        self.handle.0.uar.ring_cq_doorbell(request | self.number(), index);
        Ok(())
    }

    /// Takes the next completion, and sleeps for up to `timeout` if there is none yet.
    ///
    /// # Errors
    /// Those of [`poll`](CompletionQueue::poll). If the card has failed, and all its work has come back,
    /// [`Fatal`](Error::Fatal) or [`NotResponding`](Error::NotResponding). Once each,
    /// [`InterruptsLost`](Error::InterruptsLost), and [`LinkDown`](Error::LinkDown) for a port that the device has
    /// had a QP on.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        let hca = self.hca().clone();
        let (platform, mut is_armed, mut has_slept) = (&hca.firmware.platform, false, false);
        let start = platform.now();
        loop {
            let waited = platform.now().saturating_sub(start);
            if let Some(completion) = self.poll()? {
                return Ok(Some(completion));
            } else if !is_armed {
                self.arm(Notify::Any)?;
                is_armed = true;
                continue;
            } else if let Err(failure) = hca.firmware.health.check() {
                return self.poll()?.ok_or(failure).map(Some);
            }
            match self.signal()?.take_trouble(has_slept) {
                Some(Event::PortDown(port)) => return Err(Error::LinkDown { port }),
                Some(Event::InterruptsLost) => return Err(Error::InterruptsLost),
                _ if waited >= timeout => return Ok(None),
                _ => has_slept = true,
            }
            is_armed = !platform.await_readable(self.descriptor()?, timeout - waited, &|| hca.events.drain());
        }
    }

    /// Holds each event back until `count` completions have come, or `period` has passed since the first.
    /// Zeroes turn that off.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange) for a period beyond 65535 µs, or a failed command.
    pub fn moderate(&mut self, count: u16, period: Duration) -> Result<()> {
        let period = check_range("a moderation period in µs", period.as_micros(), 0..=u16::MAX.into())?;
        context::moderate(self.hca(), self.number(), count, period as u16)
    }
}
