//! A QP whose packets software builds, with its buffers.

use std::collections::VecDeque;

use crate::cq::{Completion, CompletionQueue, Operation};
use crate::error::{PostError, Result, Syndrome};
use crate::ids::Qpn;
use crate::mr::{ProtectionDomain, Region};
use crate::qp::{
    Mlx, MlxSegment, QpAttributes, QpInit, QpState, Queues, Receives, Role, SendQueueConfig, SendRequest,
    Service, Transport,
};

const DEPTH: u32 = 64;
pub(super) const CQ_ROOM: u32 = 2 * DEPTH;

pub(super) struct Outgoing {
    pub(super) segment: MlxSegment,
    /// These go in the WQE itself.
    pub(super) headers: Vec<u8>,
    pub(super) payload: Vec<u8>,
}

pub(super) struct MlxQp {
    pub(super) queues: Queues,
    /// The receives' buffers, then the sends'.
    buffers: Region,
    buffer_bytes: usize,
    /// Each with whether this is its second try.
    under_way: VecDeque<(Outgoing, bool)>,
    pub(super) sent: u32,
}

impl MlxQp {
    pub(super) fn new(
        pd: &ProtectionDomain,
        cq: &CompletionQueue,
        kind: Mlx,
        attributes: &QpAttributes,
        buffer_bytes: usize,
    ) -> Result<Self> {
        // The longest headers, of RoCE over IPv6 with a tag, take the room of four more buffers.
        let is_short = matches!(kind, Mlx::Qp0 | Mlx::Raw);
        let queues = Queues::new(QpInit {
            pd,
            cq: cq.as_ref(),
            role: Role::two_way(Service::Mlx),
            sends: SendQueueConfig::new(DEPTH).max_buffers(if is_short { 1 } else { 5 }),
            receives: Some(Receives::own(cq, DEPTH)),
            mlx: Some((kind, attributes.port)),
        })?;
        let buffers = Region::new(pd, 2 * DEPTH as usize * buffer_bytes)?;
        let mut qp = Self { queues, buffers, buffer_bytes, under_way: VecDeque::new(), sent: 0 };
        for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            qp.queues.modify(state, attributes)?;
        }
        (0..DEPTH.into()).filter(|_| kind != Mlx::Qp1OverUdp).try_for_each(|slot| qp.post_receive(slot))?;
        Ok(qp)
    }

    pub(super) fn number(&self) -> Qpn {
        self.queues.control.qpn()
    }

    fn post_receive(&mut self, slot: u64) -> Result<()> {
        let buffer = self.buffers.destination(slot as usize * self.buffer_bytes, self.buffer_bytes)?;
        Ok(self.queues.post_receive(slot, &[buffer])?)
    }

    /// Gives what has come, if anything has.
    pub(super) fn complete(&mut self, completion: &Completion) -> Result<Option<Vec<u8>>> {
        if completion.operation() == Operation::Send {
            return self.complete_send(completion).map(|()| None);
        }
        completion.status()?;
        let mut bytes = vec![0; self.buffer_bytes.min(completion.byte_count() as usize)];
        self.buffers.read(completion.token() as usize * self.buffer_bytes, &mut bytes)?;
        self.post_receive(completion.token()).map(|()| Some(bytes))
    }

    /// A failed send stops the queue and flushes those behind it. As in Linux, it starts again, and they get another try.
    fn complete_send(&mut self, completion: &Completion) -> Result<()> {
        match (completion.status(), self.under_way.pop_front()) {
            (Ok(()), _) => Ok(()),
            (Err(error), Some((packet, false))) if error.syndrome == Syndrome::Flushed => {
                self.post(packet, true)
            }
            (Err(error), _) if error.syndrome == Syndrome::Flushed => Err(error.into()),
            (Err(error), _) => {
                self.queues.modify(QpState::ReadyToSend, &QpAttributes::default()).and(Err(error.into()))
            }
        }
    }

    pub(super) fn send(&mut self, packet: Outgoing) -> Result<()> {
        self.post(packet, false)
    }

    fn post(&mut self, packet: Outgoing, is_second_try: bool) -> Result<()> {
        if self.under_way.len() == DEPTH as usize {
            return Err(PostError::QueueFull.into());
        }
        let offset = (DEPTH + self.sent % DEPTH) as usize * self.buffer_bytes;
        self.buffers.write(offset, &packet.payload)?;
        let payload = [self.buffers.source(offset, packet.payload.len())?];
        self.queues.post(
            &SendRequest::gather(0, &payload),
            &Transport::Mlx { segment: packet.segment, headers: &packet.headers },
        )?;
        self.under_way.push_back((packet, is_second_try));
        self.sent = self.sent.wrapping_add(1);
        Ok(())
    }
}

#[cfg(all(test, feature = "model"))]
mod tests {
    use std::time::Duration;

    use zerocopy::FromZeros;

    use super::*;
    use crate::{Device, PortState};

    #[test]
    fn sends_behind_a_failed_one_still_leave() {
        let device = Device::open("model:link=eth,clock=virtual").unwrap();
        let mac = device
            .port(2)
            .unwrap()
            .wait_for(PortState::Active, Duration::from_secs(60))
            .unwrap()
            .mac
            .unwrap();
        let (pd, mut cq) = (device.protection_domain().unwrap(), device.completion_queue(CQ_ROOM).unwrap());
        let (mut qp, frames) = (
            MlxQp::new(&pd, &cq, Mlx::Raw, &QpAttributes::default(), 64).unwrap(),
            device.frames(2).unwrap(),
        );
        let segment = MlxSegment::new_zeroed().with_omits_icrc(true);
        let frame =
            |byte| Outgoing { segment, headers: Vec::new(), payload: [&mac.0[..], &[byte; 54]].concat() };

        let stale = [Region::new(&pd, 60).unwrap().source(0, 60).unwrap()];
        qp.queues.post(&SendRequest::gather(0, &stale), &Transport::Mlx { segment, headers: &[] }).unwrap();
        qp.under_way.push_back((frame(2), false));
        qp.send(frame(4)).unwrap();
        device.sleep(Duration::from_millis(1));
        let outcomes: Vec<_> = [0, 1]
            .map(|_| cq.poll().unwrap().unwrap())
            .map(|completion| qp.complete(&completion).is_ok())
            .into();
        assert_eq!(outcomes, [false, true]);
        assert_eq!(frames.receive(Duration::from_secs(1)).unwrap(), Some(frame(4).payload));
    }
}
