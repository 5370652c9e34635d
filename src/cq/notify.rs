//! Sleeping until a CQ has something: arming, its descriptor, and moderation.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::{Completion, CompletionQueue, context};
use crate::bits::{Bits, bits};
use crate::context::{Object, Uar};
use crate::dma::barrier;
use crate::error::{Error, Result, check_range};
use crate::event::{CompChannel, Event};
use crate::ids::MASK_24;

// In the arming doorbell and its record, above the CQ's number or its consumer index.
const ARM_SEQUENCE: Bits = bits(29, 28);
const ARM_COMMAND: Bits = bits(25, 24);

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
    fn channel(&mut self) -> Result<&CompChannel> {
        self.open_channel(true)
    }

    /// `hears_of_links` counts only the first time.
    pub(crate) fn open_channel(&mut self, hears_of_links: bool) -> Result<&CompChannel> {
        let (Object { context, .. }, handle) = (&self.handle.0.object, self.handle.0.object.handle());
        let subscribe = || {
            context.owner.watch_cq(handle).map(|counter| context.listeners.subscribe(counter, hears_of_links))
        };
        let channel = self.channel.take().map_or_else(subscribe, Ok)?;
        Ok(self.channel.insert(channel))
    }

    /// Whether a completion event has come since this was last asked, or the CQ was last armed.
    pub(crate) fn take_event(&mut self) -> Result<bool> {
        Ok(self.channel()?.clear())
    }

    /// A descriptor for `poll` or an event loop. It is readable from the event that follows
    /// [`arm`](CompletionQueue::arm) until the next `arm`, and after a crash, a lost link or lost
    /// interrupts. Do not read it.
    ///
    /// # Errors
    /// If the process has no descriptor left.
    #[doc(alias = "ibv_comp_channel")]
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        Ok(self.channel()?.as_fd())
    }

    /// Asks for one event at the next completion.
    ///
    /// Poll until the CQ is empty *after* this and before sleeping: a completion that came earlier may
    /// raise none.
    ///
    /// # Errors
    /// As for [`descriptor`](CompletionQueue::descriptor).
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self, notify: Notify) -> Result<()> {
        self.take_event()?;
        self.request_event(notify)
    }

    /// The card ignores this while its last event has not been taken.
    pub(crate) fn request_event(&mut self, notify: Notify) -> Result<()> {
        // The card tells a new request from a repeated one by two bits that count events, from 1.
        let sequence = self.channel()?.events().wrapping_add(1) & 3;
        let (request, index) =
            (ARM_SEQUENCE.place(sequence) | ARM_COMMAND.place(notify as u32), self.consumer.index & MASK_24);
        self.consumer.record.neighbour().set(request | index);
        // The card may read the record as soon as the doorbell rings.
        barrier::after_writes();
        Uar::of(self.object()).ring_cq_doorbell(request | self.number(), index);
        Ok(())
    }

    /// Takes the next completion, and sleeps for up to `timeout` if there is none yet.
    ///
    /// # Errors
    /// Those of [`poll`](CompletionQueue::poll). If the card has failed, and all its work has come back,
    /// [`Fatal`](Error::Fatal), [`NotResponding`](Error::NotResponding) or [`OwnerGone`](Error::OwnerGone). Once each,
    /// [`InterruptsLost`](Error::InterruptsLost), and [`LinkDown`](Error::LinkDown) for a port that the device has
    /// had a QP on.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        let device = self.object().context.clone();
        let (platform, mut is_armed, mut has_slept) = (&device.platform, false, false);
        let start = platform.now();
        loop {
            let waited = platform.now().saturating_sub(start);
            if let Some(completion) = self.poll()? {
                return Ok(Some(completion));
            } else if !is_armed {
                // A client cannot get its first channel from an owner that has gone, but must still get its work back.
                self.arm(Notify::Any)
                    .or_else(|error| if device.failure.is_stopped() { Ok(()) } else { Err(error) })?;
                is_armed = true;
                continue;
            } else if let Err(failure) = device.look_for_failure() {
                return self.poll()?.ok_or(failure).map(Some);
            }
            match self.channel()?.take_obstacle(has_slept) {
                Some(Event::PortDown(port)) => return Err(Error::LinkDown { port }),
                Some(Event::InterruptsLost) => return Err(Error::InterruptsLost),
                _ if waited >= timeout => return Ok(None),
                _ => has_slept = true,
            }
            is_armed = !platform.wait_readable(self.descriptor()?, timeout - waited);
        }
    }

    /// Holds each event back until `count` completions have come, or `period` has passed since the first.
    /// Zeroes turn that off.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange) for a period beyond 65535 µs, or a failed command.
    pub fn moderate(&mut self, count: u16, period: Duration) -> Result<()> {
        let period = check_range("a moderation period in µs", period.as_micros(), 0..=u16::MAX.into())?;
        context::moderate(self.object(), count, period as u16)
    }
}
