//! The interface's QP for datagrams, which is its address, and carries all that no connection does.

use mlx4_vfio::{
    AddressHandle, Completion, CqHandle, Grh, Mtu, OwnedSrq, OwnedSrqConfig, Port, ProtectionDomain,
    QpAttributes, QpState, Qpn, QueuePair, SendQueueConfig, UdQp,
};

use super::buffers::{SLOTS, SendBuffers};
use crate::error::Result;
use crate::sa::GroupRecord;

const RECEIVES: u32 = 256;
pub(super) const CQ_ROOM: u32 = RECEIVES + 2 * SLOTS;

pub(super) struct Datagrams {
    pub(super) qp: UdQp,
    pub(super) srq: OwnedSrq,
    attributes: QpAttributes,
    lid: u16,
}

impl Datagrams {
    pub(super) fn new(pd: &ProtectionDomain, cq: &CqHandle) -> Result<Self> {
        let srq =
            OwnedSrq::new(pd, cq, OwnedSrqConfig::new(RECEIVES, Grh::BYTES as u32 + Mtu::Bytes4096.bytes()))?;
        let qp = UdQp::new(pd, cq, &srq, SendQueueConfig::new(SLOTS))?;
        Ok(Self { qp, srq, attributes: QpAttributes::default().port(0), lid: 0 })
    }

    /// Connects the QP, or connects it again if the manager has moved the partition or changed the group's key.
    pub(super) fn follow(
        &mut self,
        port: &Port,
        broadcast: &GroupRecord,
        buffers: &mut SendBuffers,
    ) -> Result<()> {
        self.lid = port.query()?.lid;
        let wanted = QpAttributes::default()
            .port(port.number())
            .pkey_index(port.find_pkey(broadcast.pkey)?)
            .qkey(broadcast.qkey);
        if wanted != self.attributes {
            self.qp.reset()?;
            buffers.release_all(self.qp.number());
            self.qp.connect(&wanted)?;
            self.attributes = wanted;
        }
        Ok(())
    }

    /// Says whether there was room.
    pub(super) fn send(
        &mut self,
        (way, qpn): (AddressHandle, Qpn),
        frame: &[u8],
        buffers: &mut SendBuffers,
    ) -> Result<bool> {
        buffers
            .send(self.qp.number(), frame, |request| self.qp.post(way.qp(qpn, self.attributes.qkey), request))
    }

    /// A failed send stops the queue until it is told to go on.
    pub(super) fn recover(&mut self) -> Result<()> {
        Ok(self.qp.modify(QpState::ReadyToSend, &self.attributes)?)
    }

    /// The card hands a group's packets to their sender too.
    pub(super) fn is_echo(&self, completion: &Completion) -> bool {
        completion.source().is_some_and(|source| (source.lid, source.qpn) == (self.lid, self.qp.number()))
    }
}
