//! A CQ as its queues see it.

use std::sync::Arc;

use super::{Attachments, Bequest, Queue, Receiver, Route};
use crate::context::HeldNumber;
use crate::context::{Object, Parent};
use crate::dma::RecordLines;
use crate::error::Result;

pub(crate) struct CqShared {
    pub(crate) attachments: Arc<Attachments>,
    /// Its SRQs keep their doorbell records here, so threads with their own CQs share no cache line.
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

    pub(crate) fn attach(&self, queue: Queue, route: Route, room: u64) -> Result<Attachment> {
        let bequest = match &route {
            Route::Receiver(Receiver::Srq(user)) => Some(Bequest::ToSrq(*user)),
            Route::Receiver(Receiver::SrqOfManyCqs(_, srq)) => Some(Bequest::Discard(srq.clone())),
            _ => None,
        };
        self.0.attachments.attach(queue, route, room)?;
        Ok(Attachment { cq: self.clone(), queue, bequest, room })
    }
}

impl AsRef<CqHandle> for CqHandle {
    fn as_ref(&self) -> &CqHandle {
        self
    }
}

debug_by!(CqHandle: number);

/// One queue's place on a CQ.
pub(crate) struct Attachment {
    pub(crate) cq: CqHandle,
    pub(crate) queue: Queue,
    bequest: Option<Bequest>,
    room: u64,
}

impl Attachment {
    pub(crate) fn restart(&self, route: Route) {
        self.cq.0.attachments.restart(self.queue, route);
    }

    /// For the receives of a QP that has been reset, and has no queue of its own for them.
    pub(crate) fn restart_on_srq(&self) {
        if let Some(bequest @ Bequest::Discard(_)) = &self.bequest {
            self.cq.0.attachments.bequeath(self.queue, bequest);
        }
    }

    pub(crate) fn detach(&self, number: Option<Arc<HeldNumber>>) {
        self.cq.0.attachments.detach(self.queue, self.bequest.as_ref(), self.room, number);
    }
}
