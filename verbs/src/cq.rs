//! CQs, and the channels that their events come through.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mlx4_vfio::{CompletionQueue, CqConfig, CqHandle, Error, Notify, raw};
use rustc_hash::FxHashSet;

use crate::abi;
use crate::context::{Context, Selector, Subject};
use crate::errno::{EINVAL, EOPNOTSUPP, Result, require};
use crate::handle::{Held, Kind, Object, Tag, find, publish};
use crate::lock::Lock;

pub struct Channel {
    pub selector: Selector,
    owner: Arc<Object<Context>>,
}

impl Kind for Channel {
    const TAG: Tag = Tag::Channel;
    type Public = abi::CompChannel;
    type Hot = ();
}

pub fn create_comp_channel(context: usize) -> Result<usize> {
    let (owner, selector) = (find::<Context>(context)?, Selector::new()?);
    Ok(publish(
        context,
        abi::CompChannel { context, fd: selector.number(), refcnt: 0 },
        Channel { selector, owner },
    )
    .address())
}

pub struct Poller {
    pub queue: CompletionQueue,
    /// A bad CQE came after good ones, which were given first.
    pub owes_error: bool,
    /// Its UD QPs on Ethernet ports, whose CQEs have a priority in place of a service level.
    pub ethernet_qps: FxHashSet<u32>,
}

/// The completion that `ibv_start_poll` or `ibv_next_poll` has come to.
#[derive(Default)]
pub struct Current {
    pub wc: abi::Wc,
    pub timestamp: u64,
    pub has_timestamps: bool,
    /// The address of what `ibv_end_poll` clears.
    pub lock_flag: usize,
}

pub struct Cq {
    pub poller: Lock<Poller>,
    /// Held from the start of a poll to its end. It is a lock of its own, since a program may arm the CQ meanwhile.
    pub current: Lock<Current>,
    pub handle: CqHandle,
    pub channel: Option<Held<Channel>>,
    subject: Subject,
}

impl Kind for Cq {
    const TAG: Tag = Tag::Cq;
    type Public = abi::Cq;
    type Hot = ();
}

impl Drop for Cq {
    fn drop(&mut self) {
        if let Some(channel) = &self.channel
            && let Ok(descriptor) = raw::event_descriptor(&mut self.poller.lock().queue)
        {
            channel.selector.remove(descriptor);
        }
    }
}

pub fn create_cq(
    context: usize,
    cqe: c_int,
    cq_context: usize,
    channel: usize,
    vector: c_int,
) -> Result<usize> {
    let (cqe, comp_vector) = (cqe.try_into()?, vector.try_into()?);
    let attr =
        abi::CqInitAttrEx { cqe, cq_context, channel, comp_vector, wc_flags: 0, comp_mask: 0, flags: 0 };
    create_cq_ex(context, Some(&attr), [0; _])
}

pub fn create_cq_ex(context: usize, attr: Option<&abi::CqInitAttrEx>, ops: [usize; 18]) -> Result<usize> {
    const HAS_FLAGS: u32 = 1;
    const SINGLE_THREADED: u32 = 1;
    const STANDARD_FIELDS: u64 = 0x7f;
    const SLID_AND_SL: u64 = 3 << 4;
    const TIMESTAMP: u64 = 1 << 7;
    let (owner, attr) = (find::<Context>(context)?, attr.ok_or(EINVAL)?);
    let timestamps = attr.wc_flags & TIMESTAMP != 0;
    let fields = if timestamps { TIMESTAMP | STANDARD_FIELDS & !SLID_AND_SL } else { STANDARD_FIELDS };
    let has_known_flags =
        attr.comp_mask == 0 || attr.comp_mask == HAS_FLAGS && attr.flags & !SINGLE_THREADED == 0;
    require(attr.wc_flags & !fields == 0 && has_known_flags, EOPNOTSUPP)?;

    let channel = Held::<Channel>::optional(context, attr.channel)?;
    let config =
        CqConfig::new(attr.cqe).overcommit(true).vector(attr.comp_vector.try_into()?).timestamps(timestamps);
    let queue = owner.device.completion_queue(config)?;
    let (number, handle) = (queue.number(), queue.handle());
    let (cq_context, cqe) = (attr.cq_context.into(), queue.capacity().into());
    let public = abi::Cq {
        context,
        channel: attr.channel,
        cq_context,
        handle: number,
        cqe,
        ops,
        ..Default::default()
    };
    let poller = Lock::new(Poller { queue, owes_error: false, ethernet_qps: FxHashSet::default() });
    let cq = publish(
        context,
        public,
        Cq {
            poller,
            current: Lock::new(Current { has_timestamps: timestamps, ..Current::default() }),
            handle,
            channel,
            subject: Subject::new(&owner),
        },
    );
    if let Some(channel) = &cq.channel {
        let watch =
            || channel.selector.add(raw::event_descriptor(&mut cq.poller.lock().queue)?, cq.address());
        watch().inspect_err(|_| _ = crate::handle::destroy::<Cq>(cq.address()))?;
    }
    Ok(cq.subject.enlist(&cq, number))
}

pub fn resize_cq(cq: usize, cqe: c_int) -> Result<()> {
    /// The firmware's status if more completions came meanwhile than fit.
    const BAD_SIZE: u8 = 0x40;
    let (cq, capacity) = (find::<Cq>(cq)?, (u32::try_from(cqe)? + 1).next_power_of_two() - 1);
    let queue = &mut cq.poller.lock().queue;
    if capacity != queue.capacity() {
        queue.resize(capacity).map_err(|error| match error {
            Error::Command { status: BAD_SIZE, .. } => EINVAL,
            other => other.into(),
        })?;
    }
    cq.public.cqe.store(queue.capacity(), Relaxed);
    Ok(())
}

pub fn modify_cq(cq: usize, attr: Option<&abi::ModifyCqAttr>) -> Result<()> {
    const MODERATE: u32 = 1;
    let (cq, attr) = (find::<Cq>(cq)?, attr.filter(|attr| attr.attr_mask == MODERATE).ok_or(EINVAL)?);
    Ok(cq.poller.lock().queue.moderate(attr.cq_count, Duration::from_micros(attr.cq_period.into()))?)
}

pub fn req_notify_cq(cq: &Object<Cq>, solicited_only: c_int) -> Result<()> {
    let notify = if solicited_only == 0 { Notify::Any } else { Notify::Solicited };
    // Without a channel the event would go nowhere.
    cq.channel.iter().try_for_each(|_| Ok(raw::request_event(&mut cq.poller.lock().queue, notify)?))
}

/// The card's failure counts as an event on every CQ, so that the program polls its flushed work.
pub fn get_cq_event(channel: usize, into: Option<&mut usize>, cq_context: Option<&mut usize>) -> Result<()> {
    let (channel, into, cq_context) =
        (find::<Channel>(channel)?, into.ok_or(EINVAL)?, cq_context.ok_or(EINVAL)?);
    let has_failed = || raw::has_failed(&channel.owner.device);
    loop {
        // Another thread may take the event, or destroy the CQ, first.
        if let Ok(cq) = find::<Cq>(channel.selector.next(has_failed)?)
            && (raw::take_event(&mut cq.poller.lock().queue)? || has_failed())
            && cq.begin_event()
        {
            (*into, *cq_context) = (cq.address(), cq.public.cq_context.load(Relaxed));
            return Ok(());
        }
    }
}

pub fn ack_cq_events(cq: usize, events: u32) -> Result<()> {
    find::<Cq>(cq).map(|cq| cq.acknowledge(events))
}
