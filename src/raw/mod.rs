//! Verbs' own ways, for those who bring its programs: real addresses, raw keys, attribute masks, and queues that threads
//! lock apart. It runs on the same WQE and CQE code as the rest, and mixes with it.
//!
//! What can make the card touch memory that Rust has a reference to is `unsafe`: registering an [`Mr`], naming bytes with
//! [`Source::from_raw`](crate::Source::from_raw) or [`Destination::from_raw`](crate::Destination::from_raw), and
//! [binding](crate::SendRequest::bind) a window by its keys.
//!
//! rdma-core: `providers/mlx4/verbs.c`. Notes: `docs/hw-notes.md#keys`.

mod qp;
mod srq;

use std::os::fd::{AsFd, BorrowedFd};

pub use qp::{Granted, Qp, QpControl, QpInit, QpType, ReceiveSource, Recipient, RecvQueue, SendQueue};
pub use srq::SrqQueue;

pub use crate::mr::{Access, Bind, Mr, MrAttributes, Mw};
pub use crate::owner::Membership;
pub use crate::qp::AttributeMask;
use crate::{
    AddressConfig, AddressHandle, Completion, CompletionQueue, DatagramSource, Device, GlobalRoute, Mac,
    Notify, ProtectionDomain, Result, XrcDomain,
};

/// Does now what the next poll would do for the queues that have been dropped or reset.
pub fn catch_up(cq: &mut CompletionQueue) {
    cq.catch_up();
}

/// In place of [`CompletionQueue::descriptor`]: one that is readable from an event, or the card's failure, until
/// [`take_event`]. A lost link does not wake it.
///
/// # Errors
/// As there.
pub fn event_descriptor(cq: &mut CompletionQueue) -> Result<BorrowedFd<'_>> {
    cq.open_channel(false).map(AsFd::as_fd)
}

/// Like [`CompletionQueue::arm`], but an event that has come stays to be taken. The card ignores this until it is.
///
/// # Errors
/// As there.
#[doc(alias = "ibv_req_notify_cq")]
pub fn request_event(cq: &mut CompletionQueue, notify: Notify) -> Result<()> {
    cq.request_event(notify)
}

/// Says whether a completion event had come.
///
/// # Errors
/// As for [`CompletionQueue::arm`].
#[doc(alias = "ibv_get_cq_event")]
pub fn take_event(cq: &mut CompletionQueue) -> Result<bool> {
    cq.take_event()
}

/// Whether the card is already known to have failed. Unlike [`Device::check_health`], it asks nobody.
pub fn has_failed(device: &Device) -> bool {
    device.context.failure.check().is_err()
}

/// Like [`Completion::source`], whatever the completion. rdma-core passes these fields on for every receive.
#[inline(always)]
pub fn source(completion: &Completion) -> DatagramSource {
    completion.source_fields()
}

/// Whether a completion is that of a send or a write which carried immediate data.
#[inline(always)]
pub fn sent_immediate(completion: &Completion) -> bool {
    completion.sent_immediate()
}

/// Like [`AddressHandle::new`], for any LID.
///
/// # Errors
/// As there.
pub fn address_handle(pd: &ProtectionDomain, config: AddressConfig) -> Result<AddressHandle> {
    AddressHandle::to_any(pd, config, 0..=u16::MAX)
}

/// The MAC and the VLAN that a route's frames would have. `None` on InfiniBand.
///
/// # Errors
/// As for [`AddressHandle::new`].
pub fn next_hop(device: &Device, port: u8, route: GlobalRoute) -> Result<Option<(Mac, Option<u16>)>> {
    let hop = crate::qp::ethernet_hop(&device.context, device.port(port)?.number(), Some(route), 0)?;
    Ok(hop.map(|hop| (hop.mac, hop.vlan.map(|(id, _)| id))))
}

/// Holds the XRC domain of `file`. If that has none, `new` becomes it.
///
/// # Errors
/// [`NotFound`](crate::Error::NotFound) if there is neither.
pub fn xrc_domain_of(device: &Device, file: impl AsFd, new: Option<&XrcDomain>) -> Result<XrcDomain> {
    XrcDomain::of_file(&device.context, file.as_fd(), new)
}

/// Whether a poll would find nothing. Unlike a poll it calls nothing, so its caller need save no registers.
#[inline(always)]
pub fn is_empty(cq: &CompletionQueue) -> bool {
    cq.is_empty()
}

/// Like [`CompletionQueue::poll_batch`], with a loop for each usual kind of completion. Each loop has a copy of `each`, which
/// should be marked `#[inline(always)]`.
///
/// # Errors
/// As there.
#[inline(always)]
pub fn poll_runs(
    cq: &mut CompletionQueue,
    limit: usize,
    each: impl FnMut(Completion),
) -> Result<usize, crate::BadCompletion> {
    cq.poll_runs(limit, each)
}

/// Like [`CompletionQueue::timestamp`], for a CQ that is known to have them.
#[inline(always)]
pub fn timestamp(completion: &Completion) -> u64 {
    completion.status().map_or(0, |()| completion.timestamp())
}
