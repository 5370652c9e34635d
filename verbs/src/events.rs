//! Asynchronous events.

use mlx4_vfio::{Event, QpFault};

use crate::abi::{self, event::*};
use crate::context::{Context, Events};
use crate::cq::Cq;
use crate::errno::{EINVAL, Result, say};
use crate::handle::{Tag, find};
use crate::lock::lock;
use crate::qp::Qp;
use crate::srq::Srq;

/// Adds what verbs makes of one of the driver's events.
fn translate(context: &Context, events: &mut Events, event: Event) -> Result<()> {
    let (kind, tag, number) = match event {
        Event::Established(qpn) => (COMM_EST, Tag::Qp, qpn.get()),
        Event::SendQueueDrained(qpn) => (SQ_DRAINED, Tag::Qp, qpn.get()),
        Event::LastReceiveTaken(qpn) => (QP_LAST_WQE_REACHED, Tag::Qp, qpn.get()),
        Event::QpError(qpn, QpFault::InvalidRequest) => (QP_REQ_ERR, Tag::Qp, qpn.get()),
        Event::QpError(qpn, QpFault::Access) => (QP_ACCESS_ERR, Tag::Qp, qpn.get()),
        Event::QpError(qpn, _) => (QP_FATAL, Tag::Qp, qpn.get()),
        Event::SrqLimit(srqn) => (SRQ_LIMIT_REACHED, Tag::Srq, srqn.get()),
        Event::SrqError(srqn) => (SRQ_ERR, Tag::Srq, srqn.get()),
        Event::CqOverrun(cqn) | Event::CqAccessError(cqn) => (CQ_ERR, Tag::Cq, cqn),
        Event::PortActive(port) => (PORT_ACTIVE, Tag::Context, port.into()),
        Event::PortDown(port) => (PORT_ERR, Tag::Context, port.into()),
        Event::Fatal => {
            events.has_failed = true;
            (DEVICE_FATAL, Tag::Context, 0)
        }
        Event::PortChanged(port) => {
            let now = context.device.port(port)?.changes()?;
            let before = std::mem::replace(&mut events.port_changes[usize::from(port - 1)], now);
            let changes = [
                (LID_CHANGE, now.lid != before.lid),
                (GID_CHANGE, now.gids != before.gids),
                (PKEY_CHANGE, now.pkeys != before.pkeys),
                (CLIENT_REREGISTER, now.reregistrations != before.reregistrations),
            ];
            events.waiting.extend(
                changes
                    .into_iter()
                    .filter(|&(_, has_changed)| has_changed)
                    .map(|(kind, _)| (kind, port.into())),
            );
            return Ok(());
        }
        // Verbs has no event for this, and the program must not be left in the dark.
        Event::Lost(_) => {
            say(event);
            return Ok(());
        }
        _ => return Ok(()),
    };
    let subjects =
        events.subjects.range((tag, number, 0)..=(tag, number, usize::MAX)).map(|&(.., address)| address);
    events.waiting.extend(
        subjects.chain((tag == Tag::Context).then_some(number as usize)).map(|element| (kind, element)),
    );
    Ok(())
}

/// Counts an event on its object, or with `false` its acknowledgement. Says whether the object is still there.
fn count(event: &abi::AsyncEvent, begins: bool) -> bool {
    fn on<T: crate::handle::Kind>(address: usize, begins: bool) -> bool {
        find::<T>(address)
            .is_ok_and(|object| if begins { object.begin_event() } else { (object.acknowledge(1), true).1 })
    }
    match event.event_type {
        CQ_ERR => on::<Cq>(event.element, begins),
        QP_FATAL..=SQ_DRAINED | QP_LAST_WQE_REACHED => on::<Qp>(event.element, begins),
        SRQ_ERR | SRQ_LIMIT_REACHED => on::<Srq>(event.element, begins),
        _ => true,
    }
}

fn take(context: &Context) -> Option<abi::AsyncEvent> {
    let events = &mut *lock(&context.events);
    while events.waiting.is_empty()
        && let Some(event) = context.device.next_event()
    {
        // If the owner has gone, the next event says so.
        let _ = translate(context, events, event);
    }
    let next = events.waiting.pop_front();
    let _ = match events.waiting.is_empty() {
        true => rustix::io::read(&context.has_waiting, &mut [0; 8]),
        false => rustix::io::write(&context.has_waiting, &1_u64.to_ne_bytes()),
    };
    next.map(|(event_type, element)| abi::AsyncEvent { element, event_type })
}

pub fn get_async_event(context: usize, into: Option<&mut abi::AsyncEvent>) -> Result<()> {
    let (context, into) = (find::<Context>(context)?, into.ok_or(EINVAL)?);
    loop {
        match take(&context) {
            Some(event) if count(&event, true) => break *into = event,
            Some(_) => {}
            None => drop(context.selector.next(|| lock(&context.events).has_failed)?),
        }
    }
    Ok(())
}

pub fn ack_async_event(event: Option<&abi::AsyncEvent>) -> Result<()> {
    event.map(|event| _ = count(event, false)).ok_or(EINVAL)
}
