//! The user's end of a CQ.

use std::sync::Arc;

use super::context::{self, Created, Rings};
use super::poll::Consumer;
use super::run::XrcReceives;
use super::{Completion, CqConfig};
use crate::context::{Context, Object};
use crate::error::{BadCompletion, Result};
use crate::event::{Failure, Subscription};
use crate::wq::CqHandle;

/// Where requests report their end. [`Device::completion_queue`](crate::Device::completion_queue) makes one.
///
/// Its queues can be used, created and dropped on other threads while it is polled.
#[doc(alias("cq", "ibv_cq"))]
pub struct CompletionQueue {
    pub(super) consumer: Consumer,
    failure: Arc<Failure>,
    pub(super) handle: CqHandle,
    pub(super) rings: Rings,
    has_timestamps: bool,
    /// Made when it is first needed, so that a CQ which is only polled takes no descriptor.
    pub(super) channel: Option<Subscription>,
}

impl CompletionQueue {
    pub(crate) fn new(device: &Arc<Context>, config: CqConfig) -> Result<Self> {
        let Created { handle, ring, record, rings } = context::create(device, config)?;
        let (consumer, failure) =
            (Consumer::new(ring, record, handle.0.attachments.clone()), device.failure.clone());
        Ok(Self { consumer, failure, handle, rings, has_timestamps: config.timestamps, channel: None })
    }

    pub(super) fn object(&self) -> &Object {
        &self.handle.0.object
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        self.handle.number()
    }

    /// How many completions it holds.
    pub fn capacity(&self) -> u32 {
        self.consumer.ring.entries() - 1
    }

    /// A handle with which another thread can create queues on this CQ.
    pub fn handle(&self) -> CqHandle {
        self.handle.clone()
    }

    /// Takes the next completion, if there is one. Its request's slot can be posted again at once.
    ///
    /// It takes no lock, allocates nothing and makes no system call, unless a queue has come or gone since the
    /// completion was written.
    ///
    /// If the card has [failed](crate::Device::check_health), its last completions are followed by a flushed one for
    /// each outstanding request. The buffers of an [`OwnedSrq`](crate::OwnedSrq) stay with it.
    ///
    /// # Errors
    /// If the card's entry fits no request. Only that entry is skipped. A request that *failed* is not an
    /// error here: see [`Completion::status`].
    #[doc(alias = "ibv_poll_cq")]
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Completion>, BadCompletion> {
        self.consumer.poll(|| self.failure.is_stopped())
    }

    /// Gives `each` the next completions, up to `limit` of them, and says how many there were. For XRC receives this is
    /// the faster way.
    ///
    /// # Errors
    /// As for [`poll`](CompletionQueue::poll). Those before the bad entry have been given.
    #[inline(always)]
    pub fn poll_batch(
        &mut self,
        limit: usize,
        mut each: impl FnMut(Completion),
    ) -> Result<usize, BadCompletion> {
        let (mut count, mut expects_xrc) = (0, true);
        loop {
            if expects_xrc {
                count += self.consumer.take_run::<XrcReceives>(limit - count, &mut each);
            }
            let Some(completion) = (if count < limit { self.poll()? } else { None }) else {
                return Ok(count);
            };
            (count, expects_xrc) = (count + 1, completion.is_xrc_receive());
            each(completion);
        }
    }

    #[inline(always)]
    pub(crate) fn poll_runs(
        &mut self,
        limit: usize,
        mut each: impl FnMut(Completion),
    ) -> Result<usize, BadCompletion> {
        let mut count = 0;
        while count < limit {
            count += match self.consumer.take_any_run(limit - count, &mut each) {
                0 if self.is_empty() => break,
                0 => match self.poll_out_of_line()? {
                    Some(completion) => (each(completion), 1).1,
                    None => break,
                },
                taken => taken,
            };
        }
        Ok(count)
    }

    #[inline(never)]
    fn poll_out_of_line(&mut self) -> Result<Option<Completion>, BadCompletion> {
        self.poll()
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.consumer.is_empty() && !self.failure.is_stopped()
    }

    /// When one of its completions was written, on the card's [clock](crate::Device::clock). `None` unless the CQ was
    /// created with [timestamps](CqConfig::timestamps), and for a failure.
    #[doc(alias = "ibv_wc_read_completion_ts")]
    #[inline(always)]
    pub fn timestamp(&self, completion: &Completion) -> Option<u64> {
        (self.has_timestamps && completion.status().is_ok()).then(|| completion.timestamp())
    }

    /// Does now what the next poll would do for queues that have come or gone.
    pub(crate) fn catch_up(&mut self) {
        self.consumer.attachments.clone().with_lock(|locked| self.consumer.catch_up(locked));
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.catch_up();
        self.consumer.attachments.abandon();
    }
}

impl AsRef<CqHandle> for CompletionQueue {
    fn as_ref(&self) -> &CqHandle {
        &self.handle
    }
}

debug_by!(CompletionQueue: number, capacity);
