//! What a user asks a send queue to do.

use crate::mr::Source;

#[derive(Clone, Copy, Debug)]
pub(super) enum Payload<'a> {
    Gather(&'a [Source]),
    Inline(&'a [u8]),
}

/// One message to send. It is signaled unless told otherwise.
#[derive(Clone, Copy, Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct SendRequest<'a> {
    pub(super) token: u64,
    pub(super) payload: Payload<'a>,
    pub(super) signaled: bool,
    pub(super) immediate: Option<u32>,
}

impl<'a> SendRequest<'a> {
    /// Sends `buffers` as one message. The card reads them at some time before the send completes.
    #[inline(always)]
    pub fn gather(token: u64, buffers: &'a [Source]) -> Self {
        Self { token, payload: Payload::Gather(buffers), signaled: true, immediate: None }
    }

    /// Sends `bytes`, which are copied into the request when it is posted. They need no region, and spare
    /// the card a read.
    #[inline(always)]
    pub fn inline(token: u64, bytes: &'a [u8]) -> Self {
        Self { token, payload: Payload::Inline(bytes), signaled: true, immediate: None }
    }

    /// Sets whether success gives a completion; failure always does. An unsignaled send keeps its place in
    /// the queue until a later send's completion is polled.
    #[inline(always)]
    pub fn signaled(self, signaled: bool) -> Self {
        Self { signaled, ..self }
    }

    /// Adds a word that the peer finds in its completion.
    #[inline(always)]
    pub fn immediate(self, immediate: u32) -> Self {
        Self { immediate: Some(immediate), ..self }
    }
}
