//! A CQ as its queues see it.

use std::sync::Arc;

use super::{Door, Queue, Route};
use crate::dma::RecordLines;
use crate::error::Result;
use crate::hca::{Object, Parent, Uar};
use crate::icm::Number;

pub(crate) struct CqShared {
    pub(crate) door: Arc<Door>,
    /// Its queues ring their doorbells here too, so threads with their own CQs share no page.
    pub(crate) uar: Uar,
    /// Its SRQs keep their doorbell records here, for the same reason.
    pub(crate) srq_records: RecordLines,
    pub(crate) object: Object,
}

impl Parent for CqShared {
    fn object(&self) -> &Object {
        &self.object
    }
}

/// What a queue needs to report to a [`CompletionQueue`](crate::CompletionQueue).
///
/// Clone it to create queues on one thread while another polls.
#[derive(Clone)]
pub struct CqHandle(pub(crate) Arc<CqShared>);

impl CqHandle {
    /// The CQ's number.
    pub fn number(&self) -> u32 {
        self.0.object.number()
    }

    pub(crate) fn join(&self, queue: Queue, route: Route, room: u64) -> Result<Membership> {
        self.0.door.join(queue, route, room).map(|()| Membership { cq: self.clone(), queue, room })
    }
}

impl AsRef<CqHandle> for CqHandle {
    fn as_ref(&self) -> &CqHandle {
        self
    }
}

debug_by!(CqHandle: number);

/// One queue's place on a CQ.
pub(crate) struct Membership {
    pub(crate) cq: CqHandle,
    queue: Queue,
    room: u64,
}

impl Membership {
    pub(crate) fn restart(&self, route: Route) {
        self.cq.0.door.restart(self.queue, route);
    }

    pub(crate) fn leave(&self, number: Option<Arc<Number>>) {
        self.cq.0.door.leave(self.queue, self.room, number);
    }
}
